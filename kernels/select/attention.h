/* Chooses the attention kernel for a shape, and how split-KV attention is tiled over the multiprocessors. */
#pragma once

#include "kernels/select/gpu.h"
#include "kernels/v4_cache.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum lt_attention_variant {
    LT_GQA,
    LT_MLA,
    LT_MQA_FP4_ENTRIES, /* DeepSeek-V4.1: like the next, with entries in FP4 */
    LT_MQA_WINDOWED     /* DeepSeek-V4: one shared key for each token, a sliding window and compressed entries */
} lt_attention_variant;

/* The sizes that the sm90 MLA kernels are compiled for. */
enum { LT_SM90_LATENT_DIM = 512, LT_SM90_ROPE_DIM = 64, LT_SM90_MOST_TILE_ROWS = 64 };

/* The query heads of one KV head that the sm90 GQA decode kernel can take: the N of one mma. */
enum { LT_SM90_MOST_GROUP = 8 };

typedef struct lt_attention_shape {
    lt_attention_variant kind;
    lt_dtype dtype; /* of the cache */
    int32_t heads, kv_heads;
    int32_t value_dim, rope_dim; /* head_dim, or in MLA the latent's width; rope_dim is unused in GQA */
    int32_t top_k;               /* keys that a query sees in sparse attention, or 0 */
    bool may_expand;             /* the caller knows positions on the host, so the call is not part of a graph */

    int32_t batch_rows;    /* query tokens of all sequences */
    int32_t sequence_rows; /* query tokens of the sequence in question, or the most of any */
    int32_t position;      /* of that sequence's first query token; only read with may_expand */
    bool is_short;         /* as in lt_batch */
} lt_attention_shape;

typedef enum lt_attention_kernel {
    LT_ATTENTION_SM80_PAGED,          /* mma.sync; any card and shape */
    LT_ATTENTION_SM80_SPARSE_PREFILL, /* mma.sync; each of many tokens gathers its own FP8 keys */
    LT_ATTENTION_SM80_FP4_ENTRIES,    /* mma.sync; the only one for that variant */
    LT_ATTENTION_SM90_GQA_DECODE,     /* one query token for each sequence */
    LT_ATTENTION_SM90_ABSORBED,       /* all heads share one FP8 key: absorbed MLA, and V4 */
    LT_ATTENTION_SM90_PREFILL         /* FlashAttention over K and V expanded to contiguous BF16 */
} lt_attention_kernel;

/* The grid of a split-KV kernel is `lanes` by `parts` blocks. kernels/cuda/attention/split_kv/plan.cuh has the words.
 */
typedef struct lt_kv_tiling {
    int32_t tile_rows;   /* (token, head) pairs that a block takes at a time */
    int32_t unit_tokens; /* query tokens in a tile */
    int32_t lanes, parts;
} lt_kv_tiling;

typedef struct lt_attention_plan {
    lt_attention_kernel kernel;
    /* Of the two split-KV kernels, GQA_DECODE and ABSORBED. If V4 has several tokens in a tile, ABSORBED takes the rows
     * without a list from SPARSE_PREFILL. */
    lt_kv_tiling tiling;
    bool rounds_queries;   /* to one FP8 term instead of two */
    bool is_small_batch;   /* ABSORBED takes its mma.sync kernel, which has less latency and less throughput */
    int32_t expanded_rows; /* the fewest sequence_rows that take SM90_PREFILL at this position, or INT32_MAX */
} lt_attention_plan;

lt_attention_plan lt_select_attention(lt_gpu gpu, lt_attention_shape shape);

LT_INLINE lt_attention_shape lt_gqa_shape(lt_gqa_cache cache, int32_t heads, lt_batch batch) {
    lt_attention_shape shape = {
        LT_GQA, cache.dtype,   heads, cache.kv_heads, cache.head_dim, 0, 0, false, batch.rows, batch.max_sequence_rows,
        0,      batch.is_short};
    return shape;
}

LT_INLINE lt_attention_shape lt_mla_shape(lt_mla_cache cache, int32_t heads, int32_t top_k, lt_batch batch) {
    lt_attention_shape shape = {LT_MLA,
                                cache.dtype,
                                heads,
                                1,
                                cache.latent_dim,
                                cache.rope_dim,
                                top_k,
                                false,
                                batch.rows,
                                batch.max_sequence_rows,
                                0,
                                batch.is_short};
    return shape;
}

LT_INLINE lt_attention_shape lt_v4_shape(lt_v4_cache cache, int32_t heads, lt_batch batch) {
    lt_mla_cache keys = {NULL, cache.dtype, cache.head_dim, cache.rope_dim};
    lt_attention_shape shape = lt_mla_shape(keys, heads, 0, batch);
    shape.kind = lt_v4_has_fp4_entries(cache) ? LT_MQA_FP4_ENTRIES : LT_MQA_WINDOWED;
    return shape;
}

#ifdef __cplusplus
}
#endif
