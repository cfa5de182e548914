/* Engram in the forward pass. Every layout divides a table's rows among the ranks, so each rank looks up its own rows
 * for all tokens and the ranks add up what they found. A look-up depends on token ids alone, and so begins layers
 * ahead. */
#include <errno.h>
#include <stdlib.h>

#include "model/arch/deepseek_v41/deepseek_v41.h"

int lt_engram_upload_classes(const lt_model *model, const lt_runner_options *options, lt_error *error) {
    const lt_v41_config *c = lt_v41_config_of(&model->config);
    int32_t vocab = model->config.vocab_size;
    if (!c->engram_layers)
        return 0;
    int32_t *class_of = malloc(sizeof *class_of * vocab);
    if (!class_of)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (int32_t id = 0; id < vocab; id++)
        class_of[id] = id % c->engram_classes; /* for synthetic weights, which need no tokenizer */
    int32_t classes =
        options->synthetic_weights ? c->engram_classes : lt_classify_tokens(options->model_dir, vocab, class_of, error);
    int status = LT_MIN(classes, 0);
    if (!status && classes != c->engram_classes)
        status = lt_fail(error, -EINVAL,
                         "tokenizer.json is not this model's: its tokens make %d classes for Engram, but "
                         "engram_compressed_vocab_size is %d",
                         classes, c->engram_classes);
    if (!status)
        status =
            model->backend->device->upload(model->backend, LT_OWN(const lt_v41_weights, model->weights.own)->class_of,
                                           class_of, sizeof *class_of * vocab, error);
    free(class_of);
    return status;
}

/* The rows that a rank looks up: its own, or under data-parallel attention those of every rank in turn. */
typedef struct all_rows {
    lt_rank_rows each;
    int32_t before, total;
} all_rows;

static all_rows rows_of(const lt_pass *p) {
    all_rows rows = {p->rank_rows ? *p->rank_rows : lt_rows_alike(p->batch.rows), 0, p->batch.rows};
    if (p->model->share.layout.dp_attention) {
        rows.before = lt_rows_before(&rows.each, p->model->group->rank);
        rows.total = lt_rows_before(&rows.each, p->model->group->ranks);
    }
    return rows;
}

/* For the first Engram layer from `layer` on, if there is one. */
static void gather_next(const lt_pass *p, int32_t layer) {
    while (layer < p->config->num_hidden_layers && !lt_v41_is(p->config, layer, LT_HAS_ENGRAM))
        layer++;
    if (layer == p->config->num_hidden_layers)
        return;
    const lt_engram_weights *w = &lt_v41_layer_of(p->model, layer)->engram;
    const lt_v41_buffers *b = lt_v41_buffers_of(p);
    p->ops->engram_gather(p->backend,
                          &(lt_engram_gather_params){rows_of(p).total, b->ngram, w->hash, w->table, b->embeddings});
}

void lt_engram_begin(const lt_pass *p) {
    const lt_v41_buffers *b = lt_v41_buffers_of(p);
    if (!b->ngram)
        return;
    all_rows rows = rows_of(p);
    p->ops->engram_ngrams(p->backend, &(lt_engram_ngrams_params){
                                          .batch = p->batch,
                                          .class_of = LT_OWN(const lt_v41_weights, p->model->weights.own)->class_of,
                                          .pad_token = lt_v41_config_of(p->config)->engram_pad_token,
                                          .history = lt_v41_history(p->model),
                                          .out = b->ngram + rows.before});
    lt_group *group = p->model->group;
    if (p->model->share.layout.dp_attention)
        group->collectives->all_gather(
            group, &(lt_spread_rows){.data = b->ngram, .rows = rows.each, .row_bytes = sizeof *b->ngram});
    gather_next(p, 0);
}

/* Returns the embeddings of the rank's own rows. */
static const void *complete_embeddings(const lt_pass *p, int32_t width) {
    const lt_v41_buffers *b = lt_v41_buffers_of(p);
    lt_group *group = p->model->group;
    p->ops->engram_await(p->backend);
    if (p->model->share.layout.dp_attention) {
        const lt_spread_rows parts = {
            .data = b->embeddings, .rows = rows_of(p).each, .row_bytes = lt_act_bytes(p, width)};
        group->collectives->reduce_scatter(group, &parts, b->own_embeddings);
        return b->own_embeddings;
    }
    if (group)
        group->collectives->all_reduce(group, b->embeddings, (size_t)p->batch.rows * width, false);
    return b->embeddings;
}

void lt_engram_apply(lt_v4_pass *v, int32_t layer) {
    lt_pass *p = &v->common;
    const lt_engram_weights *w = &lt_v41_layer_of(p->model, layer)->engram;
    lt_group *group = p->model->group;
    void *projected = lt_v41_buffers_of(p)->projected;
    int32_t parts = lt_divides_attention(p->model->share.layout) ? group->ranks : 1;
    int64_t part = (int64_t)p->batch.rows * w->projection.rows;
    lt_project(p, w->projection, NULL, complete_embeddings(p, w->projection.cols), w->projection.cols,
               lt_advance(p, projected, parts > 1 ? group->rank * part : 0));
    if (parts > 1)
        group->collectives->all_gather(group, &(lt_spread_rows){.data = projected,
                                                                .rows = lt_rows_alike(p->batch.rows),
                                                                .row_bytes = lt_act_bytes(p, w->projection.rows)});
    p->ops->engram_gate(p->backend, &(lt_engram_gate_params){.rows = p->batch.rows,
                                                             .state = lt_v4_state(v),
                                                             .projected = projected,
                                                             .parts = parts,
                                                             .query_weight = w->query_weight.data,
                                                             .key_weight = w->key_weight.data,
                                                             .eps = p->config->rms_norm_eps});
    v->has_update = false;
    p->addend_count = 0;
    gather_next(p, layer + 1);
}
