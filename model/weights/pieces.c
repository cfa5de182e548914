/* Where each stored tensor goes in the layout that weights.c makes. */
#include "model/weights/layout.h"

lt_matrix lt_target_of(const lt_piece *piece) {
    lt_matrix matrix = piece->to;
    size_t row = (size_t)piece->index * matrix.rows + piece->first_row;
    size_t scale_row = (size_t)piece->index * lt_scale_rows(matrix.rows) + piece->first_row / LT_SCALE_BLOCK;
    matrix.data = (char *)matrix.data + row * matrix.cols * lt_dtype_bytes(matrix.dtype);
    if (matrix.scales)
        matrix.scales += scale_row * lt_scale_stride(matrix.cols);
    matrix.count = 1;
    matrix.rows = lt_target_rows(piece);
    return matrix;
}

static lt_piece as_rows(const lt_tensor *tensor, lt_matrix matrix, int32_t first) {
    return (lt_piece){.rows = tensor->rows, .cols = tensor->cols, .to = matrix, .first_row = first};
}

static lt_piece as_vector(const lt_tensor *tensor, void *values) {
    return as_rows(tensor, (lt_matrix){.data = values, .dtype = LT_F32, .rows = tensor->rows, .cols = tensor->cols}, 0);
}

/* Even pieces are a head's keys, and odd ones its values. */
static lt_piece absorbed_piece(const lt_layer_weights *layer, const lt_model_config *c, int32_t index) {
    int32_t head = index / 2;
    bool key = index % 2 == 0;
    return (lt_piece){.row = head * (c->qk_nope_head_dim + c->v_head_dim) + (key ? 0 : c->qk_nope_head_dim),
                      .rows = key ? c->qk_nope_head_dim : c->v_head_dim,
                      .cols = c->kv_lora_rank,
                      .transposed = key,
                      .to = key ? layer->absorb_key : layer->absorb_value,
                      .index = head};
}

/* A piece for each shared expert, unless they are one FFN. */
static lt_piece ffn_piece(const lt_layer_weights *layer, const lt_shard_spec *share, const lt_tensor *tensor,
                          int32_t index) {
    bool shared = tensor->expert == LT_SHARED_EXPERTS;
    bool apart = shared && layer->shared_down.count;
    int32_t start = index * share->config.moe_intermediate_size;
    lt_piece piece = as_rows(tensor, apart ? layer->shared_gate_up : layer->gate_up, 0);
    if (tensor->role == LT_DOWN_PROJ) {
        piece.to = apart ? layer->shared_down : layer->down;
        piece.col = start;
    } else {
        piece.first_row = tensor->role == LT_UP_PROJ ? piece.to.rows / 2 : 0;
        piece.row = start;
    }
    if (tensor->expert != LT_NO_EXPERT)
        piece.index = shared ? (apart ? 0 : share->experts.count) + index : tensor->expert - share->experts.first;
    return piece;
}

/* `part` counts the roles from the first of the kind. */
static lt_piece mhc_piece(const lt_tensor *tensor, const lt_mhc_weights *hyper, uint32_t part) {
    return as_vector(tensor, part == 0 ? hyper->fn : part == 1 ? hyper->base : hyper->scale);
}

static lt_piece compressor_piece(const lt_tensor *tensor, lt_matrix projections,
                                 const lt_compressor_weights *compressor, uint32_t part) {
    if (part < 2)
        return as_rows(tensor, projections, part == 0 ? compressor->value_row : compressor->gate_row);
    return as_vector(tensor, part == 2 ? compressor->position_bias : compressor->norm);
}

/* For the roles that only V4 has. */
static lt_piece v4_piece(const lt_weights *weights, const lt_layer_weights *layer, const lt_tensor *tensor,
                         int32_t index) {
    lt_role role = tensor->role;
    if (role < LT_FFN_MHC_FN)
        return mhc_piece(tensor, &layer->attention_mhc, role - LT_ATTENTION_MHC_FN);
    if (role < LT_HEAD_MHC_FN)
        return mhc_piece(tensor, &layer->ffn_mhc, role - LT_FFN_MHC_FN);
    if (role < LT_COMPRESS_VALUE)
        return mhc_piece(tensor, tensor->draft ? &weights->draft.head_mhc : &weights->head_mhc, role - LT_HEAD_MHC_FN);
    if (role < LT_INDEX_COMPRESS_VALUE)
        return compressor_piece(tensor, layer->compress, &layer->compressor, role - LT_COMPRESS_VALUE);
    if (role < LT_SINKS)
        return compressor_piece(tensor, layer->compress, &layer->index_compressor, role - LT_INDEX_COMPRESS_VALUE);
    switch (role) {
    case LT_SINKS:
        return as_vector(tensor, layer->sinks);
    case LT_O_A_PROJ:
        return (lt_piece){.row = index * layer->o_a.rows,
                          .rows = layer->o_a.rows,
                          .cols = tensor->cols,
                          .to = layer->o_a,
                          .index = index};
    case LT_EXPERT_TABLE:
        return as_vector(tensor, layer->expert_table);
    case LT_DRAFT_EMBEDDING_PROJ:
        return as_rows(tensor, weights->draft.embedding_projection, 0);
    default:
        return as_rows(tensor, weights->draft.hidden_projection, 0);
    }
}

