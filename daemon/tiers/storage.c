/* A host has one file for each tier. Ranks with equal caches share its one part, and only the first of them writes.
 * Otherwise each rank has a part of its own. */
#include "daemon/tiers/storage.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/host_memory.h"
#include "base/version.h"
#include "daemon/log.h"
#include "daemon/startup.h"
#include "daemon/tiers/folder.h"
#include "model/parallel/sync.h"
#include "model/report.h"

/* --kv-host-memory auto takes this part of the memory that the unit may use, and any size leaves half as much. */
enum { AUTO_MEMORY_DIVISOR = 4 };

void lt_kept_blocks_free(lt_kept_blocks *kept) {
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++)
            free(kept->labels[tier][kind]);
    *kept = (lt_kept_blocks){0};
}

/* ---- Sizes ---- */

static int64_t wanted_bytes(const lt_tier_setup *setup, lt_tier tier) {
    const lt_config *config = setup->config;
    if (tier == LT_DISK_TIER)
        return *config->kv_disk ? (int64_t)config->kv_disk_mib << 20 : 0;
    if (setup->host_fd < 0)
        return 0;
    int64_t limit = (int64_t)lt_host_memory_limit(""), share = limit / AUTO_MEMORY_DIVISOR;
    if (config->kv_host_mib == LT_AUTO_MIB)
        return setup->backend->is_gpu ? share : 0;
    int64_t given = (int64_t)config->kv_host_mib << 20, most = limit - share / 2;
    if (given > most && setup->rank % lt_ranks_per_host(config) == 0)
        lt_log(LOG_WARNING, "--kv-host-memory is cut to %s, since latentd may use only %s", lt_size(most).text,
               lt_size(limit).text);
    return LT_MIN(given, most);
}

static lt_tier_format format_of(const lt_tier_setup *setup, const lt_runner_info *info, int64_t files_id) {
    int32_t host_ranks = lt_ranks_per_host(setup->config);
    const uint64_t ids[] = {info->cache_id, (uint64_t)files_id, setup->config->one_rank};
    return (lt_tier_format){.model_id =
                                XXH3_64bits_withSeed(ids, sizeof ids, XXH3_64bits(LT_VERSION, sizeof LT_VERSION)),
                            .block_bytes = {info->block_bytes[LT_PAGE_BLOCK], info->block_bytes[LT_SNAPSHOT_BLOCK]},
                            .parts = info->ranks_have_equal_caches ? 1 : host_ranks,
                            .first_rank = setup->rank - setup->rank % host_ranks};
}

/* All hosts take the smallest size, since rank 0 keeps one index for them. */
static int choose_size(lt_tier_storage *storage, const lt_tier_setup *setup, lt_tier tier, lt_error *error) {
    int64_t wanted = wanted_bytes(setup, tier), bytes = wanted;
    int status = lt_agree_on_least(setup->group, &bytes, error);
    lt_tier_format *format = &storage->files[tier].format;
    lt_tier_format_fit(format, (uint64_t)bytes);
    memcpy(storage->options.slots[tier], format->slots, sizeof format->slots);
    storage->bytes[tier] = lt_tier_format_bytes(format) * setup->config->hosts;
    if (status == 0 && wanted && !storage->bytes[tier] && setup->rank == format->first_rank)
        lt_log(LOG_WARNING, "there is no prefix cache %s: %s", lt_tier_place(tier),
               bytes ? "its size is too small for one page" : "another host has none");
    return status;
}

/* ---- Files ---- */

/* O_DIRECT keeps the blocks out of the page cache. Ranks that read the same blocks go through it, to read them once. */
static int open_disk(lt_tier_file *file, const lt_tier_setup *setup, lt_error *error) {
    int fd = lt_kv_disk_open(setup->config, 0, error);
    if (fd < 0)
        return fd;
    int direct_fd = lt_kv_disk_open(setup->config, O_DIRECT, NULL);
    file->fd = fd;
    file->write_fd = direct_fd < 0 ? fd : direct_fd;
    file->read_fd = file->format.parts < lt_ranks_per_host(setup->config) ? fd : file->write_fd;
    return 0;
}

