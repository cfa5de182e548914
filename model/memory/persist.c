/* A fingerprint covers everything that shapes an allocation's bytes. Files count by identity and not by content, since
 * not reading them is the point. */
#include "model/memory/persist.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "model/arch/arch.h"
#include "model/parallel/sync.h"

enum { RETURN_POLL_US = 2000, RETURN_POLLS = 2500 };

#define MIX(hash, ...)                                                                                                 \
    XXH3_64bits_withSeed((const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}), hash)

/* Unlike the time of modification, that of the last change cannot be set back. */
static uint64_t mix_file(uint64_t hash, const struct stat *file, bool with_device) {
    return MIX(hash, with_device ? (int64_t)file->st_dev : 0, (int64_t)file->st_ino, file->st_size,
               file->st_mtim.tv_sec, file->st_mtim.tv_nsec, file->st_ctim.tv_sec, file->st_ctim.tv_nsec);
}

/* The tokenizer counts only where weights are derived from it. */
static uint64_t mix_files(uint64_t hash, const char *model_dir, const lt_model_source *source, bool with_device) {
    static const char *const configs[] = {"config.json", "hf_quant_config.json", "tokenizer.json"};
    const lt_checkpoint *checkpoint = &source->checkpoint;
    struct stat file;
    for (size_t i = 0; i < LT_COUNT(configs) - !source->config.arch->upload_derived; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", model_dir, configs[i]);
        if (stat(path, &file) == 0)
            hash = mix_file(hash, &file, with_device);
    }
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        if (fstat(checkpoint->shards[i].fd, &file) == 0)
            hash = mix_file(hash, &file, with_device);
    return hash;
}

/* The plan of tensors stands for --quantize, --mtp and --synthetic-layers. A back end's options choose its kernels, and
 * they the order of its weights. */
static uint64_t weights_fingerprint(const lt_model *model, const lt_model_source *source,
                                    const lt_runner_options *options) {
    const lt_backend *backend = model->backend;
    uint64_t hash = XXH3_64bits(backend->uuid, sizeof backend->uuid);
    hash = MIX(hash, LT_WEIGHT_LAYOUT_VERSION, backend->is_gpu, backend->options.portable_kernels,
               backend->options.activations, options->synthetic_weights, (int64_t)model->weights.bytes);
    const lt_layout layout = model->share.layout;
    if (layout.ranks > 1)
        hash = MIX(hash, layout.ranks, layout.expert_parallel, layout.dp_attention, model->share.rank);
    for (size_t i = 0; i < source->loaded_count; i++) {
        const lt_tensor *t = &source->inventory.tensors[i];
        hash = MIX(hash, t->layer, t->expert, t->rows, t->cols, t->dtype, t->stored ? (int64_t)t->stored->offset : 0);
    }
    return mix_files(hash, options->model_dir, source, true);
}

/* The limits are part of it because the pool was sized to fit beside the work buffers that they need. */
static uint64_t pool_fingerprint(uint64_t weights, const lt_model *model, const lt_runner_options *options) {
    lt_cache_spec spec;
    lt_cache_spec_make(&model->config, options->kv_dtype, model->weights.layer_count, &spec);
    return MIX(weights, LT_KV_LAYOUT_VERSION, options->kv_dtype, (int64_t)spec.total.page, (int64_t)spec.total.slot,
               (int64_t)spec.total.snapshot, spec.total.snapshot && options->no_snapshots, options->kv_tokens,
               options->max_context, options->max_batch, options->prefill_chunk, options->fixed_drafts);
}

uint64_t lt_cache_id(const lt_model *model, const lt_model_source *source, const lt_runner_options *options) {
    const lt_backend *backend = model->backend;
    const lt_layout layout = model->share.layout;
    uint64_t hash = MIX(0, LT_WEIGHT_LAYOUT_VERSION, LT_KV_LAYOUT_VERSION, backend->is_gpu,
                        backend->options.portable_kernels, backend->options.activations, options->kv_dtype,
                        options->quantize, options->synthetic_weights, model->weights.layer_count,
                        model->weights.drafter, layout.ranks, layout.expert_parallel, layout.dp_attention);
    return mix_files(hash, options->model_dir, source, false); /* a reboot may renumber devices */
}

