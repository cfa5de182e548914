/* Default sizes, the layout of the work buffers, and the refusal of a model that does not fit. */
#include "model/memory/budget.h"

#include <errno.h>
#include <inttypes.h>

#include "model/arch/arch.h"
#include "model/parallel/sync.h"
#include "model/report.h"

typedef struct defaults {
    int32_t slots, prefill_chunk;
    int32_t logit_rows; /* at least so many rows are scored at a time */
    int64_t kv_tokens;  /* the most that a pool holds unless asked */
} defaults;

/* A GPU's pool is bounded only for tiny models, whose millions of pages would burden the host. A CPU's shares its
 * memory with other programs, and a long step there keeps every other stream waiting. */
static const defaults gpu_defaults = {
    .slots = LT_GPU_SLOTS, .prefill_chunk = 8192, .logit_rows = 256, .kv_tokens = 1 << 24};
static const defaults cpu_defaults = {.slots = 32, .prefill_chunk = 256, .logit_rows = 32, .kv_tokens = 1 << 16};

enum { CHUNK_STEP = 256, FEWEST_SLOTS = 8 };

/* Under data-parallel attention a step holds a chunk of every rank, so each is this much shorter by default. */
enum { DP_CHUNK_DIVISOR = 4 };

static const defaults *defaults_of(const lt_model *model) {
    return model->backend->is_gpu ? &gpu_defaults : &cpu_defaults;
}

static lt_op_limits find_limits(const lt_model *model, const lt_runner_info *info) {
    const lt_model_config *c = &model->config;
    lt_op_limits limits = {.rows = lt_step_largest(info).rows,
                           .sequences = info->slots,
                           .context_tokens = info->max_context + info->max_drafts,
                           .matrix_cols = model->weights.widest_cols,
                           .heads = c->num_attention_heads,
                           .value_dim = c->kv_lora_rank ? c->kv_lora_rank : c->head_dim,
                           .hidden_dim = c->hidden_size,
                           .vocab = c->vocab_size};
    limits.logit_rows = LT_MIN(LT_MAX(info->slots, defaults_of(model)->logit_rows), info->step_rows);
    for (int32_t i = 0; i < model->weights.layer_count; i++) {
        const lt_layer_weights *w = &model->weights.layers[i];
        bool has_experts = w->router.rows > 0, shared_apart = lt_routed_slots_travel(model->share.layout);
        if (has_experts) {
            int32_t shared = shared_apart ? 0 : c->n_shared_experts;
            limits.experts = LT_MAX(limits.experts, w->router.rows + shared);
            limits.top_k = LT_MAX(limits.top_k, w->routed_top_k + shared);
            limits.expert_dim = w->down.cols;
        }
        int32_t dense_width = !has_experts ? w->down.cols : shared_apart ? w->shared_down.cols : 0;
        limits.matrix_cols = LT_MAX(limits.matrix_cols, dense_width);
        limits.gated_rows = LT_MAX(limits.gated_rows, 2 * dense_width);
    }
    return limits;
}

lt_op_limits lt_backend_limits(const lt_model *model) {
    lt_op_limits limits = model->limits;
    limits.rows = lt_expert_rows(model);
    return limits;
}

