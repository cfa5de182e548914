/* The DSpark drafter: three sliding-window layers that make five drafts in one pass.
 *
 * Their windows hold keys of z, a projection of the streams' means at some of the main model's layers. A block of five
 * rows, the sampled token and four noise tokens, attends to the window and to itself without a causal mask. The drafts
 * are then sampled from left to right, each with a Markov head's logits for the token before it added to its row's.
 *
 * A window's ring buffer is five keys longer than the model's, and the block stores its keys at the positions that it
 * stands for. Later steps overwrite those, as they do the keys of rejected drafts, so nothing is rolled back. */
#include <errno.h>

#include "model/arch/deepseek_v4/deepseek_v4.h"

enum { LAYERS = 3, BLOCK = LT_MAX_DRAFTS, MAX_TARGETS = 8 };

/* lt_model_config.draft */
typedef struct dspark_config {
    const lt_dspark_variant *variant;
    int32_t top_k, markov_rank, targets;
    int32_t layers_before[MAX_TARGETS]; /* each target: how many of the main model's layers have run */
} dspark_config;

/* What it has beyond its layers. It shares the model's embedding and head. Every rank holds all of this, so that the
 * five dependent draws need no collective between them. */
typedef struct dspark_weights {
    lt_matrix main_projection, markov_embedding, markov_head, confidence;
    float *main_norm, *final_norm;
    lt_mhc_weights head_mhc;
} dspark_weights;

typedef struct dspark_buffers {
    void *means; /* act [rows][targets][hidden] */

    /* These share its memory. */
    int32_t *last_position; /* [rows]: see lt_begin_step_params */
    void *collapsed;        /* act [logit_rows][hidden]: the confidence head's input */
    void *markov_input;     /* act [sequences][markov_rank] */
    float *markov_logits;   /* [sequences][vocab] */
} dspark_buffers;

static const dspark_config *config_of(const lt_model_config *c) {
    return LT_OWN(const dspark_config, c->draft);
}

static const dspark_weights *weights_of(const lt_model *model) {
    return LT_OWN(const dspark_weights, model->weights.draft);
}

static const dspark_buffers *buffers_of(const lt_model *model) {
    return LT_OWN(const dspark_buffers, model->buffers.draft);
}

/* ---- Weights and buffers ---- */

static void declare_weights(lt_weight_builder *b) {
    const lt_model_config *c = b->config;
    const dspark_config *own = config_of(c);
    dspark_weights *w = LT_OWN(dspark_weights, b->weights->draft);
    int32_t hidden = c->hidden_size, vocab = c->vocab_size, rank = own->markov_rank;
    for (int32_t i = 0; i < LAYERS; i++) {
        own->variant->declare_layer(b, c->num_hidden_layers + i, "mtp.", i, c->draft_experts, own->top_k);
        if (i > 0)
            continue;
        lt_declare_linear(b, "main_proj.weight", hidden, own->targets * hidden, LT_REPLICATE, &w->main_projection);
        lt_declare_norm(b, "main_norm.weight", hidden, &w->main_norm);
    }
    if (!c->hc_lags)
        lt_v4_declare_head_mhc(b, &w->head_mhc);
    lt_declare_norm(b, "norm.weight", hidden, &w->final_norm);
    lt_declare_matrix(b, LT_EMBEDDING, own->variant->markov_embedding, vocab, rank, LT_REPLICATE, &w->markov_embedding);
    lt_declare_matrix(b, LT_PLAIN_MATRIX, own->variant->markov_head, vocab, rank, LT_REPLICATE, &w->markov_head);
    lt_declare_matrix(b, LT_PLAIN_MATRIX, "confidence_head.proj.weight", 1, hidden + rank, LT_REPLICATE,
                      &w->confidence);
}

static void lay_out_buffers(lt_model *model, lt_bump *bump) {
    const lt_op_limits *limits = &model->limits;
    const dspark_config *c = config_of(&model->config);
    dspark_buffers *b = LT_OWN(dspark_buffers, model->buffers.draft);
    size_t act = (size_t)lt_dtype_bytes(model->backend->act);
    lt_bump block = *bump;
    b->means = lt_take_rows(model, bump, c->targets * limits->hidden_dim);
    b->last_position = lt_bump_take(&block, sizeof(int32_t) * limits->rows);
    b->collapsed = lt_bump_take(&block, act * limits->logit_rows * limits->hidden_dim);
    b->markov_input = lt_bump_take(&block, act * limits->sequences * c->markov_rank);
    b->markov_logits = lt_bump_take(&block, sizeof(float) * limits->sequences * limits->vocab);
    bump->used = LT_MAX(bump->used, block.used);
}

