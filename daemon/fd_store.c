/* Keeps device memory in systemd's file descriptor store. Each allocation is stored as two descriptors: its own, and a
 * memfd that describes it. Their names end in the rank, unless that is 0. */
#include "daemon/fd_store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/tiers/storage.h"
#include "model/report.h"

enum { BARRIER_US = 5000000, PADDING = 8 };

/* Starts a description, and ends in the version of its format and of the saved pages. */
static const char magic[16] = "latentd kept 1";

/* The start of a description. A pool's goes on, for rank 0, with what lt_pages_save wrote. With several schedulers
 * that is a uint64_t size for each, and then their saved pages, each padded to PADDING. */
typedef struct description {
    char magic[16];
    uint64_t fingerprint, bytes;
    int32_t pages;
    union {
        int32_t crashes;     /* since the weights were loaded, counting the running process until it stops in order */
        int32_t shutdown_id; /* of a pool */
    };
} description;

/* In the order of lt_kept_fds. */
static const char *const kept_names[LT_KEPT_FDS] = {"weights", "weights-description", "kv-pool", "kv-pool-description",
                                                    "tables",  "tables-description",  "kv-host"};

typedef struct fd_name {
    char text[40];
} fd_name;

typedef struct entry {
    const char *title;
    fd_name name, description_name;
    lt_persistent *persistent;
    int description_fd;
    description description;
} entry;

struct lt_fd_store {
    lt_persistent_memory memory; /* first, so that its callbacks find the store */
    entry weights, pool, tables;
    long capacity; /* of systemd's store; 0 without one */
    int host_tier_fd;
    lt_kept_fds others[LT_MAX_RANKS]; /* by rank, until they are passed on */
};

static const lt_kept_fds nothing_kept = {{-1, -1, -1, -1, -1, -1, -1}};

static fd_name name_of(int32_t rank, int which) {
    fd_name name;
    snprintf(name.text, sizeof name.text, rank ? "%s.%d" : "%s", kept_names[which], rank);
    return name;
}

