// A vector of up to LT_V4_MAX_DIM values across a warp, eight to a lane in each part. The whole warp calls its
// functions.
#pragma once

#include "kernels/cuda/attention/rope.cuh"
#include "kernels/v4_cache.h"

namespace lt {

struct Vector {
    static constexpr int kParts = LT_V4_MAX_DIM / 256;
    Eight part[kParts];

    __device__ __forceinline__ static int column(int i) { return i * 256 + threadIdx.x % 32 * 8; }

    template <typename T>
    __device__ __forceinline__ static Vector load(const T *from, int dim) {
        Vector x;
#pragma unroll
        for (int i = 0; i < kParts; i++)
            x.part[i] = column(i) < dim ? Eight::load(from + column(i)) : Eight{};
        return x;
    }

    template <typename T>
    __device__ __forceinline__ void store(T *to, int dim) const {
#pragma unroll
        for (int i = 0; i < kParts; i++)
            if (column(i) < dim)
                part[i].store(to + column(i));
    }

    // RMS norm.
    __device__ __forceinline__ void normalise(const Vector &weight, int dim, float eps) {
        float squares = 0;
#pragma unroll
        for (const Eight &eight : part)
            squares += eight.dot(eight);
        float inverse_rms = rsqrtf(warp_sum(squares) / dim + eps);
#pragma unroll
        for (int i = 0; i < kParts; i++)
            part[i] = part[i] * weight.part[i] * inverse_rms;
    }

    // Interleaved RoPE on the last rope_dim values.
    __device__ __forceinline__ void rotate_end(int dim, int rope_dim, const float *angles) {
#pragma unroll
        for (int i = 0; i < kParts; i++)
            if (int rotated = column(i) - (dim - rope_dim); rotated >= 0 && column(i) < dim)
                part[i] = rotate(part[i], {}, rotated, 0, true, angles);
    }
};

// Rounds to E2M1 under a power-of-two scale, with ties to even and without saturation. Adding and taking away a large
// number leaves the one bit of mantissa that E2M1 has, or below the scale, multiples of half of it.
__device__ __forceinline__ Eight round_to_e2m1(Eight x, float scale) {
#pragma unroll
    for (float &v : x.v) {
        float large = __fmul_rn(fmaxf(__uint_as_float(__float_as_uint(v) & 0x7F800000), scale), 0x1.8p22f);
        v = __fsub_rn(__fadd_rn(v, large), large);
    }
    return x;
}

} // namespace lt
