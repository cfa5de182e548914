// An RMSNorm that is split between two GEMVs, so that it needs no kernel of its own. The first one's epilogue adds the
// residual, multiplies by the norm's weights and sums the squares. The second multiplies its results by 1 / rms.
#pragma once

#include "kernels/cuda/ptx/common.cuh"

namespace lt {

struct SplitNorm {
    static constexpr int kMostBlocks = 192;
    // `weighted` is lifted by this, since products with dequantised FP8 lie near the bottom of float's range.
    static constexpr float kLift = 0x1p16f;

    int dim;         // of the first GEMV's first outputs; 0 for no norm
    float *residual; // [tokens][dim], updated in place, or null
    const float *weight;
    float eps;
    void *out; // where the second GEMV leaves the norm's own result
    int64_t out_stride;

    bf16 *weighted; // [tokens][stride]
    int stride;
    float *squares; // [tokens][kMostBlocks]
    int blocks;     // of the first GEMV

    // What products with a token's row of `weighted` must be multiplied by. Half a warp takes a token.
    __device__ __forceinline__ float factor(int token) const {
        float total = 0;
#pragma unroll
        for (int i = 0; i < kMostBlocks / 64; i++) {
            int first = 64 * i + threadIdx.x % 16 * 4;
            float4 four = *reinterpret_cast<const float4 *>(squares + token * kMostBlocks + first);
            total += (first < blocks ? four.x : 0) + (first + 1 < blocks ? four.y : 0) +
                     ((first + 2 < blocks ? four.z : 0) + (first + 3 < blocks ? four.w : 0));
        }
        return rsqrtf(__fdividef(warp_sum<16>(total), dim) + eps) * (1 / kLift);
    }
};

} // namespace lt
