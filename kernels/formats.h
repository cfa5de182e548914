/* How weights and KV pages lie in memory. Every back end, on the host and on the device, uses these definitions. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/integer.h"

#ifdef __CUDACC__
#define LT_INLINE static inline __host__ __device__
#else
#define LT_INLINE static inline
#endif

/* Memory outlives an upgrade. Raise the first with any change to the bytes that a checkpoint becomes on the device
 * (here, in the loader or in a back end's own order), and the second with any change to what a KV page holds. */
enum { LT_WEIGHT_LAYOUT_VERSION = 2, LT_KV_LAYOUT_VERSION = 2 };

/* The two 4-bit types are for weights only. */
typedef enum lt_dtype {
    LT_F32,
    LT_BF16,
    LT_FP8 /* E4M3 */,
    LT_NVFP4 /* NVFP4 */,
    LT_MXFP4 /* V4's experts */
} lt_dtype;

LT_INLINE int32_t lt_is_4bit(lt_dtype dtype) {
    return dtype == LT_NVFP4 || dtype == LT_MXFP4;
}

LT_INLINE int32_t lt_dtype_bytes(lt_dtype dtype) {
    return dtype == LT_F32 ? 4 : dtype == LT_BF16 ? 2 : 1;
}

/* The scale of a group of values that is rounded to FP8: stored = E4M3(value / scale). */
LT_INLINE float lt_fp8_scale(float largest_magnitude) {
    return (largest_magnitude < 1e-4F ? 1e-4F : largest_magnitude) / 448.0F;
}

/* ---- Weights ---- */

/* The sides of FP8's scale blocks. In every quantised type, a "block row" is LT_SCALE_BLOCK rows of a matrix. */
enum { LT_SCALE_BLOCK = 128, LT_FINE_SCALE_BLOCK = 32 };

/* `count` row-major matrices, one after the other (heads or experts; otherwise 1). Both pointers are 16-byte aligned.
 * An FP8 weight is data[i][row][col] * scales[i][row / b][col / b], where b is lt_fp8_block.
 * An NVFP4 weight is an E2M1 value, times the E4M3 scale of its 16 columns, times the global scale of its block row,
 * scales[i][row / 128]. `data` holds the first two, lt_matrix_bytes for each matrix, in an order of the back end's
 * choosing: only pack_fp4, quantise and randomise write it.
 * An MXFP4 weight is an E2M1 value times the E8M0 scale of its 32 columns. It is stored like NVFP4, except that
 * scales[i][row / 128] is the back end's own summary of a block row's scales, which pack_fp4 and randomise write.
 * Each half of a gated matrix in a quantised type has whole block rows. */
typedef struct lt_matrix {
    void *data;     /* [count][rows][cols] */
    float *scales;  /* in FP8 [count][lt_fp8_scale_rows][lt_fp8_scale_stride]; NULL for BF16 */
    lt_dtype dtype; /* any but LT_F32 */
    int32_t count, rows;
    int32_t cols;        /* a multiple of 16, and of 32 in MXFP4 and with fine scales */
    float *input_scales; /* [count], in NVFP4 only: the global scale for rounding this matrix's input to NVFP4 */
    float limit;         /* if not 0, SwiGLU gives silu(min(gate, limit)) * clamp(up, -limit, limit) */
    /* In FP8: LT_FINE_SCALE_BLOCK, or else 0 or LT_SCALE_BLOCK. Fine scales are 0 or powers of two from 2^-126 to
     * LT_MAX_FINE_SCALE, so that every weight is exact in BF16. */
    int32_t scale_block;
    /* If not 0: each half of a gated matrix is padding from this row on, a multiple of 32, as are the columns of the
     * down projection that follows. The padding holds zeros, and kernels may skip it. */
    int32_t gated_width;
} lt_matrix;

#define LT_MAX_FINE_SCALE 128.0F

/* The block rows of a matrix. */
LT_INLINE int32_t lt_scale_rows(int32_t rows) {
    return LT_CEIL_DIV(rows, LT_SCALE_BLOCK);
}

/* Of 128 x 128 blocks. cuBLASLt wants each row of scales padded to a multiple of four. */
LT_INLINE int32_t lt_scale_stride(int32_t cols) {
    return LT_ROUND_UP(LT_CEIL_DIV(cols, LT_SCALE_BLOCK), 4);
}

LT_INLINE int32_t lt_has_fine_scales(const lt_matrix *m) {
    return m->dtype == LT_FP8 && m->scale_block == LT_FINE_SCALE_BLOCK;
}

/* These three hold for FP8 with either size of block. */
LT_INLINE int32_t lt_fp8_block(const lt_matrix *m) {
    return lt_has_fine_scales(m) ? LT_FINE_SCALE_BLOCK : LT_SCALE_BLOCK;
}

LT_INLINE int32_t lt_fp8_scale_rows(const lt_matrix *m) {
    return LT_CEIL_DIV(m->rows, lt_fp8_block(m));
}

LT_INLINE int32_t lt_fp8_scale_stride(const lt_matrix *m) {
    return LT_ROUND_UP(LT_CEIL_DIV(m->cols, lt_fp8_block(m)), 4);
}

enum { LT_NVFP4_GROUP = 16, LT_MXFP4_GROUP = 32 };

/* The columns that share a scale byte in a 4-bit type. */
LT_INLINE int32_t lt_fp4_group(lt_dtype dtype) {
    return dtype == LT_MXFP4 ? LT_MXFP4_GROUP : LT_NVFP4_GROUP;
}

