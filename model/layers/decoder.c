/* The pre-norm decoder: its tensors, its work buffers, and a step through its layers. */
#include "model/layers/decoder.h"

const lt_naming lt_transformers_naming = {.embedding = "model.embed_tokens.weight",
                                          .final_norm = "model.norm.weight",
                                          .head = "lm_head.weight",
                                          .layers = "model.layers.",
                                          .attention_norm = "input_layernorm.weight",
                                          .ffn_norm = "post_attention_layernorm.weight",
                                          .dense_ffn = "mlp.",
                                          .routed_experts = "mlp.experts.",
                                          .shared_experts = "mlp.shared_experts.",
                                          .gate = "gate_proj.weight",
                                          .up = "up_proj.weight",
                                          .down = "down_proj.weight",
                                          .router = "mlp.gate.weight",
                                          .router_bias = "mlp.gate.e_score_correction_bias",
                                          .block_scales = "weight_scale_inv"};

void lt_declare_decoder_layer(lt_weight_builder *b, int32_t layer, int32_t number,
                              lt_attention_declarer *declare_attention) {
    const lt_model_config *c = b->config;
    const lt_naming *names = c->arch->naming;
    lt_layer_weights *w = lt_begin_layer(b, layer, names->layers, number);
    lt_declare_norm(b, names->attention_norm, c->hidden_size, &w->attention_norm);
    declare_attention(b, w);
    lt_declare_norm(b, names->ffn_norm, c->hidden_size, &w->ffn_norm);
    if (lt_layer_has_experts(c, layer))
        lt_declare_moe(b, c->n_routed_experts, c->num_experts_per_tok, false, w);
    else
        lt_declare_dense_ffn(b, w);
}

void lt_declare_decoder(lt_weight_builder *b, lt_attention_declarer *declare_attention) {
    lt_declare_embedding(b);
    for (int32_t layer = 0; layer < b->config->num_hidden_layers; layer++)
        lt_declare_decoder_layer(b, layer, layer, declare_attention);
    lt_end_layers(b);
    lt_declare_head(b);
}

void lt_decoder_lay_out(lt_model *model, lt_bump *bump) {
    const lt_layer_weights *w = &model->weights.layers[0];
    lt_buffers *b = &model->buffers;
    int32_t latents = model->limits.heads * model->config.kv_lora_rank;
    size_t ffn_end = lt_ffn_lay_out(model, bump);
    b->qkv = lt_take_rows(model, bump, w->qkv.rows);
    b->query = lt_take_rows(model, bump, w->q_b.rows);
    size_t indexer_end = lt_indexer_lay_out(model, 0, bump);
    b->heads = b->absorbed = lt_take_rows(model, bump, LT_MAX(latents, w->o.cols));
    b->mixed = lt_take_rows(model, bump, latents);
    bump->used = LT_MAX(LT_MAX(bump->used, indexer_end), ffn_end);
}

void lt_plan_attention(const lt_pass *p) {
    if (p->config->arch->attention->plan)
        p->config->arch->attention->plan(p);
}

static void run_attention(const lt_pass *p, int32_t layer, bool attends) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    lt_add_norm(p, w->attention_norm, NULL, p->batch.rows, &w->qkv);
    lt_project(p, w->qkv, w->qkv_bias, p->buffers->normed, w->qkv.cols, p->buffers->qkv);
    p->config->arch->attention->run(p, w, layer, attends);
}

void lt_store_keys(const lt_pass *p, int32_t layer) {
    run_attention(p, layer, false);
}

void lt_run_layer(lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    run_attention(p, layer, true);
    lt_project_to_residual(p, w->o, w->o_bias, p->buffers->heads);
    lt_sum_over_ranks(p);

    lt_add_norm(p, w->ffn_norm, NULL, p->batch.rows, &w->gate_up);
    if (w->router.rows) {
        lt_run_experts(p, w);
    } else {
        lt_run_dense(p, w->gate_up, w->down);
        lt_sum_over_ranks(p);
    }
}

static void normalise_residual(const lt_pass *p, const int32_t *gather, int32_t rows) {
    lt_add_norm(p, p->model->weights.final_norm, gather, rows, NULL);
}

void lt_run_decoder(const lt_model *model, const lt_step *step) {
    const lt_attention_sublayer *attention = model->config.arch->attention;
    lt_pass p = lt_begin_main_pass(model, step);
    if (!attention->run_fused || !attention->run_fused(&p)) {
        lt_plan_attention(&p);
        for (int32_t layer = 0; layer < model->config.num_hidden_layers; layer++)
            lt_run_layer(&p, layer);
    }
    lt_answer(&p, step, normalise_residual);
}
