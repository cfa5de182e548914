/* V4's attention sublayer: a window of keys, the compressed entries of what came before, and an output projection in
 * groups of heads. The counts of heads and groups are those of the weights in hand. */
#include "model/arch/deepseek_v4/deepseek_v4.h"

static int32_t heads_of(const lt_pass *p, const lt_layer_weights *w) {
    const lt_matrix *o_a = &lt_v4_layer_of(w)->o_a;
    return o_a->count * o_a->cols / p->config->head_dim;
}

void lt_v4_plan_attention(const lt_pass *p, int32_t first_layer) {
    p->ops->v4_plan(p->backend, &(lt_v4_plan_params){.batch = lt_attending_batch(p),
                                                     .cache = lt_compressed_cache(p->model, first_layer),
                                                     .heads = heads_of(p, &p->model->weights.layers[0]),
                                                     .top_k = p->buffers->index.choice.top_k});
}

static lt_v4_compressor compressor_of(const lt_pass *p, const lt_v4_layer *w, const lt_compressor_weights *own) {
    const float *input = lt_v4_buffers_of(p)->compressor_input;
    return (lt_v4_compressor){.value = input + own->value_row,
                              .gate = input + own->gate_row,
                              .stride = w->compress.rows,
                              .bias = own->position_bias,
                              .norm_weight = own->norm};
}

static lt_v4_store_params describe_store(const lt_pass *p, int32_t layer) {
    const lt_weights *weights = &p->model->weights;
    const lt_layer_weights *w = &weights->layers[layer];
    const lt_buffers *b = p->buffers;
    const lt_v4_layer *own = lt_v4_layer_of(w);
    lt_v4_cache cache = lt_compressed_cache(p->model, layer);
    lt_v4_store_params store = {.batch = p->batch,
                                .cache = cache,
                                .key = lt_advance(p, b->qkv, weights->key_row),
                                .key_stride = w->qkv.rows,
                                .norm_weight = w->k_norm,
                                .eps = p->config->rms_norm_eps,
                                .angles = cache.ratio ? lt_v4_buffers_of(p)->compress_angles : b->angles,
                                .frequency = cache.ratio ? LT_OWN(const lt_v4_weights, weights->own)->compress_frequency
                                                         : weights->rope_frequency,
                                .spilled = lt_v4_buffers_of(p)->spilled};
    if (cache.ratio && !cache.shares_entries)
        store.compressor = compressor_of(p, own, &own->compressor);
    if (cache.ratio == LT_INDEXED_RATIO) {
        store.index_compressor = compressor_of(p, own, &own->index_compressor);
        store.indexer = (lt_indexer){.cache = lt_v4_index_cache(cache),
                                     .heads = p->config->index_n_heads,
                                     .top_k = p->config->index_topk,
                                     .queries = b->index.queries};
        store.index_query = lt_advance(p, b->query, weights->index_query_row);
        store.index_query_stride = w->q_b.rows;
        store.head_weight = lt_v4_buffers_of(p)->compressor_input + own->index_weight_row;
        store.head_weight_stride = own->compress.rows;
    }
    return store;
}

void lt_v4_store_window(const lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    lt_v4_store_params store = describe_store(p, layer);
    lt_project(p, w->qkv, NULL, p->buffers->normed, w->qkv.cols, p->buffers->qkv);
    p->ops->v4_store(p->backend, &store);
}

static void project_input(const lt_pass *p, const lt_layer_weights *w, bool defers_queries) {
    const lt_buffers *b = p->buffers;
    lt_project(p, w->qkv, NULL, b->normed, w->qkv.cols, b->qkv);
    if (lt_v4_layer_of(w)->compress.rows && !p->config->shares_entries)
        lt_project_to_f32(p, lt_v4_layer_of(w)->compress, lt_v4_buffers_of(p)->compressor_input);
    p->ops->norm(p->backend, &(lt_norm_params){.rows = p->batch.rows,
                                               .dim = w->q_b.cols,
                                               .x = b->qkv,
                                               .x_stride = w->qkv.rows,
                                               .weight = w->q_norm,
                                               .eps = p->config->rms_norm_eps});
    lt_project_queries(p, w, defers_queries);
}