/* What one matrix takes of `data`. In the 4-bit types, rows and columns are padded to whole blocks. */
LT_INLINE size_t lt_matrix_bytes(lt_dtype dtype, int32_t rows, int32_t cols) {
    if (!lt_is_4bit(dtype))
        return (size_t)rows * cols * lt_dtype_bytes(dtype);
    size_t values = (size_t)LT_ROUND_UP(rows, LT_SCALE_BLOCK) * LT_ROUND_UP(cols, LT_SCALE_BLOCK);
    return values / 2 + values / lt_fp4_group(dtype);
}

LT_INLINE size_t lt_fp4_bytes(int32_t rows, int32_t cols) {
    return lt_matrix_bytes(LT_NVFP4, rows, cols);
}

/* ---- KV pages. A cache row is page * LT_PAGE_TOKENS + the token's place in its page. ---- */

enum { LT_PAGE_TOKENS = 64, LT_TILE_ROW_BYTES = 128, LT_TILE_BYTES = LT_PAGE_TOKENS * LT_TILE_ROW_BYTES };

/* One layer's latent cache. A page is a plane of latents, a plane of rotated keys and, in FP8, a scale per token.
 * In FP8 the rotated key is BF16 and is divided by the token's scale like the latent, so that one tensor-core
 * accumulator can sum both parts of a score. */
typedef struct lt_mla_cache {
    void *pages;
    lt_dtype dtype;
    int32_t latent_dim, rope_dim; /* multiples of 16 */
} lt_mla_cache;

/* A plane is a run of tiles of 64 tokens by 128 bytes whose 16-byte pieces are swizzled as Hopper's tensor cores read
 * them, so one flat copy brings a page into shared memory ready for use. */
LT_INLINE int32_t lt_plane_offset(int32_t token, int32_t byte) {
    return byte / LT_TILE_ROW_BYTES * LT_TILE_BYTES + token * LT_TILE_ROW_BYTES +
           ((byte % LT_TILE_ROW_BYTES) ^ (token % 8 * 16));
}

LT_INLINE int32_t lt_plane_bytes(int32_t dim, lt_dtype dtype) {
    return LT_CEIL_DIV(dim * lt_dtype_bytes(dtype), LT_TILE_ROW_BYTES) * LT_TILE_BYTES;
}

/* Rotated keys carry outliers that FP8 cannot hold, so an FP8 cache keeps them in BF16. */
LT_INLINE lt_dtype lt_rotated_dtype(lt_dtype cache_dtype) {
    return cache_dtype == LT_FP8 ? LT_BF16 : cache_dtype;
}

LT_INLINE int32_t lt_page_scale_bytes(lt_dtype cache_dtype) {
    return cache_dtype == LT_FP8 ? LT_PAGE_TOKENS * (int32_t)sizeof(float) : 0;
}

LT_INLINE int32_t lt_mla_rope_offset(lt_mla_cache cache) {
    return lt_plane_bytes(cache.latent_dim, cache.dtype);
}

LT_INLINE int32_t lt_mla_scale_offset(lt_mla_cache cache) {
    return lt_mla_rope_offset(cache) + lt_plane_bytes(cache.rope_dim, lt_rotated_dtype(cache.dtype));
}

LT_INLINE int32_t lt_mla_page_bytes(lt_mla_cache cache) {
    return lt_mla_scale_offset(cache) + lt_page_scale_bytes(cache.dtype);
}

/* One layer's cache of indexer keys. A page is a plane of keys and a scale per token: 1, or in FP8 a power of two. */
typedef struct lt_index_cache {
    void *pages;
    lt_dtype dtype;
    int32_t dim; /* a power of two from 16 to 256 */
} lt_index_cache;

LT_INLINE int32_t lt_index_scale_offset(lt_index_cache cache) {
    return lt_plane_bytes(cache.dim, cache.dtype);
}

LT_INLINE int32_t lt_index_page_bytes(lt_index_cache cache) {
    return lt_index_scale_offset(cache) + LT_PAGE_TOKENS * (int32_t)sizeof(float);
}

/* A row's indexer queries lie in pages like the keys, a head in place of each token. */
LT_INLINE size_t lt_index_query_bytes(lt_index_cache cache, int32_t heads) {
    return (size_t)LT_CEIL_DIV(heads, LT_PAGE_TOKENS) * lt_index_page_bytes(cache);
}

/* One layer's grouped-query cache. A page holds, for each KV head in turn: keys [64][head_dim] in lt_rotated_dtype,
 * values [64][head_dim] in dtype and, in FP8, the values' scales [64]. */
typedef struct lt_gqa_cache {
    void *pages;
    lt_dtype dtype;
    int32_t kv_heads;
    int32_t head_dim; /* a multiple of 16, at most 256 */
} lt_gqa_cache;

LT_INLINE int32_t lt_gqa_value_offset(lt_gqa_cache cache) {
    return LT_PAGE_TOKENS * cache.head_dim * lt_dtype_bytes(lt_rotated_dtype(cache.dtype));
}

LT_INLINE int32_t lt_gqa_scale_offset(lt_gqa_cache cache) {
    return lt_gqa_value_offset(cache) + LT_PAGE_TOKENS * cache.head_dim * lt_dtype_bytes(cache.dtype);
}

LT_INLINE int32_t lt_gqa_head_bytes(lt_gqa_cache cache) {
    return lt_gqa_scale_offset(cache) + lt_page_scale_bytes(cache.dtype);
}

LT_INLINE int32_t lt_gqa_page_bytes(lt_gqa_cache cache) {
    return cache.kv_heads * lt_gqa_head_bytes(cache);
}
