/* Which layouts fit a model on some GPUs, and which one to take. */
#include "model/parallel/fit.h"

#include <errno.h>
#include <inttypes.h>

#include "model/arch/registry.h"
#include "model/memory/budget.h"

/* Unless a size is asked for, a layout is roomy enough if it holds a context this long, or the model's longest. */
enum { ENOUGH_TOKENS = 131072 };

/* Unless a size is asked for, row tables stay on the device if the pool still holds so many of the longest contexts. */
enum { CONTEXTS_BESIDE_TABLES = 4 };

int lt_layout_check_folder(const lt_runner_options *options, lt_layout layout, lt_error *error) {
    lt_model_config config;
    int status = lt_model_config_read(options->model_dir, &config, error);
    return status ? status : lt_layout_check(&config, layout, error);
}

/* Tensor parallelism gives the shortest step to few streams, since every rank reads an equal part of each weight. */
lt_layout lt_nth_layout(int32_t ranks, int32_t kind) {
    return (lt_layout){.ranks = ranks, .expert_parallel = kind == 1 || kind == 2, .dp_attention = kind >= 2};
}

static int fit_planned(const lt_model_source *source, const lt_runner_options *options, uint64_t device_bytes,
                       lt_fit *fit, lt_error *error) {
    const lt_layout layout = source->share.layout;
    lt_weights weights = {0};
    int status = lt_weights_lay_out(&weights, source, NULL, error);
    *fit = (lt_fit){weights.bytes, weights.table_bytes, .tables_on_host = source->share.tables_on_host};
    int32_t layers = weights.layer_count;
    lt_weights_free(&weights);
    uint64_t taken = fit->weight_bytes + lt_gpu_work_bytes(&source->config, layout) + lt_gpu_reserve_bytes(layout);
    if (status || taken >= device_bytes)
        return status;
    lt_cache_spec spec;
    lt_cache_spec_make(&source->share.config, options->kv_dtype, layers, &spec);
    const lt_kv_pool pool = {.spec = &spec,
                             .slots = options->max_batch ? options->max_batch : LT_GPU_SLOTS,
                             .has_snapshots = !options->no_snapshots};
    fit->rank_tokens = (int64_t)lt_kv_pages_within(pool, device_bytes - taken) * spec.page_tokens;
    fit->tokens = fit->rank_tokens * (layout.dp_attention ? layout.ranks : 1);
    return 0;
}

int lt_place_tables(lt_model_source *source, const lt_runner_options *options, uint64_t device_bytes, lt_fit *fit,
                    lt_error *error) {
    int64_t contexts = options->max_context ? options->max_context : source->config.max_position_embeddings;
    int64_t enough = options->kv_tokens ? options->kv_tokens : CONTEXTS_BESIDE_TABLES * contexts;
    source->share.tables_on_host = false;
    int status = fit_planned(source, options, device_bytes, fit, error);
    bool wants_host =
        options->tables == LT_TABLES_AUTO ? fit->rank_tokens < enough : options->tables == LT_TABLES_ON_HOST;
    source->share.tables_on_host = !status && fit->table_bytes && wants_host;
    return source->share.tables_on_host ? fit_planned(source, options, device_bytes, fit, error) : status;
}

int lt_layout_fit(lt_model_source *source, const lt_runner_options *options, lt_layout layout, uint64_t device_bytes,
                  lt_fit *fit, lt_error *error) {
    *fit = (lt_fit){0};
    source->share = (lt_shard_spec){.layout = layout};
    int status = lt_source_plan(source, options->quantize, source->has_drafter && options->drafter, error);
    return status ? status : lt_place_tables(source, options, device_bytes, fit, error);
}

/* The first layout that is roomy enough, or else the roomiest. */
static int choose(lt_model_source *source, const lt_runner_options *options, int32_t ranks, uint64_t device_bytes,
                  lt_layout *layout, lt_error *error) {
    int64_t needed = LT_MAX(options->kv_tokens, options->max_context);
    int64_t enough = needed ? needed : LT_MIN(source->config.max_position_embeddings, ENOUGH_TOKENS);
    lt_fit best = {0};
    int refusal = 0;
    for (int32_t kind = 0; kind < LT_LAYOUT_KINDS && best.rank_tokens < enough; kind++) {
        lt_fit fit;
        int status =
            lt_layout_fit(source, options, lt_nth_layout(ranks, kind), device_bytes, &fit, kind ? NULL : error);
        refusal = kind ? refusal : status;
        if (!status && (!best.weight_bytes || fit.rank_tokens > best.rank_tokens)) {
            best = fit;
            *layout = lt_nth_layout(ranks, kind);
        }
    }
    if (!best.weight_bytes)
        return refusal;
    if (best.rank_tokens >= LT_MAX(needed, 1))
        return 0;
    return lt_fail(error, -ENOMEM,
                   "the model does not fit on %d GPUs with %s free on each: with %s, each needs %s for weights and %s "
                   "of working memory, which leaves room for %" PRId64
                   " tokens of KV cache; `latent-model inspect` lists the layouts that fit",
                   ranks, lt_size(device_bytes).text, lt_name_of_layout(*layout).text, lt_size(best.weight_bytes).text,
                   lt_size(lt_gpu_work_bytes(&source->config, *layout) + lt_gpu_reserve_bytes(*layout)).text,
                   best.rank_tokens);
}

int lt_layout_choose(const lt_runner_options *options, int32_t ranks, uint64_t device_bytes, lt_layout *layout,
                     lt_error *error) {
    lt_runner_options whole = *options;
    whole.layout = (lt_layout){0};
    whole.group = NULL;
    lt_model_source source = {0};
    int status = lt_source_open(&source, &whole, &(lt_reporter){0}, error);
    if (!status)
        status = choose(&source, &whole, ranks, device_bytes, layout, error);
    lt_source_close(&source);
    return status;
}