/* Many rows are faster as a dense GEMM for each group, which a GPU may give to cuBLASLt. Where every dense
 * GEMM must round its input, wo_a stays batched, so that a row's result does not depend on its chunk. */
static bool takes_groups_singly(const lt_pass *p, lt_matrix o_a) {
    enum { MANY_BF16_ROWS = 65, MANY_FP8_ROWS = 1536 };
    if (o_a.dtype == LT_BF16)
        return p->batch.rows >= MANY_BF16_ROWS;
    return p->batch.rows >= MANY_FP8_ROWS && p->backend->options.activations != LT_ACTIVATIONS_FP8;
}

static void project_output(lt_pass *p, const lt_layer_weights *w) {
    lt_matrix o_a = lt_v4_layer_of(w)->o_a;
    lt_before_output(p);
    int32_t at_once = takes_groups_singly(p, o_a) ? 1 : o_a.count;
    for (int32_t group = 0; group < o_a.count; group += at_once) {
        lt_matrix some = lt_target_of(&(lt_piece){.to = o_a, .index = group, .rows = o_a.rows});
        some.count = at_once;
        p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                       .weight = some,
                                                       .x = lt_advance(p, p->buffers->mixed, group * some.cols),
                                                       .x_stride = (int64_t)o_a.count * some.cols,
                                                       .x_matrix_stride = some.cols,
                                                       .out = lt_advance(p, p->buffers->heads, group * some.rows),
                                                       .out_stride = w->o.cols,
                                                       .out_matrix_stride = some.rows});
    }
    lt_project_to_residual(p, w->o, NULL, p->buffers->heads);
    lt_sum_over_ranks(p);
}

void lt_v4_begin_attention(const lt_pass *p, int32_t layer) {
    lt_v4_store_params store = describe_store(p, layer);
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    bool defers_queries = store.indexer.queries && lt_defers_index_queries(p, w);
    project_input(p, w, defers_queries);
    if (defers_queries)
        store.indexer.queries = NULL;
    p->ops->v4_store(p->backend, &store);
}

void lt_v4_finish_attention(lt_pass *p, int32_t layer, lt_v4_cache cache, lt_sparse_indices choice) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    const lt_buffers *b = p->buffers;
    lt_v4_store_params store = describe_store(p, layer);
    p->ops->v4_attention(p->backend, &(lt_v4_attention_params){.batch = lt_attending_batch(p),
                                                               .cache = cache,
                                                               .heads = heads_of(p, w),
                                                               .scale = lt_model_softmax_scale(p->config),
                                                               .eps = p->config->rms_norm_eps,
                                                               .q = b->query,
                                                               .q_stride = w->q_b.rows,
                                                               .sinks = lt_v4_layer_of(w)->sinks,
                                                               .angles = store.angles,
                                                               .spilled = store.spilled,
                                                               .choice = choice,
                                                               .out = b->mixed,
                                                               .skips_norm = cache.shares_entries});
    project_output(p, w);
}

static void store_index_queries(const lt_pass *slice, int32_t layer, int32_t first, lt_indexer indexer) {
    lt_v4_store_params store = describe_store(slice, layer);
    store.key = NULL;
    store.indexer = indexer;
    store.angles += (int64_t)first * store.cache.rope_dim;
    store.head_weight += first * store.head_weight_stride;
    slice->ops->v4_store(slice->backend, &store);
}

void lt_v4_attend(lt_pass *p, int32_t layer) {
    lt_v4_store_params store = describe_store(p, layer);
    bool chooses = store.indexer.queries != NULL;
    lt_v4_begin_attention(p, layer);
    if (chooses)
        lt_choose_with(p, layer, store.indexer, store_index_queries);
    lt_v4_finish_attention(p, layer, store.cache, chooses ? p->buffers->index.choice : (lt_sparse_indices){0});
}

int64_t lt_v4_layer_multiplications(const lt_model *model) {
    const lt_model_config *c = &model->config;
    int64_t hidden = c->hidden_size, queries = (int64_t)c->num_attention_heads * c->head_dim;
    return lt_ffn_multiplications(model) + c->q_lora_rank * (hidden + queries) +
           c->o_lora_rank * (queries + c->o_groups * hidden) + 2 * queries * c->sliding_window;
}
