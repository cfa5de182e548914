/* DeepSeek V2, V3 and V3.2: a decoder with MLA and MoE layers, and in V3.2 a sparse-attention indexer. */
#include <stdio.h>

#include "model/arch/deepseek_v3/deepseek_v3.h"
#include "model/layers/decoder.h"

static void declare_attention(lt_weight_builder *b, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    lt_weights *all = b->weights;
    int32_t heads = c->num_attention_heads, queries = heads * (c->qk_nope_head_dim + c->qk_rope_head_dim);
    const lt_stacked input[] = {
        {"self_attn.q_proj.weight", c->q_lora_rank ? 0 : queries, LT_ROWS_BY_HEAD, NULL},
        {"self_attn.q_a_proj.weight", c->q_lora_rank, LT_REPLICATE, NULL},
        {"self_attn.kv_a_proj_with_mqa.weight", c->kv_lora_rank + c->qk_rope_head_dim, LT_REPLICATE, &all->key_row},
        {"self_attn.indexer.wk.weight", c->index_head_dim, LT_REPLICATE, &all->index_key_row},
        {0}};
    const lt_stacked query[] = {
        {"self_attn.q_b_proj.weight", queries, LT_ROWS_BY_HEAD, NULL},
        {"self_attn.indexer.wq_b.weight", c->index_n_heads * c->index_head_dim, LT_REPLICATE, &all->index_query_row},
        {0}};
    lt_declare_stack(b, LT_LINEAR, input, c->hidden_size, &w->qkv);
    if (c->q_lora_rank) {
        lt_declare_norm(b, "self_attn.q_a_layernorm.weight", c->q_lora_rank, &w->q_norm);
        lt_declare_stack(b, LT_LINEAR, query, c->q_lora_rank, &w->q_b);
    }
    lt_declare_norm(b, "self_attn.kv_a_layernorm.weight", c->kv_lora_rank, &w->k_norm);
    if (c->index_topk) {
        lt_declare_norm(b, "self_attn.indexer.k_norm.weight", c->index_head_dim, &w->index_norm);
        lt_declare_vector(b, LT_BIAS_VECTOR, "self_attn.indexer.k_norm.bias", c->index_head_dim, LT_REPLICATE,
                          &w->index_norm_bias);
        lt_declare_matrix(b, LT_PLAIN_MATRIX, "self_attn.indexer.weights_proj.weight", c->index_n_heads, c->hidden_size,
                          LT_REPLICATE, &w->index_weights);
    }
    lt_declare_absorbed(b, "self_attn.kv_b_proj.weight", w);
    lt_declare_linear(b, "self_attn.o_proj.weight", c->hidden_size, heads * c->v_head_dim, LT_COLS_BY_HEAD, &w->o);
}

void lt_v3_declare_layer(lt_weight_builder *b, int32_t layer, int32_t number) {
    lt_declare_decoder_layer(b, layer, number, declare_attention);
}

static void declare_weights(lt_weight_builder *b) {
    lt_declare_decoder(b, declare_attention);
}

static void describe(const lt_model_config *c) {
    if (c->index_topk)
        printf("Attention  sparse: the best %d positions, chosen by %d indexer heads\n", c->index_topk,
               c->index_n_heads);
}

const lt_arch lt_arch_deepseek_v3 = {.families = lt_v3_families,
                                     .naming = &lt_transformers_naming,
                                     .declare_weights = declare_weights,
                                     .declare_cache = lt_declare_mla_cache,
                                     .lay_out_buffers = lt_decoder_lay_out,
                                     .assess_attention = lt_assess_mla,
                                     .forward = lt_run_decoder,
                                     .attention = &lt_mla_sublayer,
                                     .describe = describe};
