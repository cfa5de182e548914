/* DeepSeek-V4.1's Engram: embeddings of the last few tokens, looked up by hash in very large tables and added to the
 * residual streams through a gate. The conventions are those of ops.h. */
#pragma once

#include "kernels/mhc.h"
#include "kernels/v41_cache.h"

enum { LT_ENGRAM_TOKENS = 4, LT_ENGRAM_MAX_COLUMNS = 32, LT_ENGRAM_SCALE_GROUP = 32 };

/* The classes of a row's token and of those before it, latest first. */
typedef struct lt_ngram {
    int32_t classes[LT_ENGRAM_TOKENS];
} lt_ngram;

/* Finds each row's n-gram, and keeps the classes of each sequence's last rows for later steps. Padding rows get zeros.
 */
typedef struct lt_engram_ngrams_params {
    lt_batch batch;
    const int32_t *class_of; /* [vocab] */
    int32_t pad_token;       /* stands for the tokens before position 0 */
    lt_v4_cache history;     /* a ring whose entries begin with a class */
    lt_ngram *out;           /* [rows] */
} lt_engram_ngrams_params;

/* Column i hashes the last 2 + i / heads tokens, into `prime[i]` rows of the table from `first_row[i]` on. */
typedef struct lt_engram_hash {
    int32_t columns, heads;
    uint64_t multiplier[LT_ENGRAM_TOKENS];
    int32_t prime[LT_ENGRAM_MAX_COLUMNS], first_row[LT_ENGRAM_MAX_COLUMNS];
} lt_engram_hash;

LT_INLINE int32_t lt_engram_row(const lt_engram_hash *hash, const lt_ngram *ngram, int32_t column) {
    uint64_t mixed = 0;
    for (int32_t i = 0; i < LT_ENGRAM_TOKENS; i++)
        mixed ^= i < 2 + column / hash->heads ? (uint64_t)ngram->classes[i] * hash->multiplier[i] : 0;
    return hash->first_row[column] + (int32_t)(mixed % (uint64_t)hash->prime[column]);
}

/* A rank's rows of a table. */
typedef struct lt_row_table {
    void *values;    /* [rows][cols] */
    uint8_t *scales; /* in FP8 [rows][cols / LT_ENGRAM_SCALE_GROUP], E8M0 */
    lt_dtype dtype;  /* LT_FP8 or LT_BF16 */
    int32_t first_row, rows;
    int32_t cols;    /* a multiple of LT_ENGRAM_SCALE_GROUP */
    bool is_on_host; /* in pinned host memory, which a GPU reads over the bus */
} lt_row_table;

/* out[row][i] = the table's row for column i, or zeros if another rank has it. A table on the host is read beside the
 * operations that follow, so `ngram` and `out` must be left alone until engram_await. */
typedef struct lt_engram_gather_params {
    int32_t rows;
    const lt_ngram *ngram; /* [rows] */
    lt_engram_hash hash;
    lt_row_table table;
    void *out; /* [rows][hash.columns][table.cols] */
} lt_engram_gather_params;

/* With the projection [k_0 | k_1 | k_2 | k_3 | v] of a row's embeddings, and RMS norms N:
 *     a = (query_weight[j] * N(X'[j])) . (key_weight[j] * N(k_j)) / sqrt(dim)
 *     X[j] = X'[j] + sigmoid(sign(a) * sqrt(max(|a|, 1e-6))) * v
 * X is stored over the streams, which then have no update pending. */
typedef struct lt_engram_gate_params {
    int32_t rows;
    lt_mhc_state state;
    const void *projected;                     /* [parts][rows][5 * dim / parts]: as an all-gather leaves it */
    int32_t parts;                             /* 5 * dim / parts is a multiple of 8 */
    const uint16_t *query_weight, *key_weight; /* BF16 [LT_STREAMS][dim] */
    float eps;
} lt_engram_gate_params;
