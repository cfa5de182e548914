/* A model's shape and arithmetic, read from its config.json. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/formats.h"
#include "model/config/own.h"
#include "model/config/rope.h"

enum { LT_MAX_LAYERS = 1024, LT_MAX_DRAFT_LAYERS = 8 };

/* Dimensions keep their config.json names. Those that a family lacks are 0. */
typedef struct lt_model_config {
    const struct lt_arch *arch;
    const struct lt_drafter *drafter; /* NULL if the config announces none */
    const char *model_type;           /* a string literal */
    int32_t vocab_size, hidden_size, intermediate_size;
    int32_t num_hidden_layers, num_nextn_predict_layers;
    int32_t draft_layers;   /* that the drafter runs; they are numbered on from num_hidden_layers */
    int32_t draft_experts;  /* DSpark's routed experts in each layer */
    int32_t noise_token;    /* that fills DSpark's block */
    int32_t omitted_layers; /* that --synthetic-layers has taken off num_hidden_layers */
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

    /* Of V4 and later. They also have q_lora_rank, head_dim, qk_rope_head_dim and the indexer's three dimensions. */
    uint8_t compress_ratios[LT_MAX_LAYERS]; /* read with lt_compress_ratio */
    lt_rope compress_rope;                  /* of the layers that compress; `rope` is that of the others */
    int32_t sliding_window, o_groups, o_lora_rank;
    int32_t num_hash_layers, hc_sinkhorn_iters;
    float hc_eps, swiglu_limit;
    bool sqrt_softplus_scores;
    bool hc_lags;        /* as in lt_mhc_state */
    bool shares_entries; /* as in lt_v4_cache */
    int32_t image_token; /* which no prompt may have; 0 if there is none */
    bool fp4_experts;    /* announced: routed experts in FP4 with power-of-two scales */

    lt_own own, draft; /* further keys of the architecture and of its drafter */
} lt_model_config;

static inline float lt_model_softmax_scale(const lt_model_config *config) {
    return config->softmax_scale;
}

/* The tokens in each entry of a layer's compressed cache, or 0 if it has none. A drafter's layers have none. */
static inline int32_t lt_compress_ratio(const lt_model_config *config, int32_t layer) {
    return layer < config->num_hidden_layers ? config->compress_ratios[layer] : 0;
}

static inline bool lt_layer_has_experts(const lt_model_config *config, int32_t layer) {
    return config->n_routed_experts > 0 && layer >= config->first_k_dense_replace;
}