lt_work_extras lt_work_lay_out(lt_model *model, const lt_runner_info *info, void *memory, void *exchanged_memory) {
    const lt_op_limits *limits = &model->limits;
    lt_backend *backend = model->backend;
    lt_buffers *b = &model->buffers;
    size_t rows = (size_t)limits->rows;
    size_t slots = (size_t)limits->sequences;
    lt_bump bump = {.base = memory}, exchanged = {.base = exchanged_memory};

    lt_work_extras extras;
    lt_op_limits largest_calls = lt_backend_limits(model);
    extras.workspace = lt_bump_take(&bump, backend->device->workspace_bytes(backend, &largest_calls));
    lt_step largest = lt_step_lay_out(lt_step_largest(info), NULL, NULL);
    extras.step_input = lt_bump_take(&bump, largest.input_bytes);
    extras.step_output = lt_bump_take(&bump, largest.output_bytes);

    b->position = lt_bump_take(&bump, rows * sizeof(int32_t));
    b->cache_row = lt_bump_take(&bump, rows * sizeof(int32_t));
    b->angles = lt_bump_take(&bump, rows * model->config.rope.dim * sizeof(float));
    b->residual = lt_bump_take(&bump, rows * limits->hidden_dim * sizeof(float));
    b->normed = lt_bump_take(&exchanged, rows * limits->hidden_dim * lt_dtype_bytes(backend->act));
    b->delta = lt_bump_take(&exchanged, rows * limits->hidden_dim * lt_dtype_bytes(backend->act));
    if (model->weights.drafter && !model->config.drafter->shares_ffn_memory)
        model->config.drafter->lay_out_buffers(model, &bump);
    model->config.arch->lay_out_buffers(model, &bump);

    b->routing = lt_take_routing(&bump, rows, limits->experts, limits->top_k);
    lt_vocabulary_lay_out(model, &bump);
    b->masks = lt_bump_take(&bump, sizeof(uint32_t) * largest.shape.samples * lt_mask_words(limits->vocab));
    b->last_row = lt_bump_take(&bump, slots * sizeof(int32_t));
    b->slots = lt_bump_take(&bump, slots * sizeof(lt_slot_state));
    b->seen = lt_bump_take(&bump, slots * limits->vocab * sizeof(uint16_t));
    b->bias = lt_bump_take(&bump, slots * limits->vocab * sizeof(float));
    extras.bytes = bump.used;
    extras.exchanged_bytes = exchanged.used;
    return extras;
}

/* A whole chunk of prefill fits beside a decoding row and its drafts in every other slot. */
static void set_chunk(lt_model *model, lt_runner_info *info, int32_t chunk) {
    int32_t decoding = 1 + info->max_drafts;
    info->prefill_chunk = LT_MIN(chunk, info->max_context);
    info->step_rows = LT_MAX(info->prefill_chunk, decoding) + (info->slots - 1) * decoding;
    model->limits = find_limits(model, info);
    const lt_work_extras work = lt_work_lay_out(model, info, NULL, NULL);
    info->work_bytes = work.bytes + work.exchanged_bytes;
}

static int check_options(const lt_model *model, const lt_runner_options *o, lt_error *error) {
    int32_t page_tokens = model->cache.page_tokens, most_tokens = (INT32_MAX / page_tokens - 1) * page_tokens;
    if (o->kv_dtype == LT_F32 && model->backend->is_gpu)
        return lt_fail(error, -EINVAL, "--kv-dtype f32 works only on the CPU");
    int32_t most_drafts = model->weights.drafter ? model->config.drafter->max_drafts : LT_MAX_DRAFTS;
    if (o->fixed_drafts < 0 || o->fixed_drafts > most_drafts)
        return lt_fail(error, -EINVAL, "--mtp must be from 0 to %d for this model", most_drafts);
    if (o->fixed_drafts && !model->weights.drafter)
        return lt_fail(error, -EINVAL, "--mtp %d needs an MTP layer or a DSpark drafter, and this checkpoint has none",
                       o->fixed_drafts);
    if (o->max_batch < 0 || o->max_batch > LT_MAX_BATCH)
        return lt_fail(error, -EINVAL, "--max-batch must be from 1 to %d", LT_MAX_BATCH);
    if (o->prefill_chunk < 0 || o->prefill_chunk > LT_MAX_PREFILL_CHUNK)
        return lt_fail(error, -EINVAL, "--prefill-chunk must be from 1 to %d", LT_MAX_PREFILL_CHUNK);
    if (o->kv_tokens < 0 || o->kv_tokens > most_tokens)
        return lt_fail(error, -EINVAL, "--kv-tokens must be from 1 to %d", most_tokens);
    if (o->max_context < 0 || o->max_context > model->config.max_position_embeddings)
        return lt_fail(error, -EINVAL, "--max-context %d is beyond the model's limit of %d tokens", o->max_context,
                       model->config.max_position_embeddings);
    if (o->kv_tokens && o->max_context > LT_ROUND_UP(o->kv_tokens, page_tokens))
        return lt_fail(error, -EINVAL, "--max-context %d does not fit in --kv-tokens %" PRId64, o->max_context,
                       o->kv_tokens);
    return 0;
}

