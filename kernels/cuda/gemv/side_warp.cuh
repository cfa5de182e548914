// The GEMV's side warp. It takes small jobs for which the GEMV does not wait, dealt out over the blocks.
#pragma once

#include "kernels/cuda/attention/mla/store.cuh"
#include "kernels/cuda/gemv/routes.cuh"
#include "kernels/cuda/norm/sinkhorn.cuh"

#if LT_HOPPER

namespace lt::gemv {

// Calls visit(token, piece) for this block's share of every token's pieces.
template <typename Visit>
__device__ __forceinline__ void for_own_pieces(const Job &job, int pieces, Visit visit) {
#pragma unroll 1
    for (int i = blockIdx.x; i < pieces * job.tokens; i += job.blocks) {
        int piece = (i + 0.5f) * reciprocal(job.tokens);
        visit(i - piece * job.tokens, piece);
    }
}

// The result of the norm before the GEMV, for any later reader.
__device__ __forceinline__ void store_normed(const Job &job) {
    constexpr int kEach = 2, kPieceColumns = kEach * 8 * 32;
    const SplitNorm &norm = job.norm_before;
    for_own_pieces(job, LT_CEIL_DIV(norm.dim, kPieceColumns), [&](int token, int piece) {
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

// Down leaves a token's sum in its first slot, and zeros in the others.
__device__ __forceinline__ void clear_later_slots(const Job &job) {
    const Part &part = job.part[1];
    for_own_pieces(job, job.route.routing.top_k - 1, [&](int token, int slot) {
        auto to =
            reinterpret_cast<uint4 *>(static_cast<bf16 *>(part.out) + token * part.out_stride + (slot + 1) * part.rows);
        for (int i = threadIdx.x % 32; i < part.rows / 8; i += 32)
            to[i] = {};
    });
}

template <typename Variant>
__device__ __forceinline__ void run_side_jobs(const Job &job) {
    int lane = threadIdx.x % 32;
    if (Variant::kMode == Mode::kDense && job.store.batch.rows)
        for_own_pieces(job, mla_store_pieces(job.store),
                       [&](int token, int piece) { store_mla_piece(job.store, token, piece); });
    if (Variant::kMode == Mode::kGateUp) // its epilogue warps are busy with the top-k
        request_input(job, 0, lane);
    pdl_wait();
    if (job.triggers_after_wait)
        pdl_trigger();
    if constexpr (Variant::kMode == Mode::kDown)
        return clear_later_slots(job);
    if (Variant::kMode == Mode::kGateUp && blockIdx.x == 0)
        publish_routes(job);
    if (const SinkhornWork &work = job.sinkhorn;
        Variant::kMayMix && work.updates && blockIdx.x == job.blocks - 1 && lane < job.tokens)
        work.updates[lane] = sinkhorn(work.updates[lane], work.eps, work.iterations);
    __syncwarp();
    store_normed(job);
}

} // namespace lt::gemv

#endif
