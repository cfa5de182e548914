/* Declares gated FFNs and MoE layers. Gate and up are stacked, experts are a batch of matrices, and shared experts
 * become further experts where they can. */
#include "model/arch/arch.h"
#include "model/weights/builder.h"

/* Returns the gate, which up and down follow, or NULL if this run does not place them. */
static const lt_tensor *add_ffn(lt_weight_builder *b, const char *group, int32_t expert, int32_t width, int32_t cut) {
    const lt_naming *names = b->config->arch->naming;
    const lt_tensor scope = b->scope;
    int32_t hidden = b->config->hidden_size;
    b->scope.group = group;
    b->scope.expert = expert;
    b->scope.cut = cut;
    const lt_tensor *gate =
        lt_builder_add(b, lt_builder_describe(b, LT_LINEAR, names->gate, width, hidden, LT_ROWS_BY_WIDTH));
    lt_tensor up = lt_builder_describe(b, LT_LINEAR, names->up, width, hidden, LT_ROWS_BY_WIDTH);
    up.lead = 1;
    lt_builder_add(b, up);
    lt_builder_add(b, lt_builder_describe(b, LT_LINEAR, names->down, hidden, width, LT_COLS_BY_WIDTH));
    b->scope = scope;
    return gate;
}

/* A rank with no part of a width multiplies by zeros. */
static void take_ffns(lt_weight_builder *b, const lt_tensor *gate, int32_t count, lt_part part, lt_matrix *gate_up,
                      lt_matrix *down) {
    int32_t width = lt_builder_pad(b, LT_MAX(part.count, 16)), hidden = b->config->hidden_size;
    *gate_up = lt_builder_take(b, gate, count, 2 * width, hidden);
    gate_up->limit = b->config->swiglu_limit;
    gate_up->gated_width = part.count > 0 && part.count < width && part.count % 32 == 0 ? part.count : 0;
    *down = lt_builder_take(b, gate + 2, count, hidden, width);
    if (gate->expert >= 0)
        return;
    lt_builder_label(b, gate_up->data, gate, 2);
    lt_builder_label(b, down->data, gate + 2, 1);
}

/* Matrices `index` get the rank's part of the stored width, counted from `start`. */
static void fill_ffn(lt_weight_builder *b, const lt_tensor *gate, int32_t start, lt_matrix gate_up, lt_matrix down,
                     int32_t index) {
    for (int32_t i = 0; i < 3; i++) {
        lt_piece piece = lt_builder_piece(b, gate + i, i < 2 ? gate_up : down);
        *(i < 2 ? &piece.row : &piece.col) += start;
        piece.first_row = i == 1 ? gate_up.rows / 2 : 0;
        piece.index = index;
        lt_builder_emit(b, piece);
    }
}

void lt_declare_dense_ffn(lt_weight_builder *b, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    const lt_tensor *gate = add_ffn(b, c->arch->naming->dense_ffn, LT_NO_EXPERT, c->intermediate_size, 0);
    if (!gate)
        return;
    take_ffns(b, gate, 1, b->share->dense_width, &w->gate_up, &w->down);
    fill_ffn(b, gate, 0, w->gate_up, w->down, 0);
}

static void declare_router(lt_weight_builder *b, int32_t routed, bool is_hashed, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    const lt_naming *names = c->arch->naming;
    lt_declare_matrix(b, LT_PLAIN_MATRIX, names->router, routed, c->hidden_size, LT_REPLICATE, &w->router);
    if (is_hashed) {
        const lt_tensor *table = lt_builder_add(
            b, lt_builder_describe(b, LT_ID_TABLE, names->expert_table, c->vocab_size, w->routed_top_k, LT_REPLICATE));
        w->expert_table = table ? lt_builder_place_array(b, table) : NULL;
    } else if (c->router_bias) {
        lt_declare_vector(b, LT_EXACT_BIAS, names->router_bias, routed, LT_REPLICATE, &w->router_bias);
    }
}

static void place_experts(lt_weight_builder *b, const lt_tensor *routed, const lt_tensor *shared, lt_layer_weights *w) {
    const lt_shard_spec *share = b->share;
    lt_part held = lt_held_experts(share, routed->experts);
    bool as_one = lt_routed_slots_travel(share->layout);
    bool apart =
        shared && (as_one || shared->dtype != routed->dtype ||
                   (shared->dtype == LT_FP8 && lt_device_scale_block(shared) != lt_device_scale_block(routed)));
    int32_t shared_count = shared && as_one ? 1 : b->config->n_shared_experts;
    take_ffns(b, routed, held.count + (apart ? 0 : shared_count), share->expert_width, &w->gate_up, &w->down);
    if (apart)
        take_ffns(b, shared, shared_count, share->shared_width, &w->shared_gate_up, &w->shared_down);
    for (int32_t i = 0; b->bump.base && i < held.count; i++)
        fill_ffn(b, routed + 3 * (held.first + i), 0, w->gate_up, w->down, i);
    for (int32_t i = 0; shared && i < shared_count; i++)
        fill_ffn(b, shared, i * b->config->moe_intermediate_size, apart ? w->shared_gate_up : w->gate_up,
                 apart ? w->shared_down : w->down, apart ? i : held.count + i);
}

void lt_declare_moe(lt_weight_builder *b, int32_t routed, int32_t top_k, bool is_hashed, lt_layer_weights *w) {
    const lt_model_config *c = b->config;
    const lt_naming *names = c->arch->naming;
    int32_t width = c->moe_intermediate_size;
    b->scope.experts = routed;
    w->routed_top_k = top_k;
    declare_router(b, routed, is_hashed, w);
    const lt_tensor *first = add_ffn(b, names->routed_experts, 0, width, 0), *shared = NULL;
    for (int32_t expert = 1; expert < routed; expert++)
        add_ffn(b, names->routed_experts, expert, width, 0);
    if (c->n_shared_experts)
        shared = add_ffn(b, names->shared_experts, LT_SHARED_EXPERTS, c->n_shared_experts * width,
                         c->n_shared_experts > 1 ? width : 0);
    if (first)
        place_experts(b, first, shared, w);
}
