/* The inner loops, in the compiler's portable vector types. On x86-64 each is built twice, for AVX2 with FMA and for
 * the baseline, and the dynamic loader picks one. */
#include "kernels/cpu/loops.h"

#include <math.h>
#include <string.h>

#include "kernels/numbers.h"

/* ThreadSanitizer is not ready yet when the loader makes its choice. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define CLONED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define CLONED
#endif

/* Inlined into each clone, so no vector ever crosses a call. */
#define INLINED static inline __attribute__((always_inline))

enum {
    LANES = 8,
    CACHE_LINE = 64,
    GROUP = 4,    /* stored rows taken together; with */
    INPUTS = 3,   /* this many input rows, their sums fill 12 of AVX2's 16 registers */
    CHUNK = 1024, /* columns of a group that stay in the first-level cache as floats */
};

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(uint32_t))));

INLINED floats load(const float *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINED void store(float *to, floats v) {
    memcpy(to, &v, sizeof v);
}

INLINED floats load_bf16(const uint16_t *from) {
    return (floats)((words){from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]} << 16);
}

/* A code's bits, put in a float's places, give 2^-120 of its value, subnormals included. */
INLINED floats load_fp8(const int8_t *from) {
    words codes = (words){from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
    words nan = (words)((codes & 0x7F) == 0x7F);
    return (floats)((codes << 20 & 0x87F00000) | nan) * 0x1p120F;
}

/* From 1 up, a code's three bits are a float's last two of exponent and its first of mantissa. */
INLINED floats load_e2m1(const uint8_t *from) {
    uint32_t eight;
    memcpy(&eight, from, sizeof eight);
    words codes = eight >> (words){0, 4, 8, 12, 16, 20, 24, 28};
    words size = codes & 7;
    words magnitude = (0x3F000000 + (size << 22 & (words)(size > 1))) & (words)(size > 0);
    return (floats)(magnitude | (codes & 8) << 28);
}

/* Adds the total of each of the four vectors to its place in `out`. */
INLINED void add_totals(const floats v[GROUP], float *out) {
#define ADD_PAIRS(a, b)                                                                                                \
    (__builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +                                                        \
     __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15))
    floats low = ADD_PAIRS(v[0], v[1]);
    floats high = ADD_PAIRS(v[2], v[3]);
    floats halves = ADD_PAIRS(low, high);
#undef ADD_PAIRS
    for (int32_t j = 0; j < GROUP; j++)
        out[j] += halves[j] + halves[j + GROUP];
}

/* A group of stored rows, F32 or BF16. Past the end of a matrix the last row is repeated. */
typedef struct group {
    const void *row[GROUP];
    const void *ahead; /* BF16 only: the processor does not foresee four short streams, so this is prefetched */
} group;

INLINED group group_at(const void *first, size_t row_bytes, int32_t rows_left) {
    group g = {0};
    for (int32_t j = 0; j < GROUP; j++)
        g.row[j] = (const char *)first + LT_MIN(j, rows_left - 1) * row_bytes;
    return g;
}

/* `dtype` and `inputs` are constants wherever this is inlined, so the sums stay in registers. */
INLINED void add_block(group g, lt_dtype dtype, int32_t length, const float *const *x, int32_t inputs, int32_t column,
                       float (*tile)[LT_TILE_OUTPUTS], int32_t output) {
    floats sums[INPUTS][GROUP] = {0};
    for (int64_t k = 0; k < length; k += LANES) {
        if (dtype == LT_BF16)
            __builtin_prefetch((const uint16_t *)g.ahead + GROUP * k);
        for (int32_t j = 0; j < GROUP; j++) {
            floats w = dtype == LT_BF16 ? load_bf16((const uint16_t *)g.row[j] + k) : load((const float *)g.row[j] + k);
            for (int32_t i = 0; i < inputs; i++)
                sums[i][j] += w * load(x[i] + column + k);
        }
    }
    for (int32_t i = 0; i < inputs; i++)
        add_totals(sums[i], &tile[i][output]);
}

