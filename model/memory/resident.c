/* Everything that can be refused is refused before the first byte of weights is read. */
#include "model/memory/resident.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "model/memory/persist.h"
#include "model/parallel/fit.h"
#include "model/parallel/sync.h"
#include "model/weights/dtypes.h"
#include "model/weights/load.h"

/* Unless `*memory` has been adopted. `persistent` may be NULL. */
static int allocate(lt_backend *backend, uint64_t bytes, const char *purpose, lt_persistent *persistent, void **memory,
                    lt_error *error) {
    if (*memory)
        return 0;
    if (persistent)
        persistent->bytes = bytes;
    *memory = persistent ? backend->device->allocate_persistent(backend, bytes, &persistent->fd)
                         : backend->device->allocate(backend, bytes);
    if (!*memory)
        return lt_fail(error, -ENOMEM, "cannot allocate %s on %s for %s", lt_size(bytes).text, backend->name, purpose);
    return 0;
}

/* All ranks decide alike, by the memory that they would have without what an earlier process has left there. */
static int place_tables(lt_model *model, lt_model_source *source, const lt_runner_options *options, lt_error *error) {
    const lt_persistent_memory *kept = options->persistent;
    uint64_t free_bytes = 0;
    int status = lt_free_bytes_of_rank(model->backend, model->group, &free_bytes, error);
    if (kept)
        free_bytes += (kept->weights.fd >= 0 ? kept->weights.bytes : 0) + (kept->pool.fd >= 0 ? kept->pool.bytes : 0);
    lt_fit fit;
    if (!status)
        status = lt_place_tables(source, options, model->backend->is_gpu ? free_bytes : UINT64_MAX, &fit, error);
    int64_t on_device = !source->share.tables_on_host;
    if (!status)
        status = lt_agree_on_least(model->group, &on_device, error);
    model->share.tables_on_host = source->share.tables_on_host = !on_device;
    return status ? status : lt_weights_lay_out(&model->weights, source, NULL, error);
}

static lt_connect_log connect_log(const lt_runner_options *options) {
    return (lt_connect_log){options->stage, options->log, options->context};
}

static int allocate_exchanged(lt_resident *r, size_t bytes, const lt_runner_options *options, lt_error *error) {
    lt_group *group = r->model.group;
    /* Data-parallel attention exchanges other buffers. */
    bool registers = lt_divides_attention(r->model.share.layout) && group->collectives->register_memory;
    bytes = registers ? LT_MAX(bytes, LT_LEAST_REGISTERED_BYTES) : bytes;
    int status = allocate(r->model.backend, bytes, "work buffers", NULL, &r->exchanged_memory, error);
    if (status || !registers)
        return status;
    const lt_connect_log log = connect_log(options);
    return group->collectives->register_memory(group, r->exchanged_memory, bytes, &log, error);
}

static int allocate_all(lt_resident *r, lt_model_source *source, const lt_runner_options *options, lt_error *error) {
    lt_persistent_memory *persistent = options->persistent;
    lt_model *model = &r->model;
    lt_backend *backend = model->backend;
    if (persistent)
        persistent->pool.pages = r->info.pages;
    const lt_work_extras sizes = lt_work_lay_out(model, &r->info, NULL, NULL);
    int status = allocate_exchanged(r, sizes.exchanged_bytes, options, error);
    if (!status)
        status = allocate(backend, r->info.weight_bytes, "the weights", persistent ? &persistent->weights : NULL,
                          &r->weight_memory, error);
    if (!status)
        status = allocate(backend, sizes.bytes, "work buffers", NULL, &r->work_memory, error);
    if (!status)
        status = allocate(backend, r->info.kv_bytes, "the KV cache", persistent ? &persistent->pool : NULL,
                          &r->pool_memory, error);
    if (!status && model->share.tables_on_host)
        status =
            lt_host_tables_map(&r->tables, model->weights.table_bytes, persistent ? &persistent->tables : NULL, error);
    if (status)
        return status;
    source->table_memory = r->tables.memory;
    model->kv.memory = r->pool_memory;
    r->info.tables_on_host = model->share.tables_on_host;
    r->work = lt_work_lay_out(model, &r->info, r->work_memory, r->exchanged_memory);
    lt_op_limits limits = lt_backend_limits(model);
    backend->device->bind_workspace(backend, &limits, r->work.workspace);
    return lt_weights_lay_out(&model->weights, source, r->weight_memory, error);
}

static int describe_blocks(lt_resident *r, const lt_model_source *source, const lt_runner_options *options,
                           lt_error *error) {
    const lt_model *model = &r->model;
    const lt_shard_spec *share = &model->share;
    bool splits_heads = share->kv_heads.count && share->kv_heads.count < share->all_kv_heads;
    r->info.block_bytes[LT_PAGE_BLOCK] = model->cache.total.page;
    r->info.block_bytes[LT_SNAPSHOT_BLOCK] = r->info.snapshots ? model->cache.total.snapshot : 0;
    r->info.cache_id = lt_cache_id(model, source, options);
    r->info.ranks_have_equal_caches = !share->layout.dp_attention && !splits_heads;
    return lt_page_layout_make(&model->kv, &r->page_layout, error);
}

