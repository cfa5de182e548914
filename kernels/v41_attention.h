/* What DeepSeek-V4.1's attention adds to v4_attention.h, whose operations it uses for the window and the softmax.
 *
 * A layer that is a KV source calls v41_compress, multiplies the latents by the indexer's wk, and calls v41_index_keys.
 * An index source calls v41_index_queries, and then v41_index_scores and index_choose for each window of rows. All come
 * after the pass's v4_plan. Rotations are interleaved, and turn a vector's last rope_dim values. */
#pragma once

#include "kernels/v41_cache.h"
#include "kernels/v4_attention.h"

/* Stores the entries that the rows complete. At ratio 1 an entry's latent is the RMS norm of the row's values. At ratio
 * 2 it is that of the mean of two tokens' values, under the softmax of their gates in each channel. The entry is the
 * latent rotated to its first token's position. Padding rows store nothing. */
typedef struct lt_v41_compress_params {
    lt_batch batch;
    lt_v4_cache cache;
    lt_v4_cache pairs;         /* at ratio 2: a ring of each even position's values and then its gates */
    const float *value, *gate; /* [rows][head_dim]; no gates at ratio 1 */
    int64_t stride;            /* of both; a multiple of 4, like their offsets */
    const float *norm_weight;
    float eps;
    const float *frequency; /* [rope_dim / 2] */
    void *latent;           /* [rows][head_dim]; zeros in a row that completes no entry */
} lt_v41_compress_params;

/* Normalises, rotates and stores the indexer's key of each entry that the rows complete. */
typedef struct lt_v41_index_keys_params {
    lt_batch batch;
    lt_v4_cache cache;
    const void *key; /* [rows][LT_V41_INDEX_DIM] */
    const float *norm_weight;
    float eps;
    const float *frequency;
} lt_v41_index_keys_params;

typedef struct lt_v41_indexer {
    lt_v4_cache cache;
    int32_t heads, top_k;
    void *query; /* [rows][heads][LT_V41_INDEX_DIM] */
    int64_t query_stride;
    const float *head_weight; /* [rows][heads] */
} lt_v41_indexer;

/* Rotates the queries in place and, in an FP8 cache, rounds them to FP4 like the keys. It may leave out rows that see
 * at most top_k entries. */
typedef struct lt_v41_index_queries_params {
    lt_batch batch;
    lt_v41_indexer indexer;
    const float *angles;
} lt_v41_index_queries_params;

/* scores[row][i] = the sum over heads of weight * max(0, query . key i) / sqrt(heads * dim), for the keys of
 * lt_index_view_at. Other entries, and all those of rows that see at most top_k keys, are unspecified. */
typedef struct lt_v41_index_scores_params {
    lt_batch batch;
    lt_v41_indexer indexer;
    lt_index_window window;
    /* [window.rows][window.stride / LT_V41_BLOCK_KEYS] or NULL: each block's highest score, or infinity for the newest.
     */
    float *block_scores;
} lt_v41_index_scores_params;
