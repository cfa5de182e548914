/* The size of the KV pool, and where each layer's pages lie in it. V4's snapshots follow its last layer. */
#include "model/memory/kv_pool.h"

#include "model/layers/forward.h"

enum { TOKENS_PER_SNAPSHOT = 4096 };

static lt_mla_cache latent_format(const lt_model_config *c, lt_dtype dtype) {
    return (lt_mla_cache){.dtype = dtype, .latent_dim = c->kv_lora_rank, .rope_dim = c->qk_rope_head_dim};
}

static lt_gqa_cache grouped_format(const lt_model_config *c, lt_dtype dtype) {
    return (lt_gqa_cache){.dtype = dtype, .kv_heads = c->num_key_value_heads, .head_dim = c->head_dim};
}

static lt_v4_cache compressed_format(const lt_model_config *c, lt_dtype dtype, int32_t layer) {
    return (lt_v4_cache){.dtype = dtype,
                         .head_dim = c->head_dim,
                         .rope_dim = c->qk_rope_head_dim,
                         .window = c->sliding_window,
                         .ratio = layer < c->num_hidden_layers ? c->compress_ratios[layer] : 0,
                         .index_dim = c->index_head_dim};
}

/* ---- Sizes ---- */

/* Of a model whose layers are all alike. A layer's indexer keys follow its latents in the pool. */
static size_t layer_page_bytes(const lt_model_config *config, lt_dtype dtype) {
    if (config->attention == LT_GROUPED_ATTENTION)
        return (size_t)lt_gqa_page_bytes(grouped_format(config, dtype));
    lt_index_cache keys = {.dtype = dtype, .dim = config->index_head_dim};
    return (size_t)lt_mla_page_bytes(latent_format(config, dtype)) + (keys.dim ? (size_t)lt_index_page_bytes(keys) : 0);
}

int32_t lt_kv_page_tokens(const lt_model_config *config) {
    return lt_is_v4(config) ? LT_V4_PAGE_TOKENS : LT_PAGE_TOKENS;
}

int32_t lt_kv_snapshots(const lt_model_config *config, lt_kv_pool pool) {
    if (!lt_is_v4(config) || !pool.has_snapshots)
        return 0;
    return 2 * pool.slots + pool.pages / (TOKENS_PER_SNAPSHOT / LT_V4_PAGE_TOKENS);
}

lt_kv_costs lt_kv_costs_of(const lt_model_config *config, lt_dtype dtype, int32_t layers) {
    if (!lt_is_v4(config))
        return (lt_kv_costs){.page = layer_page_bytes(config, dtype) * layers};
    lt_kv_costs costs = {0};
    for (int32_t layer = 0; layer < layers; layer++) {
        lt_v4_cache format = compressed_format(config, dtype, layer);
        costs.page += lt_v4_page_bytes(format);
        costs.slot += lt_v4_slot_bytes(format);
        costs.snapshot += lt_v4_snapshot_bytes(format);
    }
    return costs;
}

/* Of V4's layers before `end`. */
static size_t compressed_bytes(const lt_model_config *config, lt_kv_pool pool, int32_t end) {
    size_t bytes = 0;
    for (int32_t layer = 0; layer < end; layer++)
        bytes += lt_v4_layer_bytes(compressed_format(config, pool.dtype, layer), pool.pages, pool.slots);
    return bytes;
}

uint64_t lt_kv_pool_bytes(const lt_model_config *config, lt_kv_pool pool) {
    lt_kv_costs costs = lt_kv_costs_of(config, pool.dtype, pool.layers);
    if (!lt_is_v4(config))
        return costs.page * pool.pages;
    return compressed_bytes(config, pool, pool.layers) + costs.snapshot * lt_kv_snapshots(config, pool);
}

int32_t lt_kv_pages_within(const lt_model_config *config, lt_kv_pool pool, uint64_t bytes) {
    int32_t fits = 0;
    for (int32_t most = INT32_MAX / lt_kv_page_tokens(config); fits < most;) {
        pool.pages = most - (most - fits) / 2;
        if (lt_kv_pool_bytes(config, pool) <= bytes)
            fits = pool.pages;
        else
            most = pool.pages - 1;
    }
    return fits;
}

/* ---- Places ---- */

static void *layer_pages(const lt_model *model, int32_t layer) {
    return model->kv.memory + layer_page_bytes(&model->config, model->kv.dtype) * model->kv.pages * layer;
}

lt_mla_cache lt_latent_cache(const lt_model *model, int32_t layer) {
    lt_mla_cache cache = latent_format(&model->config, model->kv.dtype);
    cache.pages = layer_pages(model, layer);
    return cache;
}

lt_index_cache lt_indexer_cache(const lt_model *model, int32_t layer) {
    lt_mla_cache latents = lt_latent_cache(model, layer);
    char *pages = (char *)latents.pages + (size_t)lt_mla_page_bytes(latents) * model->kv.pages;
    return (lt_index_cache){pages, model->kv.dtype, model->config.index_head_dim};
}

lt_gqa_cache lt_grouped_cache(const lt_model *model, int32_t layer) {
    lt_gqa_cache cache = grouped_format(&model->config, model->kv.dtype);
    cache.pages = layer_pages(model, layer);
    return cache;
}

lt_v4_cache lt_compressed_cache(const lt_model *model, int32_t layer) {
    lt_v4_cache format = compressed_format(&model->config, model->kv.dtype, layer);
    if (!model->kv.memory)
        return format;
    return lt_v4_place(format, model->kv.memory + compressed_bytes(&model->config, model->kv, layer), model->kv.pages);
}

void lt_copy_snapshots(const lt_model *model, const lt_v4_copy *copy, int32_t copies) {
    if (copies == 0)
        return;
    lt_v4_cache layer[LT_MAX_LAYERS + 1];
    for (int32_t i = 0; i < model->kv.layers; i++)
        layer[i] = lt_compressed_cache(model, i);
    char *snapshots = model->kv.memory + compressed_bytes(&model->config, model->kv, model->kv.layers);
    model->backend->ops->v4_snapshots(
        model->backend,
        &(lt_v4_snapshots_params){
            .layers = model->kv.layers, .copies = copies, .layer = layer, .copy = copy, .snapshots = snapshots});
}