/* ---- The windows ---- */

struct lt_row_tensor lt_dspark_means(const lt_pass *p) {
    size_t row_bytes = lt_act_bytes(p, (int64_t)config_of(p->config)->targets * p->config->hidden_size);
    return (struct lt_row_tensor){(char *)buffers_of(p->model)->means + p->slice_row * row_bytes, row_bytes};
}

/* With --synthetic-layers the targets keep their distance from the last layer. */
void lt_dspark_take_means(const lt_v4_pass *v, int32_t layers_run) {
    const lt_pass *p = &v->common;
    if (!p->model->weights.drafter || !p->config->drafter->block_rows)
        return;
    const dspark_config *c = config_of(p->config);
    int64_t hidden = p->config->hidden_size;
    for (int32_t i = 0; i < c->targets; i++)
        if (LT_MAX(c->layers_before[i] - p->config->omitted_layers, 0) == layers_run)
            p->ops->mhc_head(p->backend,
                             &(lt_mhc_head_params){.rows = p->batch.rows,
                                                   .state = lt_v4_state(v),
                                                   .collapsed = lt_advance(p, lt_dspark_means(p).data, i * hidden),
                                                   .collapsed_stride = c->targets * hidden,
                                                   .mean = true});
}

int32_t lt_dspark_first_target(const lt_model *model) {
    const dspark_config *c = config_of(&model->config);
    int32_t first = INT32_MAX;
    for (int32_t i = 0; model->weights.drafter && model->config.drafter->block_rows && i < c->targets; i++)
        first = LT_MIN(first, c->layers_before[i] - model->config.omitted_layers);
    return first;
}

/* Stores a key for every row of the main pass, under that pass's attention plan. */
static void fill_windows(const lt_pass *p) {
    const dspark_weights *w = weights_of(p->model);
    lt_project(p, w->main_projection, NULL, buffers_of(p->model)->means, w->main_projection.cols, p->buffers->normed);
    p->ops->norm(p->backend, &(lt_norm_params){.rows = p->batch.rows,
                                               .dim = p->config->hidden_size,
                                               .x = p->buffers->normed,
                                               .x_stride = p->config->hidden_size,
                                               .weight = w->main_norm,
                                               .eps = p->config->rms_norm_eps});
    for (int32_t i = 0; i < LAYERS; i++)
        lt_v4_store_window(p, p->config->num_hidden_layers + i);
}

/* ---- The drafts ---- */

/* Samples one draft of each check, whose logits and collapsed states lie in the rows from `first_row` on. */
static void sample_draft(const lt_pass *p, const lt_step *step, int32_t draft, int64_t first_row) {
    const dspark_weights *w = weights_of(p->model);
    const dspark_buffers *own = buffers_of(p->model);
    const lt_buffers *b = p->buffers;
    int32_t checks = step->shape.checks, hidden = p->config->hidden_size, vocab = p->config->vocab_size;
    p->ops->markov_embed(p->backend,
                         &(lt_markov_embed_params){.rows = checks,
                                                   .draft = draft,
                                                   .dim = hidden,
                                                   .row = step->draft[draft].sample,
                                                   .slots = b->slots,
                                                   .table = w->markov_embedding,
                                                   .hidden = lt_advance(p, own->collapsed, first_row * hidden),
                                                   .weight = w->confidence.data,
                                                   .out = own->markov_input});
    p->ops->linear(p->backend, &(lt_linear_params){.rows = checks,
                                                   .weight = w->markov_head,
                                                   .x = own->markov_input,
                                                   .x_stride = w->markov_head.cols,
                                                   .out = own->markov_logits,
                                                   .out_stride = vocab,
                                                   .out_f32 = true});
    p->ops->sample(p->backend, &(lt_sample_params){.rows = checks,
                                                   .vocab = vocab,
                                                   .logits = b->logits + first_row * vocab,
                                                   .added = own->markov_logits,
                                                   .row = step->draft[draft].sample,
                                                   .slots = b->slots,
                                                   .seen = b->seen,
                                                   .bias = b->bias});
}