static void close_fd(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static void close_entry(entry *e) {
    close_fd(&e->persistent->fd);
    close_fd(&e->description_fd);
}

static void remove_name(const char *name) {
    sd_notifyf(0, "FDSTOREREMOVE=1\nFDNAME=%s", name);
}

static void remove_entry(const entry *e) {
    remove_name(e->description_name.text);
    remove_name(e->name.text);
}

/* Sends a descriptor to the store. FDPOLL=0 is there because a GPU's polls as an error, for which systemd would drop
 * it. */
static bool store_fd(const char *name, int fd) {
    char state[96];
    snprintf(state, sizeof state, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name);
    return sd_pid_notify_with_fds(0, 0, state, &fd, 1) > 0;
}

static bool write_description(const entry *e) {
    return pwrite(e->description_fd, &e->description, sizeof e->description, 0) == sizeof e->description;
}

static void drop(const lt_persistent_memory *memory, lt_persistent *persistent, const char *reason) {
    lt_fd_store *store = (lt_fd_store *)memory;
    entry *e = persistent == store->weights.persistent  ? &store->weights
               : persistent == store->tables.persistent ? &store->tables
                                                        : &store->pool;
    lt_log(LOG_NOTICE, "dropping the kept %s: %s", e->title, reason);
    close_entry(e);
    remove_entry(e);
    sd_notify_barrier(0, BARRIER_US);
}

static void keep_weights(lt_persistent_memory *memory);

/* ---- Opening ---- */

static bool match_rank_fd(lt_fd_store *store, const lt_config *config, const char *name, int fd) {
    if (store->host_tier_fd < 0 && lt_may_have_host_tier(config) && strcmp(name, kept_names[LT_HOST_TIER_FD]) == 0) {
        store->host_tier_fd = fd;
        return true;
    }
    int32_t first = config->host_index * lt_ranks_per_host(config);
    for (int32_t rank = first; rank < first + lt_ranks_per_host(config); rank++) {
        for (int which = 0; which < LT_HOST_TIER_FD; which++) {
            int *place = &store->others[rank].fds[which];
            if (*place < 0 && strcmp(name, name_of(rank, which).text) == 0) {
                *place = fd;
                return true;
            }
        }
    }
    return false;
}

/* Sorts the inherited descriptors into the listening socket and each rank's memory. Those with other names are another
 * release's or another layout's. */
static int take_inherited(lt_fd_store *store, const lt_config *config, int *listen_fd, lt_error *error) {
    char **names = NULL;
    int count = sd_listen_fds_with_names(1, &names);
    bool valid = count >= 0, has_removed = false;
    for (int i = 0; i < count; i++) {
        int fd = SD_LISTEN_FDS_START + i;
        if (*listen_fd < 0 && sd_is_socket_unix(fd, SOCK_SEQPACKET, 1, NULL, 0) > 0) {
            *listen_fd = fd;
        } else if (sd_is_socket(fd, AF_UNSPEC, 0, -1) > 0) {
            valid = false;
        } else if (!store->capacity || !match_rank_fd(store, config, names[i], fd)) {
            close(fd);
            remove_name(names[i]);
            has_removed = true;
        }
        free(names[i]);
    }
    free((void *)names);
    if (has_removed) /* their memory may be needed */
        sd_notify_barrier(0, BARRIER_US);
    if (!valid)
        return lt_fail(error, -EINVAL,
                       "socket activation must pass one Unix socket, made with ListenSequentialPacket=");
    return 0;
}

static void read_description(entry *e) {
    description *d = &e->description;
    if (e->persistent->fd < 0 && e->description_fd >= 0) {
        close_fd(&e->description_fd);
        remove_entry(e);
    }
    if (pread(e->description_fd, d, sizeof *d, 0) != sizeof *d || memcmp(d->magic, magic, sizeof magic) != 0) {
        close_fd(&e->description_fd);
        e->persistent->objection = "there is no description that this release can read";
        return;
    }
    e->persistent->fingerprint = d->fingerprint;
    e->persistent->bytes = d->bytes;
    e->persistent->pages = d->pages;
}

static int new_store(int32_t ranks, lt_fd_store **store, lt_error *error) {
    const char *variable = getenv("FDSTORE");
    long capacity = variable && getenv("NOTIFY_SOCKET") ? strtol(variable, NULL, 10) : 0;
    if (ranks > 1 && capacity > 0 && capacity < (long)LT_DEVICE_FDS * ranks)
        lt_log(LOG_WARNING, "systemd's store is too small for %d ranks, which need FileDescriptorStoreMax=%d", ranks,
               LT_DEVICE_FDS * ranks + 1);
    lt_fd_store *fresh = *store = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_fd_store){
        .memory = {.weights.fd = -1, .pool.fd = -1, .tables.fd = -1, .drop = drop, .keep_weights = keep_weights},
        .weights = {.title = "weights", .persistent = &fresh->memory.weights, .description_fd = -1},
        .pool = {.title = "prefix cache", .persistent = &fresh->memory.pool, .description_fd = -1},
        .tables = {.title = "Engram tables", .persistent = &fresh->memory.tables, .description_fd = -1},
        .capacity = LT_MAX(capacity, 0),
        .host_tier_fd = -1,
    };
    for (int32_t rank = 0; rank < LT_MAX_RANKS; rank++)
        fresh->others[rank] = nothing_kept;
    return 0;
}

static void open_entry(entry *e, int32_t rank, const lt_kept_fds *kept, int which) {
    e->name = name_of(rank, which);
    e->description_name = name_of(rank, which + 1);
    e->persistent->fd = kept->fds[which];
    e->description_fd = kept->fds[which + 1];
    read_description(e);
}

static void take_own(lt_fd_store *store, int32_t rank, lt_kept_fds kept, int crash_reuses) {
    entry *weights = &store->weights;
    open_entry(weights, rank, &kept, 0);
    open_entry(&store->pool, rank, &kept, 2);
    open_entry(&store->tables, rank, &kept, LT_DEVICE_FDS);
    if (store->memory.pool.fd >= 0)
        remove_entry(&store->pool);
    store->host_tier_fd = store->host_tier_fd < 0 ? kept.fds[LT_HOST_TIER_FD] : store->host_tier_fd;
    if (weights->description_fd < 0 || (weights->description.crashes++ <= crash_reuses && write_description(weights)))
        return;
    weights->persistent->objection = store->memory.tables.objection =
        "they have been through more crashes than --crash-reuses allows";
    if (store->host_tier_fd >= 0 && ftruncate(store->host_tier_fd, 0) == 0)
        lt_log(LOG_NOTICE, "dropping the prefix cache in host memory, which may be the cause of the crashes");
}

