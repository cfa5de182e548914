/* V4.1's step.
 *
 * The layers above the last KV source see earlier tokens only through their windows and that source's cache. So a layer
 * there needs only the positions from which a chain of windows leads to the last layer's own: 127 more for each layer
 * above it. Those layers drop the earlier rows of the step's first sequence, which is its longest prompt chunk. The
 * first rows that a layer keeps see a stale window, and are the ones that the next layer drops, so the result is exact.
 */
#include "model/arch/deepseek_v41/deepseek_v41.h"

/* A pass on the last rows of the step's batch. */
typedef struct narrowing {
    const lt_step *step;
    lt_buffers buffers; /* the model's, with what is kept for each row starting at the first that is left */
    lt_rank_rows rank_rows;
} narrowing;

static int32_t rows_to_drop(const lt_pass *p, lt_lead lead, int32_t layer) {
    const lt_model_config *c = p->config;
    int32_t kept = c->sliding_window + LT_MAX_DRAFTS + LT_V4_SLACK; /* by the last windows, for drafts and snapshots */
    int32_t above = c->num_hidden_layers - 1 - LT_MIN(layer, lt_dspark_first_target(p->model));
    int32_t unneeded = lead.rows + lead.unneeded - kept - above * (c->sliding_window - 1);
    return LT_MAX(LT_MIN(unneeded, lead.rows - 1), 0);
}

static void skip_list(lt_sparse_indices *list, int64_t rows) {
    if (list->top_k)
        list->cache_row += rows * list->top_k;
}

/* No row moves: the addresses do. */
static void skip_rows(lt_v4_pass *v, lt_buffers *b, int32_t rows) {
    lt_pass *p = &v->common;
    lt_v41_buffers *own = LT_OWN(lt_v41_buffers, b->own);
    int64_t hidden = p->config->hidden_size, rope_dim = p->config->qk_rope_head_dim;
    v->first_row += rows;
    v->update = v->update ? v->update + rows : NULL;
    v->pre = v->pre ? v->pre + (int64_t)rows * LT_STREAMS : NULL;
    for (size_t i = 0; i < LT_COUNT(own->v4.update); i++) {
        own->v4.update[i] += rows;
        own->v4.pre[i] += (int64_t)rows * LT_STREAMS;
    }
    own->v4.streams = lt_advance(p, own->v4.streams, rows * hidden * LT_STREAMS);
    p->addends = lt_advance(p, (void *)p->addends, rows * hidden * p->addend_count);
    b->normed = lt_advance(p, b->normed, rows * hidden);
    b->angles += rows * rope_dim;
    own->v4.compress_angles += rows * rope_dim;
    skip_list(&b->index.choice, rows);
    skip_list(&own->candidates, rows);
    p->batch.rows -= rows;
    p->batch.token += rows;
    p->batch.position = b->position += rows;
    p->batch.cache_row = b->cache_row += rows;
}

static void narrow(lt_v4_pass *v, narrowing *n, int32_t layer) {
    lt_pass *p = &v->common;
    const lt_step_ranks *ranks = n->step->ranks;
    if (ranks) {
        for (int32_t rank = 0; rank < p->model->group->ranks; rank++)
            n->rank_rows.of[rank] = ranks->rows.of[rank] - rows_to_drop(p, ranks->lead[rank], layer);
        p->rank_rows = &n->rank_rows;
    }
    int32_t dropped = rows_to_drop(p, n->step->shape.lead, layer);
    if (dropped == v->first_row)
        return;
    if (v->first_row == 0)
        n->buffers = *p->buffers;
    p->buffers = &n->buffers;
    p->host_sequence = NULL;
    skip_rows(v, &n->buffers, dropped - v->first_row);
    p->batch.sequence = lt_v41_buffers_of(p)->narrowed;
    p->ops->drop_rows(p->backend,
                      &(lt_drop_rows_params){p->batch.sequences, dropped, n->step->sequence, p->batch.sequence});
    lt_v4_plan_attention(p, 0);
}

void lt_v41_forward(const lt_model *model, const lt_step *step) {
    const lt_model_config *c = &model->config;
    int32_t last_whole = lt_v41_latest(c, c->num_hidden_layers, LT_KV_SOURCE | LT_HAS_ENGRAM);
    bool may_narrow = last_whole < lt_dspark_first_target(model);
    narrowing n = {.step = step};
    lt_v4_pass v = lt_v4_begin_main_pass(model, step);
    lt_pass *p = &v.common;
    lt_engram_begin(p);
    for (int32_t layer = 0; layer < c->num_hidden_layers; layer++) {
        const lt_layer_weights *w = &model->weights.layers[layer];
        if (may_narrow && layer > last_whole)
            narrow(&v, &n, layer);
        if (lt_v41_is(c, layer, LT_HAS_ENGRAM))
            lt_engram_apply(&v, layer);
        lt_dspark_take_means(&v, layer);
        lt_v4_mix(&v, &lt_v4_layer_of(w)->attention_mhc, w->attention_norm);
        if (lt_v41_is(c, layer, LT_KV_SOURCE))
            lt_v41_store_entries(p, layer);
        if (may_narrow && layer == last_whole)
            narrow(&v, &n, layer);
        lt_v41_attend(p, layer);
        lt_v4_mix(&v, &lt_v4_layer_of(w)->ffn_mhc, w->ffn_norm);
        lt_run_experts(p, w);
    }
    lt_answer(p, step, lt_v4_final_states);
}
