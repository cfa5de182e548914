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

static lt_index_store_params describe_store(const lt_pass *p, int32_t layer) {
    const lt_weights *weights = &p->model->weights;
    const lt_layer_weights *w = &weights->layers[layer];
    const lt_buffers *b = p->buffers;
    return (lt_index_store_params){.batch = p->batch,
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
                                   .interleaved = p->config->indexer_rope_interleave};
}

void lt_store_index(const lt_pass *p, int32_t layer) {
    lt_index_store_params store = describe_store(p, layer);
    if (lt_defers_index_queries(p, &p->model->weights.layers[layer]))
        store.query = NULL;
    p->ops->index_store(p->backend, &store);
}

static void store_queries(const lt_pass *slice, int32_t layer, int32_t first, lt_indexer indexer) {
    lt_index_store_params store = describe_store(slice, layer);
    store.key = NULL;
    store.indexer = indexer;
    store.head_weight += (int64_t)first * indexer.heads;
    slice->ops->index_store(slice->backend, &store);
}

void lt_choose_positions(const lt_pass *p, int32_t layer) {
    lt_choose_with(p, layer, indexer_of(p, layer), store_queries);
}

/* ---- Choosing. Under tensor parallelism the indexer is the same on every rank, so the ranks divide those rows of a
 * long chunk that have a list, and gather the lists. ---- */

/* Those rows of a sequence, or none if they are too few. */
static lt_part divided_rows(const lt_pass *p, const lt_sequence *s) {
    const lt_index_buffers *b = &p->buffers->index;
    int32_t unlisted = LT_MAX(lt_first_listed(b->choice.top_k, b->window.ratio) - s->position, 0);
    int32_t least = (p->backend->is_gpu ? GPU_SHARE_ROWS : 1) * p->model->group->ranks;
    bool pays = s->position != LT_FROM_SLOT && s->rows - unlisted >= least;
    return (lt_part){s->first_row + unlisted, pays ? s->rows - unlisted : 0};
}

static int32_t divisible_sequences(const lt_pass *p) {
    return p->model->divides_rows && p->host_sequence && lt_is_sparse(p) ? p->batch.sequences : 0;
}

/* The 4-bit layouts cannot be cut between rows. */
bool lt_defers_index_queries(const lt_pass *p, const lt_layer_weights *w) {
    bool divides = false;
    for (int32_t i = 0; i < divisible_sequences(p); i++)
        divides |= divided_rows(p, &p->host_sequence[i]).count > 0;
    return divides && !lt_is_4bit(w->q_b.dtype);
}

/* With `count` rows of q_b from `first` on. */
static void project_part(const lt_pass *p, const lt_layer_weights *w, int32_t first, int32_t count) {
    lt_matrix part =
        count == w->q_b.rows ? w->q_b : lt_target_of(&(lt_piece){.to = w->q_b, .first_row = first, .rows = count});
    p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                   .weight = part,
                                                   .x = p->buffers->qkv,
                                                   .x_stride = w->qkv.rows,
                                                   .out = lt_advance(p, p->buffers->query, first),
                                                   .out_stride = w->q_b.rows});
}

void lt_project_queries(const lt_pass *p, const lt_layer_weights *w, bool defers) {
    project_part(p, w, 0, defers ? p->model->weights.index_query_row : w->q_b.rows);
}

typedef struct chooser {
    const lt_pass *p;
    int32_t layer;
    lt_indexer indexer;
    lt_store_index_queries *store; /* NULL if the queries are there */
} chooser;

static void make_queries(const chooser *c, int32_t first, int32_t end) {
    const lt_layer_weights *w = &c->p->model->weights.layers[c->layer];
    int32_t own_row = c->p->model->weights.index_query_row;
    lt_buffers buffers = *c->p->buffers;
    lt_pass slice = *c->p;
    slice.buffers = &buffers;
    lt_skip_rows(&slice, &buffers, first);
    slice.batch.rows = end - first;
    buffers.qkv = lt_advance(&slice, buffers.qkv, (int64_t)first * w->qkv.rows);
    buffers.query = lt_advance(&slice, buffers.query, (int64_t)first * w->q_b.rows);
    lt_indexer indexer = c->indexer;
    indexer.queries = (char *)indexer.queries + first * lt_index_query_bytes(indexer.cache, indexer.heads);
    project_part(&slice, w, own_row, w->q_b.rows - own_row);
    c->store(&slice, c->layer, first, indexer);
}

static void choose_for_rows(const chooser *c, int32_t first, int32_t end) {
    const lt_pass *p = c->p;
    const lt_index_buffers *b = &p->buffers->index;
    if (c->store && first < end)
        make_queries(c, first, end);
    lt_index_window window = b->window;
    for (window.first_row = first; window.first_row < end; window.first_row += window.rows) {
        window.rows = LT_MIN(window.rows, end - window.first_row);
        p->ops->index_scores(p->backend, &(lt_index_scores_params){p->batch, c->indexer, window});
        p->ops->index_choose(p->backend, &(lt_index_choose_params){p->batch, window, b->choice});
    }
}

void lt_choose_with(const lt_pass *p, int32_t layer, lt_indexer indexer, lt_store_index_queries *store) {
    const lt_sparse_indices choice = p->buffers->index.choice;
    const chooser c = {p, layer, indexer, lt_defers_index_queries(p, &p->model->weights.layers[layer]) ? store : NULL};
    int32_t done = 0;
    for (int32_t i = 0; i < divisible_sequences(p); i++) {
        const lt_part rows = divided_rows(p, &p->host_sequence[i]);
        if (rows.count == 0)
            continue;
        int32_t rank = p->model->group->rank;
        const lt_spread_rows lists = {.data = choice.cache_row + (int64_t)rows.first * choice.top_k,
                                      .rows = lt_divide_rows(p, rows.count),
                                      .row_bytes = sizeof *choice.cache_row * choice.top_k};
        int32_t own = rows.first + lt_rows_before(&lists.rows, rank);
        choose_for_rows(&c, done, p->host_sequence[i].first_row);
        choose_for_rows(&c, own, own + lists.rows.of[rank]);
        lt_gather_rows(p, &lists);
        done = rows.first + rows.count;
    }
    choose_for_rows(&c, done, p->batch.rows);
}
