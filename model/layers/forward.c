/* A step: its batch before the layers, and after them its scores, its samples and the drafter. */
#include "model/arch/arch.h"
#include "model/layers/pass.h"

/* Resolves the batch, whose position and cache_row it supplies, and its RoPE angles. The last three arguments are those
 * of lt_begin_step_params. */
static lt_pass begin_pass(const lt_model *model, lt_batch batch, int32_t first_token, const bool *repeats,
                          int32_t *last_position) {
    const lt_model_config *c = &model->config;
    const lt_buffers *b = &model->buffers;
    batch.position = b->position;
    batch.cache_row = b->cache_row;
    lt_pass p = {.model = model,
                 .backend = model->backend,
                 .ops = model->backend->ops,
                 .config = c,
                 .buffers = b,
                 .batch = batch,
                 .last_position = last_position};
    p.ops->begin_step(p.backend, &(lt_begin_step_params){.batch = batch,
                                                         .slots = b->slots,
                                                         .first_token = first_token,
                                                         .repeats = repeats,
                                                         .last_position = last_position,
                                                         .spare_row = (model->kv.pages - 1) * model->cache.page_tokens,
                                                         .page_tokens = model->cache.page_tokens});
    p.ops->rope_angles(p.backend, &(lt_rope_angles_params){.rows = batch.rows,
                                                           .pairs = c->rope.dim / 2,
                                                           .position = b->position,
                                                           .frequency = model->weights.rope_frequency,
                                                           .factor = lt_rope_amplitude(&c->rope),
                                                           .angles = b->angles});
    return p;
}

/* Takes the final states of as many of the `left` rows as the logits hold, and returns their number. */
static int32_t take_states(const lt_pass *p, lt_final_states *final_states, const int32_t *gather, int32_t left) {
    int32_t rows = LT_MIN(left, p->model->limits.logit_rows);
    final_states(p, gather, rows);
    return rows;
}

static void score(const lt_pass *p, const lt_step *step, lt_final_states *final_states) {
    for (int32_t first = 0; first < step->shape.scores;) {
        int32_t rows = take_states(p, final_states, step->score_source + first, step->shape.scores - first);
        lt_run_head(p, rows);
        if (lt_has_logits(p))
            p->ops->score(p->backend, &(lt_score_params){.rows = rows,
                                                         .vocab = p->config->vocab_size,
                                                         .logits = p->buffers->logits,
                                                         .target = step->score_target + first,
                                                         .out = step->scored + first});
        if (lt_has_logits(p) && step->shape.lists_likeliest)
            p->ops->sample(p->backend, &(lt_sample_params){.rows = rows,
                                                           .vocab = p->config->vocab_size,
                                                           .logits = p->buffers->logits,
                                                           .row = step->score_sample + first,
                                                           .slots = p->buffers->slots,
                                                           .out = step->likeliest + first});
        first += rows;
    }
}

static void sample(const lt_pass *p, const lt_step *step, lt_final_states *final_states) {
    for (int32_t first = 0; first < step->shape.samples;) {
        int32_t rows = take_states(p, final_states, step->sample_source + first, step->shape.samples - first);
        lt_draw(p, step, step->sample + first, rows, step->sampled + first);
        first += rows;
    }
    p->ops->accept(p->backend, &(lt_accept_params){.checks = step->shape.checks,
                                                   .vocab = p->config->vocab_size,
                                                   .check = step->check,
                                                   .sequence = step->sequence,
                                                   .sampled = step->sampled,
                                                   .slots = p->buffers->slots,
                                                   .seen = p->buffers->seen,
                                                   .accepted = step->accepted,
                                                   .draft_sequence = step->draft[0].sequence,
                                                   .draft_token = step->draft[0].token,
                                                   .last_row = p->buffers->last_row});
}

void lt_answer(const lt_pass *p, const lt_step *step, lt_final_states *final_states) {
    if (step->before_sampling)
        step->before_sampling(step->context);
    score(p, step, final_states);
    if (step->shape.checks)
        sample(p, step, final_states);
    if (p->model->weights.drafter)
        p->config->drafter->run(p, step);
}

/* Divides the step's rows for drafts among its sequences. Returns the most rows that one can then have. */
static int32_t share_drafts(const lt_model *model, const lt_step *step) {
    const lt_step_shape *shape = &step->shape;
    if (!shape->shares_drafts || !shape->checks)
        return shape->max_sequence_rows;
    model->backend->ops->share_drafts(model->backend, &(lt_share_drafts_params){.checks = shape->checks,
                                                                                .offer = step->offer,
                                                                                .slots = model->buffers.slots,
                                                                                .check = step->check,
                                                                                .sequence = step->sequence,
                                                                                .sample = step->sample,
                                                                                .sample_source = step->sample_source,
                                                                                .out = step->share});
    return LT_MAX(shape->max_sequence_rows, LT_MIN(1 + shape->drafts, shape->rows));
}

lt_pass lt_begin_main_pass(const lt_model *model, const lt_step *step) {
    const lt_batch batch = {.rows = step->shape.rows,
                            .sequences = step->shape.sequences,
                            .max_sequence_rows = share_drafts(model, step),
                            .sequence = step->sequence,
                            .pages = step->pages,
                            .token = step->token,
                            .is_short = step->shape.is_short};
    lt_pass p = begin_pass(model, batch, 0, step->repeats, NULL);
    p.rank_rows = step->ranks ? &step->ranks->rows : NULL;
    p.host_sequence = step->host_sequence;
    lt_embed(&p);
    return p;
}

lt_pass lt_begin_draft_pass(const lt_model *model, const lt_step *step, int32_t index) {
    const lt_step_shape *shape = &step->shape;
    const lt_batch batch = {.rows = index ? shape->checks : shape->draft_rows,
                            .sequences = index ? shape->checks : shape->sequences,
                            .max_sequence_rows = index ? 1 : shape->max_sequence_rows,
                            .sequence = step->draft[index].sequence,
                            .pages = step->pages,
                            .token = step->draft[index].token,
                            .is_short = shape->is_short};
    lt_pass p = begin_pass(model, batch, index, NULL, NULL);
    if (step->ranks)
        p.rank_rows = index ? &step->ranks->checks : &step->ranks->draft_rows;
    return p;
}

lt_pass lt_begin_block_pass(const lt_model *model, const lt_step *step, int32_t *last_position,
                            lt_rank_rows *rank_rows) {
    const lt_step_shape *shape = &step->shape;
    const lt_batch batch = {.rows = shape->checks * shape->block_rows,
                            .sequences = shape->checks,
                            .max_sequence_rows = shape->block_rows,
                            .sequence = step->block.sequence,
                            .pages = step->pages,
                            .token = step->block.token};
    lt_pass p = begin_pass(model, batch, 0, NULL, last_position);
    for (int32_t rank = 0; step->ranks && rank < model->group->ranks; rank++)
        rank_rows->of[rank] = step->ranks->checks.of[rank] * shape->block_rows;
    p.rank_rows = step->ranks ? rank_rows : NULL;
    lt_embed(&p);
    return p;
}

void lt_forward(const lt_model *model, const lt_step *step) {
    model->config.arch->forward(model, step);
}
