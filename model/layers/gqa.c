/* Grouped-query attention (GQA) over the paged KV cache, for the dense Llama and Qwen models. */
#include "model/layers/pass.h"

void lt_store_gqa(const lt_pass *p, const lt_layer_weights *w, int32_t layer) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    p->ops->gqa_store(p->backend, &(lt_gqa_store_params){.batch = p->batch,
                                                         .cache = lt_grouped_cache(p->model, layer),
                                                         .heads = c->num_attention_heads,
                                                         .q = b->qkv,
                                                         .k = lt_advance(p, b->qkv, p->model->weights.key_row),
                                                         .v = lt_advance(p, b->qkv, p->model->weights.value_row),
                                                         .stride = w->qkv.rows,
                                                         .q_norm_weight = w->q_norm,
                                                         .k_norm_weight = w->k_norm,
                                                         .eps = c->rms_norm_eps,
                                                         .angles = b->angles});
}

void lt_attend_gqa(const lt_pass *p, const lt_layer_weights *w, int32_t layer) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    p->ops->gqa_attention(p->backend, &(lt_gqa_attention_params){.batch = p->batch,
                                                                 .cache = lt_grouped_cache(p->model, layer),
                                                                 .heads = c->num_attention_heads,
                                                                 .scale = lt_model_softmax_scale(c),
                                                                 .q = b->qkv,
                                                                 .q_stride = w->qkv.rows,
                                                                 .out = b->heads});
}