INLINED void add_group(group g, lt_dtype dtype, int32_t length, const lt_tile_inputs *x, int32_t column, lt_tile tile,
                       int32_t output) {
    int32_t i = 0;
    for (; i + INPUTS <= x->count; i += INPUTS)
        add_block(g, dtype, length, x->row + i, INPUTS, column, tile + i, output);
    if (x->count - i == 2)
        add_block(g, dtype, length, x->row + i, 2, column, tile + i, output);
    if (x->count - i == 1)
        add_block(g, dtype, length, x->row + i, 1, column, tile + i, output);
}

INLINED void dequant(const void *restrict stored, lt_dtype dtype, float scale, int32_t length, float *restrict out) {
    if (dtype == LT_F32) {
        for (int32_t k = 0; k < length; k += LANES)
            store(out + k, scale * load((const float *)stored + k));
    } else if (dtype == LT_BF16) {
        for (int32_t k = 0; k < length; k += LANES)
            store(out + k, scale * load_bf16((const uint16_t *)stored + k));
    } else {
        for (int32_t k = 0; k < length; k += LANES)
            store(out + k, scale * load_fp8((const int8_t *)stored + k));
    }
}

CLONED void lt_cpu_dequantize(const void *stored, lt_dtype dtype, float scale, int32_t length, float *out) {
    dequant(stored, dtype, scale, length, out);
}

INLINED void dequant_fp4(const lt_matrix *m, int32_t index, int32_t row, int32_t column, int32_t length, float *out) {
    lt_fp4_row stored = lt_cpu_fp4_row(m, index, row);
    float global_scale = m->scales[(size_t)index * lt_scale_rows(m->rows) + row / LT_SCALE_BLOCK];
    for (int32_t k = 0; k < length; k += LT_NVFP4_GROUP) {
        float scale = global_scale * lt_from_fp8(stored.scales[(column + k) / LT_NVFP4_GROUP]);
        store(out + k, scale * load_e2m1(stored.values + (column + k) / 2));
        store(out + k + LANES, scale * load_e2m1(stored.values + (column + k + LANES) / 2));
    }
}

INLINED void dequant_mxfp4(const lt_matrix *m, int32_t index, int32_t row, int32_t column, int32_t length, float *out) {
    lt_fp4_row stored = lt_cpu_fp4_row(m, index, row);
    for (int32_t first = 0; first < length; first += LT_MXFP4_GROUP) {
        uint32_t code = stored.scales[(column + first) / LT_MXFP4_GROUP];
        float scale = code > 0 && code < LT_E8M0_NAN ? lt_bits_float(code << 23) : lt_from_e8m0(code);
        for (int32_t k = first; k < first + LT_MXFP4_GROUP; k += LANES)
            store(out + k, scale * load_e2m1(stored.values + (column + k) / 2));
    }
}

/* Dequantises part of one row of a matrix, and prefetches the next group's. `column` starts a scale block. */
INLINED void dequant_weights(const lt_matrix *m, int32_t index, int32_t row, int32_t column, int32_t length,
                             float *out) {
    if (m->dtype == LT_NVFP4) {
        dequant_fp4(m, index, row, column, length, out);
        return;
    }
    if (m->dtype == LT_MXFP4) {
        dequant_mxfp4(m, index, row, column, length, out);
        return;
    }
    size_t at = ((size_t)index * m->rows + row) * m->cols + column;
    int32_t size = lt_dtype_bytes(m->dtype);
    for (int32_t byte = 0; byte < length * size; byte += CACHE_LINE)
        __builtin_prefetch((const char *)m->data + (at + GROUP * m->cols) * size + byte);
    if (m->dtype == LT_BF16) {
        dequant((const uint16_t *)m->data + at, LT_BF16, 1, length, out);
        return;
    }
    int32_t block = lt_fp8_block(m);
    const float *scales =
        m->scales + ((size_t)index * lt_fp8_scale_rows(m) + row / block) * lt_fp8_scale_stride(m) + column / block;
    for (int32_t k = 0; k < length; k += block)
        dequant((const uint8_t *)m->data + at + k, LT_FP8, *scales++, LT_MIN(length - k, block), out + k);
}

