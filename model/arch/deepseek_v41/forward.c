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

static void skip_own_rows(const lt_pass *p, lt_buffers *b, int32_t rows) {
    lt_sparse_indices *candidates = &LT_OWN(lt_v41_buffers, b->own)->candidates;
    lt_v4_layers.skip_rows(p, b, rows);
    if (candidates->top_k)
        candidates->cache_row += (int64_t)rows * candidates->top_k;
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
    skip_own_rows(p, &n->buffers, dropped - v->first_row);
    lt_skip_rows(p, &n->buffers, dropped - v->first_row);
    v->first_row = dropped;
    p->batch.sequence = lt_v41_buffers_of(p)->narrowed;
    p->ops->cut_batch(p->backend, &(lt_cut_batch_params){p->batch.sequences, dropped, p->batch.rows, n->step->sequence,
                                                         p->batch.sequence});
    lt_v4_plan_attention(p, 0);
}

static void attend(lt_pass *p, int32_t layer) {
    if (lt_v41_is(p->config, layer, LT_KV_SOURCE))
        lt_v41_store_entries(p, layer);
    lt_v41_attend(p, layer);
}

static const lt_v4_layer_calls layer_calls = {attend, skip_own_rows};

/* The last layer that needs all rows, which it drops once their entries are stored. */
static void run_narrowing_layer(lt_v4_pass *v, narrowing *n, int32_t layer) {
    lt_pass *p = &v->common;
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    lt_v4_mix(v, &lt_v4_layer_of(w)->attention_mhc, w->attention_norm);
    if (lt_v41_is(p->config, layer, LT_KV_SOURCE))
        lt_v41_store_entries(p, layer);
    narrow(v, n, layer);
    lt_v41_attend(p, layer);
    lt_v4_mix(v, &lt_v4_layer_of(w)->ffn_mhc, w->ffn_norm);
    lt_run_experts(p, w);
}

void lt_v41_forward(const lt_model *model, const lt_step *step) {
    const lt_model_config *c = &model->config;
    int32_t layers = c->num_hidden_layers, last_whole = lt_v41_latest(c, layers, LT_KV_SOURCE | LT_HAS_ENGRAM);
    int32_t first_narrow = last_whole < lt_dspark_first_target(model) ? last_whole : layers;
    narrowing n = {.step = step};
    lt_v4_pass v = lt_v4_begin_main_pass(model, step);
    lt_engram_begin(&v.common);
    for (int32_t layer = 0, end = 1; layer < layers; layer = end++) {
        if (layer > first_narrow)
            narrow(&v, &n, layer);
        if (lt_v41_is(c, layer, LT_HAS_ENGRAM))
            lt_engram_apply(&v, layer);
        while (end < first_narrow && !lt_v41_is(c, end, LT_HAS_ENGRAM))
            end++;
        if (layer == first_narrow)
            run_narrowing_layer(&v, &n, layer);
        else
            lt_v4_run_layers(&v, &layer_calls, layer, end);
    }
    lt_answer(&v.common, step, lt_v4_final_states);
}