static uint64_t left_of(uint64_t have, uint64_t spend) {
    return have > spend ? have - spend : 0;
}

static int64_t choose_pages(const lt_model *model, const lt_runner_options *options, uint64_t affordable) {
    int32_t page_tokens = model->cache.page_tokens;
    if (options->kv_tokens)
        return LT_CEIL_DIV(options->kv_tokens, page_tokens);
    int64_t share = (int64_t)(model->backend->is_gpu ? affordable : affordable / 2);
    int64_t pages = LT_MIN(share, defaults_of(model)->kv_tokens / page_tokens);
    return LT_MAX(pages, LT_CEIL_DIV(LT_MAX(options->max_context, 1), page_tokens));
}

/* Slots that hold windows take memory, and on a tight device many of them are worth less than the pages that they would
 * displace. An adopted pool keeps the number that it was made for. */
static int32_t choose_slots(const lt_model *model, const lt_runner_options *options, uint64_t spare) {
    if (options->max_batch)
        return options->max_batch;
    bool has_pool = options->persistent && options->persistent->pool.was_adopted;
    lt_kv_pool pool = model->kv;
    pool.pages = has_pool ? options->persistent->pool.pages + (model->weights.drafter ? 1 : 0) : 0;
    pool.slots = defaults_of(model)->slots;
    uint64_t limit = has_pool ? options->persistent->pool.bytes : spare / 4;
    while (pool.slots > FEWEST_SLOTS && lt_kv_pool_bytes(&pool) > limit)
        pool.slots /= 2;
    return pool.slots;
}

/* On a tight device, long chunks are worth less than the KV cache that they would displace. */
static int choose_chunk(lt_model *model, const lt_runner_options *options, uint64_t spare, lt_runner_info *info,
                        lt_error *error) {
    const lt_layout layout = model->share.layout;
    uint64_t work_limit = LT_MIN(lt_gpu_work_bytes(&model->config, layout), spare / 2);
    int32_t usual = defaults_of(model)->prefill_chunk / (layout.dp_attention ? DP_CHUNK_DIVISOR : 1);
    set_chunk(model, info, options->prefill_chunk ? options->prefill_chunk : usual);
    while (!options->prefill_chunk && info->work_bytes > work_limit && info->prefill_chunk > CHUNK_STEP)
        set_chunk(model, info, (info->prefill_chunk - 1) / CHUNK_STEP * CHUNK_STEP);
    int64_t chunk = info->prefill_chunk;
    int status = lt_agree_on_least(model->group, &chunk, error);
    set_chunk(model, info, (int32_t)chunk);
    return status;
}

static int refuse(const lt_model *model, const lt_runner_info *info, uint64_t reserve, uint64_t free_bytes,
                  lt_error *error) {
    uint64_t work = info->work_bytes + reserve;
    const char *advice = NULL;
    if (info->weight_bytes + reserve < free_bytes)
        advice = "; try a smaller --kv-tokens, --max-context, --max-batch or --prefill-chunk";
    else if (model->weights.layers[0].o.dtype == LT_BF16 && info->weight_bytes / 2 < free_bytes)
        advice = "; --quantize fp8 nearly halves the weights";
    else
        advice = "; `latent-model inspect` lists the layouts of several GPUs that fit";
    return lt_fail(error, -ENOMEM,
                   "the model does not fit on %s: it needs %s (weights %s, working memory %s, KV cache %s for %" PRId64
                   " tokens), and %s is free%s",
                   model->backend->name, lt_size(info->weight_bytes + work + info->kv_bytes).text,
                   lt_size(info->weight_bytes).text, lt_size(work).text, lt_size(info->kv_bytes).text,
                   (int64_t)info->pages * info->page_tokens, lt_size(free_bytes).text, advice);
}

