/* The multi-token prediction layer. Its row at position t is made from token t and the final state at t - 1, and
 * predicts token t + 1. So a page of its cache, like any other, depends on no token after the page. */
#include "model/arch/deepseek_v3/deepseek_v3.h"
#include "model/layers/decoder.h"

/* What the MTP layer has beyond an ordinary one. It shares the model's embedding and head. */
typedef struct mtp_weights {
    float *embedding_norm, *hidden_norm, *final_norm;
    lt_matrix projection; /* the embedding's columns come first */
} mtp_weights;

typedef struct mtp_buffers {
    void *joined; /* act [2][hidden] for each row: the input of `projection` */
} mtp_buffers;

/* Only the first of several MTP layers is loaded. Many conversions drop its copies of the embedding and the head. */
static void declare_weights(lt_weight_builder *b) {
    const lt_model_config *c = b->config;
    mtp_weights *w = LT_OWN(mtp_weights, b->weights->draft);
    int32_t hidden = c->hidden_size;
    for (int32_t layer = c->num_hidden_layers; layer < c->num_hidden_layers + c->num_nextn_predict_layers; layer++) {
        lt_v3_declare_layer(b, layer, layer + c->omitted_layers);
        lt_declare_norm(b, "enorm.weight", hidden, &w->embedding_norm);
        lt_declare_norm(b, "hnorm.weight", hidden, &w->hidden_norm);
        lt_declare_matrix(b, LT_PLAIN_MATRIX, "eh_proj.weight", hidden, 2 * hidden, LT_REPLICATE, &w->projection);
        lt_declare_norm(b, "shared_head.norm.weight", hidden, &w->final_norm);
        lt_declare_unused(b, LT_UNUSED, LT_EMBEDDING, "embed_tokens.weight", c->vocab_size, hidden);
        lt_declare_unused(b, LT_UNUSED, LT_PLAIN_MATRIX, "shared_head.head.weight", c->vocab_size, hidden);
    }
}

static void lay_out_buffers(lt_model *model, lt_bump *bump) {
    LT_OWN(mtp_buffers, model->buffers.draft)->joined = lt_take_rows(model, bump, 2 * model->config.hidden_size);
}

/* The layer's input: eh_proj of each row's embedding and of hidden state source[row], which is in buffers->normed. */
static void take_input(lt_pass *p, const int32_t *source) {
    const mtp_weights *w = LT_OWN(const mtp_weights, p->model->weights.draft);
    void *joined = LT_OWN(const mtp_buffers, p->buffers->draft)->joined;
    lt_embeddings found = lt_look_up(p);
    p->ops->draft_input(p->backend, &(lt_draft_input_params){.rows = p->batch.rows,
                                                             .token = found.index,
                                                             .source = source,
                                                             .table = found.table,
                                                             .hidden = p->buffers->normed,
                                                             .embedding_norm = w->embedding_norm,
                                                             .hidden_norm = w->hidden_norm,
                                                             .eps = p->config->rms_norm_eps,
                                                             .out = joined,
                                                             .residual = p->buffers->residual});
    lt_project_to_residual(p, w->projection, NULL, joined);
}

static lt_pass begin(const lt_model *model, const lt_step *step, int32_t index) {
    lt_pass p = lt_begin_draft_pass(model, step, index);
    take_input(&p, index ? NULL : step->draft_source);
    return p;
}

static void run(const lt_pass *p, const lt_step *step) {
    const mtp_weights *w = LT_OWN(const mtp_weights, p->model->weights.draft);
    const lt_model *model = p->model;
    int32_t layer = model->config.num_hidden_layers, checks = step->shape.checks;
    lt_add_norm(p, model->weights.final_norm, NULL, p->batch.rows, NULL);
    if (step->shape.drafts == 0 || checks == 0) {
        /* Without drafts, only the KV cache is filled, for the drafts of later steps. */
        lt_pass filling = begin(model, step, 0);
        if (lt_is_sparse(&filling))
            lt_plan_attention(&filling);
        lt_store_keys(&filling, layer);
        return;
    }
    /* One pass for each draft. The first also runs the rows of rejected drafts, whose KV the next step overwrites. */
    for (int32_t i = 0; i < step->shape.drafts; i++) {
        lt_pass drafting = begin(model, step, i);
        lt_plan_attention(&drafting);
        lt_run_layers(&drafting, layer, layer + 1);
        lt_add_norm(&drafting, w->final_norm, i ? NULL : model->buffers.last_row, checks, NULL);
        lt_draw(&drafting, step, step->draft[i].sample, checks, NULL);
    }
}

const lt_drafter lt_v3_mtp = {.name = "MTP layer",
                              .max_drafts = LT_MAX_MTP_DRAFTS,
                              .declare_weights = declare_weights,
                              .lay_out_buffers = lay_out_buffers,
                              .shares_ffn_memory = true,
                              .run = run};
