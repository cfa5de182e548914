/* RMSNorm, alone or fused with the residual add. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Fused add and RMSNorm:  h = residual[r] + the sum of r's addends;  out[row] = weight * h / rms(h).
 * Without `gather`, r is the row and h is stored back. With it, r is gather[row] and the residual is left alone. */
typedef struct lt_add_norm_params {
    int32_t rows, dim;
    float *residual;     /* [][dim] */
    const void *addends; /* [][addend_count][dim] */
    int32_t addend_count;
    const int32_t *gather;
    const float *weight;
    float eps;
    void *out; /* [rows][dim] */
    /* A hint that the next operation, or the one after a `route`, is a GEMM of these rows with block FP8 weights. A
     * back end may then quantise them here, with the same results. */
    bool feeds_fp8_gemm;
} lt_add_norm_params;

/* RMSNorm in place:  x = weight * x / rms(x). */
typedef struct lt_norm_params {
    int32_t rows, dim;
    void *x;
    int64_t x_stride;
    const float *weight;
    float eps;
    bool feeds_fp8_gemm; /* as above */
} lt_norm_params;
