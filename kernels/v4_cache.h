/* How one layer of DeepSeek-V4's cache lies in memory.
 *
 * Pages hold only the compressed entries and their indexer keys. Each slot has two rings, indexed by position: the
 * window's keys, and the compressors' state after each of the latest tokens. So nothing needs undoing after rejected
 * drafts, and nothing needs clearing for a new sequence. */
#pragma once

#include "kernels/ops/attention.h"

enum {
    LT_V4_PAGE_TOKENS = 128,
    LT_V4_MAX_DIM = 512,
    LT_V4_FP4_GROUP = 32,
    LT_V41_ENTRY_GROUP = 16, /* FP4 values of an entry that share a scale */
    LT_V41_BLOCK_KEYS = 8,   /* indexer keys in a candidate block */
    LT_V4_INDEXED_RATIO = 4, /* such layers have an indexer, and their blocks overlap */
    /* A slot can go on from position p, or be saved there, for as long as it has stored no position beyond
     * p + LT_V4_SLACK - 2. */
    LT_V4_SLACK = 12,
    LT_V4_RING_STATES = LT_V4_SLACK + 1,
    /* A snapshot at p lets a sequence go on from p, or from p - 1 if the drafter needs that token's final state. */
    LT_V4_SNAPSHOT_STATES = 2
};

typedef struct lt_v4_cache {
    lt_dtype dtype;
    int32_t head_dim, rope_dim; /* multiples of 16, at most LT_V4_MAX_DIM; the last rope_dim values are rotated */
    int32_t window;
    int32_t ratio;     /* tokens for each entry: 0 (none), 4 or 128; in V4.1 0, 1 or 2 */
    int32_t index_dim; /* a power of two from 32 to 256, at least rope_dim; read only at ratio 4 */
    /* Set by lt_v4_place. The entry that the token in a cache row completes is number cache_row / ratio. */
    char *entries, *index_keys, *slots;
    /* V4.1: several layers read one layer's entries, which v41_cache.h describes, and slots have only the window. */
    bool shares_entries;
} lt_v4_cache;

/* ---- A key, be it the window's or an entry. In F32 and BF16 it is head_dim plain values. In FP8 it is the unrotated
 * values in E4M3, the rotated ones in BF16, and a scale that multiplies both. ---- */

/* The model gives every 64 values a power-of-two scale. E4M3 being a floating-point type, the largest of those scales
 * gives the same values, except for any that are 2^14 times smaller than the key's largest. It also keeps the rotated
 * values within the range of F16. */
LT_INLINE float lt_v4_unrounded_scale(float largest_plain, float largest_rotated) {
    return lt_fp8_scale(LT_MAX(largest_plain, largest_rotated / 64));
}

LT_INLINE int32_t lt_v4_plain_dim(lt_v4_cache cache) {
    return cache.head_dim - cache.rope_dim;
}

LT_INLINE int32_t lt_v4_scale_offset(lt_v4_cache cache) {
    return lt_v4_plain_dim(cache) + 2 * cache.rope_dim;
}

LT_INLINE int32_t lt_v4_key_bytes(lt_v4_cache cache) {
    return cache.dtype == LT_FP8 ? lt_v4_scale_offset(cache) + 16 : cache.head_dim * lt_dtype_bytes(cache.dtype);
}

/* ---- Pages ---- */

LT_INLINE bool lt_v4_has_fp4_entries(lt_v4_cache cache) {
    return cache.shares_entries && cache.dtype == LT_FP8 && cache.ratio > 0;
}

/* An FP4 entry is its values and then their scales. */
LT_INLINE int32_t lt_v4_entry_bytes(lt_v4_cache cache) {
    return lt_v4_has_fp4_entries(cache) ? LT_ROUND_UP(cache.head_dim / 2 + cache.head_dim / LT_V41_ENTRY_GROUP, 16)
                                        : lt_v4_key_bytes(cache);
}

LT_INLINE char *lt_v4_entry(lt_v4_cache cache, size_t number) {
    return cache.entries + number * lt_v4_entry_bytes(cache);
}

/* Indexer keys lie as V3.2's do, so two of V4's pages share each tile of 64. */
LT_INLINE lt_index_cache lt_v4_index_cache(lt_v4_cache cache) {
    lt_index_cache keys = {cache.index_keys, cache.dtype, cache.index_dim};
    return keys;
}

LT_INLINE size_t lt_v4_page_entry_bytes(lt_v4_cache cache) {
    return cache.ratio ? (size_t)LT_V4_PAGE_TOKENS / cache.ratio * lt_v4_entry_bytes(cache) : 0;
}

LT_INLINE size_t lt_v4_page_index_bytes(lt_v4_cache cache) {
    return cache.ratio == LT_V4_INDEXED_RATIO ? (size_t)lt_index_page_bytes(lt_v4_index_cache(cache)) / 2 : 0;
}

