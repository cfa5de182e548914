/* config.json of DeepSeek-V4, in DeepSeek's spelling and in those of transformers 5. A key that is left out has the
 * value that V4-Flash publishes, as in transformers: SGLang's repacks rely on that. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "model/arch/deepseek_v4/deepseek_v4.h"
#include "model/config/sections.h"

enum { MAX_HEAD_DIM = 512, ROPE_DIM = 64, USUAL_HASH_LAYERS = 3 };

/* Transformers' names for the layers of each compression ratio. */
static const char *const layer_types[] = {"sliding_attention", "compressed_sparse_attention",
                                          "heavily_compressed_attention", NULL};
static const uint8_t ratio_of_type[] = {0, LT_INDEXED_RATIO, LT_HEAVY_RATIO};

void lt_v4_read_ratios(lt_key_reader *r, const json_t *ratios, int32_t low, int32_t high, lt_model_config *c) {
    if (json_array_size(ratios) < (size_t)c->num_hidden_layers)
        lt_refuse(r, -EINVAL, "compress_ratios must list a ratio for each of the %d layers", c->num_hidden_layers);
    for (size_t i = 0; i < json_array_size(ratios); i++) {
        double ratio = json_number_value(json_array_get(ratios, i));
        if (!json_is_number(json_array_get(ratios, i)) || (ratio != 0 && ratio != low && ratio != high))
            lt_refuse(r, -ENOTSUP, "entry %zu of compress_ratios is not supported (0, %d and %d are)", i, low, high);
        else if (i < (size_t)c->num_hidden_layers)
            c->compress_ratios[i] = (uint8_t)ratio;
        else if (ratio != 0 && i - c->num_hidden_layers < (size_t)c->num_nextn_predict_layers)
            lt_refuse(r, -ENOTSUP, "a drafter's layer that compresses is not supported (entry %zu of compress_ratios)",
                      i);
    }
}

static void read_ratios(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    const json_t *list = lt_key(root, "compress_ratios"), *rates = lt_key_object(r, root, "compress_rates");
    bool has_types = lt_key(root, "layer_types");
    if (list || !has_types)
        lt_v4_read_ratios(r, list, LT_INDEXED_RATIO, LT_HEAVY_RATIO, c);
    for (int32_t layer = 0; has_types && layer < c->num_hidden_layers; layer++) {
        uint8_t ratio = ratio_of_type[lt_key_layer_choice(r, root, "layer_types", layer, layer_types)];
        if (list && ratio != c->compress_ratios[layer])
            lt_refuse(r, -EINVAL, "layer_types and compress_ratios disagree on layer %d", layer);
        c->compress_ratios[layer] = ratio;
    }
    for (size_t i = 1; i < LT_COUNT(ratio_of_type); i++)
        if (lt_key_real(r, rates, layer_types[i], ratio_of_type[i]) != ratio_of_type[i])
            lt_refuse(r, -ENOTSUP, "compress_rates is supported only with %s %d", layer_types[i], ratio_of_type[i]);
    lt_expect_number(r, root, "compress_rate_csa", LT_INDEXED_RATIO);
    lt_expect_number(r, root, "compress_rate_hca", LT_HEAVY_RATIO);
}

/* Layers that compress use YaRN's frequencies, but not its magnitude, and the others plain RoPE. A config gives the
 * first kind's settings as rope_parameters.compress, as compress_rope_parameters, or as its only ones. */
static void read_ropes(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    double fraction = (double)ROPE_DIM / c->head_dim, theta = lt_key_real(r, root, "rope_theta", 10000);
    double compress_theta = lt_key_real(r, root, "compress_rope_theta", 160000);
    json_t *keys = lt_rope_keys(r, root), *plain = lt_key_object(r, keys, "main");
    json_t *compress = plain ? lt_key_object(r, keys, "compress") : lt_key_object(r, root, "compress_rope_parameters");
    if (plain && !compress)
        lt_refuse(r, -EINVAL, "rope_parameters has main, but compress is missing");
    if (compress_theta <= 1)
        lt_refuse(r, -EINVAL, "compress_rope_theta must be greater than 1");

    lt_rope first = lt_read_rope(r, root, plain ? plain : keys, ROPE_DIM, theta, fraction);
    if (plain && first.kind != LT_ROPE_PLAIN)
        lt_refuse(r, -ENOTSUP, "rope_parameters.main is supported only with rope_type \"default\"");
    c->rope = (lt_rope){.kind = LT_ROPE_PLAIN, .dim = ROPE_DIM, .theta = first.theta};
    first.theta = compress_theta;
    lt_rope *scaled = &c->compress_rope;
    *scaled = compress ? lt_read_rope(r, root, compress, ROPE_DIM, compress_theta, fraction) : first;
    if ((scaled->attention_factor > 0 && fabs(scaled->attention_factor - 1) > 1e-6) ||
        scaled->mscale != scaled->mscale_all_dim)
        lt_refuse(r, -ENOTSUP, "an attention_factor, attn_factor or mscale that scales V4's RoPE is not supported");
    scaled->attention_factor = 1;
}

