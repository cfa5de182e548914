/* Where the layers of kernels/v4_cache.h lie in the KV pool. */
#include "model/arch/deepseek_v4/deepseek_v4.h"

static lt_v4_cache format_of(const lt_model_config *c, lt_dtype dtype, int32_t layer) {
    int32_t block = layer < c->num_hidden_layers ? 0 : c->drafter->block_rows;
    return (lt_v4_cache){.dtype = dtype,
                         .head_dim = c->head_dim,
                         .rope_dim = c->qk_rope_head_dim,
                         .window = c->sliding_window + block,
                         .ratio = lt_compress_ratio(c, layer),
                         .index_dim = c->index_head_dim,
                         .shares_entries = c->shares_entries};
}

/* Two pages share each tile of 64 indexer keys. */
void lt_v4_declare_cache(const lt_model_config *config, lt_cache_spec *spec) {
    spec->page_tokens = LT_V4_PAGE_TOKENS;
    spec->page_group = 2;
    spec->slot_slack = LT_V4_SLACK;
    for (int32_t layer = 0; layer < spec->layers; layer++) {
        lt_v4_cache format = format_of(config, spec->dtype, layer);
        lt_cache_region *region = spec->region[layer];
        region[LT_V4_INDEX_KEYS].bytes.page = lt_v4_page_index_bytes(format);
        region[LT_V4_INDEX_KEYS].interleave_bytes = LT_TILE_BYTES / 2;
        region[LT_V4_ENTRIES].bytes.page = lt_v4_page_entry_bytes(format);
        region[LT_V4_SLOTS].bytes = lt_v4_slot_region(format);
    }
}

lt_v4_cache lt_compressed_cache(const lt_model *model, int32_t layer) {
    lt_v4_cache cache = format_of(&model->config, model->cache.dtype, layer);
    cache.index_keys = lt_kv_region(&model->kv, layer, LT_V4_INDEX_KEYS);
    cache.entries = lt_kv_region(&model->kv, layer, LT_V4_ENTRIES);
    cache.slots = lt_kv_region(&model->kv, layer, LT_V4_SLOTS);
    return cache;
}

void lt_v4_copy_snapshots(const lt_model *model, const lt_v4_copy *copy, int32_t copies) {
    lt_v4_cache layer[LT_MAX_LAYERS + LT_MAX_DRAFT_LAYERS];
    for (int32_t i = 0; i < model->cache.layers; i++)
        layer[i] = lt_compressed_cache(model, i);
    model->backend->ops->v4_snapshots(model->backend,
                                      &(lt_v4_snapshots_params){.layers = model->cache.layers,
                                                                .copies = copies,
                                                                .layer = layer,
                                                                .copy = copy,
                                                                .snapshots = lt_kv_snapshot_memory(&model->kv)});
}