/* The output head takes as many drafts at a time as the logits have rows for. */
static void sample_drafts(const lt_v4_pass *v, const lt_step *step) {
    const lt_pass *p = &v->common;
    const dspark_weights *w = weights_of(p->model);
    int32_t checks = step->shape.checks, at_once = p->model->limits.logit_rows / checks;
    for (int32_t first = 0; first < step->shape.drafts; first += at_once) {
        int32_t drafts = LT_MIN(at_once, step->shape.drafts - first);
        lt_mhc_head_params collapse = lt_v4_describe_collapse(v, &w->head_mhc, w->final_norm,
                                                              step->block.source + first * checks, drafts * checks);
        collapse.collapsed = buffers_of(p->model)->collapsed;
        collapse.collapsed_stride = p->config->hidden_size;
        p->ops->mhc_head(p->backend, &collapse);
        lt_run_head(p, drafts * checks);
        for (int32_t i = 0; i < drafts && lt_has_logits(p); i++)
            sample_draft(p, step, first + i, (int64_t)i * checks);
    }
    lt_broadcast_drafts(p);
}

static void run(const lt_pass *main, const lt_step *step) {
    fill_windows(main);
    if (step->shape.block_rows == 0 || step->shape.checks == 0)
        return;
    const lt_model *model = main->model;
    int32_t first_layer = model->config.num_hidden_layers;
    lt_rank_rows rank_rows;
    lt_v4_pass v = {.common = lt_begin_block_pass(model, step, buffers_of(model)->last_position, &rank_rows)};
    lt_v4_start_streams(&v.common);
    lt_v4_plan_attention(&v.common, first_layer);
    lt_v4_run_layers(&v, &lt_v4_layers, first_layer, first_layer + LAYERS);
    sample_drafts(&v, step);
}

static const lt_drafter dspark = {.name = "DSpark drafter",
                                  .max_drafts = BLOCK,
                                  .block_rows = BLOCK,
                                  .declare_weights = declare_weights,
                                  .lay_out_buffers = lay_out_buffers,
                                  .run = run};

/* ---- The config ---- */

static void read_targets(lt_key_reader *r, const json_t *root, const lt_model_config *c, dspark_config *own) {
    static const char key[] = "dspark_target_layer_ids";
    const json_t *list = lt_key(root, key);
    if (json_array_size(list) < 1 || json_array_size(list) > MAX_TARGETS)
        lt_refuse(r, -EINVAL, "%s must list 1 to %d layers", key, MAX_TARGETS);
    for (; !r->status && (size_t)own->targets < json_array_size(list); own->targets++) {
        int32_t layer = lt_key_int_at(r, list, key, own->targets, 0, c->num_hidden_layers - 1);
        own->layers_before[own->targets] = layer + !own->variant->targets_precede_layers;
    }
}

bool lt_dspark_read_config(lt_key_reader *r, const json_t *root, const lt_dspark_variant *variant, lt_model_config *c) {
    if (lt_key_int(r, root, "dspark_block_size", 0, 0, LT_MAX_POSITIONS) == 0)
        return false;
    dspark_config *own = LT_OWN(dspark_config, c->draft);
    own->variant = variant;
    c->drafter = &dspark;
    c->num_nextn_predict_layers = c->draft_layers = LAYERS; /* V4's config still says 1 */
    lt_expect_number(r, root, "dspark_block_size", BLOCK);
    c->noise_token = lt_key_int(r, root, "dspark_noise_token_id", LT_REQUIRED, 0, c->vocab_size - 1);
    own->markov_rank = lt_key_dim(r, root, "dspark_markov_rank", LT_REQUIRED, LT_MAX_HEAD_DIM);
    c->draft_experts = lt_key_int(r, root, "dspark_n_routed_experts", c->n_routed_experts, 1, c->n_routed_experts);
    own->top_k = lt_key_int(r, root, "dspark_num_experts_per_tok", c->num_experts_per_tok, 1, c->num_experts_per_tok);
    if (own->top_k > c->draft_experts)
        lt_refuse(r, -EINVAL, "dspark_n_routed_experts %d is fewer than the %d that a token takes", c->draft_experts,
                  own->top_k);
    read_targets(r, root, c, own);
    return true;
}
