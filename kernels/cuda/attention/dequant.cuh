// Converts FP8 cache values to BF16 or F16 in registers, on any card, and multiplies F16.
#pragma once

#include "kernels/cuda/ptx/common.cuh"

namespace lt {

// Bytes kLow and kHigh of a word as a pair of BF16, exactly: the bits move into place and a multiplication corrects the
// exponent. E4M3's NaN becomes 480.
template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t e4m3_to_bf16(uint32_t four) {
    uint32_t spread = kLow == 1 && kHigh == 3 ? four : __byte_perm(four, 0, kHigh << 12 | kLow << 4 | 0x0404);
    uint32_t bits = (spread & 0x80008000U) | (spread & 0x7F007F00U) >> 4;
    constexpr uint32_t kTwoToThe120 = 0x7B807B80U, kMinusZero = 0x80008000U;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(bits) : "r"(kTwoToThe120), "r"(kMinusZero));
    return bits;
}

__device__ __forceinline__ uint32_t e4m3_to_f16(uint16_t pair) {
#if __CUDA_ARCH__ >= 890
    __half2 values = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
#else // in F16's places the bits give 2^-8 of the values, subnormals included
    uint32_t high = __byte_perm(pair, 0, 0x1404), bits = (high & 0x80008000) | (high & 0x7F007F00) >> 1;
    __half2 values = __hmul2(reinterpret_cast<__half2 &>(bits), __float2half2_rn(256));
#endif
    return reinterpret_cast<uint32_t &>(values);
}

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ __forceinline__ void mma_f16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

} // namespace lt
