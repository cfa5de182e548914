/* A model's shape and arithmetic, read from its config.json. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/formats.h"
#include "model/config/rope.h"

/* LT_COMPRESSED_ATTENTION marks DeepSeek-V4, which has a forward pass of its own. */
typedef enum lt_attention_kind { LT_LATENT_ATTENTION, LT_GROUPED_ATTENTION, LT_COMPRESSED_ATTENTION } lt_attention_kind;

enum { LT_MAX_LAYERS = 1024, LT_MAX_DRAFT_LAYERS = 8 };

/* V4's compression ratios beside 0. Layers of the first have an indexer, and blocks that overlap. */
enum { LT_INDEXED_RATIO = 4, LT_HEAVY_RATIO = 128 };

/* Dimensions keep their config.json names. Those that a family lacks are 0. */
typedef struct lt_model_config {
    const struct lt_arch *arch;
    const char *model_type; /* a string literal */
    lt_attention_kind attention;
    int32_t vocab_size, hidden_size, intermediate_size;
    int32_t num_hidden_layers, num_nextn_predict_layers;
    int32_t num_attention_heads, max_position_embeddings;
    float rms_norm_eps;
    bool tie_word_embeddings;
    bool block_fp8, nvfp4; /* what is announced for linear layers; where there are shards, their headers decide */
    bool f32_norms;        /* how the family publishes its norms; otherwise BF16 */
    int32_t scale_block;   /* the rows and the columns that share a scale in its FP8 matrices */
    lt_rope rope;
    float softmax_scale; /* multiplies the attention scores */

    int32_t q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim;
    bool rope_interleave;

    int32_t index_n_heads, index_head_dim, index_topk; /* of the indexer, which makes attention sparse */
    bool indexer_rope_interleave;

    int32_t num_key_value_heads, head_dim;
    bool qkv_bias, o_bias, qk_norm;

    int32_t n_routed_experts, n_shared_experts, num_experts_per_tok, moe_intermediate_size;
    int32_t first_k_dense_replace, n_group, topk_group;
    bool sigmoid_scores, router_bias, norm_topk_prob;
    float routed_scaling_factor;

    /* V4 only. It also has q_lora_rank, head_dim, qk_rope_head_dim and the indexer's three dimensions. */
    uint8_t compress_ratios[LT_MAX_LAYERS + 1]; /* 0 for the drafter, which follows the last layer */
    lt_rope compress_rope;                      /* of the layers that compress; `rope` is that of the others */
    int32_t sliding_window, o_groups, o_lora_rank;
    int32_t num_hash_layers, hc_sinkhorn_iters;
    float hc_eps, swiglu_limit;
    bool sqrt_softplus_scores;
    bool fp4_experts; /* announced: routed experts in FP4 with power-of-two scales */
    bool dspark;      /* the checkpoint's drafter is DSpark, which is not used; num_nextn_predict_layers is then 0 */
} lt_model_config;

static inline float lt_model_softmax_scale(const lt_model_config *config) {
    return config->softmax_scale;
}

static inline bool lt_is_v4(const lt_model_config *config) {
    return config->attention == LT_COMPRESSED_ATTENTION;
}

/* What a compressor makes of a token, for its values and again for its gates. Overlapping blocks take two sets. */
static inline int32_t lt_compressor_channels(int32_t ratio, int32_t width) {
    return ratio == LT_INDEXED_RATIO ? 2 * width : ratio ? width : 0;
}

static inline bool lt_layer_has_experts(const lt_model_config *config, int32_t layer) {
    return config->n_routed_experts > 0 && layer >= config->first_k_dense_replace;
}
