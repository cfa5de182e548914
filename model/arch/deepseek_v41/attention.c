/* V4.1's attention sublayer. A KV source compresses tokens into entries, an index source chooses each row's best
 * entries, and every layer attends to its own window and to the latest choice. */
#include "model/arch/deepseek_v41/deepseek_v41.h"

void lt_v41_store_entries(const lt_pass *p, int32_t layer) {
    const lt_v41_layer *w = lt_v41_layer_of(p->model, layer);
    const lt_v41_buffers *b = lt_v41_buffers_of(p);
    const float *frequency = LT_OWN(const lt_v4_weights, p->model->weights.own)->compress_frequency;
    lt_v4_cache cache = lt_v41_cache(p->model, layer);
    lt_project_to_f32(p, w->v4.compress, b->v4.compressor_input);
    p->ops->v41_compress(p->backend,
                         &(lt_v41_compress_params){.batch = p->batch,
                                                   .cache = cache,
                                                   .pairs = lt_v41_pairs(p->model, layer),
                                                   .value = b->v4.compressor_input,
                                                   .gate = b->v4.compressor_input + w->v4.compressor.gate_row,
                                                   .stride = w->v4.compress.rows,
                                                   .norm_weight = w->v4.compressor.norm,
                                                   .eps = p->config->rms_norm_eps,
                                                   .frequency = frequency,
                                                   .latent = b->latent});
    lt_project(p, w->index_key, NULL, b->latent, w->index_key.cols, b->index_key);
    p->ops->v41_index_keys(p->backend,
                           &(lt_v41_index_keys_params){.batch = p->batch,
                                                       .cache = cache,
                                                       .key = b->index_key,
                                                       .norm_weight = p->model->weights.layers[layer].index_norm,
                                                       .eps = p->config->rms_norm_eps,
                                                       .frequency = frequency});
}

/* As many rows as the scores' buffer holds at the longest context. */
static lt_index_window first_window(const lt_pass *p, int32_t layer) {
    const lt_v41_buffers *b = lt_v41_buffers_of(p);
    lt_index_window window = {.scores = p->buffers->index.window.scores, .ratio = p->config->compress_ratios[layer]};
    if (lt_v41_latest(p->config, layer - 1, LT_CANDIDATE_SOURCE) >= 0)
        window.candidates = b->candidates;
    int32_t keys = lt_index_view_at(&window, p->model->limits.context_tokens - 1).count;
    window.stride = LT_ROUND_UP(LT_MAX(keys, 1), LT_PAGE_TOKENS);
    window.rows = (int32_t)LT_MIN(b->score_floats / (size_t)window.stride, (size_t)p->batch.rows);
    return window;
}

static void choose(const lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    const lt_v41_buffers *b = lt_v41_buffers_of(p);
    const lt_v41_indexer indexer = {.cache = lt_v41_cache(p->model, layer),
                                    .heads = p->config->index_n_heads,
                                    .top_k = p->config->index_topk,
                                    .query = lt_advance(p, p->buffers->query, p->model->weights.index_query_row),
                                    .query_stride = w->q_b.rows,
                                    .head_weight = p->buffers->index.head_weight};
    p->ops->v41_index_queries(p->backend, &(lt_v41_index_queries_params){p->batch, indexer, b->v4.compress_angles});
    float *block_scores = lt_v41_is(p->config, layer, LT_CANDIDATE_SOURCE) ? b->block_scores : NULL;
    for (lt_index_window window = first_window(p, layer); window.first_row < p->batch.rows;
         window.first_row += window.rows) {
        window.rows = LT_MIN(window.rows, p->batch.rows - window.first_row);
        p->ops->v41_index_scores(p->backend, &(lt_v41_index_scores_params){p->batch, indexer, window, block_scores});
        p->ops->index_choose(p->backend, &(lt_index_choose_params){p->batch, window, p->buffers->index.choice});
        if (!block_scores)
            continue;
        lt_index_window blocks = window;
        blocks.scores = block_scores;
        blocks.stride /= LT_V41_BLOCK_KEYS;
        blocks.of_blocks = true;
        p->ops->index_choose(p->backend, &(lt_index_choose_params){p->batch, blocks, b->candidates});
    }
}

void lt_v41_attend(lt_pass *p, int32_t layer) {
    lt_v4_cache cache = lt_v41_cache(p->model, layer);
    bool chooses = lt_is_sparse(p) && lt_v41_is(p->config, layer, LT_INDEX_SOURCE);
    if (chooses)
        lt_project_to_f32(p, p->model->weights.layers[layer].index_weights, p->buffers->index.head_weight);
    lt_v4_begin_attention(p, layer);
    if (chooses)
        choose(p, layer);
    lt_v4_finish_attention(p, layer, cache, cache.ratio ? p->buffers->index.choice : (lt_sparse_indices){0});
}
