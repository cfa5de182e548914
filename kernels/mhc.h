/* DeepSeek-V4's hyper-connections: the residual is four streams, and each sublayer reads a mixture of them and writes
 * to all of them. The conventions are those of ops.h. Streams are act, and all arithmetic is in float32. */
#pragma once

#include "kernels/ops.h"

enum { LT_STREAMS = 4, LT_MHC_NUMBERS = (2 + LT_STREAMS) * LT_STREAMS };

/* How one row's streams take a sublayer's output y:  X'[k] = post[k] * y + the sum over j of carry[j][k] * X[j]. */
typedef struct lt_mhc_update {
    float post[LT_STREAMS];
    float carry[LT_STREAMS][LT_STREAMS];
} lt_mhc_update;

/* Streams that have yet to take the last sublayer's output, which is the sum of a row's addends. X' is rounded to act
 * before anything else is made of it. */
typedef struct lt_mhc_state {
    int32_t dim;
    void *streams;               /* [][LT_STREAMS][dim] */
    const void *addends;         /* [][addend_count][dim] */
    int32_t addend_count;        /* may be 0 */
    const lt_mhc_update *update; /* one for each row; NULL stands for X'[k] = y + X[k] */
    /* V4.1: the streams are collapsed with the `pre` that the mix before computed, not with this one's. */
    bool lags;
    const float *pre; /* [][LT_STREAMS]; NULL stands for (1, 0, 0, 0) */
} lt_mhc_state;

/* A row's numbers are  n = fn . X' / rms(X'),  with the four streams joined, and under the weightless norm's `eps`. */
typedef struct lt_mhc_weights {
    float *fn;    /* [LT_MHC_NUMBERS][LT_STREAMS * dim], or LT_STREAMS rows in the head */
    float *base;  /* one for each row of fn */
    float *scale; /* [3], or [1] in the head */
} lt_mhc_weights;

/* Every stream of a row becomes x[row]. */
typedef struct lt_mhc_start_params {
    int32_t rows, dim;
    const float *x; /* [rows][dim] */
    void *streams;
} lt_mhc_start_params;

/* All the work between two sublayers. Stores X' over the streams, and with the row's numbers n:
 *     pre[j] = sigmoid(scale[0] * n[j] + base[j]) + mhc_eps
 *     post[j] = 2 * sigmoid(scale[1] * n[4 + j] + base[4 + j])
 *     carry[j][k] = the softmax over k of (scale[2] * n[8 + 4j + k] + base[8 + 4j + k]), plus mhc_eps
 * Then the columns of carry (k fixed) are divided by their sums plus mhc_eps, and `iterations` - 1 times more its
 * rows and then its columns. With h = the sum over j of pre[j] * X'[j],  out[row] = norm_weight * h / rms(h). */
typedef struct lt_mhc_mix_params {
    int32_t rows;
    lt_mhc_state state;
    lt_mhc_weights weights;
    const float *norm_weight;
    float eps, mhc_eps;
    int32_t iterations;
    lt_mhc_update *next; /* [rows]; never the same memory as state.update */
    void *out;           /* [rows][dim] */
    float *next_pre;     /* if the state lags: [rows][LT_STREAMS], never the same memory as state.pre */
} lt_mhc_mix_params;

/* Collapses the streams for the output head: `out` as in mhc_mix, from row gather[row] of the state, or from the same
 * row without `gather`. The state is left alone. DSpark also takes h before the norm, and the streams' mean. */
typedef struct lt_mhc_head_params {
    int32_t rows;
    lt_mhc_state state;
    const int32_t *gather;
    lt_mhc_weights weights;
    const float *norm_weight;
    float eps, mhc_eps;
    void *out;       /* [rows][dim], or NULL */
    void *collapsed; /* [rows][dim], or NULL: h */
    int64_t collapsed_stride;
    bool mean;         /* every pre[j] is 1 / LT_STREAMS, and `weights` are not read; nor are they if the state lags */
    int32_t first_row; /* is subtracted from every entry of `gather` */
} lt_mhc_head_params;

/* The drafter's input: the RMS norm of embedding[row], and that of each stream X' in row source[row] of the state.
 * Both are zeros if the source is -1. The state is left alone. */
typedef struct lt_mhc_draft_params {
    int32_t rows;
    lt_mhc_state state;
    const int32_t *source;  /* NULL for the same row */
    const float *embedding; /* [rows][dim] */
    const float *embedding_norm, *hidden_norm;
    float eps;
    void *embedding_out; /* [rows][dim] */
    void *streams_out;   /* [rows][LT_STREAMS][dim] */
} lt_mhc_draft_params;
