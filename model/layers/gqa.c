/* Grouped-query attention (GQA) over the paged KV cache, for the dense Llama and Qwen models. */
#include "model/layers/decoder.h"

static lt_gqa_cache format_of(const lt_model_config *c, lt_dtype dtype, void *pages) {
    return (lt_gqa_cache){pages, dtype, c->num_key_value_heads, c->head_dim};
}

void lt_declare_gqa_cache(const lt_model_config *config, lt_cache_spec *spec) {
    for (int32_t layer = 0; layer < spec->layers; layer++)
        spec->region[layer][0].bytes.page = lt_gqa_page_bytes(format_of(config, spec->dtype, NULL));
}

static lt_gqa_cache cache_of(const lt_model *model, int32_t layer) {
    return format_of(&model->config, model->cache.dtype, lt_kv_region(&model->kv, layer, 0));
}

static void plan(const lt_pass *p) {
    p->ops->gqa_plan(p->backend, &(lt_gqa_plan_params){.batch = p->batch,
                                                       .cache = cache_of(p->model, 0),
                                                       .heads = p->config->num_attention_heads});
}

static void store(const lt_pass *p, const lt_layer_weights *w, int32_t layer) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    p->ops->gqa_store(p->backend, &(lt_gqa_store_params){.batch = p->batch,
                                                         .cache = cache_of(p->model, layer),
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

static void attend(const lt_pass *p, const lt_layer_weights *w, int32_t layer) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    p->ops->gqa_attention(p->backend, &(lt_gqa_attention_params){.batch = p->batch,
                                                                 .cache = cache_of(p->model, layer),
                                                                 .heads = c->num_attention_heads,
                                                                 .scale = lt_model_softmax_scale(c),
                                                                 .q = b->qkv,
                                                                 .q_stride = w->qkv.rows,
                                                                 .out = b->heads,
                                                                 .host_sequence = p->host_sequence});
}

static void run(const lt_pass *p, const lt_layer_weights *w, int32_t layer, bool attends) {
    store(p, w, layer);
    if (attends)
        attend(p, w, layer);
}

const lt_attention_sublayer lt_gqa_sublayer = {plan, run};

/* The cost of prefill goes by multiplications in a layer: a token's own, over those for each token before it. */
void lt_assess_gqa(const lt_model *model, lt_runner_info *info) {
    const lt_model_config *c = &model->config;
    int64_t heads = c->num_attention_heads;
    int64_t own = lt_ffn_multiplications(model) + 2 * (heads + c->num_key_value_heads) * c->head_dim * c->hidden_size;
    info->tuned_attention =
        lt_attention_is_tuned(model, lt_gqa_shape(cache_of(model, 0), (int32_t)heads, (lt_batch){0}));
    info->prefill_cost.paged.parity = (int32_t)LT_MIN(LT_CEIL_DIV(own, 2 * heads * c->head_dim), INT32_MAX);
}
