/* Picks the device and loads the model as the configuration says. */
#include "daemon/engine/load.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/model_files.h"
#include "daemon/engine/fabric.h"
#include "daemon/log.h"
#include "daemon/ranks/network.h"
#include "daemon/startup.h"
#include "model/parallel/fit.h"
#include "model/report.h"

/* Long enough that failed starts do not use up systemd's start limit. */
enum { FABRIC_TIMEOUT_S = 120, FABRIC_RETRY_US = 500000 };

/* Longer than a step may take, so that it ends a wait only if rank 0 has stopped watching. */
enum { LEAST_PEER_TIMEOUT_S = 300 };

/* On hosts with NVSwitches, CUDA cannot start until Fabric Manager has set them up, which takes up to a minute. */
static int open_gpu(const lt_backend_options *options, const lt_loading *loading, lt_backend **backend,
                    lt_error *error) {
    int64_t deadline_ms = lt_now_ms() + 1000 * (int64_t)FABRIC_TIMEOUT_S;
    int status = lt_cuda_open(options, backend, error);
    if (status != -EAGAIN)
        return status;
    lt_startup_stage("waiting for NVIDIA's Fabric Manager");
    lt_log(LOG_NOTICE, "%s; trying again for up to %d s", error->message, FABRIC_TIMEOUT_S);
    do {
        if (loading->is_cancelled && loading->is_cancelled(loading->context))
            return lt_fail(error, -ECANCELED, "latentd is stopping");
        if (lt_now_ms() >= deadline_ms)
            return lt_fail(error, -ENXIO, "%s, after %d s; see `systemctl status nvidia-fabricmanager`", error->message,
                           FABRIC_TIMEOUT_S);
        usleep(FABRIC_RETRY_US);
    } while (lt_fabric_is_pending(options->device_index));
    if ((status = lt_cuda_open(options, backend, error)) == -EAGAIN)
        return lt_fail(error, -ENXIO, "Fabric Manager is ready now, but CUDA needs a new process; start latentd again");
    return status;
}

static int open_backend(const lt_config *config, const lt_loading *loading, lt_backend **backend, lt_error *error) {
    lt_backend_options options = {
        .device_index = lt_gpu_of_rank(config, loading->rank),
        .portable_kernels = config->portable_kernels,
        .activations = config->activations,
        .collectives = config->hosts > 1 ? LT_COLLECTIVES_NCCL : config->collectives,
        .peer_timeout_ms = 2000 * (int64_t)LT_MAX(config->step_timeout_s, LEAST_PEER_TIMEOUT_S / 2),
    };
    if (config->device == LT_DEVICE_AUTO && config->kv_dtype == LT_F32) {
        lt_log(LOG_NOTICE, "running on the CPU, which --kv-dtype f32 needs");
    } else if (config->device != LT_DEVICE_CPU) {
        int status = open_gpu(&options, loading, backend, error);
        if (status >= 0)
            return 0;
        if (status != -ENODEV || config->device == LT_DEVICE_CUDA)
            return lt_fail(error, status, "cannot use cuda:%d: %s", options.device_index, error->message);
        lt_log(LOG_NOTICE, "running on the CPU: %s", error->message);
    }
    return lt_cpu_open(&options, backend, error);
}

/* A back end's name is "cpu", or "cuda:0 (NVIDIA H200)". */
static void name_device(lt_served *served, const lt_config *config) {
    sscanf(served->backend->name, "%31s (%95[^\n]", served->device, served->device_name);
    char *closing = strrchr(served->device_name, ')');
    if (closing)
        *closing = '\0';
    served->gpus = served->backend->is_gpu;
    for (int32_t rank = 1; served->gpus && rank < lt_ranks_per_host(config); rank++) {
        size_t used = strlen(served->device);
        snprintf(served->device + used, sizeof served->device - used, ",%d", lt_gpu_of_rank(config, rank));
    }
}

/* The ids of some 30 million tokens of messages. */
enum { TOKEN_CACHE_BYTES = 128 << 20 };

static int open_text(lt_served *served, const lt_config *config, lt_error *error) {
    lt_startup_stage("reading the tokenizer");
    served->defaults = config->defaults;
    char tokenizer[PATH_MAX + sizeof "/tokenizer.json"];
    snprintf(tokenizer, sizeof tokenizer, "%s/tokenizer.json", config->model);
    if (config->synthetic_weights && access(tokenizer, F_OK) < 0) {
        lt_log(LOG_NOTICE, "there is no tokenizer.json, so requests must give token ids");
        return lt_generation_load(config->model, &served->generation, error);
    }
    int status = lt_text_open(config->model, config->chat_format, &served->text, error);
    if (status < 0)
        return status;
    served->generation = *lt_text_generation(served->text);
    if (lt_text_template_difference(served->text))
        lt_log(LOG_WARNING, "some messages will be refused: %s", lt_text_template_difference(served->text));
    if (config->prefix_cache && !(served->token_cache = lt_token_cache_new(TOKEN_CACHE_BYTES)))
        return lt_fail(error, -ENOMEM, "out of memory");
    return 0;
}

