/* V4.1's KV cache. Only the KV sources have pages. A slot has every layer's window, and as further rings the unfinished
 * pairs of the compressors and the classes of the last tokens. */
#include "model/arch/deepseek_v41/deepseek_v41.h"

enum { PAIRS = LT_V4_REGIONS, HISTORY };

/* A snapshot lets a sequence go on from the position before its own too, so it keeps one more than is read. */
static lt_v4_cache pairs_at(const lt_model_config *c, char *slots) {
    return lt_v41_ring(2 * c->head_dim * (int32_t)sizeof(float), 2, slots);
}

static lt_v4_cache history_at(char *slots) {
    return lt_v41_ring(16, LT_ENGRAM_TOKENS, slots);
}

static bool has_pairs(const lt_model_config *c, int32_t layer) {
    return lt_v41_is(c, layer, LT_KV_SOURCE) && c->compress_ratios[layer] == 2;
}

void lt_v41_declare_cache(const lt_model_config *config, lt_cache_spec *spec) {
    lt_v4_declare_cache(config, spec);
    spec->page_group = 1;
    for (int32_t layer = 0; layer < config->num_hidden_layers; layer++) {
        lt_cache_region *region = spec->region[layer];
        if (lt_v41_is(config, layer, LT_KV_SOURCE))
            region[LT_V4_INDEX_KEYS] =
                (lt_cache_region){.bytes.page = lt_v41_index_block_bytes(spec->dtype) *
                                                (lt_page_keys(config->compress_ratios[layer]) / LT_V41_BLOCK_KEYS)};
        else
            region[LT_V4_ENTRIES].bytes.page = 0;
        if (has_pairs(config, layer))
            region[PAIRS].bytes = lt_v4_slot_region(pairs_at(config, NULL));
    }
    spec->region[0][HISTORY].bytes = lt_v4_slot_region(history_at(NULL));
}

lt_v4_cache lt_v41_cache(const lt_model *model, int32_t layer) {
    lt_v4_cache cache = lt_compressed_cache(model, layer);
    if (cache.ratio) {
        lt_v4_cache source = lt_compressed_cache(model, lt_v41_latest(&model->config, layer, LT_KV_SOURCE));
        cache.entries = source.entries;
        cache.index_keys = source.index_keys;
    }
    return cache;
}

lt_v4_cache lt_v41_pairs(const lt_model *model, int32_t layer) {
    return pairs_at(&model->config, lt_kv_region(&model->kv, layer, PAIRS));
}

lt_v4_cache lt_v41_history(const lt_model *model) {
    return history_at(lt_kv_region(&model->kv, 0, HISTORY));
}

void lt_v41_copy_snapshots(const lt_model *model, const lt_v4_copy *copy, int32_t copies) {
    lt_v4_cache rings[2 * LT_V41_MAX_LAYERS + LT_MAX_DRAFT_LAYERS + 1] = {lt_v41_history(model)};
    int32_t count = 1;
    for (int32_t layer = 0; layer < model->cache.layers; layer++) {
        rings[count++] = lt_compressed_cache(model, layer);
        if (has_pairs(&model->config, layer))
            rings[count++] = lt_v41_pairs(model, layer);
    }
    model->backend->ops->v4_snapshots(
        model->backend, &(lt_v4_snapshots_params){count, copies, rings, copy, lt_kv_snapshot_memory(&model->kv)});
}
