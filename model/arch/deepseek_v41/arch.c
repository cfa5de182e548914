/* DeepSeek-V4.1, for text: V4 with caches and top-k choices that layers share, and Engram. */
#include <stdio.h>

#include "model/arch/deepseek_v41/deepseek_v41.h"

/* The cost of prefill goes by multiplications in the layers that run every token: its own, over those for each token
 * before it. Only the indexers see more and more tokens, and theirs count double, being in BF16. */
static void assess_attention(const lt_model *model, lt_runner_info *info) {
    const lt_model_config *c = &model->config;
    int64_t own = 0, pair = 0, selected = 2 * (int64_t)c->num_attention_heads * c->head_dim * c->index_topk;
    for (int32_t layer = 0; layer < lt_v41_latest(c, c->num_hidden_layers, LT_KV_SOURCE); layer++) {
        own += lt_v4_layer_multiplications(model) + (c->compress_ratios[layer] ? selected : 0);
        if (c->compress_ratios[layer] && lt_v41_is(c, layer, LT_INDEX_SOURCE))
            pair += 2 * c->index_n_heads * c->index_head_dim / c->compress_ratios[layer];
    }
    info->prefill_cost.paged.parity = pair ? (int32_t)LT_MIN(LT_CEIL_DIV(own, pair), INT32_MAX) : INT32_MAX;
    info->tuned_attention = model->backend->is_gpu && model->cache.dtype == LT_FP8;
}

static void describe(const lt_model_config *c) {
    int32_t caches = 0, choices = 0;
    for (int32_t layer = 0; layer < c->num_hidden_layers; layer++) {
        caches += lt_v41_is(c, layer, LT_KV_SOURCE);
        choices += lt_v41_is(c, layer, LT_INDEX_SOURCE);
    }
    printf("Attention  a window of %d and the best %d entries; the layers share %d caches and %d choices\n",
           c->sliding_window, c->index_topk, caches, choices);
}

static const lt_skipped skipped[] = {
    {"@(vision.*|aligner.*|image_@(start|end|newline)*)", "vision", "only text is supported"}, {0}};

const lt_arch lt_arch_deepseek_v41 = {.families = lt_v41_families,
                                      .naming = &lt_v4_naming,
                                      .skipped = skipped,
                                      .has_fp4_experts = true,
                                      .takes_fine_scales = true,
                                      .extra_work_bytes = UINT64_C(3) << 29,
                                      .declare_weights = lt_v41_declare_weights,
                                      .upload_derived = lt_engram_upload_classes,
                                      .declare_cache = lt_v41_declare_cache,
                                      .lay_out_buffers = lt_v41_lay_out,
                                      .assess_attention = assess_attention,
                                      .forward = lt_v41_forward,
                                      .copy_snapshots = lt_v41_copy_snapshots,
                                      .describe = describe};