static void log_runner_line(void *context, const char *line) {
    (void)context;
    lt_log(LOG_INFO, "%s", line);
}

static void begin_runner_stage(void *context, const char *name) {
    (void)context;
    lt_startup_stage(name);
}

static lt_runner_options runner_options(const lt_served *served, const lt_config *config, const lt_loading *loading) {
    return (lt_runner_options){
        .model_dir = config->model,
        .kv_dtype = config->kv_dtype,
        .kv_tokens = config->kv_tokens,
        .max_context = config->max_context,
        .max_batch = config->max_batch,
        .prefill_chunk = config->prefill_chunk,
        .graphs = served->graphs,
        .check_finite = config->check_finite,
        .quantize = config->quantize,
        .tables = config->tables,
        .drafter = config->mtp != 0,
        .fixed_drafts = config->mtp == LT_MTP_AUTO ? 0 : config->mtp,
        .synthetic_weights = config->synthetic_weights,
        .synthetic_layers = config->synthetic_layers,
        .no_snapshots = !config->prefix_cache,
        .persistent = lt_fd_store_memory(loading->store),
        .log = log_runner_line,
        .stage = begin_runner_stage,
        .progress = loading->progress,
        .context = loading->context,
    };
}

lt_rank_device lt_served_device(const lt_served *served, const lt_runner_options *options) {
    lt_backend *backend = served->backend;
    const lt_persistent_memory *kept = options->persistent;
    lt_rank_device device = {.free_bytes = backend->device->free_bytes(backend), .is_gpu = backend->is_gpu};
    if (kept)
        device.kept_bytes =
            (kept->weights.fd < 0 ? 0 : kept->weights.bytes) + (kept->pool.fd < 0 ? 0 : kept->pool.bytes);
    memcpy(device.uuid, backend->uuid, sizeof device.uuid);
    return device;
}

/* A layout that was given is checked before anyone waits for another host. */
static int form_group(lt_served *served, const lt_config *config, const lt_loading *loading,
                      const lt_runner_options *options, lt_error *error) {
    served->layout = (lt_layout){config->ranks, config->ep > 1, config->dp_attention};
    bool checks = config->ranks > 1 && loading->rank == 0 && !config->chooses_layout;
    if (checks)
        lt_startup_stage("checking the layout");
    int status = checks ? lt_layout_check_folder(options, served->layout, error) : 0;
    if (status < 0)
        return status;
    status = config->one_rank ? lt_group_open(served->backend, 0, config->ranks, NULL, &served->group, error)
                              : loading->rendezvous(loading->context, served, options, error);
    served->pools = served->layout.dp_attention && !config->one_rank ? config->ranks : 1;
    return status;
}

static int open_runner(lt_served *served, const lt_config *config, const lt_loading *loading, lt_error *error) {
    lt_backend *backend = served->backend;
    served->graphs = config->graphs && !config->check_finite && backend->device->begin_graph;
    lt_runner_options options = runner_options(served, config, loading);
    int status = form_group(served, config, loading, &options, error);
    if (status < 0)
        return status;
    options.layout = served->layout;
    options.group = served->group;
    served->runner_options = options;
    size_t free_before = backend->device->free_bytes(backend);
    if ((status = lt_runner_open(backend, &options, &served->runner, error)) < 0)
        return status;

    lt_runner_info *info = &served->info;
    *info = *lt_runner_describe(served->runner);
    snprintf(served->model_type, sizeof served->model_type, "%s", info->model_type);
    info->model_type = served->model_type;
    info->max_context = (int32_t)LT_MIN(info->max_context, (int64_t)info->pages * info->page_tokens);
    /* On a GPU, graphs and libraries take memory that the runner does not count. So do other ranks on the same. */
    size_t free_after = backend->device->free_bytes(backend);
    uint64_t measured =
        backend->is_gpu && !lt_may_share_gpu(config) && free_before > free_after ? free_before - free_after : 0;
    served->memory =
        (lt_rank_memory){info->weight_bytes, info->kv_bytes, info->work_bytes,
                         .used_bytes = LT_MAX(measured, info->weight_bytes + info->kv_bytes + info->work_bytes)};
    return 0;
}

