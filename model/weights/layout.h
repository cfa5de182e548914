/* How a model's weights lie on the device, and where each stored tensor goes. */
#pragma once

#include "kernels/mhc.h"
#include "model/checkpoint/source.h"

/* One of V4's compressors. Its two projections lie in its layer's `compress`. */
typedef struct lt_compressor_weights {
    int32_t value_row, gate_row;
    float *position_bias; /* ape: [ratio][lt_compressor_channels] */
    float *norm;
} lt_compressor_weights;

/* Whatever a model lacks is zeroed. */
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

    lt_matrix router;
    float *router_bias;
    lt_matrix gate_up, down; /* one FFN, or the routed experts and then the shared ones */
    /* The shared experts instead, if their type is not the routed ones'. With lt_routed_slots_travel, always, as one
     * FFN. */
    lt_matrix shared_gate_up, shared_down;

    /* V4 only. Its wq_a and wkv are in `qkv`, both wq_b in `q_b`, and wo_b is `o`. */
    lt_mhc_weights attention_mhc, ffn_mhc;
    lt_matrix compress; /* BF16: the compressors' projections, and from index_weight_row on weights_proj */
    lt_compressor_weights compressor, index_compressor;
    int32_t index_weight_row;
    float *sinks;          /* one for each head */
    lt_matrix o_a;         /* one matrix for each group of heads */
    int32_t *expert_table; /* as in lt_route_params */
} lt_layer_weights;

/* What the MTP layer has beyond an ordinary one. It shares the model's embedding and head. */
typedef struct lt_draft_weights {
    float *embedding_norm, *hidden_norm; /* enorm and hnorm */
    lt_matrix projection;                /* eh_proj, BF16 [hidden][2 * hidden]: the embedding's columns come first */
    float *final_norm;                   /* shared_head.norm */

    lt_matrix embedding_projection, hidden_projection; /* V4's e_proj and h_proj, in place of `projection` */
    lt_mhc_weights head_mhc;
} lt_draft_weights;

typedef struct lt_weights {
    lt_matrix embedding, lm_head;
    float *final_norm;
    float *rope_frequency;
    float *compress_frequency; /* V4: of compress_rope */
    lt_mhc_weights head_mhc;   /* V4 */
    lt_layer_weights *layers;  /* [layer_count], on the host */
    int32_t layer_count;       /* num_hidden_layers, and one more with a drafter */
    bool drafter;              /* whether the last layer is the MTP layer */
    lt_draft_weights draft;

    /* In `qkv` the queries (or their latent) come first; then, from these rows, the keys (or the KV latent with its
     * rotary key) and the values. They are the same in every layer, as are, except in V4, the shapes of the matrices.
     */
    int32_t key_row, value_row;
    int32_t index_key_row, index_query_row; /* where the indexer's wk starts in `qkv`, and its wq_b in `q_b` */
    size_t bytes;
} lt_weights;

/* Lays out the weights of a planned source in `memory`; with NULL, it gives only shapes and the size.
 * Padding relies on the memory being zeroed. `weights` starts zeroed and may be laid out repeatedly. */
int lt_weights_lay_out(lt_weights *weights, const lt_model_source *source, void *memory, lt_error *error);
void lt_weights_free(lt_weights *weights);

/* A rectangle of a stored tensor and its place on the device: matrix `index` of `to`, from `first_row` on. `to` may be
 * wider, and is an F32 row for a vector. In a quantised matrix a piece starts on a band, and between FP8 tensors it
 * starts on a scale block of both or lies within one. */
typedef struct lt_piece {
    int32_t row, col, rows, cols;
    bool transposed;
    lt_matrix to;
    int32_t index, first_row;
} lt_piece;

/* Pieces cover the rank's share and no more, so a tensor may have none. */
int32_t lt_piece_count(const lt_shard_spec *share, const lt_tensor *tensor);
lt_piece lt_piece_of(const lt_weights *weights, const lt_shard_spec *share, const lt_tensor *tensor, int32_t index);

static inline int32_t lt_target_rows(const lt_piece *piece) {
    return piece->transposed ? piece->cols : piece->rows;
}

/* The rows that a piece fills, as a matrix of their own. Not for NVFP4, whose order only the back end knows. */
lt_matrix lt_target_of(const lt_piece *piece);
