/* A layer's experts: on one rank, divided by width, or held whole by ranks that may each bring rows of their own. */
#include "model/arch/arch.h"
#include "model/layers/sublayers.h"

/* All ranks' rows go through the experts so many at a time, which bounds the results' buffer. */
enum { GPU_WINDOW_ROWS = 8192 };

static lt_packet packet_of(const lt_model *model, lt_dtype dtype) {
    return (lt_packet){.dtype = dtype, .dim = model->config.hidden_size, .top_k = model->config.num_experts_per_tok};
}

int32_t lt_expert_rows(const lt_model *model) {
    const lt_layout layout = model->share.layout;
    int32_t rows = model->limits.rows;
    bool widens = layout.dp_attention && model->backend->is_gpu;
    return widens ? LT_MAX(rows, LT_MIN(layout.ranks * rows, GPU_WINDOW_ROWS)) : rows;
}

lt_routing lt_take_routing(lt_bump *bump, size_t rows, int32_t experts, int32_t top_k) {
    lt_routing routing = {.experts = experts, .top_k = top_k};
    routing.expert = lt_bump_take(bump, rows * top_k * sizeof(int32_t));
    routing.weight = lt_bump_take(bump, rows * top_k * sizeof(float));
    routing.count = lt_bump_take(bump, experts * sizeof(int32_t));
    routing.slots = lt_bump_take(bump, rows * experts * sizeof(int32_t));
    return routing;
}

static void lay_out_ffn(lt_model *model, lt_bump *bump) {
    const lt_op_limits *limits = &model->limits;
    const lt_layout layout = model->share.layout;
    lt_buffers *b = &model->buffers;
    size_t act = (size_t)lt_dtype_bytes(model->backend->act), row_bytes = act * limits->hidden_dim;
    size_t rows = (size_t)limits->rows, window = (size_t)lt_expert_rows(model);
    b->inner = lt_bump_take(bump, LT_MAX(rows * act * (limits->gated_rows / 2), window * limits->top_k * row_bytes));
    if (!lt_routed_slots_travel(layout))
        return;
    b->exchange.held = lt_take_routing(
        bump, window, lt_held_experts(&model->share, model->config.n_routed_experts).count, limits->top_k);
    b->exchange.held.ep_size = layout.expert_parallel ? layout.ranks : 0;
    if (!layout.dp_attention)
        return;
    b->exchange.packets =
        lt_bump_take(bump, layout.ranks * rows * lt_packet_bytes(packet_of(model, model->backend->act)));
    b->exchange.received = lt_bump_take(bump, window * row_bytes);
    b->exchange.combined = lt_bump_take(bump, layout.ranks * rows * row_bytes);
}

size_t lt_ffn_lay_out(lt_model *model, const lt_bump *bump) {
    lt_bump ffn = *bump;
    lay_out_ffn(model, &ffn);
    if (model->weights.drafter && model->config.drafter->shares_ffn_memory)
        model->config.drafter->lay_out_buffers(model, &ffn);
    return ffn.used;
}

int64_t lt_ffn_multiplications(const lt_model *model) {
    const lt_model_config *c = &model->config;
    int64_t experts = (int64_t)c->moe_intermediate_size * (c->num_experts_per_tok + c->n_shared_experts);
    int32_t parts = lt_divides_attention(model->share.layout) ? model->share.layout.ranks : 1;
    return 3 * (c->n_routed_experts ? experts : c->intermediate_size) / parts * c->hidden_size;
}

/* A drafter's layers may have fewer experts than the buffers are sized for, and route to fewer. */
static lt_routing routing_of(const lt_pass *p, const lt_layer_weights *w) {
    lt_routing routing = p->buffers->routing;
    routing.shared = lt_routed_slots_travel(p->model->share.layout) ? 0 : p->config->n_shared_experts;
    routing.experts = w->router.rows + routing.shared;
    routing.top_k = w->routed_top_k + routing.shared;
    routing.expert += (int64_t)p->slice_row * routing.top_k;
    routing.weight += (int64_t)p->slice_row * routing.top_k;
    return routing;
}

