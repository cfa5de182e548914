/* V4's step: four streams go through the layers, with a hyper-connection around each sublayer. */
#include "model/arch/deepseek_v4/deepseek_v4.h"

void lt_v4_lay_out_streams(lt_model *model, lt_bump *bump) {
    lt_v4_buffers *own = LT_OWN(lt_v4_buffers, model->buffers.own);
    size_t rows = (size_t)model->limits.rows;
    own->streams = lt_take_rows(model, bump, LT_STREAMS * model->config.hidden_size);
    for (size_t i = 0; i < LT_COUNT(own->update); i++) {
        own->update[i] = lt_bump_take(bump, rows * sizeof(lt_mhc_update));
        own->pre[i] = lt_bump_take(bump, model->config.hc_lags ? rows * LT_STREAMS * sizeof(float) : 0);
    }
    own->compress_angles = lt_bump_take(bump, rows * model->config.compress_rope.dim * sizeof(float));
}

void lt_v4_lay_out_projections(lt_model *model, lt_bump *bump) {
    const lt_weights *weights = &model->weights;
    lt_buffers *b = &model->buffers;
    lt_v4_buffers *own = LT_OWN(lt_v4_buffers, b->own);
    size_t rows = (size_t)model->limits.rows;
    int32_t query_rows = 0, compress_rows = 0;
    for (int32_t i = 0; i < weights->layer_count; i++) {
        query_rows = LT_MAX(query_rows, weights->layers[i].q_b.rows);
        compress_rows = LT_MAX(compress_rows, lt_v4_layer_of(&weights->layers[i])->compress.rows);
    }
    b->qkv = lt_take_rows(model, bump, weights->layers[0].qkv.rows);
    b->heads = b->query = lt_take_rows(model, bump, LT_MAX(query_rows, weights->layers[0].o.cols));
    own->spilled = lt_bump_take(bump, rows * lt_v4_key_bytes(lt_compressed_cache(model, 0)));
    own->compressor_input = lt_bump_take(bump, rows * compress_rows * sizeof(float));
}

void lt_v4_lay_out(lt_model *model, lt_bump *bump) {
    lt_v4_lay_out_streams(model, bump);
    size_t ffn_end = lt_ffn_lay_out(model, bump);
    lt_v4_lay_out_projections(model, bump);
    size_t indexer_end = lt_indexer_lay_out(model, LT_INDEXED_RATIO, bump);
    model->buffers.mixed = lt_take_rows(model, bump, model->limits.heads * model->config.head_dim);
    bump->used = LT_MAX(LT_MAX(bump->used, indexer_end), ffn_end);
}

lt_mhc_state lt_v4_state(const lt_v4_pass *v) {
    const lt_pass *p = &v->common;
    const lt_v4_buffers *own = lt_v4_buffers_of(p);
    return (lt_mhc_state){.dim = p->config->hidden_size,
                          .streams = own->streams,
                          .addends = p->addends,
                          .addend_count = p->addend_count,
                          .update = v->has_update ? own->update[(v->mixes - 1) % 2] : NULL,
                          .lags = p->config->hc_lags,
                          .pre = v->mixes ? own->pre[(v->mixes - 1) % 2] : NULL};
}

void lt_v4_start_streams(const lt_pass *p) {
    p->ops->mhc_start(p->backend, &(lt_mhc_start_params){p->batch.rows, p->config->hidden_size, p->buffers->residual,
                                                         lt_v4_buffers_of(p)->streams});
}

void lt_v4_mix(lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight) {
    const lt_pass *p = &v->common;
    const lt_v4_buffers *own = lt_v4_buffers_of(p);
    p->ops->mhc_mix(p->backend, &(lt_mhc_mix_params){.rows = p->batch.rows,
                                                     .state = lt_v4_state(v),
                                                     .weights = *weights,
                                                     .norm_weight = norm_weight,
                                                     .eps = p->config->rms_norm_eps,
                                                     .mhc_eps = p->config->hc_eps,
                                                     .iterations = p->config->hc_sinkhorn_iters,
                                                     .next = own->update[v->mixes % 2],
                                                     .out = p->buffers->normed,
                                                     .next_pre = own->pre[v->mixes % 2]});
    v->mixes++;
    v->has_update = true;
}

lt_mhc_head_params lt_v4_describe_collapse(const lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight,
                                           const int32_t *gather, int32_t rows) {
    const lt_pass *p = &v->common;
    return (lt_mhc_head_params){.rows = rows,
                                .state = lt_v4_state(v),
                                .gather = gather,
                                .weights = *weights,
                                .norm_weight = norm_weight,
                                .eps = p->config->rms_norm_eps,
                                .mhc_eps = p->config->hc_eps,
                                .out = p->buffers->normed,
                                .first_row = v->first_row};
}

void lt_v4_collapse(const lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight, const int32_t *gather,
                    int32_t rows) {
    const lt_mhc_head_params params = lt_v4_describe_collapse(v, weights, norm_weight, gather, rows);
    v->common.ops->mhc_head(v->common.backend, &params);
}

/* ---- The layers ---- */