static int open_tiers(lt_served *served, const lt_config *config, const lt_loading *loading, uint64_t files_id,
                      lt_error *error) {
    const lt_tier_setup setup = {.config = config,
                                 .rank = loading->rank,
                                 .layout = served->layout,
                                 .group = served->group,
                                 .host_fd = lt_fd_store_host_tier(loading->store),
                                 .files_id = files_id,
                                 .backend = served->backend,
                                 .runner = &served->runner,
                                 .answer = loading->answer,
                                 .context = loading->context};
    int status = lt_tier_storage_open(&served->tiers, &setup, error);
    memcpy(served->tier_bytes, served->tiers.bytes, sizeof served->tier_bytes);
    return status;
}

static void log_summary(const lt_served *served, const lt_config *config, int64_t elapsed_ms) {
    const lt_runner_info *info = &served->info;
    lt_log(LOG_INFO, "loaded %s in %.1f s; device memory used: %s; KV type: %s; chat format: %s",
           config->synthetic_weights ? "synthetic weights" : "the weights", (double)elapsed_ms / 1000,
           lt_size(served->memory.used_bytes).text, lt_config_kv_dtype_name(config),
           served->text ? lt_text_format_name(served->text) : "none");
    lt_log(LOG_INFO, "attention kernels: %s; CUDA graphs: %s; drafts: %s", info->tuned_attention ? "tuned" : "portable",
           served->graphs ? "on" : "off", info->max_drafts ? lt_config_mtp_name(config) : "0");
    lt_log(LOG_INFO, "limits: context %d tokens, batch %d requests, prefill chunk %d tokens", info->max_context,
           info->slots, info->prefill_chunk);
    if (config->one_rank)
        lt_log(LOG_NOTICE, "benchmark: one rank of %d, collectives %s; layout: %s", config->ranks,
               config->collectives == LT_COLLECTIVES_SIMULATED && served->backend->is_gpu ? "simulated" : "left out",
               lt_name_of_layout(served->layout).text);
    else if (config->ranks > 1)
        lt_log(LOG_INFO, "layout: %s; hosts: %d; the memory above is rank 0's%s",
               lt_name_of_layout(served->layout).text, config->hosts,
               served->pools > 1 ? ", and the batch is each rank's" : "");
}

int lt_served_load(lt_served *served, const lt_config *config, const lt_loading *loading, lt_error *error) {
    int64_t start_ms = lt_now_ms();
    lt_startup_stage("finding the model");
    struct stat folder;
    if (stat(config->model, &folder) < 0)
        return lt_fail(error, -ENOENT, "cannot open the model folder %s: %m; `latent pull` downloads a model",
                       config->model);
    if (!S_ISDIR(folder.st_mode))
        return lt_fail(error, -ENOTDIR, "the model %s is not a folder", config->model);

    /* The weights come last, so that any other mistake shows at once. */
    bool leads = loading->rank == 0;
    uint64_t files_id = leads ? lt_model_files_fingerprint(config->model) : 0;
    snprintf(served->model_fingerprint, sizeof served->model_fingerprint, "%016" PRIx64, files_id);
    lt_startup_stage("opening the device");
    int status = open_backend(config, loading, &served->backend, error);
    if (status < 0 || (leads && (status = open_text(served, config, error)) < 0))
        return status;
    name_device(served, config);
    if (leads)
        lt_log(LOG_INFO, "loading %s on %s", config->model, served->backend->name);
    if ((status = open_runner(served, config, loading, error)) < 0 ||
        (status = open_tiers(served, config, loading, files_id, error)) < 0)
        return status;
    if (served->text)
        lt_startup_stage("preparing structured output");
    if (!(served->grammars = lt_grammars_new(served->text, served->info.vocab)))
        return lt_fail(error, -ENOMEM, "out of memory");
    if (leads)
        log_summary(served, config, lt_now_ms() - start_ms);
    return 0;
}

int lt_served_submit(const lt_served *served, const lt_plan *plan, const lt_step_shape *shapes, const lt_masker *masker,
                     lt_error *error) {
    if (!plan)
        return lt_runner_submit(served->runner, NULL, 0, 0, shapes, masker, error);
    int status = 0;
    for (int32_t i = 0; i < plan->setup_count && status == 0; i++)
        status = lt_runner_setup_slot(served->runner, plan->setups[i].slot, &plan->setups[i].setup, error);
    return status < 0
               ? status
               : lt_runner_submit(served->runner, plan->inputs, plan->count, plan->drafts, shapes, masker, error);
}

void lt_served_close(lt_served *served) {
    lt_tier_storage_close(&served->tiers);
    if (served->runner)
        lt_runner_close(served->runner);
    if (served->group)
        lt_group_close(served->group);
    if (served->backend)
        served->backend->device->close(served->backend);
    lt_grammars_free(served->grammars);
    lt_token_cache_free(served->token_cache);
    if (served->text)
        lt_text_close(served->text);
    *served = (lt_served){0};
}
