/* DeepSeek-V3.2's indexer, which chooses the positions that each row attends to. V4's shares its buffers and the
 * choosing. */
#include "model/layers/decoder.h"

#define KEY_NORM_EPS 1e-6F

/* Rows that are scored at a time. On a GPU they fill the card, and take 320 MiB at V3.2's longest context. */
enum { GPU_WINDOW_ROWS = 512, CPU_WINDOW_ROWS = 32 };

/* The fewest rows for each rank that are worth a collective. */
enum { GPU_SHARE_ROWS = 64 };

size_t lt_indexer_lay_out(lt_model *model, int32_t ratio, lt_bump *bump) {
    const lt_model_config *c = &model->config;
    const lt_op_limits *limits = &model->limits;
    lt_index_buffers *b = &model->buffers.index;
    *b = (lt_index_buffers){.head_weight = b->head_weight};
    int32_t keys = lt_keys_seen(limits->context_tokens - 1, ratio);
    if (c->index_topk == 0 || keys <= c->index_topk)
        return 0;
    size_t rows = (size_t)limits->rows;
    lt_index_cache format = {.dtype = model->cache.dtype, .dim = c->index_head_dim};
    b->choice = (lt_sparse_indices){c->index_topk, lt_bump_take(bump, rows * c->index_topk * sizeof(int32_t))};
    lt_bump passing = *bump;
    b->queries = lt_bump_take(&passing, rows * lt_index_query_bytes(format, c->index_n_heads));
    b->window.rows = LT_MIN(limits->rows, model->backend->is_gpu ? GPU_WINDOW_ROWS : CPU_WINDOW_ROWS);
    b->window.stride = LT_ROUND_UP(keys, LT_PAGE_TOKENS);
    b->window.ratio = ratio;
    b->window.scores = lt_bump_take(&passing, sizeof(float) * b->window.rows * b->window.stride);
    return passing.used;
}

static lt_indexer indexer_of(const lt_pass *p, int32_t layer) {
    void *pages = lt_kv_region(&p->model->kv, layer, LT_INDEXER_REGION);
    return (lt_indexer){.cache = {pages, p->model->cache.dtype, p->config->index_head_dim},
                        .heads = p->config->index_n_heads,
                        .top_k = p->config->index_topk,
                        .queries = p->buffers->index.queries};
}

void lt_weigh_index_heads(const lt_pass *p, const lt_layer_weights *w) {
    lt_project_to_f32(p, w->index_weights, p->buffers->index.head_weight);
}

void lt_store_index(const lt_pass *p, int32_t layer) {
    const lt_weights *weights = &p->model->weights;
    const lt_layer_weights *w = &weights->layers[layer];
    const lt_buffers *b = p->buffers;
    p->ops->index_store(p->backend, &(lt_index_store_params){.batch = p->batch,
                                                             .indexer = indexer_of(p, layer),
                                                             .key = lt_advance(p, b->qkv, weights->index_key_row),
                                                             .query = lt_advance(p, b->query, weights->index_query_row),
                                                             .key_stride = w->qkv.rows,
                                                             .query_stride = w->q_b.rows,
                                                             .head_weight = b->index.head_weight,
                                                             .norm_weight = w->index_norm,
                                                             .norm_bias = w->index_norm_bias,
                                                             .eps = KEY_NORM_EPS,
                                                             .angles = b->angles,
                                                             .rope_dim = p->config->qk_rope_head_dim,
                                                             .interleaved = p->config->indexer_rope_interleave});
}

void lt_choose_positions(const lt_pass *p, int32_t layer) {
    lt_choose_with(p, indexer_of(p, layer));
}

static void choose_for_rows(const lt_pass *p, lt_indexer indexer, int32_t first, int32_t end) {
    const lt_index_buffers *b = &p->buffers->index;
    lt_index_window window = b->window;
    for (window.first_row = first; window.first_row < end; window.first_row += window.rows) {
        window.rows = LT_MIN(window.rows, end - window.first_row);
        p->ops->index_scores(p->backend, &(lt_index_scores_params){p->batch, indexer, window});
        p->ops->index_choose(p->backend, &(lt_index_choose_params){p->batch, window, b->choice});
    }
}

/* Under tensor parallelism the indexer is the same on every rank, so the ranks divide those rows of a long chunk that
 * have a list, and gather the lists. */
void lt_choose_with(const lt_pass *p, lt_indexer indexer) {
    const lt_index_buffers *b = &p->buffers->index;
    int32_t done = 0, top_k = b->choice.top_k, ratio = b->window.ratio;
    for (int32_t i = 0; p->model->divides_rows && p->host_sequence && i < p->batch.sequences; i++) {
        const lt_sequence *s = &p->host_sequence[i];
        lt_group *group = p->model->group;
        int32_t first_listed = ratio ? ratio * (top_k + 1) - 1 : top_k, end = s->first_row + s->rows;
        int32_t first = s->first_row + LT_MAX(first_listed - s->position, 0);
        if (s->position == LT_FROM_SLOT || end - first < (p->backend->is_gpu ? GPU_SHARE_ROWS : 1) * group->ranks)
            continue;
        const lt_spread_rows lists = {.data = b->choice.cache_row + (int64_t)first * top_k,
                                      .rows = lt_divide_rows(p, end - first),
                                      .row_bytes = sizeof *b->choice.cache_row * top_k};
        int32_t own = first + lt_rows_before(&lists.rows, group->rank);
        choose_for_rows(p, indexer, done, s->first_row);
        choose_for_rows(p, indexer, own, own + lists.rows.of[group->rank]);
        lt_gather_rows(p, &lists);
        done = end;
    }
    choose_for_rows(p, indexer, done, p->batch.rows);
}