CLONED void lt_cpu_multiply_tile(const lt_matrix *matrix, int32_t index, int32_t first, int32_t count,
                                 const lt_tile_inputs *x, lt_tile tile) {
    _Alignas(
        CACHE_LINE) float wide[GROUP][CHUNK + 2 * LANES]; /* padded, so that the rows fall in different cache sets */
    memset(tile, 0, x->count * sizeof tile[0]);
    for (int32_t j = 0; j < count; j += GROUP) {
        for (int32_t column = 0; column < matrix->cols; column += CHUNK) {
            int32_t length = LT_MIN(matrix->cols - column, CHUNK);
            if (matrix->dtype == LT_BF16 && x->count <= INPUTS) {
                const uint16_t *weights = matrix->data;
                weights += ((size_t)index * matrix->rows + first + j) * matrix->cols + column;
                group g = group_at(weights, matrix->cols * sizeof *weights, count - j);
                g.ahead = weights + GROUP * matrix->cols + (GROUP - 1) * column;
                add_group(g, LT_BF16, length, x, column, tile, j);
            } else {
                for (int32_t r = 0; r < LT_MIN(GROUP, count - j); r++)
                    dequant_weights(matrix, index, first + j + r, column, length, wide[r]);
                add_group(group_at(wide, sizeof wide[0], count - j), LT_F32, length, x, column, tile, j);
            }
        }
    }
}

CLONED void lt_cpu_add_dots(const float *keys, int32_t count, int32_t length, const lt_tile_inputs *x, int32_t column,
                            lt_tile tile) {
    for (int32_t j = 0; j < count; j += GROUP)
        add_group(group_at(keys + j * length, length * sizeof *keys, count - j), LT_F32, length, x, column, tile, j);
}

INLINED void add_weighted(const float *values, int32_t count, int32_t stride, const float *weights, float keep,
                          int32_t vectors, float *out) {
    floats sums[8];
    for (int32_t v = 0; v < vectors; v++)
        sums[v] = keep * load(out + v * LANES);
    for (int32_t j = 0; j < count; j++)
        for (int32_t v = 0; v < vectors; v++)
            sums[v] += weights[j] * load(values + j * stride + v * LANES);
    for (int32_t v = 0; v < vectors; v++)
        store(out + v * LANES, sums[v]);
}

CLONED void lt_cpu_add_weighted(const float *values, int32_t count, int32_t length, const float *weights, float keep,
                                float *out) {
    int32_t k = 0;
    for (; k + 8 * LANES <= length; k += 8 * LANES)
        add_weighted(values + k, count, length, weights, keep, 8, out + k);
    for (; k < length; k += 2 * LANES)
        add_weighted(values + k, count, length, weights, keep, 2, out + k);
}

/* exp(x) for x <= 0, as 2^n * exp(r) with r within ln(2) / 2, where seven terms of the series give float precision.
 * Results under exp(-60) become 0: they add nothing to a softmax, and would breed slow subnormals. */
INLINED floats exp_nonpositive(floats x) {
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    floats shifted = x * (float)M_LOG2E + rounder;
    floats n = shifted - rounder;
    floats r = x - n * 0x1.62e4p-1F - n * 0x1.7f7d1cp-20F; /* ln(2) in two parts, the first exact when multiplied */
    floats series =
        1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
    floats power = (floats)(((words)shifted + 127) << 23);
    return (floats)((words)(series * power) & ~(words)(x < -60.0F));
}

CLONED float lt_cpu_exponentiate(float row[LT_TILE_OUTPUTS], float shift) {
    floats sums = {0};
    for (int32_t k = 0; k < LT_TILE_OUTPUTS; k += LANES) {
        floats e = exp_nonpositive(load(row + k) - shift);
        store(row + k, e);
        sums += e;
    }
    float sum = 0;
    for (int32_t lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    return sum;
}
