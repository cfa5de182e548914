/* V4's multi-token prediction block. Its row at position t is made from token t and the four streams that left the last
 * layer at t - 1, and predicts token t + 1. */
#include "model/arch/deepseek_v4/deepseek_v4.h"

/* What the block has beyond an ordinary layer. It shares the model's embedding and head. */
typedef struct mtp_weights {
    float *embedding_norm, *hidden_norm, *final_norm;
    lt_matrix embedding_projection, hidden_projection;
    lt_mhc_weights head_mhc;
} mtp_weights;

/* The normalised inputs, for each row. */
typedef struct mtp_buffers {
    void *embedding; /* act [hidden] */
    void *streams;   /* act [LT_STREAMS][hidden] */
} mtp_buffers;

/* Only the first of several blocks is loaded. V4-Flash-Base has copies of the embedding and the head. */
static void declare_weights(lt_weight_builder *b) {
    const lt_model_config *c = b->config;
    mtp_weights *w = LT_OWN(mtp_weights, b->weights->draft);
    int32_t hidden = c->hidden_size;
    for (int32_t i = 0; i < c->num_nextn_predict_layers; i++) {
        lt_v4_declare_layer(b, c->num_hidden_layers + i, "mtp.", i, c->n_routed_experts, c->num_experts_per_tok);
        lt_declare_norm(b, "enorm.weight", hidden, &w->embedding_norm);
        lt_declare_norm(b, "hnorm.weight", hidden, &w->hidden_norm);
        lt_declare_linear(b, "e_proj.weight", hidden, hidden, LT_REPLICATE, &w->embedding_projection);
        lt_declare_linear(b, "h_proj.weight", hidden, hidden, LT_REPLICATE, &w->hidden_projection);
        lt_v4_declare_head_mhc(b, &w->head_mhc);
        lt_declare_norm(b, "norm.weight", hidden, &w->final_norm);
        lt_declare_unused(b, LT_UNUSED_AND_UNPUBLISHED, LT_EMBEDDING, "emb.tok_emb.weight", c->vocab_size, hidden);
        lt_declare_unused(b, LT_UNUSED_AND_UNPUBLISHED, LT_PLAIN_MATRIX, "head.weight", c->vocab_size, hidden);
    }
}

static void lay_out_buffers(lt_model *model, lt_bump *bump) {
    mtp_buffers *b = LT_OWN(mtp_buffers, model->buffers.draft);
    b->embedding = lt_take_rows(model, bump, model->config.hidden_size);
    b->streams = lt_take_rows(model, bump, LT_STREAMS * model->config.hidden_size);
}

/* h_proj of each stream. That is four GEMM rows a token, so it goes in pieces within the back end's limit. */
static void project_streams(const lt_pass *p, lt_matrix weight) {
    char *from = LT_OWN(const mtp_buffers, p->buffers->draft)->streams, *to = lt_v4_buffers_of(p)->streams;
    int32_t rows = LT_STREAMS * p->batch.rows, most = p->model->limits.rows;
    for (int32_t first = 0; first < rows; first += most) {
        size_t offset = (size_t)first * weight.cols * lt_dtype_bytes(p->backend->act);
        p->ops->linear(p->backend, &(lt_linear_params){.rows = LT_MIN(rows - first, most),
                                                       .weight = weight,
                                                       .x = from + offset,
                                                       .x_stride = weight.cols,
                                                       .out = to + offset,
                                                       .out_stride = weight.rows});
    }
}

/* Begins a pass. The streams become h_proj of the streams in row source[row] of `before`, and e_proj of the embedding
 * is left as the addend that the first mHC step adds to each. */
static lt_v4_pass begin(const lt_v4_pass *before, const int32_t *source, const lt_step *step, int32_t index) {
    const lt_model *model = before->common.model;
    const mtp_weights *w = LT_OWN(const mtp_weights, model->weights.draft);
    const mtp_buffers *own = LT_OWN(const mtp_buffers, model->buffers.draft);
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
                                                         .embedding_out = own->embedding,
                                                         .streams_out = own->streams});
    project_streams(p, w->hidden_projection);
    lt_project(p, w->embedding_projection, NULL, own->embedding, w->embedding_projection.cols, b->delta);
    p->addends = b->delta;
    p->addend_count = 1;
    return v;
}

static void run(const lt_pass *main, const lt_step *step) {
    const lt_v4_pass *v = (const lt_v4_pass *)main;
    const lt_model *model = v->common.model;
    const mtp_weights *draft = LT_OWN(const mtp_weights, model->weights.draft);
    int32_t layer = model->config.num_hidden_layers, checks = step->shape.checks;
    lt_v4_pass drafting = begin(v, step->draft_source, step, 0);
    if (step->shape.drafts == 0 || checks == 0) {
        /* Without drafts, only the sliding window is filled, for the drafts of later steps. */
        const lt_layer_weights *w = &model->weights.layers[layer];
        lt_v4_mix(&drafting, &lt_v4_layer_of(w)->attention_mhc, w->attention_norm);
        lt_v4_store_window(&drafting.common, layer);
        return;
    }
    /* One pass for each draft. The first also runs the rows of rejected drafts; the others have a row a sequence. */
    for (int32_t i = 0; i < step->shape.drafts; i++) {
        const int32_t *last_rows = i ? NULL : model->buffers.last_row;
        lt_v4_plan_attention(&drafting.common, layer);
        lt_v4_run_layers(&drafting, &lt_v4_layers, layer, layer + 1);
        lt_v4_collapse(&drafting, &draft->head_mhc, draft->final_norm, last_rows, checks);
        lt_draw(&drafting.common, step, step->draft[i].sample, checks, NULL);
        if (i + 1 < step->shape.drafts)
            drafting = begin(&drafting, last_rows, step, i + 1);
    }
}

const lt_drafter lt_v4_mtp = {.name = "MTP layer",
                              .max_drafts = LT_MAX_MTP_DRAFTS,
                              .declare_weights = declare_weights,
                              .lay_out_buffers = lay_out_buffers,
                              .shares_ffn_memory = true,
                              .run = run};
