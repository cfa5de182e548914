// Converts FP8 cache values to BF16 in registers, on any card.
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

} // namespace lt