static lt_route_params route_of(const lt_pass *p, const lt_layer_weights *w) {
    const lt_model_config *c = p->config;
    const lt_buffers *b = p->buffers;
    return (lt_route_params){.rows = p->batch.rows,
                             .cache_row = b->cache_row,
                             .x = b->normed,
                             .router = w->router,
                             .bias = w->router_bias,
                             .sigmoid = c->sigmoid_scores,
                             .normalise = c->norm_topk_prob,
                             .groups = c->n_group,
                             .top_groups = c->topk_group,
                             .scale = c->routed_scaling_factor,
                             .routing = routing_of(p, w),
                             .sqrt_softplus = c->sqrt_softplus_scores,
                             .table = w->expert_table,
                             .token = p->batch.token};
}

lt_row_tensors lt_route(const lt_pass *p, const lt_layer_weights *w) {
    const lt_route_params params = route_of(p, w);
    const lt_routing *routing = &params.routing;
    p->ops->route(p->backend, &params);
    return (lt_row_tensors){{{routing->expert, sizeof *routing->expert * routing->top_k},
                             {routing->weight, sizeof *routing->weight * routing->top_k}}};
}

/* ---- Every routed slot is this rank's ---- */

static void run_all(lt_pass *p, const lt_layer_weights *w) {
    const lt_buffers *b = p->buffers;
    lt_routing routing = routing_of(p, w);
    if (p->micro_batch) /* the gathered routing has no lists of slots */
        p->model->group->ops->receive(p->backend,
                                      &(lt_receive_params){.rows = p->batch.rows, .all = routing, .held = routing});
    p->ops->experts(p->backend, &(lt_experts_params){.rows = p->batch.rows,
                                                     .x = b->normed,
                                                     .routing = routing,
                                                     .gate_up = w->gate_up,
                                                     .down = w->down,
                                                     .out = b->inner,
                                                     .shared_gate_up = w->shared_gate_up,
                                                     .shared_down = w->shared_down});
    if (p->model->share.layout.ranks == 1) {
        p->addends = b->inner;
        p->addend_count = routing.top_k;
        return;
    }
    lt_before_output(p);
    p->model->group->ops->combine(p->backend, &(lt_combine_params){.rows = p->batch.rows,
                                                                   .dim = p->config->hidden_size,
                                                                   .routing = routing,
                                                                   .results = b->inner,
                                                                   .out = b->delta});
}

/* ---- Routed slots travel ---- */

/* Runs this rank's experts on the slots routed to them, and returns the combine that is to follow. `arrival` says where
 * the slots are, and `result` where the sums go and which rows are this rank's own; those take the shared experts'
 * result from buffers->delta. */
static lt_combine_params run_held(const lt_pass *p, const lt_layer_weights *w, lt_receive_params arrival,
                                  lt_combine_params result) {
    const lt_buffers *b = p->buffers;
    arrival.first_expert = lt_held_experts(&p->model->share, w->router.rows).first;
    arrival.held = b->exchange.held;
    arrival.held.experts = w->down.count;
    arrival.held.top_k = w->routed_top_k;
    result.routing = arrival.held;
    p->model->group->ops->receive(p->backend, &arrival);
    p->ops->experts(p->backend, &(lt_experts_params){.rows = arrival.rows,
                                                     .x = arrival.x,
                                                     .routing = arrival.held,
                                                     .gate_up = w->gate_up,
                                                     .down = w->down,
                                                     .out = b->inner});
    result.rows = arrival.rows;
    result.dim = p->config->hidden_size;
    result.results = b->inner;
    result.extra = b->delta;
    result.extra_rows = w->shared_down.count ? p->batch.rows : 0;
    lt_before_output(p);
    return result;
}

static void run_shared(lt_pass *p, const lt_layer_weights *w) {
    if (!w->shared_down.count)
        return;
    lt_project_gated(p, w->shared_gate_up, w->shared_down);
    lt_project_to_residual(p, w->shared_down, NULL, p->buffers->inner);
}

/* Rows travel in the type that they would be rounded to before the product, or that saves time if that is open. */
static lt_dtype payload_type(const lt_backend *backend, lt_dtype weights) {
    lt_activations mode = backend->options.activations;
    if (weights == LT_NVFP4)
        return mode == LT_ACTIVATIONS_NVFP4 ? LT_NVFP4 : backend->act;
    bool rounds = mode == LT_ACTIVATIONS_FP8 || (mode != LT_ACTIVATIONS_BF16 && backend->is_gpu);
    return rounds && weights != LT_BF16 ? LT_FP8 : backend->act;
}