int lt_budget(lt_model *model, const lt_runner_options *options, lt_runner_info *info, lt_error *error) {
    lt_cache_spec_make(&model->config, options->kv_dtype, model->weights.layer_count, &model->cache);
    int status = check_options(model, options, error);
    if (status)
        return status;
    const lt_model_config *c = &model->config;
    const lt_layout layout = model->share.layout;
    uint64_t free_bytes = 0;
    if ((status = lt_free_bytes_of_rank(model->backend, model->group, &free_bytes, error)))
        return status;
    const lt_persistent_memory *persistent = options->persistent;
    bool has_pool = persistent && persistent->pool.was_adopted;
    free_bytes += (persistent && persistent->weights.was_adopted ? persistent->weights.bytes : 0) +
                  (has_pool ? persistent->pool.bytes : 0);
    uint64_t reserve = model->backend->is_gpu && !options->takes_reserve ? lt_gpu_reserve_bytes(layout) : 0;
    uint64_t spare = left_of(free_bytes, model->weights.bytes + reserve);

    model->kv = (lt_kv_pool){.spec = &model->cache, .has_snapshots = !options->no_snapshots};
    int64_t slots = choose_slots(model, options, spare);
    if ((status = lt_agree_on_least(model->group, &slots, error)))
        return status;
    model->kv.slots = (int32_t)slots;
    *info = (lt_runner_info){.model_type = c->model_type,
                             .vocab = c->vocab_size,
                             .image_token = options->synthetic_weights ? 0 : c->image_token,
                             .max_context = options->max_context ? options->max_context : c->max_position_embeddings,
                             .slots = model->kv.slots,
                             .page_tokens = model->cache.page_tokens,
                             .weight_bytes = model->weights.bytes};
    if (model->weights.drafter) {
        info->max_drafts = options->fixed_drafts ? options->fixed_drafts : c->drafter->max_drafts;
        info->draft_block = c->drafter->block_rows;
        info->noise_token = c->noise_token;
        info->shares_drafts = info->draft_block && !options->fixed_drafts;
    }
    if ((status = choose_chunk(model, options, spare, info, error)))
        return status;

    int32_t spare_pages = info->max_drafts > 0;
    uint64_t affordable = left_of(lt_kv_pages_within(model->kv, left_of(spare, info->work_bytes)), spare_pages);
    int64_t pages = has_pool ? persistent->pool.pages : choose_pages(model, options, affordable);
    if ((status = lt_agree_on_least(model->group, &pages, error)))
        return status;
    info->pages = (int32_t)pages;
    model->kv.pages = info->pages + spare_pages;
    info->kv_bytes = lt_kv_pool_bytes(&model->kv);
    if (!has_pool && (uint64_t)info->pages > affordable)
        return refuse(model, info, reserve, free_bytes, error);

    info->max_context = LT_MIN(info->max_context, info->pages * info->page_tokens);
    info->snapshots = lt_kv_snapshots(&model->kv);
    /* MTP stores up to max_drafts positions beyond the step's last row. DSpark's windows have room of their own. */
    info->snapshot_lag = info->snapshots ? model->cache.slot_slack - 1 - (info->draft_block ? 0 : info->max_drafts) : 0;
    set_chunk(model, info, info->prefill_chunk); /* last, since the work buffers' size depends on all of that */
    c->arch->assess_attention(model, info);
    return 0;
}
