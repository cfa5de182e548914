// Seeded random numbers for synthetic weights.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/sampling.h"

namespace lt {

__device__ __forceinline__ uint64_t random_bits(uint64_t key, uint64_t index) {
    return lt_mix64(key + (index + 1) * 0x9E3779B97F4A7C15ULL);
}

constexpr float kLargestRandom = 3.46F;

// Bell-shaped, with mean 0, deviation 1 and magnitude below kLargestRandom: each is the sum of four random bytes.
__device__ __forceinline__ Eight random_eight(uint64_t key, uint64_t first_index) {
    constexpr float kMean = 510, kDeviation = 147.8005F;
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        auto bytes = static_cast<uint32_t>(random_bits(key, first_index + i / 2 * 2) >> i % 2 * 32);
        values.v[i] = (static_cast<float>(__dp4a(bytes, 0x01010101U, 0U)) - kMean) * (1 / kDeviation);
    }
    return values;
}

} // namespace lt
