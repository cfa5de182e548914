/* GEMMs: dense, batched over heads, and masked grouped. */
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

/* Masked grouped GEMM, on rows that are already sorted by expert:  out[e][i] = W_e x[e][i]  for i < count[e],
 * gated as in lt_linear_params. Later rows are neither read nor written, and an empty expert's weights are not read.
 * To quantise x, lt_op_limits must cover one expert's rows as for `linear`, and in FP8 all of x as rows by hidden_dim.
 */
typedef struct lt_grouped_params {
    int32_t max_rows;
    const int32_t *count; /* [weight.count] */
    lt_matrix weight;
    bool gated;
    const void *x; /* [weight.count][max_rows][weight.cols] */
    void *out;     /* [weight.count][max_rows][weight.rows, or half of it] */
} lt_grouped_params;
