/* Ragged batches over shuffled pages, and what the two kinds of attention test have in common. */
#pragma once

#include "tests/kernels/values.h"

enum { KT_MAX_ROWS = 1024, KT_MAX_SEQUENCES = 256, KT_MAX_CONTEXT = 131072 };

/* `count` sequences of `rows` query tokens that end at `context` tokens, or up to `spread` more. */
typedef struct kt_run_of_sequences {
    int32_t count, rows, context, spread;
} kt_run_of_sequences;

/* What is added to the random scores along a sequence. KT_SINK lifts the first token far above every other. */
typedef enum kt_scores { KT_LEVEL, KT_PEAKED, KT_GROWING, KT_FALLING, KT_FAR_BELOW_ZERO, KT_SINK } kt_scores;

typedef struct kt_batch_shape {
    const char *name;
    kt_run_of_sequences runs[10];
    int32_t padding_rows, padding_sequences;
    kt_scores scores;
    bool junk;           /* the padding, unused cache rows and all of the second sequence must not matter */
    bool is_short;       /* as in lt_batch */
    int32_t page_tokens; /* 0 for LT_PAGE_TOKENS */
} kt_batch_shape;

/* As begin_step leaves it. Page 0 and some others are unused, and a wild entry follows each page table. */
typedef struct kt_batch {
    kt_batch_shape shape;
    lt_batch host;
    int32_t real_rows, real_sequences, page_count, longest;
    int32_t junk_row, junk_rows;
    kt_buffer *sequence, *pages, *token, *position, *cache_row;
} kt_batch;

kt_batch kt_make_batch(const kt_batch_shape *shape);
lt_batch kt_device_batch(const kt_batch *batch);

/* Query-key pairs, at most. */
int64_t kt_batch_pairs(const kt_batch_shape *shape);

const lt_sequence *kt_sequence_of(const kt_batch *batch, int32_t row);
int32_t kt_cache_row(const kt_batch *batch, const lt_sequence *sequence, int32_t position);
bool kt_is_junk_row(const kt_batch *batch, int32_t row);
double kt_score_shift(const kt_batch *batch, const lt_sequence *sequence, int32_t position);

/* Room for every batch here. */
lt_op_limits kt_attention_limits(int32_t heads, int32_t value_dim);

/* An output with `parts` adjacent parts for each row of the batch, without its padding and its junk. */
kt_rows kt_real_rows(const kt_batch *batch, const char *what, const kt_buffer *buffer, int32_t parts, int32_t width);

/* Marks as junk every byte of a cache that is still 0xFF in a run of 16, which no real token leaves. */
void kt_junk_unwritten(kt_buffer *cache);

/* Turns scores into probabilities. */
void kt_softmax(double *scores, int32_t count);

/* An F32 input of [rows][pairs][2] cosines and sines, and the rotation by one of its rows. */
kt_buffer *kt_random_angles(int32_t rows, int32_t pairs);
void kt_rotate(double *values, int32_t dim, bool interleaved, const kt_buffer *angles, int32_t row);

/* For values that pass through a cache of this type. Both sides round, but a near tie may fall either way. */
kt_bound kt_cache_bound(const lt_backend *backend, lt_dtype dtype);

/* The batches that every kind of attention is put through; the list ends with a NULL name. */
extern const kt_batch_shape kt_attention_batches[];
extern const kt_batch_shape kt_store_batches[];
