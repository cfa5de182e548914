/* The two ends of a pass, which may each hold only a rank's part of the vocabulary: embeddings and logits. */
#include "model/layers/pass.h"

void lt_vocabulary_lay_out(lt_model *model, lt_bump *bump) {
    const lt_op_limits *limits = &model->limits;
    const lt_shard_spec *share = &model->share;
    lt_buffers *b = &model->buffers;
    b->logits = lt_bump_take(bump, sizeof(float) * limits->logit_rows * limits->vocab);
    if (!lt_divides_attention(share->layout))
        return;
    size_t embeddings = sizeof(uint16_t) * limits->rows * limits->hidden_dim;
    size_t logits = sizeof(float) * limits->logit_rows * share->vocab_rows * share->layout.ranks;
    b->exchange.vocabulary = lt_bump_take(bump, LT_MAX(embeddings, logits));
    b->exchange.proposals = lt_bump_take(bump, sizeof(lt_proposal) * limits->logit_rows * share->layout.ranks);
    b->exchange.weighings = lt_bump_take(bump, sizeof(lt_weighing) * limits->logit_rows * share->layout.ranks);
    b->exchange.index = lt_bump_take(bump, sizeof(int32_t) * limits->rows);
    b->exchange.sequences = lt_bump_take(bump, sizeof(lt_sequence) * (limits->sequences + 1));
}

lt_embeddings lt_look_up(const lt_pass *p) {
    const lt_exchange_buffers *b = &p->buffers->exchange;
    lt_group *group = p->model->group;
    lt_matrix table = p->model->weights.embedding;
    if (!lt_divides_attention(p->model->share.layout))
        return (lt_embeddings){table, p->batch.token};
    group->ops->look_up(p->backend, &(lt_look_up_params){.rows = p->batch.rows,
                                                         .token = p->batch.token,
                                                         .table = table,
                                                         .first_token = group->rank * table.rows,
                                                         .wraps = group->is_alone,
                                                         .out = b->vocabulary,
                                                         .index = b->index});
    table.data = b->vocabulary;
    table.rows = p->batch.rows;
    group->collectives->all_reduce(group, table.data, (size_t)table.rows * table.cols / 2, true);
    return (lt_embeddings){table, b->index};
}

void lt_embed(const lt_pass *p) {
    lt_embeddings found = lt_look_up(p);
    p->ops->embed(p->backend,
                  &(lt_embed_params){
                      .rows = p->batch.rows, .token = found.index, .table = found.table, .out = p->buffers->residual});
}

static void multiply_by_head(const lt_pass *p, int32_t rows, float *out) {
    lt_matrix head = p->model->weights.lm_head;
    p->ops->linear(p->backend, &(lt_linear_params){.rows = rows,
                                                   .weight = head,
                                                   .x = p->buffers->normed,
                                                   .x_stride = head.cols,
                                                   .out = out,
                                                   .out_stride = head.rows,
                                                   .out_f32 = true});
}

void lt_run_head(const lt_pass *p, int32_t rows) {
    if (!lt_divides_attention(p->model->share.layout)) {
        multiply_by_head(p, rows, p->buffers->logits);
        return;
    }
    lt_group *group = p->model->group;
    int32_t width = p->model->share.vocab_rows;
    float *parts = p->buffers->exchange.vocabulary;
    multiply_by_head(p, rows, parts + (size_t)group->rank * rows * width);
    group->collectives->all_gather(group, &(lt_spread_rows){.data = parts,
                                                            .rows = lt_rows_alike(rows),
                                                            .row_bytes = sizeof *parts * width,
                                                            .only_to_rank_0 = true});
    if (lt_has_logits(p))
        group->ops->join_logits(
            p->backend, &(lt_join_logits_params){rows, width, p->config->vocab_size, parts, p->buffers->logits});
}

static void gather_of_each_row(lt_group *group, void *data, int32_t rows, size_t row_bytes) {
    group->collectives->all_gather(
        group, &(lt_spread_rows){.data = data, .rows = lt_rows_alike(rows), .row_bytes = row_bytes});
}

/* A rank that is alone draws from its own shard. */
static void draw_from_shards(const lt_pass *p, lt_sample_params sample) {
    const lt_shard_spec *share = &p->model->share;
    lt_group *group = p->model->group;
    const lt_shard_sample_params shard = {.sample = sample,
                                          .first_token = share->vocab.first,
                                          .tokens = share->vocab.count,
                                          .width = share->vocab_rows,
                                          .rank = group->rank,
                                          .ranks = group->is_alone ? 1 : group->ranks,
                                          .proposals = p->buffers->exchange.proposals,
                                          .weighings = p->buffers->exchange.weighings};
    group->ops->propose(p->backend, &shard);
    gather_of_each_row(group, shard.proposals, sample.rows, sizeof *shard.proposals);
    group->ops->weigh(p->backend, &shard);
    gather_of_each_row(group, shard.weighings, sample.rows, sizeof *shard.weighings);
    group->ops->choose(p->backend, &shard);
}

void lt_draw(const lt_pass *p, const lt_step *step, const lt_sample_row *row, int32_t rows, lt_sampled *out) {
    const lt_buffers *b = p->buffers;
    lt_group *group = p->model->group;
    bool is_divided = lt_divides_attention(p->model->share.layout);
    lt_sample_params sample = {.rows = rows,
                               .vocab = p->config->vocab_size,
                               .logits = b->logits,
                               .row = row,
                               .slots = b->slots,
                               .seen = b->seen,
                               .bias = b->bias,
                               .out = out};
    if (is_divided && !step->gathers_logits) {
        sample.logits = b->exchange.vocabulary;
        multiply_by_head(p, rows, b->exchange.vocabulary);
        draw_from_shards(p, sample);
        return;
    }
    lt_run_head(p, rows);
    sample.masks = b->masks;
    if (lt_has_logits(p))
        p->ops->sample(p->backend, &sample);
    if (!out)
        lt_broadcast_drafts(p);
    else if (is_divided)
        group->collectives->broadcast(group, out, sizeof *out * rows);
}

void lt_broadcast_drafts(const lt_pass *p) {
    lt_group *group = p->model->group;
    if (lt_divides_attention(p->model->share.layout))
        group->collectives->broadcast(group, p->buffers->slots, sizeof(lt_slot_state) * p->model->limits.sequences);
}
