/* The vectorised inner loops. Every length is a multiple of 16. A result for one row is summed in the same order
 * whichever rows come with it. */
#pragma once

#include "kernels/formats.h"

/* A tile holds the dot products of some input rows with some stored rows (of a matrix, or the tokens of a page). */
enum { LT_TILE_INPUTS = 48, LT_TILE_OUTPUTS = LT_PAGE_TOKENS };

typedef float lt_tile[LT_TILE_INPUTS][LT_TILE_OUTPUTS];

typedef struct lt_tile_inputs {
    int32_t count;
    const float *row[LT_TILE_INPUTS];
} lt_tile_inputs;

/* A row of a 4-bit matrix: its values and then its scales, both as in a checkpoint and padded to whole blocks. */
typedef struct lt_fp4_row {
    uint8_t *values, *scales;
} lt_fp4_row;

static inline lt_fp4_row lt_cpu_fp4_row(const lt_matrix *m, int64_t index, int32_t row) {
    size_t cols = LT_ROUND_UP(m->cols, LT_SCALE_BLOCK);
    uint8_t *values = (uint8_t *)m->data + index * lt_matrix_bytes(m->dtype, m->rows, m->cols) +
                      row * (cols / 2 + cols / lt_fp4_group(m->dtype));
    return (lt_fp4_row){values, values + cols / 2};
}

/* out = scale * stored. */
void lt_cpu_dequantize(const void *stored, lt_dtype dtype, float scale, int32_t length, float *out);

/* tile[i][j] = input i . row (first + j) of matrix `index`, for j < count. The rest of tile[i] is unspecified. */
void lt_cpu_multiply_tile(const lt_matrix *matrix, int32_t index, int32_t first, int32_t count, const lt_tile_inputs *x,
                          lt_tile tile);

/* tile[i][j] += (input i, from `column` on) . keys[j], where keys is [count][length]. */
void lt_cpu_add_dots(const float *keys, int32_t count, int32_t length, const lt_tile_inputs *x, int32_t column,
                     lt_tile tile);

/* out = keep * out + the sum of weights[j] * values[j], where values is [count][length]. */
void lt_cpu_add_weighted(const float *values, int32_t count, int32_t length, const float *weights, float keep,
                         float *out);

/* row = exp(row - shift), where no entry is above `shift`. Returns the sum. */
float lt_cpu_exponentiate(float row[LT_TILE_OUTPUTS], float shift);
