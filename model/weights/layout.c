/* The device layout: projections of one input are stacked, shared experts become further experts, and kv_b_proj is cut
 * into the two absorbed products. */
#include "model/weights/layout.h"

#include <errno.h>
#include <stdlib.h>

#include "model/memory/bump.h"

typedef struct layout {
    lt_bump bump;
    const lt_shard_spec *share;
    const lt_model_config *config; /* the share's */
    lt_weights *weights;
    bool on_bands;            /* whether any matrix is quantised */
    lt_dtype dtype[LT_ROLES]; /* of the layer in hand */
    lt_dtype shared_dtype;    /* of its shared experts */
} layout;

/* Quantised parts of a stacked matrix may not share a band of rows, whose scales they would have to share too. */
static int32_t padded(const layout *l, int32_t rows) {
    return l->on_bands ? LT_ROUND_UP(rows, LT_SCALE_BLOCK) : rows;
}

static float *take_vector(layout *l, int64_t length) {
    return lt_bump_take(&l->bump, sizeof(float) * (size_t)length);
}

static lt_matrix take_matrix(layout *l, lt_dtype dtype, int32_t count, int32_t rows, int32_t cols) {
    lt_matrix matrix = {.dtype = dtype, .count = count, .rows = rows, .cols = cols};
    matrix.data = lt_bump_take(&l->bump, lt_matrix_bytes(dtype, rows, cols) * count);
    if (dtype == LT_FP8)
        matrix.scales = take_vector(l, (int64_t)count * lt_scale_rows(rows) * lt_scale_stride(cols));
    if (lt_is_4bit(dtype))
        matrix.scales = take_vector(l, (int64_t)count * lt_scale_rows(rows));
    if (dtype == LT_NVFP4)
        matrix.input_scales = take_vector(l, count);
    return matrix;
}

static void take_latent_attention(layout *l, lt_layer_weights *layer) {
    const lt_model_config *c = l->config;
    lt_weights *weights = l->weights;
    int32_t heads = c->num_attention_heads;
    int32_t query_width = heads * (c->qk_nope_head_dim + c->qk_rope_head_dim);
    weights->key_row = padded(l, c->q_lora_rank ? c->q_lora_rank : query_width);
    int32_t qkv_rows = weights->key_row + c->kv_lora_rank + c->qk_rope_head_dim;
    if (c->index_topk) {
        weights->index_key_row = LT_ROUND_UP(qkv_rows, LT_SCALE_BLOCK);
        weights->index_query_row = LT_ROUND_UP(query_width, LT_SCALE_BLOCK);
        qkv_rows = weights->index_key_row + c->index_head_dim;
        query_width = weights->index_query_row + c->index_n_heads * c->index_head_dim;
        layer->index_norm = take_vector(l, c->index_head_dim);
        layer->index_norm_bias = take_vector(l, c->index_head_dim);
        layer->index_weights = take_matrix(l, LT_BF16, 1, c->index_n_heads, c->hidden_size);
    }
    layer->qkv = take_matrix(l, l->dtype[LT_KV_A_PROJ], 1, qkv_rows, c->hidden_size);
    if (c->q_lora_rank) {
        layer->q_norm = take_vector(l, c->q_lora_rank);
        layer->q_b = take_matrix(l, l->dtype[LT_Q_B_PROJ], 1, query_width, c->q_lora_rank);
    }
    layer->k_norm = take_vector(l, c->kv_lora_rank);

    lt_dtype absorbed = l->dtype[LT_KV_B_PROJ];
    layer->absorb_key = take_matrix(l, absorbed, heads, c->kv_lora_rank, c->qk_nope_head_dim);
    layer->absorb_value = take_matrix(l, absorbed, heads, c->v_head_dim, c->kv_lora_rank);
    layer->o = take_matrix(l, l->dtype[LT_O_PROJ], 1, c->hidden_size, heads * c->v_head_dim);
}

static void take_grouped_attention(layout *l, lt_layer_weights *layer) {
    const lt_model_config *c = l->config;
    lt_weights *weights = l->weights;
    int32_t query_width = c->num_attention_heads * c->head_dim;
    int32_t key_width = c->num_key_value_heads * c->head_dim;
    weights->key_row = padded(l, query_width);
    weights->value_row = weights->key_row + padded(l, key_width);
    layer->qkv = take_matrix(l, l->dtype[LT_Q_PROJ], 1, weights->value_row + key_width, c->hidden_size);
    if (c->qkv_bias)
        layer->qkv_bias = take_vector(l, layer->qkv.rows);
    if (c->qk_norm) {
        layer->q_norm = take_vector(l, c->head_dim);
        layer->k_norm = take_vector(l, c->head_dim);
    }
    layer->o = take_matrix(l, l->dtype[LT_O_PROJ], 1, c->hidden_size, query_width);
    if (c->o_bias)
        layer->o_bias = take_vector(l, c->hidden_size);
}

