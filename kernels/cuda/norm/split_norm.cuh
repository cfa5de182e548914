// An RMSNorm that is split between two GEMMs, so that it needs no kernel of its own. The first one's epilogue adds the
// residual, multiplies by the norm's weights and sums the squares. The second multiplies its results by 1 / rms.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/select/gemv.h"

namespace lt {

// A sum that the blocks of a kernel leave in parts, one each.
struct alignas(16) PartialSums {
    float of[LT_GEMV_MAX_NORM_TILES];
};

// A lane's share of them, among kLanes neighbours.
template <int kLanes>
struct LaneShare {
    static constexpr int kLoads = LT_GEMV_MAX_NORM_TILES / (4 * kLanes);
    float4 four[kLoads];

    __device__ __forceinline__ explicit LaneShare(const PartialSums &sums, int parts = LT_GEMV_MAX_NORM_TILES) {
#pragma unroll
        for (int i = 0; i < kLoads; i++)
            four[i] = i == 0 || 4 * kLanes * i < parts
                          ? ld_relaxed_v4(sums.of + 4 * (kLanes * i + threadIdx.x % kLanes))
                          : float4{};
    }

    // Of the first `parts`, over all the lanes.
    __device__ __forceinline__ float total(int parts) const {
        float zero = zero_after(four[kLoads - 1].x), sum = 0;
#pragma unroll
        for (int i = 0; i < kLoads; i++) {
            int left = parts - 4 * (kLanes * i + int(threadIdx.x % kLanes));
            sum += (left > 0 ? four[i].x : zero) + (left > 1 ? four[i].y : zero) +
                   ((left > 2 ? four[i].z : zero) + (left > 3 ? four[i].w : zero));
        }
        return warp_sum<kLanes>(sum);
    }
};

struct SplitNorm {
    // `weighted` is lifted by this, since products with dequantised FP8 lie near the bottom of float's range.
    static constexpr float kLift = 0x1p16f;

    int dim;   // of the first GEMM's first outputs; 0 for no norm
    int parts; // of `squares`
    float eps;
    int stride;
    bf16 *weighted;       // [tokens][stride]
    PartialSums *squares; // [tokens]
    float *residual;      // [tokens][dim], updated in place, or null
    const float *weight;
    void *out; // where the second GEMM leaves the norm's own result
    int64_t out_stride;

    // What products with a token's row of `weighted` must be multiplied by. kLanes neighbours take a token.
    template <int kLanes = 16>
    __device__ __forceinline__ float factor(int token) const {
        const LaneShare<kLanes> share(squares[token], kLanes < 16 ? parts : LT_GEMV_MAX_NORM_TILES);
        return rsqrtf(__fdividef(share.total(parts), dim) + eps) * (1 / kLift);
    }
};

} // namespace lt
