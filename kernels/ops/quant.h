/* Making weights on the device: random ones, quantising BF16, and repacking FP4 checkpoints. */
#pragma once

#include "kernels/formats.h"

/* Fills a matrix, and its scales, with seeded values of mean 0 and the given standard deviation. */
typedef struct lt_randomise_params {
    lt_matrix matrix;
    uint64_t seed;
    float deviation;
} lt_randomise_params;

/* Quantises BF16 matrices to block FP8 of the same shape, each block with lt_fp8_scale of its largest magnitude, or to
 * NVFP4 under the global scales that `to` already holds. */
typedef struct lt_quantise_params {
    lt_matrix from, to;
} lt_quantise_params;

/* Repacks NVFP4 or MXFP4 rows from the checkpoint's layout into matrix `index` of `to`, from the start of a block of
 * 128 rows on, and zeroes the rest of the last block that they reach. The caller writes NVFP4's global scales. */
typedef struct lt_pack_fp4_params {
    int32_t rows, cols;
    const uint8_t *values;              /* [rows][cols / 2], the even column in the low nibble */
    const uint8_t *scales;              /* [rows][cols / lt_fp4_group] */
    int64_t value_stride, scale_stride; /* in bytes, multiples of 8 and of 1 */
    lt_matrix to;
    int32_t index, first_block_row;
} lt_pack_fp4_params;