int32_t lt_piece_count(const lt_shard_spec *share, const lt_tensor *tensor) {
    const lt_model_config *config = &share->config;
    if (tensor->role == LT_DRAFT_EMBEDDING || tensor->role == LT_DRAFT_HEAD || lt_part_of(share, tensor).count == 0)
        return 0;
    if (tensor->role == LT_O_A_PROJ)
        return config->o_groups;
    if (tensor->role == LT_KV_B_PROJ)
        return 2 * config->num_attention_heads;
    return tensor->expert == LT_SHARED_EXPERTS && !lt_routed_slots_travel(share->layout) ? config->n_shared_experts : 1;
}

/* For a tensor that has the shape of the rank's part. */
static lt_piece place(const lt_weights *weights, const lt_shard_spec *share, const lt_tensor *tensor, int32_t index) {
    const lt_model_config *config = &share->config;
    const lt_layer_weights *layer = &weights->layers[LT_MAX(tensor->layer, 0)];
    if (tensor->role >= LT_ATTENTION_MHC_FN && tensor->role <= LT_DRAFT_HIDDEN_PROJ)
        return v4_piece(weights, layer, tensor, index);
    switch (tensor->role) {
    case LT_EMBEDDING:
        return as_rows(tensor, weights->embedding, 0);
    case LT_FINAL_NORM:
        return as_vector(tensor, weights->final_norm);
    case LT_LM_HEAD:
        return as_rows(tensor, weights->lm_head, 0);
    case LT_ATTENTION_NORM:
        return as_vector(tensor, layer->attention_norm);
    case LT_Q_PROJ:
    case LT_Q_A_PROJ:
        return as_rows(tensor, layer->qkv, 0);
    case LT_K_PROJ:
    case LT_KV_A_PROJ:
        return as_rows(tensor, layer->qkv, weights->key_row);
    case LT_V_PROJ:
        return as_rows(tensor, layer->qkv, weights->value_row);
    case LT_Q_BIAS:
        return as_vector(tensor, layer->qkv_bias);
    case LT_K_BIAS:
        return as_vector(tensor, layer->qkv_bias + weights->key_row);
    case LT_V_BIAS:
        return as_vector(tensor, layer->qkv_bias + weights->value_row);
    case LT_Q_NORM:
    case LT_Q_A_NORM:
        return as_vector(tensor, layer->q_norm);
    case LT_K_NORM:
    case LT_KV_A_NORM:
        return as_vector(tensor, layer->k_norm);
    case LT_Q_B_PROJ:
        return as_rows(tensor, layer->q_b, 0);
    case LT_KV_B_PROJ:
        return absorbed_piece(layer, config, index);
    case LT_O_PROJ:
        return as_rows(tensor, layer->o, 0);
    case LT_O_BIAS:
        return as_vector(tensor, layer->o_bias);
    case LT_INDEX_Q_PROJ:
        return as_rows(tensor, layer->q_b, weights->index_query_row);
    case LT_INDEX_K_PROJ:
        return as_rows(tensor, layer->qkv, weights->index_key_row);
    case LT_INDEX_K_NORM:
        return as_vector(tensor, layer->index_norm);
    case LT_INDEX_K_BIAS:
        return as_vector(tensor, layer->index_norm_bias);
    case LT_INDEX_WEIGHTS:
        return as_rows(tensor, lt_is_v4(config) ? layer->compress : layer->index_weights, layer->index_weight_row);
    case LT_FFN_NORM:
        return as_vector(tensor, layer->ffn_norm);
    case LT_GATE_PROJ:
    case LT_UP_PROJ:
    case LT_DOWN_PROJ:
        return ffn_piece(layer, share, tensor, index);
    case LT_ROUTER:
        return as_rows(tensor, layer->router, 0);
    case LT_ROUTER_BIAS:
        return as_vector(tensor, layer->router_bias);
    case LT_DRAFT_EMBEDDING_NORM:
        return as_vector(tensor, weights->draft.embedding_norm);
    case LT_DRAFT_HIDDEN_NORM:
        return as_vector(tensor, weights->draft.hidden_norm);
    case LT_DRAFT_PROJ:
        return as_rows(tensor, weights->draft.projection, 0);
    case LT_DRAFT_FINAL_NORM:
        return as_vector(tensor, weights->draft.final_norm);
    default: /* copies, which have no pieces */
        return (lt_piece){0};
    }
}

lt_piece lt_piece_of(const lt_weights *weights, const lt_shard_spec *share, const lt_tensor *tensor, int32_t index) {
    lt_part part = lt_part_of(share, tensor);
    bool by_columns = tensor->split == LT_SPLIT_COLS;
    lt_tensor own = *tensor;
    *(by_columns ? &own.cols : &own.rows) = part.count;
    lt_piece piece = place(weights, share, &own, index);
    *(by_columns ? &piece.col : &piece.row) += part.first;
    return piece;
}
