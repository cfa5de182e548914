// The operations of DeepSeek-V4's hyper-connections (mHC), and what their kernels share.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/cuda/runtime/context.cuh"
#include "kernels/mhc.h"

namespace lt {

void mhc_start(lt_backend *, const lt_mhc_start_params *);
void mhc_head(lt_backend *, const lt_mhc_head_params *);
void mhc_draft(lt_backend *, const lt_mhc_draft_params *);

// With `leaves_sinkhorn`, the caller must see to a SinkhornWork.
void mhc_mix(Context &, const lt_mhc_mix_params &, bool leaves_sinkhorn = false);

size_t mhc_scratch_bytes(const Context &, const lt_op_limits &);

// What a null lt_mhc_state.update stands for.
__device__ __forceinline__ lt_mhc_update plain_update() {
    return {{1, 1, 1, 1}, {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}}};
}

// Eight columns of a row's streams, in BF16.
struct Streams {
    uint4 bits[LT_STREAMS];

    __device__ __forceinline__ Eight operator[](int stream) const { return Eight::from_bf16(bits[stream]); }

    // first + the sum over j of weight(j) * stream j
    template <typename Weight>
    __device__ __forceinline__ Eight mixed(Eight first, Weight weight) const {
#pragma unroll
        for (int j = 0; j < LT_STREAMS; j++) {
            Eight x = (*this)[j];
#pragma unroll
            for (int i = 0; i < 8; i++)
                first.v[i] = fmaf(weight(j), x.v[i], first.v[i]);
        }
        return first;
    }

    // X', as in lt_mhc_state.
    __device__ __forceinline__ Streams updated(const Eight &y, const lt_mhc_update &update) const {
        Streams next;
#pragma unroll
        for (int k = 0; k < LT_STREAMS; k++)
            next.bits[k] = mixed(y * update.post[k], [&](int j) { return update.carry[j][k]; }).to_bf16();
        return next;
    }
};

__device__ __forceinline__ float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(-x));
}

// ---- For kernels with a block for each row ----

constexpr int kMaxRowThreads = 512;

inline Shape block_for_each_row(int rows, int dim) {
    return {dim3(rows), dim3(LT_MIN(LT_ROUND_UP(dim / 8, 32), kMaxRowThreads))};
}

template <typename Visit>
__device__ __forceinline__ void for_own_columns(int dim, Visit visit) {
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < dim; column += 8 * blockDim.x)
        visit(column);
}

// Replaces each value by its sum over the block. A kernel may call it once for each count.
template <int kCount>
__device__ __forceinline__ void block_sums(float (&value)[kCount]) {
    __shared__ float of_warp[kCount][32];
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kCount; i++)
        if (float sum = warp_sum(value[i]); lane == 0)
            of_warp[i][threadIdx.x / 32] = sum;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; i++)
        value[i] = warp_sum(lane < blockDim.x / 32 ? of_warp[i][lane] : 0);
}

__device__ __forceinline__ Streams load_updated(const lt_mhc_state &state, size_t row, int column) {
    auto streams = static_cast<const bf16 *>(state.streams) + row * LT_STREAMS * state.dim + column;
    auto addends = static_cast<const bf16 *>(state.addends) + row * state.addend_count * state.dim + column;
    Streams x;
#pragma unroll
    for (int k = 0; k < LT_STREAMS; k++)
        x.bits[k] = *reinterpret_cast<const uint4 *>(streams + k * state.dim);
    Eight y{};
    for (int i = 0; i < state.addend_count; i++)
        y += Eight::load(addends + i * state.dim);
    return x.updated(y, state.update ? state.update[row] : plain_update());
}

// Of a state that lags.
__device__ __forceinline__ float lagged_pre(const lt_mhc_state &state, size_t row, int stream) {
    return state.pre ? state.pre[row * LT_STREAMS + stream] : stream == 0;
}

} // namespace lt
