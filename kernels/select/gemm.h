/* Chooses the CUDA kernel for a GEMM: which one runs, with what tile and K splits, and how the activations are
 * quantised first. */
#pragma once

#include "kernels/select/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum lt_gemm_layout {
    LT_GEMM_DENSE,  /* `linear`: one matrix, or one per head, each with all m rows */
    LT_GEMM_ROUTER, /* the logits in `route`: one BF16 matrix, F32 results */
    LT_GEMM_ROUTED, /* `experts`: grouped, each expert gathering the tokens that were routed to it */
} lt_gemm_layout;

/* Each is a file in kernels/cuda/gemm/, and has a rule in gemm.c. */
typedef enum lt_gemm_kernel {
    LT_GEMM_ROUTER_GEMV,
    LT_GEMM_SM90_COOPERATIVE,
    LT_GEMM_CUBLASLT,
    LT_GEMM_SM100_CUBLASLT,
    LT_GEMM_DEQUANT,
    LT_GEMM_SM90_W4A8,
    LT_GEMM_SM90_SPLITK,
    LT_GEMM_SM90_PERSISTENT,
    LT_GEMM_SM80_GEMV,
    LT_GEMM_SM80_MMA
} lt_gemm_kernel;

/* out (m x n) = x (m x k) W^T (k x n), for each of `matrices` matrices W. */
typedef struct lt_gemm_shape {
    lt_gemm_layout layout;
    lt_dtype dtype; /* of the weights */
    int32_t m;      /* tokens; in the routed layout, those of the whole batch */
    int32_t n, k;   /* n counts both halves of a gated matrix */
    int32_t matrices;
    int32_t experts, top_k, ep_size; /* as in lt_routing */
    bool gated, bias, out_f32;
    bool fine_scales;  /* FP8 with 32 x 32 scales */
    uint32_t excluded; /* 1 << kernel for each that the caller cannot use, such as cuBLASLt after it has refused */
} lt_gemm_shape;

/* What the activations are rounded to. A kernel that takes BF16 gets the rounded values as BF16. */
typedef enum lt_act_quant {
    LT_ACT_BF16,          /* left as they are */
    LT_ACT_FP8_PER_BLOCK, /* a scale for each token and 128 channels */
    LT_ACT_FP8_PER_TOKEN, /* one power of two for each token */
    LT_ACT_NVFP4          /* under the weights' input scale */
} lt_act_quant;

typedef struct lt_gemm_plan {
    lt_gemm_kernel kernel;
    lt_act_quant act_quant;
    int32_t tile_m, tile_n; /* tokens and weight rows of a block; 0 where cuBLASLt chooses */
    int32_t k_splits;
    int32_t multicast; /* blocks of a cluster that share each TMA load of weights */
    bool spreads;      /* the blocks take so much shared memory that no two share a multiprocessor */
} lt_gemm_plan;

/* Every shape has a plan, since LT_GEMM_SM80_MMA cannot be excluded. */
lt_gemm_plan lt_select_gemm(lt_gpu gpu, lt_gemm_shape shape);

/* One split-K plan for two dense GEMMs of the same input, each of which would take that kernel alone. */
lt_gemm_plan lt_select_gemm_pair(lt_gpu gpu, lt_gemm_shape first, lt_gemm_shape second);

/* The rounding that `--activations` demands before weights of this type, whether or not it saves time. */
lt_act_quant lt_forced_act_quant(lt_gpu gpu, lt_dtype weights);

/* How many tokens one matrix can expect: the average if they are routed, and otherwise m. */
int32_t lt_gemm_tokens_per_matrix(lt_gemm_shape shape);

/* The most tiles of tile_m tokens that all the matrices together can have, whatever the routing. */
int32_t lt_gemm_max_m_tiles(lt_gemm_shape shape, int32_t tile_m);

/* Sizes that are compiled into the kernels, and that their rules respect. */
enum {
    LT_FUSION_MAX_M = 64,    /* of GEMMs that take in their neighbouring operations */
    LT_ROUTER_GEMV_TILE = 8, /* tokens, and experts */
    LT_ROUTER_GEMV_MAX_M = 32,
    LT_ROUTER_GEMV_MAX_K = 8192,
    LT_DEQUANT_MIN_M = 257,
    LT_DEQUANT_SLAB_BYTES = 32 << 20,
    LT_W4A8_MAX_K = 32768,
    LT_SPLITK_TILE_N = 128,
    LT_SPLITK_MAX_HEADS = 16, /* of MLA's absorbed GEMMs */
    LT_SPLITK_MAX_SPLITS = LT_MAX_CLUSTER_BLOCKS,
    LT_SPLITK_MAX_STEPS = 112,              /* of one block; a step is 128 bytes of each weight row */
    LT_PERSISTENT_PARTIAL_BYTES = 32 << 20, /* scratch for the partial sums of the persistent kernel's K splits */
};

/* The split-K kernel's steps along all of K. */
LT_INLINE int32_t lt_splitk_steps(lt_dtype dtype, int32_t k) {
    return LT_CEIL_DIV(k * lt_dtype_bytes(dtype), LT_TILE_ROW_BYTES);
}

#ifdef __cplusplus
}
#endif
