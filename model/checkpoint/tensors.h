/* The record of a tensor that a config implies. An architecture declares each one once (model/weights/declare.h); the
 * check of a checkpoint, the loader, synthetic weights and `latent-model` all read this list. */
#pragma once

#include "kernels/formats.h"
#include "model/checkpoint/safetensors.h"
#include "model/config/config.h"

/* What a tensor is, which settles its published type and its synthetic values. The vectors and the
 * exact matrices are F32 on the device. */
typedef enum lt_tensor_kind {
    LT_NORM_VECTOR,  /* BF16, or F32 with lt_model_config.f32_norms */
    LT_BIAS_VECTOR,  /* likewise */
    LT_EXACT_GAIN,   /* an F32 vector that multiplies */
    LT_EXACT_BIAS,   /* an F32 vector that is added */
    LT_EMBEDDING,    /* BF16 */
    LT_PLAIN_MATRIX, /* BF16 */
    LT_LINEAR,       /* BF16, or block FP8, NVFP4 or MXFP4, with further tensors of scales */
    LT_EXACT_MATRIX, /* F32 */
    LT_ID_TABLE,     /* expert numbers: I64, and 32-bit integers on the device */
    LT_ROW_TABLE,    /* embeddings in BF16, or in FP8 with an E8M0 scale for every 32 values of a row; kept as stored */
} lt_tensor_kind;

/* How tensor parallelism divides a tensor among ranks. A vector's entries count as whichever the split names. */
typedef enum lt_split {
    LT_REPLICATE,
    LT_FIRST_RANK, /* zeros on the other ranks, because the ranks' results are summed */
    LT_ROWS_BY_HEAD,
    LT_COLS_BY_HEAD,
    LT_ROWS_BY_KV_HEAD,
    LT_ROWS_BY_VOCAB,
    LT_ROWS_BY_WIDTH, /* of an FFN */
    LT_COLS_BY_WIDTH,
    LT_ROWS_BY_RANK, /* evenly, under data-parallel attention too */
} lt_split;

/* Whether the model needs a tensor. A checkpoint may lack one that it does not need. */
typedef enum lt_use { LT_NEEDED, LT_UNUSED, LT_UNUSED_AND_UNPUBLISHED } lt_use;

enum { LT_NO_LAYER = -1 };
enum { LT_NO_EXPERT = -1, LT_SHARED_EXPERTS = -2 };

typedef struct lt_tensor {
    /* The stored name is: prefix, its number and a dot; group, and a routed expert's number and a dot; name. */
    const char *prefix, *group, *name; /* the first two may be NULL */
    int32_t prefix_number;

    lt_tensor_kind kind;
    lt_split split;
    lt_use use;
    int32_t layer, expert;
    int32_t experts;     /* the routed experts of its layer */
    int32_t rows, cols;  /* a vector has one row */
    int32_t lead;        /* how far back in the inventory the first part of its stacked matrix is; 0 if this is it */
    int32_t cut;         /* if it is cut into several matrices, the bitwise OR of their sizes; otherwise 0 */
    int32_t scale_block; /* the side of a block, if it is published in FP8 */
    lt_dtype format;     /* of a matrix as published; LT_BF16 stands for F16 and F32 too */
    lt_dtype dtype;      /* on the device; set by lt_source_plan */

    /* Set by lt_source_match. The two scalars are NVFP4's, and the second may be absent. */
    const lt_stored *stored, *scales, *global_scale, *input_scale;
    bool reciprocal_scales; /* whether the scalars divide instead of multiplying */
} lt_tensor;

typedef struct lt_inventory {
    lt_tensor *tensors;
    size_t count;
    size_t main_count; /* the tensors after these are the drafter's */
} lt_inventory;

void lt_inventory_free(lt_inventory *inventory);

/* Of the checkpoint as published, scales and drafter included. */
typedef struct lt_totals {
    uint64_t tensors, bytes;
} lt_totals;

lt_totals lt_inventory_totals(const lt_inventory *inventory, const lt_model_config *config);

typedef struct lt_tensor_name {
    char text[128];
} lt_tensor_name;

lt_tensor_name lt_name_of(const lt_tensor *tensor);
/* For a matrix: its name without ".weight", what vLLM calls that module, and its name with ".`part`" for ".weight". */
lt_tensor_name lt_name_of_module(const lt_tensor *tensor);
lt_tensor_name lt_alias_of_module(const lt_tensor *tensor);
lt_tensor_name lt_name_of_part(const lt_tensor *tensor, const char *part);

static inline bool lt_is_vector(const lt_tensor *tensor) {
    return tensor->kind <= LT_EXACT_BIAS;
}

/* Of its FP8 on the device. What is quantised while loading has the usual blocks. */
static inline int32_t lt_device_scale_block(const lt_tensor *tensor) {
    return tensor->format == LT_FP8 ? tensor->scale_block : LT_SCALE_BLOCK;
}

static inline bool lt_splits_columns(const lt_tensor *tensor) {
    return lt_is_vector(tensor) || tensor->split == LT_COLS_BY_HEAD || tensor->split == LT_COLS_BY_WIDTH;
}
