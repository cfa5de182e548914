/* Reads the keys of the MoE and of the sparse-attention indexer, and holds them to the kernels' limits. */
#include <errno.h>
#include <string.h>

#include "kernels/ops.h"
#include "model/config/sections.h"

enum { MAX_INDEX_HEAD_DIM = 256 };

static void read_groups(lt_key_reader *r, const json_t *root, const lt_moe_defaults *defaults, lt_model_config *c) {
    const char *method = lt_key_text(r, root, "topk_method", defaults->topk_method);
    c->router_bias = strcmp(method, "noaux_tc") == 0;
    c->n_group = c->topk_group = 1;
    if (c->router_bias || strcmp(method, "group_limited_greedy") == 0) {
        bool is_given = json_object_get(root, "n_group"); /* a null stands for no groups */
        c->n_group = lt_key_int(r, root, "n_group", is_given ? 1 : defaults->n_group, 1, LT_MAX_EXPERT_GROUPS);
        c->topk_group = lt_key_int(r, root, "topk_group", is_given ? c->n_group : defaults->topk_group, 1, c->n_group);
    } else if (strcmp(method, "greedy") != 0) {
        lt_refuse(r, -ENOTSUP, "topk_method \"%s\" is not supported", method);
    }
    int32_t group_size = c->n_routed_experts / c->n_group;
    if (c->n_routed_experts % c->n_group || (c->router_bias && c->n_group > 1 && group_size < 2))
        lt_refuse(r, -EINVAL, "n_group %d does not suit %d routed experts", c->n_group, c->n_routed_experts);
    if (c->num_experts_per_tok > c->topk_group * group_size)
        lt_refuse(r, -EINVAL, "num_experts_per_tok is %d, but only %d experts compete", c->num_experts_per_tok,
                  c->topk_group * group_size);
}

/* Beside sigmoid and softmax, a family may have only its own default. */
static void read_scoring(lt_key_reader *r, const json_t *root, const lt_moe_defaults *defaults, lt_model_config *c) {
    const char *usual = defaults->scoring_func ? defaults->scoring_func : c->router_bias ? "sigmoid" : "softmax";
    const char *scoring = lt_key_text(r, root, "scoring_func", usual);
    c->sigmoid_scores = strcmp(scoring, "sigmoid") == 0;
    c->sqrt_softplus_scores = strcmp(scoring, "sqrtsoftplus") == 0;
    if (!c->sigmoid_scores && strcmp(scoring, "softmax") != 0 && strcmp(scoring, usual) != 0)
        lt_refuse(r, -ENOTSUP, "scoring_func \"%s\" is not supported", scoring);
    c->norm_topk_prob = lt_key_flag(r, root, "norm_topk_prob", c->router_bias);
    c->routed_scaling_factor = (float)lt_key_real(r, root, "routed_scaling_factor", defaults->routed_scaling_factor);
}

/* Transformers takes two other names for n_routed_experts. */
static int32_t read_expert_count(lt_key_reader *r, const json_t *root) {
    static const char *const names[] = {"n_routed_experts", "num_local_experts", "num_experts"};
    int32_t count = 0;
    for (size_t i = 0; i < LT_COUNT(names); i++) {
        int32_t given = lt_key_int(r, root, names[i], count, 0, LT_MAX_EXPERTS);
        if (count && given != count)
            lt_refuse(r, -EINVAL, "%s is %d, but the config also gives %d routed experts", names[i], given, count);
        count = given;
    }
    return count;
}

void lt_read_moe(lt_key_reader *r, const json_t *root, const lt_moe_defaults *defaults, lt_model_config *c) {
    c->n_routed_experts = read_expert_count(r, root);
    if (!c->n_routed_experts)
        return;
    int32_t room = LT_MIN(LT_MAX_EXPERTS - c->n_routed_experts, LT_MAX_TOP_K_EXPERTS - 1);
    int32_t usual = json_object_get(root, "n_shared_experts") ? 0 : LT_MIN(defaults->n_shared_experts, room);
    c->n_shared_experts = lt_key_int(r, root, "n_shared_experts", usual, 0, room);
    c->num_experts_per_tok =
        lt_key_int(r, root, "num_experts_per_tok", LT_REQUIRED, 1, LT_MAX_TOP_K_EXPERTS - c->n_shared_experts);
    c->moe_intermediate_size = lt_key_dim(r, root, "moe_intermediate_size", LT_REQUIRED, LT_MAX_WIDTH);
    c->first_k_dense_replace = lt_key_int(r, root, "first_k_dense_replace", 0, 0, LT_MAX_LAYERS);
    lt_expect_number(r, root, "moe_layer_freq", 1);
    read_groups(r, root, defaults, c);
    read_scoring(r, root, defaults, c);
}

int32_t lt_read_leading_layers(lt_key_reader *r, const json_t *root, int32_t layers, const char *const choices[3]) {
    int32_t leading = 0;
    for (int32_t layer = 0; layer < layers; layer++)
        if (lt_key_layer_choice(r, root, "mlp_layer_types", layer, choices) == 0 && leading++ != layer)
            lt_refuse(r, -ENOTSUP, "mlp_layer_types with \"%s\" after \"%s\" is not supported (layer %d)", choices[0],
                      choices[1], layer);
    return leading;
}

void lt_read_indexer(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    c->index_n_heads = lt_key_int(r, root, "index_n_heads", LT_REQUIRED, 1, LT_MAX_HEADS);
    c->index_head_dim = lt_key_dim(r, root, "index_head_dim", LT_REQUIRED, MAX_INDEX_HEAD_DIM);
    if (c->index_head_dim & (c->index_head_dim - 1) || c->index_head_dim < c->qk_rope_head_dim)
        lt_refuse(r, -ENOTSUP,
                  "index_head_dim %d is not supported: it must be a power of two, at least qk_rope_head_dim",
                  c->index_head_dim);
    c->index_topk = lt_key_int(r, root, "index_topk", LT_REQUIRED, 1, LT_MAX_POSITIONS);
    /* With these, some layers would reuse an earlier layer's top-k. */
    lt_expect_layers(r, root, "indexer_types", c->num_hidden_layers, (const char *const[]){"full", NULL});
    lt_expect_number(r, root, "index_topk_freq", 1);
    lt_expect_unset(r, root, "index_topk_pattern");
}
