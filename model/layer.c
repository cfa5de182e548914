/* A layer with its FFN or its experts, and the products and norms that every part of a pass uses. */
#include "model/pass.h"

void lt_project(const lt_pass *p, lt_matrix weight, const float *bias, const void *x, int64_t x_stride, void *out) {
    p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                   .weight = weight,
                                                   .bias = bias,
                                                   .x = x,
                                                   .x_stride = x_stride,
                                                   .out = out,
                                                   .out_stride = weight.rows});
}

void lt_project_to_residual(lt_pass *p, lt_matrix weight, const float *bias, const void *x) {
    lt_project(p, weight, bias, x, weight.cols, p->buffers->delta);
    p->addends = p->buffers->delta;
    p->addend_count = 1;
}

void lt_add_norm(const lt_pass *p, const float *weight, const int32_t *gather, int32_t rows) {
    p->ops->add_norm(p->backend, &(lt_add_norm_params){.rows = rows,
                                                       .dim = p->config->hidden_size,
                                                       .residual = p->buffers->residual,
                                                       .addends = p->addends,
                                                       .addend_count = p->addend_count,
                                                       .gather = gather,
                                                       .weight = weight,
                                                       .eps = p->config->rms_norm_eps,
                                                       .out = p->buffers->normed});
}

static void dense_ffn(lt_pass *p, const lt_layer_weights *w) {
    p->ops->linear(p->backend, &(lt_linear_params){.rows = p->batch.rows,
                                                   .weight = w->gate_up,
                                                   .gated = true,
                                                   .x = p->buffers->normed,
                                                   .x_stride = w->gate_up.cols,
                                                   .out = p->buffers->inner,
                                                   .out_stride = w->down.cols});
    lt_project_to_residual(p, w->down, NULL, p->buffers->inner);
}

/* Runs as many experts as the matrices hold, from `first` on. */
static void run_experts(const lt_pass *p, lt_matrix gate_up, lt_matrix down, int32_t first) {
    lt_routing routing = p->buffers->routing;
    routing.shared = first + down.count == routing.experts ? p->config->n_shared_experts : 0;
    routing.experts = down.count;
    routing.count += first;
    routing.members += (size_t)first * p->batch.rows;
    p->ops->experts(p->backend, &(lt_experts_params){.rows = p->batch.rows,
                                                     .x = p->buffers->normed,
                                                     .routing = routing,
                                                     .gate_up = gate_up,
                                                     .down = down,
                                                     .out = p->buffers->inner});
}

void lt_run_experts(lt_pass *p, const lt_layer_weights *w) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    p->ops->route(p->backend, &(lt_route_params){.rows = p->batch.rows,
                                                 .cache_row = b->cache_row,
                                                 .x = b->normed,
                                                 .router = w->router,
                                                 .bias = w->router_bias,
                                                 .sigmoid = c->sigmoid_scores,
                                                 .normalise = c->norm_topk_prob,
                                                 .groups = c->n_group,
                                                 .top_groups = c->topk_group,
                                                 .scale = c->routed_scaling_factor,
                                                 .routing = b->routing,
                                                 .sqrt_softplus = c->sqrt_softplus_scores,
                                                 .table = w->expert_table,
                                                 .token = p->batch.token});
    run_experts(p, w->gate_up, w->down, 0);
    if (w->shared_down.count)
        run_experts(p, w->shared_gate_up, w->shared_down, w->down.count);
    p->addends = b->inner;
    p->addend_count = b->routing.picks;
}

void lt_run_layer(lt_pass *p, int32_t layer) {
    const lt_layer_weights *w = &p->model->weights.layers[layer];
    lt_store_keys(p, layer);
    lt_attend(p, layer);

    lt_add_norm(p, w->ffn_norm, NULL, p->batch.rows);
    if (lt_layer_has_experts(p->config, layer))
        lt_run_experts(p, w);
    else
        dense_ffn(p, w);
}