typedef struct v4_sublayers {
    lt_sublayers common;
    const lt_v4_layer_calls *calls;
    const lt_v4_pass *start;
} v4_sublayers;

/* The pass, or a slice of it, as sublayer `index` finds it. */
static lt_v4_pass pass_at(const lt_sublayers *sublayers, const lt_pass *p, int32_t index) {
    lt_v4_pass v = *((const v4_sublayers *)sublayers)->start;
    v.common = *p;
    v.mixes += index - sublayers->first;
    v.has_update |= index > sublayers->first;
    return v;
}

static lt_row_tensors begin_sublayer(const lt_sublayers *sublayers, const lt_pass *p, int32_t index) {
    const lt_layer_weights *w = &p->model->weights.layers[index / 2];
    lt_v4_pass v = pass_at(sublayers, p, index);
    if (index % 2) {
        lt_v4_mix(&v, &lt_v4_layer_of(w)->ffn_mhc, w->ffn_norm);
    } else {
        if (index / 2 < p->config->num_hidden_layers)
            lt_dspark_take_means(&v, index / 2);
        lt_v4_mix(&v, &lt_v4_layer_of(w)->attention_mhc, w->attention_norm);
    }
    return lt_normed_rows(p);
}

static void run_sublayer(const lt_sublayers *sublayers, lt_pass *p, int32_t index) {
    if (index % 2)
        lt_run_experts(p, &p->model->weights.layers[index / 2]);
    else
        ((const v4_sublayers *)sublayers)->calls->attend(p, index / 2);
}

static lt_row_tensors state_rows(const lt_sublayers *sublayers, const lt_pass *p) {
    const lt_v4_pass v = pass_at(sublayers, p, sublayers->end);
    const lt_mhc_state state = lt_v4_state(&v);
    bool has_means = lt_dspark_first_target(p->model) < sublayers->end / 2;
    return (lt_row_tensors){{{state.streams, lt_act_bytes(p, (int64_t)LT_STREAMS * state.dim)},
                             {(void *)state.update, sizeof *state.update},
                             {state.lags ? (void *)state.pre : NULL, LT_STREAMS * sizeof *state.pre},
                             has_means ? lt_dspark_means(p) : (struct lt_row_tensor){0}}};
}

static void plan_attention(const lt_pass *p) {
    lt_v4_plan_attention(p, 0);
}

static void skip_rows(const lt_pass *p, lt_buffers *b, int32_t rows) {
    lt_v4_buffers *own = LT_OWN(lt_v4_buffers, b->own);
    for (size_t i = 0; i < LT_COUNT(own->update); i++) {
        own->update[i] += rows;
        own->pre[i] += p->config->hc_lags ? (int64_t)rows * LT_STREAMS : 0;
    }
    own->streams = lt_advance(p, own->streams, (int64_t)rows * p->config->hidden_size * LT_STREAMS);
    own->compress_angles += (int64_t)rows * p->config->compress_rope.dim;
}

const lt_v4_layer_calls lt_v4_layers = {lt_v4_attend, skip_rows};

void lt_v4_run_layers(lt_v4_pass *v, const lt_v4_layer_calls *calls, int32_t first, int32_t end) {
    const v4_sublayers sublayers = {
        {2 * first, 2 * end, begin_sublayer, run_sublayer, state_rows, plan_attention, calls->skip_rows}, calls, v};
    lt_run_sublayers(&v->common, &sublayers.common);
    *v = pass_at(&sublayers.common, &v->common, 2 * end);
}

/* ---- The step ---- */

void lt_v4_final_states(const lt_pass *p, const int32_t *gather, int32_t rows) {
    const lt_weights *weights = &p->model->weights;
    lt_v4_collapse((const lt_v4_pass *)p, &LT_OWN(const lt_v4_weights, weights->own)->head_mhc, weights->final_norm,
                   gather, rows);
}

lt_v4_pass lt_v4_begin_main_pass(const lt_model *model, const lt_step *step) {
    const lt_model_config *c = &model->config;
    const lt_buffers *b = &model->buffers;
    lt_v4_pass v = {.common = lt_begin_main_pass(model, step)};
    const lt_pass *p = &v.common;
    p->ops->rope_angles(
        p->backend,
        &(lt_rope_angles_params){.rows = p->batch.rows,
                                 .pairs = c->compress_rope.dim / 2,
                                 .position = b->position,
                                 .frequency = LT_OWN(const lt_v4_weights, model->weights.own)->compress_frequency,
                                 .factor = 1,
                                 .angles = lt_v4_buffers_of(p)->compress_angles});
    lt_v4_start_streams(p);
    lt_v4_plan_attention(p, 0);
    return v;
}

void lt_v4_forward(const lt_model *model, const lt_step *step) {
    const lt_model_config *c = &model->config;
    lt_v4_pass v = lt_v4_begin_main_pass(model, step);
    lt_v4_run_layers(&v, &lt_v4_layers, 0, c->num_hidden_layers);
    lt_dspark_take_means(&v, c->num_hidden_layers);
    lt_answer(&v.common, step, lt_v4_final_states);
}