static lt_mhc_weights take_mhc(layout *l, int32_t numbers) {
    lt_mhc_weights hyper;
    hyper.fn = take_vector(l, (int64_t)numbers * LT_STREAMS * l->config->hidden_size);
    hyper.base = take_vector(l, numbers);
    hyper.scale = take_vector(l, 3);
    return hyper;
}

/* Its projections take the next `*rows` of their matrix. */
static lt_compressor_weights take_compressor(layout *l, int32_t ratio, int32_t width, int32_t *rows) {
    int32_t channels = lt_compressor_channels(ratio, width);
    lt_compressor_weights compressor = {.value_row = *rows, .gate_row = *rows + channels};
    compressor.position_bias = take_vector(l, (int64_t)ratio * channels);
    compressor.norm = take_vector(l, width);
    *rows += 2 * channels;
    return compressor;
}

static void take_compressed_attention(layout *l, int32_t ratio, lt_layer_weights *layer) {
    const lt_model_config *c = l->config;
    lt_weights *weights = l->weights;
    int32_t query_width = c->num_attention_heads * c->head_dim;
    layer->attention_mhc = take_mhc(l, LT_MHC_NUMBERS);
    weights->key_row = padded(l, c->q_lora_rank);
    weights->index_query_row = padded(l, query_width);
    layer->qkv = take_matrix(l, l->dtype[LT_KV_A_PROJ], 1, weights->key_row + c->head_dim, c->hidden_size);
    layer->q_norm = take_vector(l, c->q_lora_rank);
    layer->k_norm = take_vector(l, c->head_dim);

    int32_t query_rows = query_width, compress_rows = 0;
    if (ratio)
        layer->compressor = take_compressor(l, ratio, c->head_dim, &compress_rows);
    if (ratio == LT_INDEXED_RATIO) {
        layer->index_compressor = take_compressor(l, ratio, c->index_head_dim, &compress_rows);
        layer->index_weight_row = compress_rows;
        compress_rows += LT_ROUND_UP(c->index_n_heads, 16);
        query_rows = weights->index_query_row + c->index_n_heads * c->index_head_dim;
    }
    layer->compress = take_matrix(l, LT_BF16, 1, compress_rows, c->hidden_size);
    layer->q_b = take_matrix(l, l->dtype[LT_Q_B_PROJ], 1, query_rows, c->q_lora_rank);
    layer->sinks = take_vector(l, c->num_attention_heads);
    layer->o_a = take_matrix(l, l->dtype[LT_O_A_PROJ], c->o_groups, c->o_lora_rank, query_width / c->o_groups);
    layer->o = take_matrix(l, l->dtype[LT_O_PROJ], 1, c->hidden_size, c->o_groups * c->o_lora_rank);
    layer->ffn_mhc = take_mhc(l, LT_MHC_NUMBERS);
}

/* A rank with no part of a width multiplies by zeros. */
static void take_gated(layout *l, lt_dtype up_dtype, lt_dtype down_dtype, int32_t count, lt_part part,
                       lt_matrix *gate_up, lt_matrix *down) {
    int32_t width = padded(l, LT_MAX(part.count, 16));
    *gate_up = take_matrix(l, up_dtype, count, 2 * width, l->config->hidden_size);
    gate_up->limit = l->config->swiglu_limit;
    *down = take_matrix(l, down_dtype, count, l->config->hidden_size, width);
}

