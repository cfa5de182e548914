/* How DeepSeek-V4.1's compressed entries and indexer keys lie in an lt_v4_cache that `shares_entries`.
 *
 * In F32 and BF16 both are plain values. An FP8 cache stores them in FP4, as the model was trained: an entry has an
 * E4M3 scale for every 16 values, and an indexer key an E8M0 scale for every 32. Pages have no other structure, so
 * entry number n is the n-th of its array. */
#pragma once

#include "kernels/v4_cache.h"

enum {
    LT_V41_INDEX_DIM = 128,
    LT_V41_MAX_INDEX_HEADS = 32,
    LT_V41_WINDOW_GROUP = 32, /* values of a window's key that share a power-of-two scale when they are rounded */
};

/* Eight FP4 values make a 32-bit word, with the odd ones in its upper half, so that one mask selects a BF16 pair. */
LT_INLINE uint32_t lt_v41_code_shift(int32_t value) {
    return (uint32_t)(value % 8 / 2 * 4 + value % 2 * 16);
}

/* Before it is rounded to E4M3. */
LT_INLINE float lt_v41_entry_scale(float largest_magnitude) {
    return LT_MIN(LT_MAX(largest_magnitude / 6, 0x1p-9F), 448.0F);
}

/* Before it is raised to a power of two. The bounds, far beyond any normalised key, let a GPU dequantise in BF16. */
LT_INLINE float lt_v41_index_scale(float largest_magnitude) {
    return LT_MIN(LT_MAX(largest_magnitude / 6, 0x1p-100F), 0x1p17F);
}

LT_INLINE size_t lt_v41_index_block_bytes(lt_dtype dtype) {
    int32_t key_bytes = dtype == LT_FP8 ? LT_V41_INDEX_DIM / 2 + LT_V41_INDEX_DIM / LT_V4_FP4_GROUP
                                        : LT_V41_INDEX_DIM * lt_dtype_bytes(dtype);
    return (size_t)LT_V41_BLOCK_KEYS * key_bytes;
}

/* In FP4 a block is its keys' values, and then their scales. */
LT_INLINE int32_t lt_v41_index_value_offset(lt_dtype dtype, int32_t key) {
    return key % LT_V41_BLOCK_KEYS *
           (dtype == LT_FP8 ? LT_V41_INDEX_DIM / 2 : LT_V41_INDEX_DIM * lt_dtype_bytes(dtype));
}

LT_INLINE int32_t lt_v41_index_scale_offset(int32_t key) {
    return LT_V41_BLOCK_KEYS * LT_V41_INDEX_DIM / 2 + key % LT_V41_BLOCK_KEYS * (LT_V41_INDEX_DIM / LT_V4_FP4_GROUP);
}

LT_INLINE char *lt_v41_index_block(lt_v4_cache cache, int32_t block) {
    return cache.index_keys + (size_t)block * lt_v41_index_block_bytes(cache.dtype);
}

/* A slot's ring buffer of `bytes` (a multiple of 16) for each position, described as a window so that snapshots keep
 * its last `kept` positions. lt_v4_ring_key addresses it. */
LT_INLINE lt_v4_cache lt_v41_ring(int32_t bytes, int32_t kept, char *slots) {
    lt_v4_cache ring = {LT_F32, bytes / 4, 0, kept, 0, 0, NULL, NULL, NULL, false};
    ring.slots = slots;
    return ring;
}