/* Returns why a kept allocation must not be used, or NULL, and gives it the fingerprint that the one in use must have.
 */
static const char *compare(lt_persistent *persistent, uint64_t fingerprint) {
    bool has_changed = persistent->fingerprint != fingerprint;
    persistent->fingerprint = fingerprint;
    if (persistent->objection || !has_changed)
        return persistent->objection;
    return "the checkpoint, a setting, the device or the layout has changed";
}

/* Tables in host memory are loaded with the weights, so they may outlast those but not the other way round. */
static void review_tables(const lt_model *model, lt_persistent_memory *memory, uint64_t fingerprint) {
    const char *objection = compare(&memory->tables, fingerprint);
    if (memory->tables.fd >= 0 && objection)
        memory->drop(memory, &memory->tables, objection);
    memory->tables.was_adopted = memory->tables.fd >= 0;
    if (model->share.tables_on_host && !memory->tables.was_adopted && !memory->weights.objection)
        memory->weights.objection = "the Engram tables in host memory are not kept";
}

/* Adds the size of a dropped allocation to `*dropped_bytes`; 1 if that is not known. */
static void *review(lt_backend *backend, const lt_persistent_memory *memory, lt_persistent *persistent,
                    uint64_t fingerprint, uint64_t *dropped_bytes) {
    const char *objection = compare(persistent, fingerprint);
    if (persistent->fd < 0)
        return NULL;
    void *adopted = objection ? NULL : backend->device->adopt(backend, persistent->fd, persistent->bytes);
    persistent->was_adopted = adopted != NULL;
    if (!adopted) {
        *dropped_bytes += LT_MAX(persistent->bytes, 1);
        memory->drop(memory, persistent, objection ? objection : "the device cannot map that memory");
    }
    return adopted;
}

/* Rank 0 keeps one record of what the pools hold, so it is true of all of them or of none. */
static int agree_on_pool(const lt_model *model, lt_persistent_memory *memory, void **pool, uint64_t *dropped_bytes,
                         lt_error *error) {
    int64_t least = *pool ? (int64_t)memory->pool.bytes : 0, minus_most = -least;
    int status = lt_agree_on_least(model->group, &least, error);
    if (!status)
        status = lt_agree_on_least(model->group, &minus_most, error);
    if (status || !*pool || least == -minus_most)
        return status;
    model->backend->device->release(model->backend, *pool);
    *pool = NULL;
    *dropped_bytes += memory->pool.bytes;
    memory->pool.was_adopted = false;
    memory->drop(memory, &memory->pool, "another rank has not kept its pool");
    return 0;
}

int lt_persistent_review(const lt_model *model, const lt_model_source *source, const lt_runner_options *options,
                         void **weights, void **pool, lt_error *error) {
    lt_backend *backend = model->backend;
    lt_persistent_memory *memory = options->persistent;
    uint64_t free_before = backend->device->free_bytes(backend), dropped = 0;
    *pool = NULL;
    if (memory) {
        uint64_t fingerprint = weights_fingerprint(model, source, options);
        review_tables(model, memory, fingerprint);
        *weights = review(backend, memory, &memory->weights, fingerprint, &dropped);
        if (!*weights && !memory->pool.objection)
            memory->pool.objection = "the weights that filled it are not reused";
        *pool = review(backend, memory, &memory->pool, pool_fingerprint(fingerprint, model, options), &dropped);
    }
    int status = agree_on_pool(model, memory, pool, &dropped, error);

    /* The other holder closes its descriptors in the background, and the budget must not count them as in use. */
    for (int i = 0; backend->is_gpu && dropped && i < RETURN_POLLS; i++) {
        if (backend->device->free_bytes(backend) >= free_before + dropped - dropped / 64)
            break;
        usleep(RETURN_POLL_US);
    }
    return status;
}