LT_INLINE size_t lt_v4_page_bytes(lt_v4_cache cache) {
    return lt_v4_page_entry_bytes(cache) + lt_v4_page_index_bytes(cache);
}

/* ---- Slots ---- */

/* One channel of an open entry. The softmax runs on from token to token, so the tokens themselves need not be kept. */
typedef struct lt_v4_mean {
    float value, log_weight;
} lt_v4_mean;

/* A state has a mean for each of the compressor's channels and then, at ratio 4, for each of the indexer's. */
LT_INLINE int32_t lt_v4_state_bytes(lt_v4_cache cache) {
    int32_t channels = cache.ratio == LT_V4_INDEXED_RATIO ? 2 * (cache.head_dim + cache.index_dim) : cache.head_dim;
    return cache.ratio && !cache.shares_entries ? channels * (int32_t)sizeof(lt_v4_mean) : 0;
}

LT_INLINE int32_t lt_v4_ring_keys(lt_v4_cache cache) {
    return cache.window + LT_V4_SLACK;
}

LT_INLINE size_t lt_v4_slot_bytes(lt_v4_cache cache) {
    return (size_t)lt_v4_ring_keys(cache) * lt_v4_key_bytes(cache) +
           (size_t)LT_V4_RING_STATES * lt_v4_state_bytes(cache);
}

LT_INLINE char *lt_v4_ring_key(lt_v4_cache cache, int32_t slot, int32_t position) {
    return cache.slots + slot * lt_v4_slot_bytes(cache) +
           (size_t)(position % lt_v4_ring_keys(cache)) * lt_v4_key_bytes(cache);
}

/* The state after the token at a position. */
LT_INLINE char *lt_v4_ring_state(lt_v4_cache cache, int32_t slot, int32_t position) {
    return cache.slots + (slot + 1) * lt_v4_slot_bytes(cache) -
           (size_t)(LT_V4_RING_STATES - position % LT_V4_RING_STATES) * lt_v4_state_bytes(cache);
}

/* This layer's part of a snapshot: the window's keys and then the states, both by rising position. */
LT_INLINE size_t lt_v4_snapshot_bytes(lt_v4_cache cache) {
    return (size_t)cache.window * lt_v4_key_bytes(cache) + (size_t)LT_V4_SNAPSHOT_STATES * lt_v4_state_bytes(cache);
}

/* ---- The whole layer. Its bytes are those of its pages, rounded up to an even number, and of its slots. ---- */

LT_INLINE size_t lt_v4_layer_bytes(lt_v4_cache cache, int32_t pages, int32_t slots) {
    return LT_ROUND_UP(pages, 2) * lt_v4_page_bytes(cache) + slots * lt_v4_slot_bytes(cache);
}

/* `memory` is 16-byte aligned, and so is its end. The slots come last. */
LT_INLINE lt_v4_cache lt_v4_place(lt_v4_cache cache, char *memory, int32_t pages) {
    cache.index_keys = memory;
    cache.entries = memory + LT_ROUND_UP(pages, 2) * lt_v4_page_index_bytes(cache);
    cache.slots = memory + lt_v4_layer_bytes(cache, pages, 0);
    return cache;
}

/* ---- What the indexer sees, under lt_index_window's ratio ---- */

LT_INLINE int32_t lt_keys_seen(int32_t position, int32_t ratio) {
    return ratio ? (position + 1) / ratio : position + 1;
}

LT_INLINE int32_t lt_page_keys(int32_t ratio) {
    return ratio ? LT_V4_PAGE_TOKENS / ratio : LT_PAGE_TOKENS;
}

/* What a row's scores stand for: score i is of number pages[i / page_keys] * page_keys + i % page_keys, where `pages`
 * is the sequence's page table or, if `listed`, the row's list of candidate blocks. */
typedef struct lt_index_view {
    int32_t count, page_keys;
    bool listed;
} lt_index_view;

LT_INLINE lt_index_view lt_index_view_at(const lt_index_window *window, int32_t position) {
    lt_index_view view = {lt_keys_seen(position, window->ratio), lt_page_keys(window->ratio), false};
    int32_t blocks = LT_CEIL_DIV(view.count, LT_V41_BLOCK_KEYS), kept = window->candidates.top_k;
    if (window->of_blocks) {
        view.count = blocks;
        view.page_keys /= LT_V41_BLOCK_KEYS;
    } else if (kept > 0 && blocks > kept) { /* the list ends with the newest block, which may be incomplete */
        view.count -= (blocks - kept) * LT_V41_BLOCK_KEYS;
        view.page_keys = LT_V41_BLOCK_KEYS;
        view.listed = true;
    }
    return view;
}