static int upload_frequencies(lt_backend *backend, const lt_frequencies *wanted, lt_error *error) {
    const lt_rope *rope = &wanted->rope;
    int32_t pairs = rope->dim / 2;
    float *frequency = malloc(sizeof *frequency * pairs);
    if (!frequency)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (int32_t i = 0; i < pairs; i++)
        frequency[i] = lt_rope_frequency(rope, i);
    int status = backend->device->upload(backend, wanted->to, frequency, sizeof *frequency * pairs, error);
    free(frequency);
    return status;
}

static int bring_up(lt_resident *r, lt_model_source *source, const lt_runner_options *options,
                    const lt_reporter *reporter, lt_error *error) {
    lt_model *model = &r->model;
    lt_backend *backend = model->backend;
    model->share = source->share;
    model->config = source->share.config;
    model->divides_rows = lt_divides_attention(model->share.layout) && !options->check_finite;
    int status = lt_weights_lay_out(&model->weights, source, NULL, error);
    const lt_connect_log log = connect_log(options);
    if (!status && model->group)
        status = model->group->collectives->connect(model->group, &log, error);
    if (status)
        return status;
    lt_begin_stage(options, "allocating memory");
    if (model->weights.table_bytes)
        status = place_tables(model, source, options, error);
    if (!status)
        status = lt_persistent_review(model, source, options, &r->weight_memory, &r->pool_memory, error);
    if (!status)
        status = lt_budget(model, options, &r->info, error);
    if (!status)
        status = allocate_all(r, source, options, error);
    if (!status)
        status = describe_blocks(r, source, options, error);
    if (status)
        return status;
    lt_report(reporter, "%s on %s: %s weights %s, work buffers %s, KV cache %s for %" PRId64 " tokens",
              r->info.model_type, backend->name, lt_source_formats(source), lt_size(r->info.weight_bytes).text,
              lt_size(r->info.work_bytes).text, lt_size(r->info.kv_bytes).text,
              (int64_t)r->info.pages * r->info.page_tokens);

    if (model->weights.table_bytes)
        lt_report(reporter, "Engram's tables take %s %s", lt_size(model->weights.table_bytes).text,
                  model->share.tables_on_host ? "of host memory" : "of those weights");
    if (backend->notice[0])
        lt_report(reporter, "%s", backend->notice);

    if (options->persistent && options->persistent->weights.was_adopted)
        return backend->device->seal(backend, r->weight_memory, error);
    lt_begin_stage(options, "loading the weights");
    for (size_t i = 0; i < model->weights.frequency_count && !status; i++)
        status = upload_frequencies(backend, &model->weights.frequencies[i], error);
    if (!status && model->config.arch->upload_derived)
        status = model->config.arch->upload_derived(model, options, error);
    if (!status)
        status = options->synthetic_weights ? lt_synthesise_weights(backend, source, &model->weights, options, error)
                                            : lt_load_weights(backend, source, &model->weights, options, error);
    if (!status)
        status = backend->device->seal(backend, r->weight_memory, error);
    if (!status && options->persistent && options->persistent->keep_weights)
        options->persistent->keep_weights(options->persistent);
    return status;
}

int lt_resident_open(lt_resident *resident, lt_backend *backend, const lt_runner_options *options, lt_error *error) {
    const lt_reporter reporter = {.log = options->log, .context = options->context};
    lt_model_source source = {0};
    resident->model.backend = backend;
    resident->model.group = options->layout.ranks > 1 ? options->group : NULL;
    if (LT_MAX(options->layout.ranks, 1) != (options->group ? options->group->ranks : 1))
        return lt_fail(error, -EINVAL, "%s needs a group of as many ranks", lt_name_of_layout(options->layout).text);
    lt_begin_stage(options, "reading the checkpoint's headers");
    int status = lt_source_open(&source, options, &reporter, error);
    if (!status)
        status = bring_up(resident, &source, options, &reporter, error);
    lt_source_close(&source);
    if (!status && resident->tables.memory) {
        lt_begin_stage(options, "pinning Engram's tables");
        status = lt_host_tables_pin(&resident->tables, backend, error);
    }
    if (!status && resident->model.group)
        lt_begin_stage(options, "waiting for the other ranks to load");
    /* A collective would keep the GPU spinning for as long as the slowest rank loads. */
    return status ? status : lt_await_ranks(resident->model.group, error);
}

void lt_resident_close(lt_resident *resident) {
    lt_backend *backend = resident->model.backend;
    lt_group *group = resident->model.group;
    if (group && group->collectives->deregister_memory)
        group->collectives->deregister_memory(group);
    void *allocations[] = {resident->pool_memory, resident->work_memory, resident->exchanged_memory,
                           resident->weight_memory};
    for (size_t i = 0; i < LT_COUNT(allocations); i++)
        if (allocations[i])
            backend->device->release(backend, allocations[i]);
    lt_page_layout_free(&resident->page_layout);
    lt_host_tables_close(&resident->tables, backend);
    lt_weights_free(&resident->model.weights);
    *resident = (lt_resident){0};
}
