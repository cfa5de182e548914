/* Chooses how the experts of an MoE layer run on a GPU: in one fused kernel, or as two grouped GEMMs. */
#pragma once

#include "kernels/select/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `count` experts, each a gate_up matrix of 2 * width x hidden and a down matrix of hidden x width. */
typedef struct lt_expert_set {
    lt_dtype dtype;
    int32_t count, width;
    int32_t unpadded_width; /* lt_matrix.gated_width */
    bool fine_scales;
} lt_expert_set;

typedef struct lt_moe_shape {
    int32_t tokens, hidden;
    int32_t experts, top_k, ep_size; /* as in lt_routing */
    lt_expert_set routed;            /* with the shared experts, if those have the same type and width */
    lt_expert_set shared;            /* otherwise they are here; the count is 0 if not */
} lt_moe_shape;

typedef enum lt_moe_path {
    LT_MOE_SM90_FUSED,   /* moe/sm90_fused_experts.cu runs every expert's gate_up, SwiGLU and down */
    LT_MOE_GROUPED_GEMM, /* a grouped GEMM for gate_up and SwiGLU, and one for down */
    LT_MOE_SPLIT_SHARED  /* the routed set runs under a plan of its own, and each shared expert as two dense GEMMs */
} lt_moe_path;

/* How the fused kernel's consumer warps share a tile: tile_n / 16 of them along N, times k_splits along K. Each takes
 * `depth` blocks of 128 columns from a stage. */
typedef struct lt_fused_tile {
    int32_t tile_n, k_splits, depth;
} lt_fused_tile;

typedef struct lt_moe_plan {
    lt_moe_path path;
    lt_gemm_plan gate_up, down; /* of LT_MOE_GROUPED_GEMM; both quantise their activations in the same way */
    struct {
        int32_t tile_m; /* LT_FUSED_NARROW_M or LT_FUSED_WIDE_M */
        lt_fused_tile gate_up, down, shared_gate_up, shared_down;
        int32_t bytes_in_flight; /* the most weights that a block's stages hold */
    } fused;
} lt_moe_plan;

lt_moe_plan lt_select_moe(lt_gpu gpu, lt_moe_shape shape);

/* Sizes that are compiled into the fused kernel. */
enum {
    LT_FUSED_NARROW_M = 16,
    LT_FUSED_WIDE_M = 32,
    LT_FUSED_MAX_M_TILES = 768,
    LT_FUSED_MAX_SPLITS = 8,
    LT_FUSED_CONSUMER_WARPS = 16,
};

#ifdef __cplusplus
}
#endif
