/* What one rank holds of a model. */
#pragma once

#include "model/checkpoint/tensors.h"
#include "model/parallel/strategy.h"

typedef struct lt_part {
    int32_t first, count; /* a rank of a small model may have nothing */
} lt_part;

/* With one rank every part is the whole. */
typedef struct lt_shard_spec {
    lt_layout layout;
    int32_t rank;
    bool tables_on_host;    /* whether its parts of the row tables are in host memory instead of among its weights */
    lt_model_config config; /* with the rank's own numbers of heads and of their groups */

    lt_part vocab;
    int32_t vocab_rows; /* of the embedding and the head on the device; the same on every rank */
    lt_part dense_width;
    lt_part expert_width; /* of the routed experts that it holds */
    lt_part shared_width; /* of each shared expert, or of all as one FFN: see lt_routed_slots_travel */
    lt_part kv_heads;     /* in grouped attention, of the whole model's `all_kv_heads` */
    int32_t all_kv_heads;
} lt_shard_spec;

/* Whether heads, dense layers and the vocabulary are divided, so that all ranks work on the same rows. */
static inline bool lt_divides_attention(lt_layout layout) {
    return layout.ranks > 1 && !layout.dp_attention;
}

/* Whether a rank's experts work on other routed slots than those of its own rows. The shared experts then take no part
 * in routing, and are one dense FFN. */
static inline bool lt_routed_slots_travel(lt_layout layout) {
    return layout.expert_parallel || layout.dp_attention;
}

/* Refuses a layout that cannot work for this model, and says which would. */
int lt_layout_check(const lt_model_config *config, lt_layout layout, lt_error *error);

/* Given the first three fields, fills in the rest. The tensors' types must be planned. */
void lt_shard_divide(lt_shard_spec *share, const lt_model_config *config, const lt_tensor *tensors, size_t count);

/* Which of a layer's `routed` experts the rank holds, whole or in part. */
lt_part lt_held_experts(const lt_shard_spec *share, int32_t routed);

/* The rank's rows or columns of a tensor, whichever its `split` names; rows if it names neither. */
lt_part lt_part_of(const lt_shard_spec *share, const lt_tensor *tensor);
