/* When the weight-streaming GEMV (kernels/cuda/gemv/) runs, and how it cuts a matrix into tiles. */
#pragma once

#include "kernels/select/moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sizes that are compiled into the kernel. */
enum {
    LT_GEMV_MAX_M = 8,               /* the N of one mma */
    LT_GEMV_MAX_DENSE_M = 4,         /* of a GEMM that is not batched */
    LT_GEMV_MAX_SLOTS = 128,         /* tokens times experts for each */
    LT_GEMV_MAX_X_BYTES = 128 << 10, /* all activations stay in shared memory */
    LT_GEMV_MAX_TILE_N = 64,
    LT_GEMV_MAX_NORM_TILES = 128, /* that hold the columns of a norm after the GEMV */
    LT_GEMV_MAX_NORM_DIM = LT_GEMV_MAX_NORM_TILES * LT_GEMV_MAX_TILE_N,
    LT_GEMV_TEAM_WARPS = 4, /* that multiply one stage */
};

/* The columns that a warp takes at a time. */
LT_INLINE int32_t lt_gemv_block_k(lt_dtype dtype) {
    return dtype == LT_BF16 ? 64 : LT_SCALE_BLOCK;
}

/* A block of the kernel takes whole rows, so no sums are exchanged between blocks. */
typedef struct lt_gemv_tiling {
    int32_t tile_n;       /* weight rows of a tile; of a gated matrix, those from each half */
    int32_t tiles;        /* of one matrix */
    int32_t warps_n;      /* mma tiles of 16 rows that cover a tile: 1, 2 or 4. A team's other warps divide K. */
    int32_t stage_blocks; /* K blocks that one TMA load fetches */
} lt_gemv_tiling;

/* For a `linear`. */
bool lt_gemv_applies(lt_gpu gpu, lt_gemm_shape shape);

/* Whether top-k and both GEMMs of a MoE layer can run as two GEMVs. */
bool lt_gemv_takes_experts(lt_gpu gpu, lt_moe_shape shape);

/* The tilings that spread a GEMV's two operands most evenly over the card. With LT_GEMM_ROUTED they are the shared and
 * the routed experts, and ungated ones get the same tiles. The first `norm_dim` outputs take
 * at most LT_GEMV_MAX_NORM_TILES. */
void lt_select_gemv_tilings(lt_gpu gpu, const lt_gemm_shape shapes[2], int32_t norm_dim, lt_gemv_tiling tilings[2]);

#ifdef __cplusplus
}
#endif
