/* The attention sublayer around MLA or GQA: the norm, the QKV projection and the output projection. */
#include "model/layers/pass.h"

void lt_plan_attention(const lt_pass *p) {
    if (p->config->attention == LT_LATENT_ATTENTION)
        lt_plan_mla(p);
}

void lt_store_keys(const lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    lt_add_norm(p, w->attention_norm, NULL, p->batch.rows);
    lt_project(p, w->qkv, w->qkv_bias, p->buffers->normed, w->qkv.cols, p->buffers->qkv);
    if (p->config->attention == LT_LATENT_ATTENTION)
        lt_store_mla(p, w, layer);
    else
        lt_store_gqa(p, w, layer);
}

void lt_attend(lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    if (p->config->attention == LT_LATENT_ATTENTION)
        lt_attend_mla(p, w, layer);
    else
        lt_attend_gqa(p, w, layer);
    lt_project_to_residual(p, w->o, w->o_bias, p->buffers->heads);
    lt_sum_over_ranks(p);
}
