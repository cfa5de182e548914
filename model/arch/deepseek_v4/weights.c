/* DeepSeek-V4's tensors. */
#include "model/arch/deepseek_v4/deepseek_v4.h"

const lt_naming lt_v4_naming = {.embedding = "embed.weight",
                                .final_norm = "norm.weight",
                                .head = "head.weight",
                                .layers = "layers.",
                                .attention_norm = "attn_norm.weight",
                                .ffn_norm = "ffn_norm.weight",
                                .routed_experts = "ffn.experts.",
                                .shared_experts = "ffn.shared_experts.",
                                .gate = "w1.weight",
                                .up = "w3.weight",
                                .down = "w2.weight",
                                .router = "ffn.gate.weight",
                                .router_bias = "ffn.gate.bias",
                                .expert_table = "ffn.gate.tid2eid",
                                .block_scales = "scale"};

#define MHC_NAMES(stem) ((const char *const[]){stem "_fn", stem "_base", stem "_scale"})

static void declare_mhc(lt_weight_builder *b, const char *const names[3], int32_t numbers, int32_t scales,
                        lt_mhc_weights *to) {
    lt_declare_exact(b, names[0], numbers, LT_STREAMS * b->config->hidden_size, &to->fn);
    lt_declare_vector(b, LT_EXACT_BIAS, names[1], numbers, LT_REPLICATE, &to->base);
    lt_declare_vector(b, LT_EXACT_GAIN, names[2], scales, LT_REPLICATE, &to->scale);
}

void lt_v4_declare_head_mhc(lt_weight_builder *b, lt_mhc_weights *to) {
    declare_mhc(b, MHC_NAMES("hc_head"), LT_STREAMS, 1, to);
}

/* Overlapping blocks take two sets of channels. */
static void declare_compressors(lt_weight_builder *b, int32_t ratio, lt_v4_layer *w) {
    const lt_model_config *c = b->config;
    bool is_indexed = ratio == LT_INDEXED_RATIO;
    int32_t channels = (is_indexed ? 2 : 1) * c->head_dim, index_channels = is_indexed ? 2 * c->index_head_dim : 0;
    const lt_stacked projections[] = {
        {"attn.compressor.wkv.weight", channels, LT_REPLICATE, &w->compressor.value_row},
        {"attn.compressor.wgate.weight", channels, LT_REPLICATE, &w->compressor.gate_row},
        {"attn.indexer.compressor.wkv.weight", index_channels, LT_REPLICATE, &w->index_compressor.value_row},
        {"attn.indexer.compressor.wgate.weight", index_channels, LT_REPLICATE, &w->index_compressor.gate_row},
        {"attn.indexer.weights_proj.weight", is_indexed ? c->index_n_heads : 0, LT_REPLICATE, &w->index_weight_row},
        {0}};
    lt_declare_stack(b, LT_PLAIN_MATRIX, projections, c->hidden_size, &w->compress);
    lt_declare_exact(b, "attn.compressor.ape", ratio, channels, &w->compressor.position_bias);
    lt_declare_norm(b, "attn.compressor.norm.weight", c->head_dim, &w->compressor.norm);
    if (!is_indexed)
        return;
    lt_declare_exact(b, "attn.indexer.compressor.ape", ratio, index_channels, &w->index_compressor.position_bias);
    lt_declare_norm(b, "attn.indexer.compressor.norm.weight", c->index_head_dim, &w->index_compressor.norm);
}

void lt_v4_declare_attention(lt_weight_builder *b, bool has_indexer, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    lt_v4_layer *own = LT_OWN(lt_v4_layer, w->own);
    int32_t queries = c->num_attention_heads * c->head_dim;
    int32_t index_queries = has_indexer ? c->index_n_heads * c->index_head_dim : 0;
    const lt_stacked input[] = {{"attn.wq_a.weight", c->q_lora_rank, LT_REPLICATE, NULL},
                                {"attn.wkv.weight", c->head_dim, LT_REPLICATE, &b->weights->key_row},
                                {0}};
    const lt_stacked query[] = {{"attn.wq_b.weight", queries, LT_ROWS_BY_HEAD, NULL},
                                {"attn.indexer.wq_b.weight", index_queries, LT_REPLICATE, &b->weights->index_query_row},
                                {0}};
    declare_mhc(b, MHC_NAMES("hc_attn"), LT_MHC_NUMBERS, 3, &own->attention_mhc);
    lt_declare_norm(b, lt_v4_naming.attention_norm, c->hidden_size, &w->attention_norm);
    lt_declare_stack(b, LT_LINEAR, input, c->hidden_size, &w->qkv);
    lt_declare_norm(b, "attn.q_norm.weight", c->q_lora_rank, &w->q_norm);
    lt_declare_norm(b, "attn.kv_norm.weight", c->head_dim, &w->k_norm);
    lt_declare_stack(b, LT_LINEAR, query, c->q_lora_rank, &w->q_b);
    lt_declare_vector(b, LT_EXACT_BIAS, "attn.attn_sink", c->num_attention_heads, LT_ROWS_BY_HEAD, &own->sinks);
    lt_declare_grouped(b, "attn.wo_a.weight", c->o_groups, c->o_lora_rank, queries / c->o_groups, &own->o_a);
    lt_declare_linear(b, "attn.wo_b.weight", c->hidden_size, c->o_groups * c->o_lora_rank, LT_COLS_BY_HEAD, &w->o);
}

void lt_v4_declare_ffn(lt_weight_builder *b, int32_t layer, int32_t experts, int32_t top_k, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    declare_mhc(b, MHC_NAMES("hc_ffn"), LT_MHC_NUMBERS, 3, &LT_OWN(lt_v4_layer, w->own)->ffn_mhc);
    lt_declare_norm(b, lt_v4_naming.ffn_norm, c->hidden_size, &w->ffn_norm);
    lt_declare_moe(b, experts, top_k, layer < c->num_hash_layers, w);
}

void lt_v4_declare_layer(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number, int32_t experts,
                         int32_t top_k) {
    const lt_model_config *c = b->config;
    lt_layer_weights *w = lt_begin_layer(b, layer, prefix, number);
    lt_v4_layer *own = LT_OWN(lt_v4_layer, w->own);
    int32_t ratio = lt_compress_ratio(c, layer);
    lt_v4_declare_attention(b, ratio == LT_INDEXED_RATIO, w);
    if (ratio)
        declare_compressors(b, ratio, own);
    lt_v4_declare_ffn(b, layer, experts, top_k, w);
}

void lt_v4_declare_weights(lt_weight_builder *b) {
    lt_v4_weights *own = LT_OWN(lt_v4_weights, b->weights->own);
    lt_declare_frequencies(b, &b->config->compress_rope, &own->compress_frequency);
    lt_declare_embedding(b);
    for (int32_t layer = 0; layer < b->config->num_hidden_layers; layer++)
        lt_v4_declare_layer(b, layer, lt_v4_naming.layers, layer, b->config->n_routed_experts,
                            b->config->num_experts_per_tok);
    lt_end_layers(b);
    lt_v4_declare_head_mhc(b, &own->head_mhc);
    lt_declare_head(b);
}