static void take_ffn(layout *l, int32_t index, lt_layer_weights *layer) {
    const lt_model_config *c = l->config;
    bool experts = lt_layer_has_experts(c, index);
    if (experts)
        layer->router = take_matrix(l, LT_BF16, 1, c->n_routed_experts, c->hidden_size);
    if (index < c->num_hash_layers)
        layer->expert_table = lt_bump_take(&l->bump, sizeof(int32_t) * c->vocab_size * c->num_experts_per_tok);
    else if (experts && c->router_bias)
        layer->router_bias = take_vector(l, c->n_routed_experts);
    const lt_shard_spec *share = l->share;
    bool as_one = lt_routed_slots_travel(share->layout);
    int32_t apart = experts && (as_one || l->shared_dtype != l->dtype[LT_DOWN_PROJ]) ? c->n_shared_experts : 0;
    int32_t count = experts ? share->experts.count + c->n_shared_experts - apart : 1;
    take_gated(l, l->dtype[LT_GATE_PROJ], l->dtype[LT_DOWN_PROJ], count,
               experts ? share->expert_width : share->dense_width, &layer->gate_up, &layer->down);
    if (apart)
        take_gated(l, l->shared_dtype, l->shared_dtype, as_one ? 1 : apart, share->shared_width, &layer->shared_gate_up,
                   &layer->shared_down);
}

static void take_layer(layout *l, int32_t index) {
    const lt_model_config *c = l->config;
    lt_layer_weights *layer = &l->weights->layers[index];
    layer->attention_norm = take_vector(l, c->hidden_size);
    if (c->attention == LT_LATENT_ATTENTION)
        take_latent_attention(l, layer);
    else if (lt_is_v4(c))
        take_compressed_attention(l, c->compress_ratios[index], layer);
    else
        take_grouped_attention(l, layer);
    layer->ffn_norm = take_vector(l, c->hidden_size);
    take_ffn(l, index, layer);
}

static void take_layers(layout *l, const lt_model_source *source) {
    const lt_tensor *tensor = source->inventory.tensors;
    const lt_tensor *end = tensor + source->loaded_count;
    for (int32_t i = 0; i < l->weights->layer_count; i++) {
        for (; tensor < end && tensor->layer <= i; tensor++)
            *(tensor->expert == LT_SHARED_EXPERTS ? &l->shared_dtype : &l->dtype[tensor->role]) = tensor->dtype;
        take_layer(l, i);
    }
}

static void take_drafter(layout *l, lt_draft_weights *draft) {
    int32_t hidden = l->config->hidden_size;
    draft->embedding_norm = take_vector(l, hidden);
    draft->hidden_norm = take_vector(l, hidden);
    if (lt_is_v4(l->config)) {
        draft->embedding_projection = take_matrix(l, l->dtype[LT_DRAFT_EMBEDDING_PROJ], 1, hidden, hidden);
        draft->hidden_projection = take_matrix(l, l->dtype[LT_DRAFT_HIDDEN_PROJ], 1, hidden, hidden);
        draft->head_mhc = take_mhc(l, LT_STREAMS);
    } else {
        draft->projection = take_matrix(l, LT_BF16, 1, hidden, 2 * hidden);
    }
    draft->final_norm = take_vector(l, hidden);
}

int lt_weights_lay_out(lt_weights *weights, const lt_model_source *source, void *memory, lt_error *error) {
    const lt_model_config *c = &source->share.config;
    int32_t vocab = source->share.vocab_rows;
    weights->drafter = source->loaded_count > source->inventory.main_count;
    weights->layer_count = c->num_hidden_layers + weights->drafter;
    if (!weights->layers)
        weights->layers = calloc((size_t)weights->layer_count, sizeof *weights->layers);
    if (!weights->layers)
        return lt_fail(error, -ENOMEM, "out of memory");

    layout l = {.bump.base = memory, .share = &source->share, .config = c, .weights = weights};
    for (size_t i = 0; i < source->loaded_count; i++)
        l.on_bands |= source->inventory.tensors[i].dtype >= LT_FP8;
    weights->rope_frequency = take_vector(&l, c->rope.dim / 2);
    if (lt_is_v4(c)) {
        weights->compress_frequency = take_vector(&l, c->compress_rope.dim / 2);
        weights->head_mhc = take_mhc(&l, LT_STREAMS);
    }
    weights->embedding = take_matrix(&l, LT_BF16, 1, vocab, c->hidden_size);
    take_layers(&l, source);
    weights->final_norm = take_vector(&l, c->hidden_size);
    weights->lm_head = c->tie_word_embeddings ? weights->embedding : take_matrix(&l, LT_BF16, 1, vocab, c->hidden_size);
    if (weights->drafter)
        take_drafter(&l, &weights->draft);
    weights->bytes = l.bump.used;
    return 0;
}

void lt_weights_free(lt_weights *weights) {
    free(weights->layers);
    *weights = (lt_weights){0};
}
