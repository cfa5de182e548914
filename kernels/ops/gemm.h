/* GEMMs: dense, and batched over heads. The grouped GEMMs of experts are in moe.h. */
#pragma once

#include <stdbool.h>

#include "kernels/formats.h"

/* A GEMM, batched if weight.count > 1. For each matrix i:  out[row][i] = W_i x[row][i] + bias.
 * `gated` fuses SwiGLU: the matrix holds gate rows and then as many up rows (in FP8, a multiple of 128 each), and
 * gives silu(gate x) * (up x), half as wide, clamped by the matrix's `limit`. */
typedef struct lt_linear_params {
    int32_t rows;
    lt_matrix weight;
    const float *bias; /* [weight.rows] or NULL; only for one ungated matrix */
    bool gated;
    const void *x;
    int64_t x_stride, x_matrix_stride;
    void *out;
    int64_t out_stride, out_matrix_stride;
    bool out_f32; /* F32 instead of act, with any stride; only for one ungated matrix */
} lt_linear_params;