/* It never takes a place in systemd's store that the device's memory needs. */
static int make_host_tier(lt_fd_store *store, const lt_config *config, lt_error *error) {
    if (store->host_tier_fd >= 0 || !lt_may_have_host_tier(config))
        return 0;
    if ((store->host_tier_fd = memfd_create("latentd-prefix-cache", MFD_CLOEXEC)) < 0)
        return lt_fail(error, -EIO, "cannot make a memfd for the prefix cache: %m");
    if (store->capacity > (long)LT_DEVICE_FDS * lt_ranks_per_host(config))
        store_fd(kept_names[LT_HOST_TIER_FD], store->host_tier_fd);
    return 0;
}

int lt_fd_store_open(const lt_config *config, int *listen_fd, lt_fd_store **store, lt_error *error) {
    *listen_fd = -1;
    int status = new_store(lt_ranks_per_host(config), store, error);
    if (status < 0 || (status = take_inherited(*store, config, listen_fd, error)) < 0 ||
        (status = make_host_tier(*store, config, error)) < 0) {
        lt_fd_store_close(*store, false);
        return status;
    }
    if (config->host_index == 0) {
        take_own(*store, 0, (*store)->others[0], config->crash_reuses);
        (*store)->others[0] = nothing_kept;
    }
    return 0;
}

int lt_fd_store_open_rank(const lt_config *config, int32_t rank, lt_kept_fds kept, lt_fd_store **store,
                          lt_error *error) {
    int status = new_store(1, store, error);
    if (*store)
        take_own(*store, rank, kept, config->crash_reuses);
    return status;
}

lt_kept_fds lt_fd_store_take_rank_fds(lt_fd_store *store, int32_t rank) {
    if (!store)
        return nothing_kept;
    lt_kept_fds kept = store->others[rank];
    store->others[rank] = nothing_kept;
    if (store->host_tier_fd >= 0)
        kept.fds[LT_HOST_TIER_FD] = fcntl(store->host_tier_fd, F_DUPFD_CLOEXEC, 0);
    return kept;
}

void lt_fd_store_close(lt_fd_store *store, bool orderly) {
    if (!store)
        return;
    if (orderly && store->weights.description_fd >= 0) {
        store->weights.description.crashes--;
        write_description(&store->weights);
    }
    close_entry(&store->weights);
    close_entry(&store->pool);
    close_entry(&store->tables);
    close_fd(&store->host_tier_fd);
    for (int32_t rank = 0; rank < LT_MAX_RANKS; rank++)
        for (int which = 0; which < LT_KEPT_FDS; which++)
            close_fd(&store->others[rank].fds[which]);
    free(store);
}

lt_persistent_memory *lt_fd_store_memory(lt_fd_store *store) {
    return store && store->capacity ? &store->memory : NULL;
}

int lt_fd_store_host_tier(const lt_fd_store *store) {
    return store ? store->host_tier_fd : -1;
}

void lt_fd_store_release_device(lt_fd_store *store) {
    if (!lt_fd_store_memory(store))
        return;
    entry *const entries[] = {&store->weights, &store->pool, &store->tables};
    for (size_t i = 0; i < LT_COUNT(entries); i++) {
        close_entry(entries[i]);
        remove_entry(entries[i]);
        entries[i]->persistent->was_adopted = false;
    }
    sd_notify_barrier(0, BARRIER_US);
}

int32_t lt_fd_store_shutdown_id(const lt_fd_store *store) {
    return store && store->memory.pool.was_adopted ? store->pool.description.shutdown_id : 0;
}

/* ---- Handing over ---- */

/* Stores an allocation and then its description, so that nothing half stored is ever used. */
static void keep(entry *e, int32_t crashes_or_shutdown_id, const void *rest, size_t rest_bytes) {
    const lt_persistent *persistent = e->persistent;
    if (persistent->fd < 0) {
        lt_log(LOG_WARNING, "the %s will not outlive this process: the device cannot export memory", e->title);
        return;
    }
    e->description = (description){.fingerprint = persistent->fingerprint,
                                   .bytes = persistent->bytes,
                                   .pages = persistent->pages,
                                   .crashes = crashes_or_shutdown_id};
    memcpy(e->description.magic, magic, sizeof magic);
    e->description_fd = memfd_create(e->description_name.text, MFD_CLOEXEC);
    bool written = e->description_fd >= 0 && write_description(e) &&
                   (!rest || pwrite(e->description_fd, rest, rest_bytes, sizeof(description)) == (ssize_t)rest_bytes);
    if (!written || !store_fd(e->name.text, persistent->fd) || !store_fd(e->description_name.text, e->description_fd))
        lt_log(LOG_WARNING, "the %s will not outlive this process: systemd's store cannot be reached", e->title);
}

