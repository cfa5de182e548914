/* config.json of DeepSeek V2, V3 and V3.2. */
#include <errno.h>
#include <math.h>

#include "model/arch/deepseek_v3/deepseek_v3.h"
#include "model/config/sections.h"

/* head_dim and num_key_value_heads mean nothing to MLA, and tools write various values for them. */
static void read_mla(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    c->q_lora_rank = lt_key_dim(r, root, "q_lora_rank", 0, LT_MAX_WIDTH);
    c->kv_lora_rank = lt_key_dim(r, root, "kv_lora_rank", LT_REQUIRED, LT_MAX_HEAD_DIM);
    c->qk_nope_head_dim = lt_key_dim(r, root, "qk_nope_head_dim", LT_REQUIRED, LT_MAX_HEAD_DIM);
    c->qk_rope_head_dim = lt_key_dim(r, root, "qk_rope_head_dim", LT_REQUIRED, LT_MAX_HEAD_DIM);
    c->v_head_dim = lt_key_dim(r, root, "v_head_dim", LT_REQUIRED, LT_MAX_HEAD_DIM);
    c->rope_interleave = lt_key_flag(r, root, "rope_interleave", true);
    c->rope = lt_read_only_rope(r, root, c->qk_rope_head_dim);
    c->softmax_scale = (float)(lt_rope_score_gain(&c->rope) / sqrt(c->qk_nope_head_dim + c->qk_rope_head_dim));
    lt_expect_flag(r, root, "attention_bias", false);
    lt_expect_unset(r, root, "sliding_window");
}

static void read_deepseek(lt_key_reader *r, const json_t *root, const lt_moe_defaults *defaults,
                          const char *const *layer_types, lt_model_config *c) {
    c->intermediate_size = lt_key_dim(r, root, "intermediate_size", LT_REQUIRED, LT_MAX_WIDTH);
    read_mla(r, root, c);
    lt_expect_layers(r, root, "layer_types", c->num_hidden_layers, layer_types);
    int32_t mtp_layers = lt_key_int(r, root, "num_mtp_layers", 0, 0, LT_MAX_DRAFT_LAYERS);
    c->num_nextn_predict_layers = lt_key_int(r, root, "num_nextn_predict_layers", mtp_layers, 0, LT_MAX_DRAFT_LAYERS);
    c->drafter = c->num_nextn_predict_layers ? &lt_v3_mtp : NULL;
    c->draft_layers = 1;
    lt_read_moe(r, root, defaults, c);
    if (lt_key(root, "mlp_layer_types"))
        c->first_k_dense_replace =
            lt_read_leading_layers(r, root, c->num_hidden_layers, (const char *const[]){"dense", "sparse", NULL});
}

static const char *const full_attention[] = {"full_attention", NULL};
static const lt_moe_defaults v2_moe = {
    .topk_method = "greedy", .n_group = 1, .topk_group = 1, .routed_scaling_factor = 1};
static const lt_moe_defaults v3_moe = {
    .topk_method = "noaux_tc", .n_shared_experts = 1, .n_group = 8, .topk_group = 4, .routed_scaling_factor = 2.5};

static void read_v2(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_deepseek(r, root, &v2_moe, full_attention, c);
    /* V2's own code either normalises the routing weights or scales them, never both. */
    c->norm_topk_prob = c->norm_topk_prob && c->num_experts_per_tok > 1;
    if (c->norm_topk_prob)
        c->routed_scaling_factor = 1;
}

static void read_v3(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_deepseek(r, root, &v3_moe, full_attention, c);
}

static void read_v32(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    static const char *const sparse_attention[] = {"indexed_attention", "deepseek_sparse_attention", NULL};
    read_deepseek(r, root, &v3_moe, sparse_attention, c);
    if (!c->q_lora_rank)
        lt_refuse(r, -EINVAL, "q_lora_rank is missing: the indexer reads the query latent");
    lt_read_indexer(r, root, c);
    c->indexer_rope_interleave = lt_key_flag(r, root, "indexer_rope_interleave", false);
    c->f32_norms = true;
}

const lt_family lt_v3_families[] = {
    {"deepseek_v2", read_v2, NULL}, {"deepseek_v3", read_v3, NULL}, {"deepseek_v32", read_v32, NULL}, {0}};
