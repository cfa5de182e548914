/* DeepSeek-V4: four residual streams (mHC), and attention over a sliding window and a compressed cache. */
#include <stdio.h>

#include "model/arch/deepseek_v4/deepseek_v4.h"

/* The cost of prefill goes by multiplications in all layers: a token's own, over those for each token before it. Only
 * the indexer and the layers of the heavy ratio see more and more tokens. */
static void assess_attention(const lt_model *model, lt_runner_info *info) {
    const lt_model_config *c = &model->config;
    int64_t layer = lt_v4_layer_multiplications(model), queries = (int64_t)c->num_attention_heads * c->head_dim;
    int64_t own = 0, page = 0; /* the latter for a page of earlier tokens */
    for (int32_t i = 0; i < c->num_hidden_layers; i++) {
        int32_t ratio = c->compress_ratios[i];
        int64_t pair = ratio == LT_INDEXED_RATIO ? (int64_t)c->index_n_heads * c->index_head_dim : 2 * queries;
        own += layer + (ratio == LT_INDEXED_RATIO ? 2 * queries * c->index_topk : 0);
        page += ratio ? LT_V4_PAGE_TOKENS / ratio * pair : 0;
    }
    info->prefill_cost.paged.parity =
        page ? (int32_t)LT_MIN(LT_CEIL_DIV(own * LT_V4_PAGE_TOKENS, page), INT32_MAX) : INT32_MAX;
    const lt_v4_cache keys = {.dtype = model->cache.dtype, .head_dim = c->head_dim, .rope_dim = c->qk_rope_head_dim};
    info->tuned_attention = lt_attention_is_tuned(model, lt_v4_shape(keys, c->num_attention_heads, (lt_batch){0}));
}

static void describe(const lt_model_config *c) {
    int32_t layers[LT_HEAVY_RATIO + 1] = {0};
    for (int32_t i = 0; i < c->num_hidden_layers; i++)
        layers[c->compress_ratios[i]]++;
    printf("Attention  a window of %d; %d layers add the best %d entries of %d tokens, and %d all entries of %d\n",
           c->sliding_window, layers[LT_INDEXED_RATIO], c->index_topk, LT_INDEXED_RATIO, layers[LT_HEAVY_RATIO],
           LT_HEAVY_RATIO);
}

const lt_arch lt_arch_deepseek_v4 = {.families = lt_v4_families,
                                     .naming = &lt_v4_naming,
                                     .has_fp4_experts = true,
                                     .declare_weights = lt_v4_declare_weights,
                                     .declare_cache = lt_v4_declare_cache,
                                     .lay_out_buffers = lt_v4_lay_out,
                                     .assess_attention = assess_attention,
                                     .forward = lt_v4_forward,
                                     .copy_snapshots = lt_v4_copy_snapshots,
                                     .describe = describe};