/* The barrier is for ranks other than 0: systemd ignores a message from such a process once it has ended. */
static void keep_weights(lt_persistent_memory *memory) {
    if (memory->tables.fd >= 0 && !memory->tables.was_adopted)
        keep(&((lt_fd_store *)memory)->tables, 0, NULL, 0);
    keep(&((lt_fd_store *)memory)->weights, 1, NULL, 0);
    sd_notify_barrier(0, BARRIER_US);
}

static int64_t restore_several(const char *saved, size_t bytes, lt_pages *const *caches, int32_t count) {
    const uint64_t *sizes = (const uint64_t *)saved;
    size_t at = count * sizeof *sizes;
    int64_t pages = 0;
    for (int32_t i = 0; i < count && at <= bytes && sizes[i] <= bytes - at; at += LT_ROUND_UP(sizes[i], PADDING), i++)
        pages += sizes[i] ? lt_pages_restore(caches[i], saved + at, sizes[i]) : 0;
    return pages;
}

static void restore_caches(const entry *pool, lt_pages *const *caches, int32_t count) {
    off_t end = lseek(pool->description_fd, 0, SEEK_END);
    char *file = mmap(NULL, (size_t)end, PROT_READ, MAP_PRIVATE, pool->description_fd, 0);
    if (file == MAP_FAILED) {
        lt_log(LOG_WARNING, "dropping the kept prefix cache: %m");
        return;
    }
    const char *saved = file + sizeof(description);
    size_t bytes = (size_t)end - sizeof(description);
    int64_t pages =
        count == 1 ? lt_pages_restore(caches[0], saved, bytes) : restore_several(saved, bytes, caches, count);
    munmap(file, (size_t)end);
    lt_log(LOG_INFO, "reusing the kept prefix cache: %" PRId64 " tokens", pages * lt_pages_tokens(caches[0]));
}

void lt_fd_store_restore_caches(lt_fd_store *store, lt_pages *const *caches, int32_t count) {
    if (!store)
        return;
    if (store->memory.weights.was_adopted)
        lt_log(LOG_INFO, "reusing the kept weights: %s; crashes since they were loaded: %d",
               lt_size(store->memory.weights.bytes).text, store->weights.description.crashes - 1);
    if (store->memory.tables.was_adopted)
        lt_log(LOG_INFO, "reusing the kept Engram tables: %s", lt_size(store->memory.tables.bytes).text);
    if (store->memory.pool.was_adopted && count)
        restore_caches(&store->pool, caches, count);
    close_fd(&store->pool.description_fd);
}

/* NULL if no cache has a page, or there is no memory. */
static void *save_several(lt_pages *const *caches, int32_t count, size_t *bytes) {
    void *parts[LT_MAX_RANKS];
    uint64_t sizes[LT_MAX_RANKS];
    size_t at = count * sizeof *sizes;
    *bytes = at;
    for (int32_t i = 0; i < count; i++) {
        size_t size = 0;
        parts[i] = lt_pages_save(caches[i], &size);
        sizes[i] = parts[i] ? size : 0;
        *bytes += LT_ROUND_UP(sizes[i], PADDING);
    }
    char *saved = *bytes > at ? calloc(1, *bytes) : NULL;
    if (saved)
        memcpy(saved, sizes, at);
    for (int32_t i = 0; i < count; at += LT_ROUND_UP(sizes[i], PADDING), i++) {
        if (saved && parts[i])
            memcpy(saved + at, parts[i], sizes[i]);
        free(parts[i]);
    }
    return saved;
}

int32_t lt_fd_store_keep_caches(lt_fd_store *store, lt_pages *const *caches, int32_t count) {
    if (!lt_fd_store_memory(store))
        return 0;
    size_t bytes = 0;
    void *saved = count == 1 ? lt_pages_save(caches[0], &bytes) : save_several(caches, count, &bytes);
    int32_t shutdown_id = saved ? 1 + (int32_t)arc4random_uniform(INT32_MAX) : 0;
    if (saved)
        keep(&store->pool, shutdown_id, saved, bytes);
    free(saved);
    return shutdown_id;
}

void lt_fd_store_keep_pool(lt_fd_store *store, int32_t shutdown_id) {
    if (!lt_fd_store_memory(store) || !shutdown_id)
        return;
    keep(&store->pool, shutdown_id, NULL, 0);
    /* systemd ignores a message from a process other than the main one, once that process has ended. */
    sd_notify_barrier(0, BARRIER_US);
}
