/* Llama, Qwen2 and Qwen3: a decoder with grouped-query attention and dense FFNs. */
#include "model/arch/arch.h"

#include "model/layers/decoder.h"

extern const lt_family lt_dense_families[];

static void declare_attention(lt_weight_builder *b, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    int32_t queries = c->num_attention_heads * c->head_dim, keys = c->num_key_value_heads * c->head_dim;
    const lt_stacked input[] = {{"self_attn.q_proj.weight", queries, LT_ROWS_BY_HEAD, NULL},
                                {"self_attn.k_proj.weight", keys, LT_ROWS_BY_KV_HEAD, &b->weights->key_row},
                                {"self_attn.v_proj.weight", keys, LT_ROWS_BY_KV_HEAD, &b->weights->value_row},
                                {0}};
    const lt_stacked biases[] = {{"self_attn.q_proj.bias", queries, LT_ROWS_BY_HEAD, NULL},
                                 {"self_attn.k_proj.bias", keys, LT_ROWS_BY_KV_HEAD, NULL},
                                 {"self_attn.v_proj.bias", keys, LT_ROWS_BY_KV_HEAD, NULL},
                                 {0}};
    lt_declare_stack(b, LT_LINEAR, input, c->hidden_size, &w->qkv);
    if (c->qkv_bias)
        lt_declare_stacked_bias(b, biases, &w->qkv_bias);
    if (c->qk_norm) {
        lt_declare_norm(b, "self_attn.q_norm.weight", c->head_dim, &w->q_norm);
        lt_declare_norm(b, "self_attn.k_norm.weight", c->head_dim, &w->k_norm);
    }
    lt_declare_linear(b, "self_attn.o_proj.weight", c->hidden_size, queries, LT_COLS_BY_HEAD, &w->o);
    if (c->o_bias)
        lt_declare_vector(b, LT_BIAS_VECTOR, "self_attn.o_proj.bias", c->hidden_size, LT_FIRST_RANK, &w->o_bias);
}

static void declare_weights(lt_weight_builder *b) {
    lt_declare_decoder(b, declare_attention);
}

const lt_arch lt_arch_dense = {.families = lt_dense_families,
                               .naming = &lt_transformers_naming,
                               .declare_weights = declare_weights,
                               .declare_cache = lt_declare_gqa_cache,
                               .lay_out_buffers = lt_decoder_lay_out,
                               .assess_attention = lt_assess_gqa,
                               .forward = lt_run_decoder,
                               .attention = &lt_gqa_sublayer};
