// What runtime/fusion.cu can fold into a small batch's GEMM, be it the GEMV or split-K, and the device code for the
// parts that a spare warp takes beside the GEMM.
#pragma once

#include "kernels/cuda/attention/mla/store.cuh"
#include "kernels/cuda/norm/sinkhorn.cuh"
#include "kernels/cuda/norm/split_norm.cuh"

namespace lt {

struct FusedWork {
    SplitNorm norm_before, norm_after; // the latter of the first GEMM's result
    SinkhornWork sinkhorn;
    lt_mla_store_params store; // unless batch.rows is 0
    // Lets the next kernel read the results of earlier ones before its pdl_wait().
    bool triggers_after_wait;
};

// One of `count` warps that share jobs for which their kernel's main work does not wait.
struct SideWarp {
    int tokens, index, count;

    // Calls visit(token, piece) for this warp's share of every token's pieces.
    template <typename Visit>
    __device__ __forceinline__ void for_own_pieces(int pieces, Visit visit) const {
#pragma unroll 1
        for (int i = index; i < pieces * tokens; i += count) {
            int piece = small_quotient(i, tokens);
            visit(i - piece * tokens, piece);
        }
    }

    // It waits for the previous kernel itself, unlike the next two.
    __device__ __forceinline__ void store_mla(const lt_mla_store_params &p) const {
        if (p.batch.rows)
            for_own_pieces(mla_store_pieces(p), [&](int token, int piece) { store_mla_piece(p, token, piece); });
    }

    // The last warps take it, since the first have the most pieces of the other jobs.
    __device__ __forceinline__ void finish_sinkhorn(const SinkhornWork &work) const {
        work.finish(32 * (count - 1 - index) + threadIdx.x % 32, 32 * count, tokens);
    }

    // Stores the result of the norm before the GEMM, for any later reader. A lane has kEach loads in flight.
    template <int kEach>
    __device__ __forceinline__ void store_normed(const SplitNorm &norm) const {
        constexpr int kPieceColumns = kEach * 8 * 32;
        for_own_pieces(LT_CEIL_DIV(norm.dim, kPieceColumns), [&](int token, int piece) {
            int first = piece * kPieceColumns + threadIdx.x % 32 * 8;
            uint4 bits[kEach];
#pragma unroll
            for (int i = 0; i < kEach; i++)
                bits[i] = *reinterpret_cast<const uint4 *>(norm.weighted + token * norm.stride +
                                                           min(first + 256 * i, norm.dim - 8));
            float factor = norm.factor(token);
#pragma unroll
            for (int i = 0; i < kEach; i++)
                if (first + 256 * i < norm.dim)
                    (Eight::from_bf16(bits[i]) * factor)
                        .store(static_cast<bf16 *>(norm.out) + token * norm.out_stride + first + 256 * i);
        });
    }
};

} // namespace lt
