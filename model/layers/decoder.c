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

/* With a low-rank query, the first projection is the same on every rank. */
static bool replicates_qkv(const lt_model_config *c) {
    return c->q_lora_rank > 0;
}

void lt_decoder_lay_out(lt_model *model, lt_bump *bump) {
    const lt_layer_weights *w = &model->weights.layers[0];
    lt_buffers *b = &model->buffers;
    int32_t latents = model->limits.heads * model->config.kv_lora_rank;
    /* One micro-batch's qkv and head weights arrive while the other is in its FFN. */
    bool lasts = lt_divides_attention(model->share.layout) && replicates_qkv(&model->config);
    const lt_bump start = *bump;
    b->qkv = lt_take_rows(model, bump, w->qkv.rows);
    b->index.head_weight = lt_bump_take(bump, sizeof(float) * model->limits.rows * model->config.index_n_heads);
    size_t ffn_end = lt_ffn_lay_out(model, lasts ? bump : &start);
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

/* The indexer's GEMM follows the one with the same input, so that a back end can fuse them. */
static lt_row_tensors project_input(const lt_pass *p, const lt_layer_weights *w) {
    const lt_buffers *b = p->buffers;
    lt_project(p, w->qkv, w->qkv_bias, b->normed, w->qkv.cols, b->qkv);
    if (lt_is_sparse(p))
        lt_weigh_index_heads(p, w);
    return (lt_row_tensors){
        {{b->qkv, lt_act_bytes(p, w->qkv.rows)},
         {lt_is_sparse(p) ? b->index.head_weight : NULL, sizeof(float) * p->config->index_n_heads}}};
}

void lt_store_keys(const lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    lt_add_norm(p, w->attention_norm, NULL, p->batch.rows, &w->qkv);
    project_input(p, w);
    p->config->arch->attention->run(p, w, layer, false);
}

static lt_row_tensors begin_sublayer(const lt_sublayers *sublayers, const lt_pass *p, int32_t index) {
    (void)sublayers;
    const lt_layer_weights *w = &p->model->weights.layers[index / 2];
    bool is_ffn = index % 2, projects = !is_ffn && replicates_qkv(p->config);
    const lt_matrix *next = p->micro_batch && !projects ? NULL : is_ffn ? &w->gate_up : &w->qkv;
    lt_add_norm(p, is_ffn ? w->ffn_norm : w->attention_norm, NULL, p->batch.rows, next);
    return projects ? project_input(p, w) : lt_normed_rows(p);
}

static void end_with(lt_pass *p, lt_matrix weight, const float *bias, const void *x) {
    lt_before_output(p);
    lt_project_to_residual(p, weight, bias, x);
    lt_sum_over_ranks(p);
}

static void run_sublayer(const lt_sublayers *sublayers, lt_pass *p, int32_t index) {
    (void)sublayers;
    const lt_layer_weights *w = &p->model->weights.layers[index / 2];
    if (index % 2 == 0) {
        if (!replicates_qkv(p->config))
            project_input(p, w);
        p->config->arch->attention->run(p, w, index / 2, true);
        end_with(p, w->o, w->o_bias, p->buffers->heads);
    } else if (w->router.rows) {
        lt_run_experts(p, w);
    } else {
        lt_project_gated(p, w->gate_up, w->down);
        end_with(p, w->down, NULL, p->buffers->inner);
    }
}

static lt_row_tensors residual_rows(const lt_sublayers *sublayers, const lt_pass *p) {
    (void)sublayers;
    return (lt_row_tensors){{{p->buffers->residual, sizeof(float) * p->config->hidden_size}}};
}

static void skip_rows(const lt_pass *p, lt_buffers *b, int32_t rows) {
    b->qkv = lt_advance(p, b->qkv, (int64_t)rows * p->model->weights.layers[0].qkv.rows);
    b->index.head_weight += (int64_t)rows * p->config->index_n_heads;
}

void lt_run_layers(lt_pass *p, int32_t first, int32_t end) {
    lt_run_sublayers(p, &(lt_sublayers){2 * first, 2 * end, begin_sublayer, run_sublayer, residual_rows,
                                        lt_plan_attention, skip_rows});
}

static void normalise_residual(const lt_pass *p, const int32_t *gather, int32_t rows) {
    lt_add_norm(p, p->model->weights.final_norm, gather, rows, NULL);
}

void lt_run_decoder(const lt_model *model, const lt_step *step) {
    lt_pass p = lt_begin_main_pass(model, step);
    lt_plan_attention(&p);
    lt_run_layers(&p, 0, model->config.num_hidden_layers);
    lt_answer(&p, step, normalise_residual);
}
