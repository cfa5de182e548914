/* The operations of DeepSeek-V4's attention, under the rules of ops.h. Batches have pages of LT_V4_PAGE_TOKENS.
 *
 * A pass calls v4_plan once, after begin_step. Each layer then calls v4_store; at ratio 4, index_scores and
 * index_choose with lt_index_window.ratio set; and v4_attention. Rotations are interleaved. */
#pragma once

#include "kernels/ops.h"
#include "kernels/v4_cache.h"

/* Shares out the attention of all the pass's layers. The back end's limits need heads, and head_dim as value_dim. */
typedef struct lt_v4_plan_params {
    lt_batch batch;
    lt_v4_cache cache; /* any layer's */
    int32_t heads;
    int32_t top_k; /* as in the choice of the layers of ratio 4 */
} lt_v4_plan_params;

/* A compressor of width w. It has 2 w channels at ratio 4: the first w are candidates for the next block's entry and
 * the rest for this block's. Each channel of an entry is the mean of its candidates' values under the softmax of their
 * gate + bias. The entry is normalised, and rotated to the first position of its block. */
typedef struct lt_v4_compressor {
    const float *value, *gate; /* [rows][channels] */
    int64_t stride;            /* of both; a multiple of 4, like their offsets */
    const float *bias;         /* [ratio][channels] */
    const float *norm_weight;  /* [w] */
} lt_v4_compressor;

/* Normalises and rotates each row's key and puts it in the window, runs the compressors, and stores the entries that
 * the rows complete. Padding rows store nothing. In a cache that shares_entries it stores only the window's key,
 * which in FP8 it first rounds to E4M3 in groups of LT_V41_WINDOW_GROUP, the rotated values too.
 *
 * At ratio 4, the indexer's entries and its rotated queries go through the orthonormal Walsh-Hadamard matrix. In an FP8
 * cache they are then rounded to E2M1 in groups of 32 under power-of-two scales, and kept as FP8 values. Head weights
 * are divided by sqrt(heads * dim). Rows that see at most indexer.top_k entries store no queries. */
typedef struct lt_v4_store_params {
    lt_batch batch;
    lt_v4_cache cache;
    const void *key; /* [rows][head_dim]; NULL stores only the indexer's queries, and reads no sequences */
    int64_t key_stride;
    const float *norm_weight;
    float eps;
    const float *angles;    /* this layer's, from rope_angles with a factor of 1 */
    const float *frequency; /* [rope_dim / 2]: what they were made from */
    void *spilled;          /* [rows][lt_v4_key_bytes]: the keys that a long chunk sees and the ring has no room for */
    lt_v4_compressor compressor; /* unless the ratio is 0 */

    /* At ratio 4. With indexer.queries NULL, no queries are made and the last four are not read. */
    lt_v4_compressor index_compressor;
    lt_indexer indexer;      /* its cache is lt_v4_index_cache(cache) */
    const void *index_query; /* [rows][indexer.heads][index_dim] */
    int64_t index_query_stride;
    const float *head_weight; /* [rows][indexer.heads] */
    int64_t head_weight_stride;
} lt_v4_store_params;

/* Normalises each head's query without a weight and rotates it. A row at position t attends to the last `window` keys
 * and to the first (t + 1) / ratio entries or, if those are more than a choice.top_k above 0, to the ones on its list.
 * Keys are also the values. The softmax's sum includes exp(sink), and the result is rotated back by t. Padding rows of
 * `out` are unspecified.
 * Which keys a row sees depends on batch.position alone, and its rotation on `angles` alone. So giving this and v4_plan
 * begin_step's `last_position` as batch.position removes the causal mask, as DSpark's block needs. */
typedef struct lt_v4_attention_params {
    lt_batch batch;
    lt_v4_cache cache;
    int32_t heads;
    float scale, eps;
    const void *q; /* [rows][heads][head_dim], as projected */
    int64_t q_stride;
    const float *sinks;  /* [heads] */
    const float *angles; /* these two as for v4_store */
    const void *spilled;
    lt_sparse_indices choice; /* zeros unless an indexer chooses */
    void *out;                /* [rows][heads][head_dim] */
    bool skips_norm;          /* of the queries, as V4.1 does */
} lt_v4_attention_params;

/* ---- Where keys lie during a step, for the back ends ---- */

/* The ring takes a chunk's last keys. A row that finds no room there puts its key in its place in `spilled`, and a row
 * that does moves the ring's old key to that place. */
LT_INLINE const char *lt_v4_window_key(lt_v4_cache cache, const void *spilled, lt_sequence sequence, int32_t position) {
    int32_t ring = lt_v4_ring_keys(cache), last = sequence.position + sequence.rows - 1;
    if (position > last - ring)
        return lt_v4_ring_key(cache, sequence.slot, position);
    int32_t owner = position >= sequence.position ? position : last - (last - position) % ring;
    return (const char *)spilled + (size_t)(sequence.first_row + owner - sequence.position) * lt_v4_key_bytes(cache);
}

/* What a row attends to: keys of the window, by rising position, and then entries. */
typedef struct lt_v4_view {
    int32_t window_keys, entries;
    bool listed;
} lt_v4_view;

LT_INLINE lt_v4_view lt_v4_view_at(lt_v4_cache cache, int32_t top_k, int32_t position) {
    int32_t visible = cache.ratio ? (position + 1) / cache.ratio : 0;
    bool listed = top_k > 0 && visible > top_k;
    lt_v4_view view = {LT_MIN(position + 1, cache.window), listed ? top_k : visible, listed};
    return view;
}

/* ---- Snapshots ---- */

typedef struct lt_v4_copy {
    int32_t slot;     /* -1 for padding */
    int32_t position; /* the tokens that the snapshot stands for; any number above 0 */
    int32_t snapshot;
    bool restores; /* into the slot; otherwise the slot is saved */
} lt_v4_copy;

/* Saves and restores slots in all layers. The copies run in no order, so none may write what another reads. */
typedef struct lt_v4_snapshots_params {
    int32_t layers, copies;
    const lt_v4_cache *layer; /* [layers], in HOST memory, read during the call */
    const lt_v4_copy *copy;   /* [copies] */
    void *snapshots;          /* [][the sum of the layers' lt_v4_snapshot_bytes] */
} lt_v4_snapshots_params;
