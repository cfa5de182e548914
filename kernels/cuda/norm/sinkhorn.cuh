// Sinkhorn's iterations, which make the doubly stochastic matrix of a hyper-connection (mHC).
#pragma once

#include "kernels/cuda/norm/mhc.cuh"

namespace lt {

// What the rows or the columns of a matrix have been divided by so far. Sinkhorn's iterations change only these, which
// is a shorter chain of instructions than changing the matrix.
struct LineScales {
    float divisor[LT_STREAMS] = {1, 1, 1, 1}, factor[LT_STREAMS] = {1, 1, 1, 1};

    // Divides each line of the scaled matrix by its sum plus eps.
    template <bool kColumns>
    __device__ __forceinline__ void normalise(const float (&c)[LT_STREAMS][LT_STREAMS], const LineScales &across,
                                              float eps) {
#pragma unroll
        for (int line = 0; line < LT_STREAMS; line++) {
            divisor[line] *= eps;
#pragma unroll
            for (int i = 0; i < LT_STREAMS; i++)
                divisor[line] = fmaf(kColumns ? c[i][line] : c[line][i], across.factor[i], divisor[line]);
            factor[line] = reciprocal(divisor[line]);
        }
    }
};

// From the arguments of the sigmoids and of the softmax. One thread is faster at this than several that shuffle.
__device__ __forceinline__ lt_mhc_update sinkhorn(lt_mhc_update u, float eps, int iterations) {
#pragma unroll
    for (int j = 0; j < LT_STREAMS; j++) {
        u.post[j] = 2 * sigmoid(u.post[j]);
        float(&line)[LT_STREAMS] = u.carry[j];
        float largest = fmaxf(fmaxf(line[0], line[1]), fmaxf(line[2], line[3])), sum = 0;
#pragma unroll
        for (float &value : line)
            sum += value = __expf(value - largest);
#pragma unroll
        for (float &value : line)
            value = value * reciprocal(sum) + eps;
    }
    LineScales rows, columns;
    columns.normalise<true>(u.carry, rows, eps);
#pragma unroll 1
    for (int i = 1; i < iterations; i++) {
        rows.normalise<false>(u.carry, columns, eps);
        columns.normalise<true>(u.carry, rows, eps);
    }
#pragma unroll
    for (int i = 0; i < LT_STREAMS * LT_STREAMS; i++)
        u.carry[i / LT_STREAMS][i % LT_STREAMS] *= rows.factor[i / LT_STREAMS] * columns.factor[i % LT_STREAMS];
    return u;
}

// Iterations that an mhc_mix has left to a spare warp of a later kernel, so that nothing waits for them.
struct SinkhornWork {
    lt_mhc_update *updates; // [tokens], or null; they hold the arguments until then
    float eps;
    int iterations;

    // A thread takes every `stride`-th token.
    __device__ __forceinline__ void finish(int first, int stride, int tokens) const {
#pragma unroll 1
        for (int token = first; updates && token < tokens; token += stride)
            updates[token] = sinkhorn(updates[token], eps, iterations);
        __syncwarp();
    }
};

} // namespace lt
