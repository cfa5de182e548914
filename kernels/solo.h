/* A whole model's layers for one token, as a single operation. It is a shortcut that a back end may offer: its result
 * is that of the ordinary operations, which are its specification. */
#pragma once

#include "kernels/ops.h"

enum { LT_SOLO_LAYERS = 48 };

/* A layer with latent attention, as model/weights/layout.h describes it. */
typedef struct lt_solo_layer {
    const float *attention_norm, *q_norm, *k_norm, *ffn_norm;
    /* In the order of their use. q_b has no rows without a query latent. The last two are the dense FFN, or the routed
     * experts and then the shared ones. */
    lt_matrix qkv, q_b, absorb_key, absorb_value, o, gate_up, down;
    lt_matrix router; /* no rows in a dense layer */
    const float *router_bias;
    lt_mla_cache cache;
} lt_solo_layer;

typedef struct lt_solo_params {
    lt_batch batch;  /* of one row, after begin_step */
    float *residual; /* [hidden], taken through the layers */
    const float *angles;
    bool interleaved;
    int32_t key_row; /* where the KV latent starts in qkv's result */
    float eps, latent_eps, scale;
    lt_route_params route; /* its rule and its numbers of experts and picks */
    int32_t layer_count;
    lt_solo_layer layers[LT_SOLO_LAYERS];
} lt_solo_params;
