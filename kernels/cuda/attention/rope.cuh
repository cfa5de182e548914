// RoPE on the eight values that a lane holds of a vector's `dim` rotated ones.
#pragma once

#include "kernels/cuda/ptx/common.cuh"

namespace lt {

// Where the other halves of half-split pairs lie.
__device__ __forceinline__ int partner_column(int column, int dim) {
    return column < dim / 2 ? column + dim / 2 : column - dim / 2;
}

// `partner` holds the values at partner_column, and is ignored if pairs are interleaved.
__device__ __forceinline__ Eight rotate(const Eight &own, const Eight &partner, int column, int dim, bool interleaved,
                                        const float *angles) {
    Eight out;
    if (interleaved) {
        Eight turn = Eight::load(angles + column);
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            out.v[i] = own.v[i] * turn.v[i] - own.v[i + 1] * turn.v[i + 1];
            out.v[i + 1] = own.v[i] * turn.v[i + 1] + own.v[i + 1] * turn.v[i];
        }
        return out;
    }
    bool first_half = column < dim / 2;
    const float *first = angles + 2 * (first_half ? column : column - dim / 2);
    const Eight turns[2] = {Eight::load(first), Eight::load(first + 8)};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float cosine = turns[i / 4].v[i % 4 * 2], sine = turns[i / 4].v[i % 4 * 2 + 1];
        out.v[i] = own.v[i] * cosine + partner.v[i] * (first_half ? -sine : sine);
    }
    return out;
}

} // namespace lt
