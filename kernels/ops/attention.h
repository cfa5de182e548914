/* Paged causal attention: MLA, GQA and the indexer of sparse attention (DSA). A query at position t sees positions 0
 * to t of its own sequence, all read from the KV cache. */
#pragma once

#include "kernels/ops/batch.h"

/* Normalises the latent, rotates the key, rounds both to the cache's type and stores them; rotates the queries in
 * place. Padding rows store nothing. */
typedef struct lt_mla_store_params {
    lt_batch batch;
    lt_mla_cache cache;
    const void *kv; /* [rows][latent_dim + rope_dim] */
    int64_t kv_stride;
    const float *norm_weight;
    float eps;
    const float *angles;
    bool interleaved; /* pairs are (2i, 2i + 1), or else (i, i + rope_dim / 2) */
    int32_t heads;
    void *q_rope; /* [rows][heads][rope_dim] */
    int64_t q_stride, q_head_stride;
} lt_mla_store_params;

/* What sparse attention sees. A row at a position below top_k sees all of its past, and its list is neither written
 * nor read. A later row sees only the cache rows in its list. */
typedef struct lt_sparse_indices {
    int32_t top_k;      /* 0 for dense attention */
    int32_t *cache_row; /* [rows][top_k] */
} lt_sparse_indices;

/* Schedules a step's split-KV attention over the multiprocessors. One plan serves every layer of the step. Where
 * mla_expanded can run, the plan leaves to it any sequence with more than max_sequence_rows. */
typedef struct lt_mla_plan_params {
    lt_batch batch;
    lt_mla_cache cache; /* any layer's */
    int32_t heads;
    int32_t top_k; /* as in lt_sparse_indices */
} lt_mla_plan_params;

/* Absorbed form: scores are scale * (q_latent . latent + q_rope . rotated key), and the values are the latents.
 * Padding rows of `out` are unspecified. */
typedef struct lt_mla_attention_params {
    lt_batch batch;
    lt_mla_cache cache;
    int32_t heads;
    float scale;
    const void *q_latent;            /* [rows][heads][latent_dim] */
    const void *q_rope;              /* [rows][heads][rope_dim] */
    int64_t q_stride, q_head_stride; /* of q_rope */
    void *out;                       /* [rows][heads][latent_dim] */
    lt_sparse_indices choice;
} lt_mla_attention_params;

/* As lt_mla_plan_params, for the sequences of gqa_attention that have one query token. */
typedef struct lt_gqa_plan_params {
    lt_batch batch;
    lt_gqa_cache cache; /* any layer's */
    int32_t heads;
} lt_gqa_plan_params;

/* Normalises each head of q and k if weights are given, rotates them (half-split, whole head), leaves q in place and
 * stores k and v. Padding rows store nothing. */
typedef struct lt_gqa_store_params {
    lt_batch batch;
    lt_gqa_cache cache;
    int32_t heads;
    void *q;           /* [rows][heads][head_dim] */
    const void *k, *v; /* [rows][kv_heads][head_dim] */
    int64_t stride;    /* between rows, for all three */
    const float *q_norm_weight, *k_norm_weight;
    float eps;
    const float *angles;
} lt_gqa_store_params;

typedef struct lt_gqa_attention_params {
    lt_batch batch;
    lt_gqa_cache cache;
    int32_t heads;
    float scale;
    const void *q;
    int64_t q_stride;
    void *out; /* [rows][heads][head_dim]; padding rows are unspecified */
    /* A copy of batch.sequence in host memory, which lets long sequences take the prefill kernel; NULL in a graph. */
    const lt_sequence *host_sequence;
} lt_gqa_attention_params;

/* ---- The indexer, which makes an lt_sparse_indices. Its operations come after the step's mla_plan. ---- */

typedef struct lt_indexer {
    lt_index_cache cache;
    int32_t heads, top_k;
    void *queries; /* [rows][lt_index_query_bytes]; a head's scale includes its weight */
} lt_indexer;

/* Takes the key through a LayerNorm. Then, for it and for each query: rotates the first rope_dim values, applies the
 * orthonormal Walsh-Hadamard matrix and rounds to the cache's type, in FP8 under lt_fp8_scale raised to a power of two.
 * Weights are divided by sqrt(heads * dim). Padding rows store nothing, and rows below top_k no queries.
 * Either `key` or `query` may be NULL, which leaves those out. */
typedef struct lt_index_store_params {
    lt_batch batch;
    lt_indexer indexer;
    const void *key;   /* [rows][dim] */
    const void *query; /* [rows][heads][dim] */
    int64_t key_stride, query_stride;
    const float *head_weight; /* [rows][heads] */
    const float *norm_weight, *norm_bias;
    float eps;
    const float *angles;
    int32_t rope_dim; /* a multiple of 16 */
    bool interleaved; /* as in lt_mla_store_params */
} lt_index_store_params;

/* The first position that sees more than top_k keys. */
LT_INLINE int32_t lt_first_listed(int32_t top_k, int32_t ratio) {
    return ratio ? ratio * (top_k + 1) - 1 : top_k;
}

/* Scores for a run of the batch's rows, so that a long prefill can go through a buffer of bounded size. */
typedef struct lt_index_window {
    int32_t first_row, rows;
    float *scores;  /* [rows][stride] */
    int32_t stride; /* a multiple of LT_PAGE_TOKENS, enough for the keys of the longest sequence */
    /* 0 for a key per token. In V4 it is 4: a row sees (position + 1) / 4 keys, a page holds 32, and rows that see at
     * most top_k have no scores and no list. Below, "position" then means the number of a key. */
    int32_t ratio;
    /* V4.1, by lt_index_view_at. With `of_blocks` the scores are of blocks of keys, and index_choose lists blocks.
     * Given such a list as `candidates`, only the keys in it have scores. */
    bool of_blocks;
    lt_sparse_indices candidates;
} lt_index_window;

/* scores[row][t] = the sum over heads of weight * max(0, query . key t), for t up to the row's position. Other entries,
 * and all those of rows below top_k, are unspecified. */
typedef struct lt_index_scores_params {
    lt_batch batch;
    lt_indexer indexer;
    lt_index_window window;
} lt_index_scores_params;

/* Lists the top_k positions with the highest scores, exactly, by rising position. Ties go to the lower position, and
 * the two zeros tie. A row with NaN still lists distinct positions. */
typedef struct lt_index_choose_params {
    lt_batch batch;
    lt_index_window window;
    lt_sparse_indices choice;
} lt_index_choose_params;
