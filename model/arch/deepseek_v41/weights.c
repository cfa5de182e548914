/* DeepSeek-V4.1's tensors. */
#include "model/arch/deepseek_v41/deepseek_v41.h"

static void declare_compressor(lt_weight_builder *b, int32_t ratio, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    lt_v41_layer *own = LT_OWN(lt_v41_layer, w->own);
    lt_compressor_weights *compressor = &own->v4.compressor;
    const lt_stacked projections[] = {
        {"attn.compressor.wkv.weight", c->head_dim, LT_REPLICATE, &compressor->value_row},
        {"attn.compressor.wgate.weight", ratio > 1 ? c->head_dim : 0, LT_REPLICATE, &compressor->gate_row},
        {0}};
    lt_declare_stack(b, LT_PLAIN_MATRIX, projections, c->hidden_size, &own->v4.compress);
    lt_declare_norm(b, "attn.compressor.norm.weight", c->head_dim, &compressor->norm);
    lt_declare_matrix(b, LT_PLAIN_MATRIX, "attn.indexer.wk.weight", c->index_head_dim, c->head_dim, LT_REPLICATE,
                      &own->index_key);
    lt_declare_norm(b, "attn.indexer.k_norm.weight", c->index_head_dim, &w->index_norm);
}

static void declare_engram(lt_weight_builder *b, int32_t layer, lt_engram_weights *w) {
    const lt_v41_config *c = lt_v41_config_of(b->config);
    int32_t hidden = b->config->hidden_size, index = 0;
    while (c->engram_layer_ids[index] != layer)
        index++;
    if (lt_declare_row_table(b, "engram.embed.weight", c->engram_rows[index], c->engram_dim, &w->table))
        lt_engram_hash_of(c, index, &w->hash);
    lt_declare_linear(b, "engram.wkv.weight", (LT_STREAMS + 1) * hidden, c->engram_columns * c->engram_dim,
                      LT_ROWS_BY_HEAD, &w->projection);
    lt_declare_matrix(b, LT_PLAIN_MATRIX, "engram.q_weight", LT_STREAMS, hidden, LT_REPLICATE, &w->query_weight);
    lt_declare_matrix(b, LT_PLAIN_MATRIX, "engram.k_weight", LT_STREAMS, hidden, LT_REPLICATE, &w->key_weight);
}

void lt_v41_declare_layer(lt_weight_builder *b, int32_t layer, const char *prefix, int32_t number, int32_t experts,
                          int32_t top_k) {
    const lt_model_config *c = b->config;
    lt_layer_weights *w = lt_begin_layer(b, layer, prefix, number);
    if (lt_v41_is(c, layer, LT_HAS_ENGRAM))
        declare_engram(b, layer, &LT_OWN(lt_v41_layer, w->own)->engram);
    lt_v4_declare_attention(b, lt_v41_is(c, layer, LT_INDEX_SOURCE), w);
    if (lt_v41_is(c, layer, LT_KV_SOURCE))
        declare_compressor(b, c->compress_ratios[layer], w);
    if (lt_v41_is(c, layer, LT_INDEX_SOURCE))
        lt_declare_matrix(b, LT_PLAIN_MATRIX, "attn.indexer.weights_proj.weight", c->index_n_heads, c->hidden_size,
                          LT_REPLICATE, &w->index_weights);
    lt_v4_declare_ffn(b, layer, experts, top_k, w);
    lt_declare_unused(b, LT_UNUSED, LT_EXACT_BIAS, "ffn.gate.bias_vl", 1, experts); /* for image tokens */
}

void lt_v41_declare_weights(lt_weight_builder *b) {
    const lt_model_config *c = b->config;
    lt_v41_weights *own = LT_OWN(lt_v41_weights, b->weights->own);
    own->class_of = lt_declare_derived(b, sizeof *own->class_of * c->vocab_size);
    lt_declare_frequencies(b, &c->compress_rope, &own->v4.compress_frequency);
    lt_declare_embedding(b);
    for (int32_t layer = 0; layer < c->num_hidden_layers; layer++)
        lt_v41_declare_layer(b, layer, lt_v4_naming.layers, layer, c->n_routed_experts, c->num_experts_per_tok);
    lt_end_layers(b);
    lt_declare_head(b);
}
