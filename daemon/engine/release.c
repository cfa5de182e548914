#include "daemon/engine/release.h"

#include <errno.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/startup.h"
#include "model/parallel/sync.h"
#include "model/report.h"

enum { RETURN_TIMEOUT_MS = 1000, RETURN_POLL_US = 2000 };

/* For CUDA graphs and NCCL, which the runner does not count. */
static const uint64_t HEADROOM_BYTES = 256 << 20;

static uint64_t counted_bytes(const lt_runner_info *info) {
    return info->weight_bytes + info->work_bytes + info->kv_bytes;
}

static void free_device_memory(lt_served *served, lt_fd_store *store) {
    lt_fd_store_release_device(store);
    if (served->runner)
        lt_runner_close(served->runner);
    served->runner = NULL;
    if (served->group && served->group->collectives->disconnect)
        served->group->collectives->disconnect(served->group);
}

int lt_served_release(lt_served *served, lt_fd_store *store, lt_error *error) {
    lt_backend *backend = served->backend;
    uint64_t free_before = 0, counted = counted_bytes(&served->info);
    int status = lt_free_bytes_of_rank(backend, served->group, &free_before, error);
    /* No rank may abort its communicator while another still waits for its last step. */
    if (status < 0 || (status = lt_await_ranks(served->group, error)) < 0)
        return status;
    served->reload_bytes = counted + LT_MIN(free_before, HEADROOM_BYTES);
    free_device_memory(served, store);
    /* systemd closes its descriptors in the background. */
    int64_t deadline_ms = lt_now_ms() + (backend->is_gpu && lt_fd_store_memory(store) ? RETURN_TIMEOUT_MS : 0);
    while (lt_now_ms() < deadline_ms && backend->device->free_bytes(backend) < free_before + counted - counted / 64)
        usleep(RETURN_POLL_US);
    return lt_await_ranks(served->group, error);
}

static int check_memory(const lt_served *served, lt_error *error) {
    uint64_t free_bytes = 0;
    int status = lt_free_bytes_of_rank(served->backend, served->group, &free_bytes, error);
    int64_t spare = (int64_t)free_bytes - (int64_t)served->reload_bytes;
    if (status < 0 || (status = lt_agree_on_least(served->group, &spare, error)) < 0 || spare >= 0)
        return status;
    return lt_fail(error, -EAGAIN,
                   "other programs have taken its memory on %s: it needs %s%s, and %s of that is missing",
                   served->device, lt_size(served->reload_bytes).text, served->group ? " for each rank" : "",
                   lt_size((uint64_t)-spare).text);
}

static int reopen_runner(lt_served *served, lt_fd_store *store, lt_error *error) {
    const lt_runner_info *info = &served->info;
    lt_runner_options options = served->runner_options;
    options.kv_tokens = (int64_t)info->pages * info->page_tokens;
    options.max_context = info->max_context;
    options.max_batch = info->slots;
    options.prefill_chunk = info->prefill_chunk;
    options.tables = info->tables_on_host ? LT_TABLES_ON_HOST : LT_TABLES_ON_DEVICE;
    options.takes_reserve = true;
    /* The next process will look for a pool that was made with the configuration's own sizes. */
    uint64_t pool_fingerprint = options.persistent ? options.persistent->pool.fingerprint : 0;
    int status = lt_runner_open(served->backend, &options, &served->runner, error);
    if (options.persistent)
        options.persistent->pool.fingerprint = pool_fingerprint;
    if (status == 0 && lt_runner_describe(served->runner)->cache_id != info->cache_id)
        return lt_fail(error, -ESTALE, "the model's files changed while latentd was asleep, so it must start anew");
    if ((status != -ENOMEM && status != -ECANCELED) || served->group)
        return status == -EAGAIN ? -EIO : status;
    free_device_memory(served, store);
    return -EAGAIN;
}

int lt_served_reload(lt_served *served, lt_fd_store *store, lt_error *error) {
    lt_startup_stage("checking that the memory is free");
    int status = check_memory(served, error);
    if (status == 0 && (status = reopen_runner(served, store, error)) == 0)
        status = lt_await_ranks(served->group, error);
    lt_startup_end(status);
    return status;
}
