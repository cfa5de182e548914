/* The tensors that a config implies. This one list serves the check of a checkpoint, the loader, the synthetic weights
 * and `latent-model inspect`. */
#pragma once

#include "kernels/formats.h"
#include "model/checkpoint/safetensors.h"
#include "model/config/config.h"

typedef enum lt_role {
    LT_EMBEDDING,
    LT_FINAL_NORM,
    LT_LM_HEAD,

    LT_ATTENTION_NORM,
    LT_Q_PROJ,
    LT_Q_A_PROJ,
    LT_Q_A_NORM,
    LT_Q_B_PROJ,
    LT_KV_A_PROJ,
    LT_KV_A_NORM,
    LT_KV_B_PROJ,
    LT_K_PROJ,
    LT_V_PROJ,
    LT_Q_BIAS,
    LT_K_BIAS,
    LT_V_BIAS,
    LT_Q_NORM,
    LT_K_NORM,
    LT_O_PROJ,
    LT_O_BIAS,

    LT_INDEX_Q_PROJ,
    LT_INDEX_K_PROJ,
    LT_INDEX_K_NORM,
    LT_INDEX_K_BIAS,
    LT_INDEX_WEIGHTS,

    LT_FFN_NORM,
    LT_GATE_PROJ,
    LT_UP_PROJ,
    LT_DOWN_PROJ,
    LT_ROUTER,
    LT_ROUTER_BIAS,

    /* V4 only. A hyper-connection's three tensors keep this order, and so do a compressor's four. */
    LT_ATTENTION_MHC_FN,
    LT_ATTENTION_MHC_BASE,
    LT_ATTENTION_MHC_SCALE,
    LT_FFN_MHC_FN,
    LT_FFN_MHC_BASE,
    LT_FFN_MHC_SCALE,
    LT_HEAD_MHC_FN,
    LT_HEAD_MHC_BASE,
    LT_HEAD_MHC_SCALE,
    LT_COMPRESS_VALUE,
    LT_COMPRESS_GATE,
    LT_COMPRESS_POSITION,
    LT_COMPRESS_NORM,
    LT_INDEX_COMPRESS_VALUE,
    LT_INDEX_COMPRESS_GATE,
    LT_INDEX_COMPRESS_POSITION,
    LT_INDEX_COMPRESS_NORM,
    LT_SINKS,
    LT_O_A_PROJ,
    LT_EXPERT_TABLE,
    LT_DRAFT_EMBEDDING_PROJ,
    LT_DRAFT_HIDDEN_PROJ,

    LT_DRAFT_EMBEDDING,
    LT_DRAFT_EMBEDDING_NORM,
    LT_DRAFT_HIDDEN_NORM,
    LT_DRAFT_PROJ,
    LT_DRAFT_FINAL_NORM,
    LT_DRAFT_HEAD,
} lt_role;

enum { LT_ROLES = LT_DRAFT_HEAD + 1 };

/* What a tensor is, which settles its published type. */
typedef enum lt_tensor_kind {
    LT_NORM_VECTOR,  /* BF16, but F32 in V3.2 */
    LT_BIAS_VECTOR,  /* BF16, but F32 in a router, an indexer or V4 */
    LT_PLAIN_MATRIX, /* BF16 */
    LT_LINEAR,       /* BF16, or block FP8, NVFP4 or MXFP4, with further tensors of scales */
    LT_EXACT_MATRIX, /* F32 */
    LT_ID_TABLE,     /* I64; 32-bit integers on the device, which take the place of F32 values */
} lt_tensor_kind;

/* How tensor parallelism divides a tensor among ranks. A vector's entries count as columns. */
typedef enum lt_split { LT_REPLICATE, LT_SPLIT_ROWS, LT_SPLIT_COLS } lt_split;

enum { LT_NO_LAYER = -1 };
enum { LT_NO_EXPERT = -1, LT_SHARED_EXPERTS = -2 };

typedef struct lt_tensor {
    lt_role role;
    lt_tensor_kind kind;
    lt_split split;
    int32_t layer, expert;
    bool v4_name;       /* whether it is named as V4 names its tensors */
    int32_t draft;      /* 1 in the first MTP layer, and so on; 0 in the main model */
    int32_t rows, cols; /* a vector has one row */
    int32_t lead;       /* how far back in the inventory the first part of its stacked matrix is; 0 if this is it */
    lt_dtype format;    /* of a matrix as published; LT_BF16 stands for F16 and F32 too */
    lt_dtype dtype;     /* on the device; set by lt_source_plan */

    /* Set by lt_source_match. The two scalars are NVFP4's, and the second may be absent. */
    const lt_stored *stored, *scales, *global_scale, *input_scale;
    bool reciprocal_scales; /* whether the scalars divide instead of multiplying */
    int32_t id_limit;       /* a table's entries are below this */
} lt_tensor;

typedef struct lt_inventory {
    lt_tensor *tensors;
    size_t count;
    size_t main_count; /* the tensors after these belong to the multi-token prediction (MTP) layers */
} lt_inventory;

int lt_inventory_make(const lt_model_config *config, lt_inventory *inventory, lt_error *error);
void lt_inventory_free(lt_inventory *inventory);

/* Of the checkpoint as published, scales and MTP layers included. */
typedef struct lt_totals {
    uint64_t tensors, bytes;
} lt_totals;

lt_totals lt_inventory_totals(const lt_inventory *inventory, const lt_model_config *config);

typedef struct lt_tensor_name {
    char text[128];
} lt_tensor_name;

lt_tensor_name lt_name_of(const lt_tensor *tensor);
/* For a matrix: its name without ".weight", and with ".`part`" in its place. */
lt_tensor_name lt_name_of_module(const lt_tensor *tensor);
lt_tensor_name lt_alias_of_module(const lt_tensor *tensor);
lt_tensor_name lt_name_of_part(const lt_tensor *tensor, const char *part);

/* The part that holds block FP8's or MXFP4's scales. */
static inline const char *lt_block_scale_part(const lt_tensor *tensor) {
    return tensor->v4_name ? "scale" : "weight_scale_inv";
}

static inline bool lt_is_vector(const lt_tensor *tensor) {
    return tensor->kind == LT_NORM_VECTOR || tensor->kind == LT_BIAS_VECTOR;
}
