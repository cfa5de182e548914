// Rounding 128 channels of a row to FP8, where sixteen neighbouring lanes hold eight each. The whole warp takes part.
#pragma once

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/mxfp4.cuh"

namespace lt {

constexpr int kLanesPerBlock = LT_SCALE_BLOCK / 8;

struct RoundedEight {
    uint2 bytes;
    float scale;

    __device__ __forceinline__ explicit RoundedEight(Eight value)
        : scale(lt_fp8_scale(warp_max<kLanesPerBlock>(value.largest_magnitude()))) {
        float inverse = __frcp_rn(scale);
        // BF16 values often fall on a tie, so the quotient is corrected to what a true division gives.
#pragma unroll
        for (float &v : value.v)
            v = fmaf(fmaf(-scale, v * inverse, v), inverse, v * inverse);
        bytes = value.to_fp8();
    }

    __device__ __forceinline__ void store(const Fp8Rows &to, int row, int column, bool inside) const {
        uint8_t *start = to.data + (size_t)row * to.cols;
        if (to.mx_order)
            store_in_mx_order(start + column / LT_SCALE_BLOCK * LT_SCALE_BLOCK, inside);
        else if (inside)
            *reinterpret_cast<uint2 *>(start + column) = bytes;
        if (inside && column % LT_SCALE_BLOCK == 0)
            to.scales[column / LT_SCALE_BLOCK * to.scale_stride + row] = scale;
    }

    // Four lanes transpose their bytes, which leaves each with two of the eight columns from all four.
    __device__ __forceinline__ void store_in_mx_order(uint8_t *block, bool inside) const {
        int lane = threadIdx.x % kLanesPerBlock;
        uint32_t other = __shfl_xor_sync(kAllLanes, lane & 2 ? bytes.x : bytes.y, 2);
        uint32_t lower = lane & 2 ? other : bytes.x, upper = lane & 2 ? bytes.y : other;
        uint32_t kept = __byte_perm(lower, upper, lane & 1 ? 0x7632 : 0x5410);
        other = __shfl_xor_sync(kAllLanes, __byte_perm(lower, upper, lane & 1 ? 0x5410 : 0x7632), 1);
        uint32_t even = lane & 1 ? other : kept, odd = lane & 1 ? kept : other;
        for (int i = 0; inside && i < 2; i++)
            *reinterpret_cast<uint32_t *>(block + mx_place(lane / 4 * 32 + lane % 4 * 2 + i)) =
                __byte_perm(even, odd, i ? 0x7351 : 0x6240);
    }
};

} // namespace lt
