/* A model's weights on the device, and the pieces of stored tensors that fill them. */
#pragma once

#include "model/checkpoint/tensors.h"

/* What the shared sublayers read of a layer. Whatever a model lacks is zeroed. */
typedef struct lt_layer_weights {
    float *attention_norm, *ffn_norm;

    lt_matrix qkv; /* every projection of the layer's input: see lt_weights.key_row */
    float *qkv_bias;
    float *q_norm, *k_norm; /* of the two latents, or of each head */
    lt_matrix q_b;          /* with the indexer's queries: see lt_weights.index_query_row */
    lt_matrix absorb_key;   /* per head, the transpose of kv_b_proj's key rows */
    lt_matrix absorb_value; /* per head, its value rows */
    lt_matrix o;
    float *o_bias;

    float *index_norm, *index_norm_bias; /* of the indexer's key */
    lt_matrix index_weights;             /* weights_proj, BF16 [index_n_heads][hidden] */

    lt_matrix router; /* a row for each routed expert */
    int32_t routed_top_k;
    float *router_bias;
    int32_t *expert_table;   /* as in lt_route_params */
    lt_matrix gate_up, down; /* one FFN, or the routed experts and then the shared ones */
    /* The shared experts instead, if their type is not the routed ones'. With lt_routed_slots_travel, always, as one
     * FFN. */
    lt_matrix shared_gate_up, shared_down;

    lt_own own; /* the architecture's */
} lt_layer_weights;

/* A rectangle of a stored tensor and its place on the device: matrix `index` of `to`, from `first_row` on. `to` may be
 * wider, and is an F32 row for a vector. In a quantised matrix a piece starts on a multiple of 128 rows, and between
 * FP8 tensors it starts on a scale block of both or lies within one. */
typedef struct lt_piece {
    size_t tensor; /* its number in the inventory */
    int32_t row, col, rows, cols;
    bool transposed;
    lt_matrix to; /* of a row table: with its E8M0 bytes as `scales` */
    int32_t index, first_row;
} lt_piece;

/* What --check-finite calls the output of the weights at an address. */
typedef struct lt_weight_label {
    const void *data;
    int32_t layer;
    lt_tensor_name name;
} lt_weight_label;

/* RoPE frequencies, which come from the config and not from a tensor. */
typedef struct lt_frequencies {
    lt_rope rope;
    float *to;
} lt_frequencies;

typedef struct lt_weights {
    lt_matrix embedding, lm_head;
    float *final_norm;
    float *rope_frequency;
    lt_layer_weights *layers; /* [layer_count], on the host */
    int32_t layer_count;      /* num_hidden_layers, and then the drafter's */
    bool drafter;             /* whether the drafter is loaded */
    lt_own own, draft;        /* the architecture's and the drafter's */

    /* In `qkv` the queries (or their latent) come first; then, from these rows, the keys (or the KV latent with its
     * rotary key) and the values. They are the same in every layer. */
    int32_t key_row, value_row;
    int32_t index_key_row, index_query_row; /* where the indexer's wk starts in `qkv`, and its wq_b in `q_b` */
    int32_t widest_cols;                    /* of any matrix but the experts' */
    size_t bytes;
    size_t table_bytes; /* of the rank's row tables, which `bytes` includes unless they are on the host */

    /* Listed once the weights have memory. The pieces cover the rank's share and no more, in the inventory's order. */
    lt_piece *pieces;
    lt_weight_label *labels;
    lt_frequencies frequencies[2];
    size_t piece_count, label_count, frequency_count;
} lt_weights;

void lt_weights_free(lt_weights *weights);

static inline int32_t lt_target_rows(const lt_piece *piece) {
    return piece->transposed ? piece->cols : piece->rows;
}

/* The rows that a piece fills, as a matrix of their own. Not for the 4-bit types, whose order only the back end knows.
 */
lt_matrix lt_target_of(const lt_piece *piece);