static lt_rank_rows experts_of_ranks(const lt_pass *p, int32_t routed) {
    lt_rank_rows experts = {0};
    for (lt_shard_spec share = {.layout = p->model->share.layout}; share.rank < share.layout.ranks; share.rank++)
        experts.of[share.rank] = lt_held_experts(&share, routed).count;
    return experts;
}

/* No count comes back to the host: every rank gets every row's routing, and finds its own routed slots there. */
static void run_for_all_ranks(lt_pass *p, const lt_layer_weights *w) {
    lt_group *group = p->model->group;
    const lt_collectives *collectives = group->collectives;
    const lt_exchange_buffers *b = &p->buffers->exchange;
    const lt_rank_rows rows = p->rank_rows ? *p->rank_rows : lt_rows_alike(p->batch.rows);
    int32_t own = lt_rows_before(&rows, group->rank), total = lt_rows_before(&rows, group->ranks);
    lt_packet packet = packet_of(p->model, payload_type(p->backend, w->gate_up.dtype));
    packet.top_k = w->routed_top_k;
    /* As the product's will be, so that rounding the rows again leaves them as they are. */
    packet.binary_scales = w->gate_up.dtype == LT_MXFP4 && p->backend->options.activations != LT_ACTIVATIONS_FP8;
    size_t packet_bytes = (size_t)lt_packet_bytes(packet);
    size_t row_bytes = lt_act_bytes(p, packet.dim);

    const lt_dispatch_params dispatch = {.rows = p->batch.rows,
                                         .x = p->buffers->normed,
                                         .routing = routing_of(p, w),
                                         .packet = packet,
                                         .packets = b->packets + (group->is_alone ? 0 : own * packet_bytes),
                                         .copies = group->is_alone ? group->ranks : 1};
    const lt_expert_homes homes = {b->packets, packet, experts_of_ranks(p, w->router.rows)};
    lt_spread_rows spread = {.data = b->packets,
                             .rows = rows,
                             .row_bytes = packet_bytes,
                             .overlaps = true,
                             .homes = p->model->share.layout.expert_parallel ? &homes : NULL};
    lt_ticket gathered = 0;
    if (!collectives->dispatch_and_gather || !collectives->dispatch_and_gather(group, &dispatch, &spread)) {
        group->ops->dispatch(p->backend, &dispatch);
        gathered = collectives->all_gather(group, &spread);
    }
    run_shared(p, w);
    collectives->await(group, gathered);

    int32_t windows = LT_MAX(LT_CEIL_DIV(total, lt_expert_rows(p->model)), 1), window = LT_CEIL_DIV(total, windows);
    spread = (lt_spread_rows){.data = b->combined, .rows = rows, .row_bytes = row_bytes, .homes = spread.homes};
    for (int32_t first = 0; first < total; first += window) {
        const lt_combine_params sums =
            run_held(p, w,
                     (lt_receive_params){.rows = LT_MIN(window, total - first),
                                         .packet = packet,
                                         .packets = b->packets + first * packet_bytes,
                                         .x = b->received},
                     (lt_combine_params){.first_extra = own - first, .out = b->combined + first * row_bytes});
        if (windows == 1 && collectives->combine_and_scatter &&
            collectives->combine_and_scatter(group, &sums, &spread, p->buffers->delta))
            return;
        group->ops->combine(p->backend, &sums);
    }
    collectives->reduce_scatter(group, &spread, p->buffers->delta);
}

void lt_run_experts(lt_pass *p, const lt_layer_weights *w) {
    const lt_layout layout = p->model->share.layout;
    const lt_buffers *b = p->buffers;
    p->addends = b->delta;
    p->addend_count = 1;
    if (!p->micro_batch)
        lt_route(p, w);
    if (layout.dp_attention) {
        run_for_all_ranks(p, w);
    } else if (layout.expert_parallel) {
        run_shared(p, w);
        const lt_combine_params sums =
            run_held(p, w, (lt_receive_params){.rows = p->batch.rows, .all = routing_of(p, w), .x = b->normed},
                     (lt_combine_params){.out = b->delta});
        p->model->group->ops->combine(p->backend, &sums);
    } else {
        run_all(p, w);
    }
    lt_sum_over_ranks(p);
}