static void read_attention(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    c->q_lora_rank = lt_key_dim(r, root, "q_lora_rank", LT_REQUIRED, LT_MAX_WIDTH);
    c->head_dim = lt_key_dim(r, root, "head_dim", LT_REQUIRED, MAX_HEAD_DIM);
    c->qk_rope_head_dim = ROPE_DIM;
    if (c->head_dim <= ROPE_DIM || c->head_dim % ROPE_DIM)
        lt_refuse(r, -ENOTSUP, "head_dim must be a multiple of %d, and larger", ROPE_DIM);
    lt_expect_number(r, root, "qk_rope_head_dim", ROPE_DIM);
    lt_expect_number(r, root, "qk_nope_head_dim", c->head_dim - ROPE_DIM);
    lt_expect_number(r, root, "num_key_value_heads", 1);
    lt_expect_flag(r, root, "rope_interleave", true);
    lt_expect_flag(r, root, "attention_bias", false);
    c->softmax_scale = (float)(1 / sqrt(c->head_dim));
    c->sliding_window = lt_key_int(r, root, "sliding_window", LT_REQUIRED, 1, LT_HEAVY_RATIO);
    c->o_lora_rank = lt_key_dim(r, root, "o_lora_rank", LT_REQUIRED, LT_MAX_HEAD_DIM);
    c->o_groups = lt_key_int(r, root, "o_groups", LT_REQUIRED, 1, LT_MAX_HEADS);
    if (c->num_attention_heads % c->o_groups)
        lt_refuse(r, -EINVAL, "o_groups %d does not divide num_attention_heads %d", c->o_groups,
                  c->num_attention_heads);
    lt_read_indexer(r, root, c);
    read_ropes(r, root, c);
}

static void read_experts(lt_key_reader *r, const json_t *root, int32_t usual_hash_layers, lt_model_config *c) {
    static const lt_moe_defaults defaults = {.topk_method = "noaux_tc",
                                             .scoring_func = "sqrtsoftplus",
                                             .n_shared_experts = 1,
                                             .n_group = 1,
                                             .topk_group = 1,
                                             .routed_scaling_factor = 1.5};
    lt_read_moe(r, root, &defaults, c);
    if (!c->n_routed_experts)
        lt_refuse(r, -EINVAL, "n_routed_experts is missing");
    if (c->first_k_dense_replace)
        lt_refuse(r, -ENOTSUP, "first_k_dense_replace is not supported: V4 has no dense layers");
    c->num_hash_layers =
        lt_key(root, "mlp_layer_types")
            ? lt_read_leading_layers(r, root, c->num_hidden_layers, (const char *const[]){"hash_moe", "moe", NULL})
            : LT_MIN(lt_key_int(r, root, "num_hash_layers", usual_hash_layers, 0, LT_MAX_LAYERS), c->num_hidden_layers);
    /* 0 and null turn the clamp off. */
    c->swiglu_limit = json_object_get(root, "swiglu_limit") ? (float)lt_key_real(r, root, "swiglu_limit", 0) : 10;
}

static void read_drafter(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    static const lt_dspark_variant dspark = {.markov_embedding = "markov_head.markov_w1.weight",
                                             .markov_head = "markov_head.markov_w2.weight",
                                             .declare_layer = lt_v4_declare_layer};
    if (lt_dspark_read_config(r, root, &dspark, c))
        return;
    c->num_nextn_predict_layers = lt_key_int(r, root, "num_nextn_predict_layers", 0, 0, LT_MAX_DRAFT_LAYERS);
    c->drafter = c->num_nextn_predict_layers ? &lt_v4_mtp : NULL;
    c->draft_layers = 1;
}

void lt_v4_read_shared_keys(lt_key_reader *r, const json_t *root, int32_t usual_hash_layers,
                            const char *usual_expert_dtype, lt_model_config *c) {
    read_attention(r, root, c);
    lt_expect_number(r, root, "hc_mult", LT_STREAMS);
    c->hc_sinkhorn_iters = lt_key_int(r, root, "hc_sinkhorn_iters", 20, 1, 1000);
    c->hc_eps = (float)lt_key_real(r, root, "hc_eps", 1e-6);
    read_experts(r, root, usual_hash_layers, c);

    const json_t *quantization = lt_key(root, "quantization_config");
    const char *expert_dtype = lt_key_text(r, quantization, "expert_dtype", quantization ? usual_expert_dtype : "");
    c->fp4_experts = strcmp(lt_key_text(r, root, "expert_dtype", expert_dtype), "fp4") == 0;
}

static void read_with(lt_key_reader *r, const json_t *root, const char *usual_expert_dtype, lt_model_config *c) {
    lt_v4_read_shared_keys(r, root, USUAL_HASH_LAYERS, usual_expert_dtype, c);
    read_drafter(r, root, c);
    read_ratios(r, root, c);
}

/* The first configs of V4-Pro leave expert_dtype out. */
static void read_v4(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    read_with(r, root, "fp4", c);
}

/* SGLang's repacks with FP8 experts have a model_type of their own. */
static void read_repack(lt_key_reader *r, const json_t *root, lt_model_config *c) {
    c->model_type = "deepseek_v4";
    read_with(r, root, "fp8", c);
}

const lt_family lt_v4_families[] = {{"deepseek_v4", read_v4, NULL}, {"deepseek_ref", read_repack, NULL}, {0}};