/* A rank other than the host's first finds the old header or an empty file, since nobody saves before all are ready. */
static void take_over(lt_tier_storage *storage, const lt_tier_setup *setup, lt_tier tier) {
    const lt_tier_file *file = &storage->files[tier];
    if (lt_tier_file_matches(file)) {
        for (lt_block_kind kind = 0; (setup->rank == 0 || setup->layout.dp_attention) && kind < LT_BLOCK_KINDS; kind++)
            storage->kept.labels[tier][kind] = lt_tier_file_read_labels(file, kind, &storage->kept.count[tier][kind]);
        return;
    }
    if (setup->rank != file->format.first_rank)
        return;
    if (lseek(file->fd, 0, SEEK_END) > 0)
        lt_log(LOG_NOTICE, "dropping the prefix cache %s: it is damaged, or of another model, layout, size or release",
               lt_tier_place(tier));
    lt_error error;
    if (lt_tier_file_reset(file, &error) < 0)
        lt_log(LOG_WARNING, "the prefix cache %s will not outlive this process: %s", lt_tier_place(tier),
               error.message);
}

/* One thread copies a few GB/s, a tenth of what PCIe takes. A quarter of the CPUs is left to the rest of the daemon. */
static int32_t host_threads(const lt_config *config) {
    cpu_set_t cpus;
    int32_t count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
    return LT_MAX(3 * count / 4 / lt_ranks_per_host(config), 2);
}

int lt_tier_storage_open(lt_tier_storage *storage, const lt_tier_setup *setup, lt_error *error) {
    const lt_config *config = setup->config;
    if (!config->prefix_cache)
        return 0;
    int64_t files_id = setup->rank == 0 ? (int64_t)setup->files_id : INT64_MAX;
    int status = lt_agree_on_least(setup->group, &files_id, error);
    lt_tier_format format = format_of(setup, lt_runner_describe(*setup->runner), files_id);
    int32_t place = setup->rank - format.first_rank, part = format.parts > 1 ? place : 0;
    int fd = setup->host_fd;
    storage->files[LT_HOST_TIER] = (lt_tier_file){format, part, fd, fd, fd, .is_in_memory = true};
    storage->files[LT_DISK_TIER] = (lt_tier_file){format, part, .fd = -1};
    for (lt_tier tier = 0; tier < LT_TIERS && status == 0; tier++)
        status = choose_size(storage, setup, tier, error);
    if (status < 0 || (!storage->bytes[LT_HOST_TIER] && !storage->bytes[LT_DISK_TIER]))
        return status;

    lt_startup_stage("opening the prefix cache's tiers");
    if (storage->bytes[LT_DISK_TIER] && (status = open_disk(&storage->files[LT_DISK_TIER], setup, error)) < 0)
        return status;
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        if (storage->bytes[tier])
            take_over(storage, setup, tier);
    storage->options.ranks = setup->layout.dp_attention || config->one_rank ? 1 : config->ranks;
    const lt_copier_options options = {.backend = setup->backend,
                                       .runner = setup->runner,
                                       .files = {storage->files[LT_HOST_TIER], storage->files[LT_DISK_TIER]},
                                       .writes = place == part,
                                       .host_threads = host_threads(config),
                                       .answer = setup->answer,
                                       .context = setup->context};
    return lt_copier_start(&options, &storage->copier, error);
}

void lt_tier_storage_close(lt_tier_storage *storage) {
    const lt_tier_file *disk = &storage->files[LT_DISK_TIER];
    bool is_unused = !storage->copier || lt_copier_stop(storage->copier);
    if (is_unused && storage->bytes[LT_DISK_TIER] && disk->fd >= 0) {
        if (disk->write_fd != disk->fd)
            close(disk->write_fd);
        close(disk->fd);
    }
    lt_kept_blocks_free(&storage->kept);
    *storage = (lt_tier_storage){0};
}
