/* V4's multi-token prediction block. Its row at position t is made from token t and the four streams that left the last
 * layer at t - 1, and guesses token t + 1. */
#include "model/arch/deepseek_v4/pass.h"

/* A product takes no more rows than a step can have, and the streams are four rows for each. */
static void project_streams(const lt_pass *p, lt_matrix weight) {
    const lt_v4_buffers *b = &p->buffers->v4;
    int32_t rows = LT_STREAMS * p->batch.rows, most = p->model->limits.rows;
    for (int32_t first = 0; first < rows; first += most) {
        size_t offset = (size_t)first * weight.cols * lt_dtype_bytes(p->backend->act);
        p->ops->linear(p->backend, &(lt_linear_params){.rows = LT_MIN(rows - first, most),
                                                       .weight = weight,
                                                       .x = (char *)b->draft_streams + offset,
                                                       .x_stride = weight.cols,
                                                       .out = (char *)b->streams + offset,
                                                       .out_stride = weight.rows});
    }
}

/* The projected embedding is left as the addend, which every stream then takes whole. */
static lt_v4_pass begin(const lt_v4_pass *before, const int32_t *source, const lt_step *step, int32_t index) {
    const lt_model *model = before->common.model;
    const lt_draft_weights *w = &model->weights.draft;
    const lt_buffers *b = &model->buffers;
    lt_v4_pass v = {.common = lt_begin_draft_pass(model, step, index)};
    lt_pass *p = &v.common;
    lt_embed(p);
    p->ops->mhc_draft(p->backend, &(lt_mhc_draft_params){.rows = p->batch.rows,
                                                         .state = lt_v4_state(before),
                                                         .source = source,
                                                         .embedding = b->residual,
                                                         .embedding_norm = w->embedding_norm,
                                                         .hidden_norm = w->hidden_norm,
                                                         .eps = p->config->rms_norm_eps,
                                                         .embedding_out = b->v4.draft_embedding,
                                                         .streams_out = b->v4.draft_streams});
    project_streams(p, w->hidden_projection);
    lt_project(p, w->embedding_projection, NULL, b->v4.draft_embedding, w->embedding_projection.cols, b->delta);
    p->addends = b->delta;
    p->addend_count = 1;
    return v;
}

void lt_v4_run_drafter(const lt_v4_pass *v, const lt_step *step) {
    const lt_model *model = v->common.model;
    const lt_draft_weights *draft = &model->weights.draft;
    int32_t layer = model->config.num_hidden_layers, checks = step->shape.checks;
    lt_v4_pass drafting = begin(v, step->draft_source, step, 0);
    if (step->shape.drafts == 0 || checks == 0) {
        /* Later drafts need only the window. */
        const lt_layer_weights *w = &model->weights.layers[layer];
        lt_v4_mix(&drafting, &w->attention_mhc, w->attention_norm);
        lt_v4_store_window(&drafting.common, layer);
        return;
    }
    /* The first pass also runs the rows of rejected drafts. The later ones have a row for each check. */
    for (int32_t i = 0; i < step->shape.drafts; i++) {
        const int32_t *last_rows = i ? NULL : model->buffers.last_row;
        lt_v4_plan_attention(&drafting.common);
        lt_v4_run_layer(&drafting, layer);
        lt_v4_collapse(&drafting, &draft->head_mhc, draft->final_norm, last_rows, checks);
        lt_run_head(&drafting.common, checks);
        lt_draw(&drafting.common, step->draft[i].sample, checks, NULL);
        if (i + 1 < step->shape.drafts)
            drafting = begin(&drafting, last_rows, step, i + 1);
    }
}
