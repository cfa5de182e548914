/* The multi-token prediction layer. Its row at position t is made from token t and the final state at t - 1, and
 * guesses token t + 1. So a page of its cache, like any other, depends on no token after the page. */
#include "model/layers/pass.h"

/* The states are in buffers->normed. */
static void take_input(lt_pass *p, const int32_t *source) {
    const lt_weights *weights = &p->model->weights;
    lt_embeddings found = lt_look_up(p);
    p->ops->draft_input(p->backend, &(lt_draft_input_params){.rows = p->batch.rows,
                                                             .token = found.index,
                                                             .source = source,
                                                             .table = found.table,
                                                             .hidden = p->buffers->normed,
                                                             .embedding_norm = weights->draft.embedding_norm,
                                                             .hidden_norm = weights->draft.hidden_norm,
                                                             .eps = p->config->rms_norm_eps,
                                                             .out = p->buffers->joined,
                                                             .residual = p->buffers->residual});
    lt_project_to_residual(p, weights->draft.projection, NULL, p->buffers->joined);
}

lt_pass lt_begin_draft_pass(const lt_model *model, const lt_step *step, int32_t index) {
    const lt_step_shape *shape = &step->shape;
    const lt_batch batch = {.rows = index ? shape->checks : shape->draft_rows,
                            .sequences = index ? shape->checks : shape->sequences,
                            .max_sequence_rows = index ? 1 : shape->max_sequence_rows,
                            .sequence = step->draft[index].sequence,
                            .pages = step->pages,
                            .token = step->draft[index].token};
    lt_pass p = lt_begin_pass(model, batch, index, NULL);
    if (step->ranks)
        p.rank_rows = index ? &step->ranks->checks : &step->ranks->draft_rows;
    return p;
}

static lt_pass begin(const lt_model *model, const lt_step *step, int32_t index) {
    lt_pass p = lt_begin_draft_pass(model, step, index);
    take_input(&p, index ? NULL : step->draft_source);
    return p;
}

void lt_run_drafter(const lt_pass *p, const lt_step *step) {
    const lt_model *model = p->model;
    int32_t layer = model->config.num_hidden_layers, checks = step->shape.checks;
    lt_add_norm(p, model->weights.final_norm, NULL, p->batch.rows);
    if (step->shape.drafts == 0 || checks == 0) {
        /* Later drafts need only the cache. */
        lt_pass filling = begin(model, step, 0);
        if (lt_is_sparse(&filling))
            lt_plan_attention(&filling);
        lt_store_keys(&filling, layer);
        return;
    }
    /* The first pass also runs the rows of rejected drafts, whose entries the next step overwrites. */
    for (int32_t i = 0; i < step->shape.drafts; i++) {
        lt_pass drafting = begin(model, step, i);
        lt_plan_attention(&drafting);
        lt_run_layer(&drafting, layer);
        lt_add_norm(&drafting, model->weights.draft.final_norm, i ? NULL : model->buffers.last_row, checks);
        lt_run_head(&drafting, checks);
        lt_draw(&drafting, step->draft[i].sample, checks, NULL);
    }
}
