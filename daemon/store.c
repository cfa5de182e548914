/* Each allocation is stored as two descriptors: its own, and a memfd that describes it. */
#include "daemon/store.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/log.h"
#include "model/report.h"

enum { BARRIER_US = 5000000 };

/* The format's version is the end of it, and covers the saved pages too. */
static const char magic[16] = "latentd kept 1";

/* The start of a description. A pool's goes on with what lt_pages_save wrote. */
typedef struct description {
    char magic[16];
    uint64_t fingerprint, bytes;
    int32_t pages;
    int32_t crashes; /* since the weights were loaded, counting the running process until it stops in order */
} description;

typedef struct entry {
    const char *title, *name, *description_name;
    lt_lasting *lasting;
    int description_fd;
    description description;
} entry;

struct lt_store {
    lt_lasting_memory memory; /* first, so that `drop` finds the store */
    entry weights, pool;
};

static void close_fd(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static void remove_name(const char *name) {
    sd_notifyf(0, "FDSTOREREMOVE=1\nFDNAME=%s", name);
}

static void withdraw(const entry *e) {
    remove_name(e->description_name);
    remove_name(e->name);
}

/* A GPU's descriptor polls as an error, for which systemd would drop it. */
static bool deposit(const char *name, int fd) {
    char state[64];
    snprintf(state, sizeof state, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name);
    return sd_pid_notify_with_fds(0, 0, state, &fd, 1) > 0;
}

static bool write_description(const entry *e) {
    return pwrite(e->description_fd, &e->description, sizeof e->description, 0) == sizeof e->description;
}

static void drop(const lt_lasting_memory *memory, lt_lasting *lasting, const char *reason) {
    lt_store *store = (lt_store *)memory;
    entry *e = lasting == store->weights.lasting ? &store->weights : &store->pool;
    lt_log(LOG_NOTICE, "dropping the kept %s: %s", e->title, reason);
    close_fd(&lasting->fd);
    close_fd(&e->description_fd);
    withdraw(e);
    sd_notify_barrier(0, BARRIER_US);
}

/* ---- Opening ---- */

static bool claim(entry *e, const char *name, int fd) {
    int *place = !strcmp(name, e->name)               ? &e->lasting->fd
                 : !strcmp(name, e->description_name) ? &e->description_fd
                                                      : NULL;
    if (!place || *place >= 0)
        return false;
    *place = fd;
    return true;
}

/* Stored descriptors come mixed with the socket. Those with other names are another release's. */
static int take_inherited(lt_store *store, int *listen_fd, lt_error *error) {
    char **names = NULL;
    int count = sd_listen_fds_with_names(1, &names);
    bool valid = count >= 0;
    for (int i = 0; i < count; i++) {
        int fd = SD_LISTEN_FDS_START + i;
        if (*listen_fd < 0 && sd_is_socket_unix(fd, SOCK_SEQPACKET, 1, NULL, 0) > 0) {
            *listen_fd = fd;
        } else if (sd_is_socket(fd, AF_UNSPEC, 0, -1) > 0) {
            valid = false;
        } else if (!store || (!claim(&store->weights, names[i], fd) && !claim(&store->pool, names[i], fd))) {
            close(fd);
            remove_name(names[i]);
        }
        free(names[i]);
    }
    free((void *)names);
    if (!valid)
        return lt_fail(error, -EINVAL,
                       "socket activation must pass one Unix socket, made with ListenSequentialPacket=");
    return 0;
}

static void read_description(entry *e) {
    description *d = &e->description;
    if (e->lasting->fd < 0 && e->description_fd >= 0) {
        close_fd(&e->description_fd);
        withdraw(e);
    }
    if (pread(e->description_fd, d, sizeof *d, 0) != sizeof *d || memcmp(d->magic, magic, sizeof magic) != 0) {
        close_fd(&e->description_fd);
        e->lasting->objection = "there is no description that this release can read";
        return;
    }
    e->lasting->fingerprint = d->fingerprint;
    e->lasting->bytes = d->bytes;
    e->lasting->pages = d->pages;
}

int lt_store_open(int crash_reuses, int *listen_fd, lt_store **store, lt_error *error) {
    const char *capacity = getenv("FDSTORE");
    *listen_fd = -1;
    *store = NULL;
    if (!capacity || strtol(capacity, NULL, 10) <= 0 || !getenv("NOTIFY_SOCKET"))
        return take_inherited(NULL, listen_fd, error);
    lt_store *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_store){
        .memory = {.weights.fd = -1, .pool.fd = -1, .drop = drop},
        .weights = {"weights", "weights", "weights-description", &fresh->memory.weights, .description_fd = -1},
        .pool = {"prefix cache", "kv-pool", "kv-pool-description", &fresh->memory.pool, .description_fd = -1},
    };
    int status = take_inherited(fresh, listen_fd, error);
    if (status < 0) {
        lt_store_close(fresh, false);
        return status;
    }
    entry *weights = &fresh->weights;
    read_description(weights);
    read_description(&fresh->pool);
    if (fresh->memory.pool.fd >= 0)
        withdraw(&fresh->pool);
    if (weights->description_fd >= 0 && (weights->description.crashes++ > crash_reuses || !write_description(weights)))
        weights->lasting->objection = "they have been through more crashes than --crash-reuses allows";
    *store = fresh;
    return 0;
}

void lt_store_close(lt_store *store, bool orderly) {
    if (!store)
        return;
    if (orderly && store->weights.description_fd >= 0) {
        store->weights.description.crashes--;
        write_description(&store->weights);
    }
    close_fd(&store->weights.description_fd);
    close_fd(&store->pool.description_fd);
    close_fd(&store->memory.weights.fd);
    close_fd(&store->memory.pool.fd);
    free(store);
}

lt_lasting_memory *lt_store_memory(lt_store *store) {
    return store ? &store->memory : NULL;
}

/* ---- Handing over ---- */

/* The description goes last, so that nothing half stored is ever used. */
static void keep(entry *e, int32_t crashes, const void *rest, size_t rest_bytes) {
    const lt_lasting *lasting = e->lasting;
    if (lasting->fd < 0) {
        lt_log(LOG_WARNING, "the %s will not outlive this process: the device cannot export memory", e->title);
        return;
    }
    e->description = (description){
        .fingerprint = lasting->fingerprint, .bytes = lasting->bytes, .pages = lasting->pages, .crashes = crashes};
    memcpy(e->description.magic, magic, sizeof magic);
    e->description_fd = memfd_create(e->description_name, MFD_CLOEXEC);
    bool written = e->description_fd >= 0 && write_description(e) &&
                   (!rest || pwrite(e->description_fd, rest, rest_bytes, sizeof(description)) == (ssize_t)rest_bytes);
    if (!written || !deposit(e->name, lasting->fd) || !deposit(e->description_name, e->description_fd))
        lt_log(LOG_WARNING, "the %s will not outlive this process: systemd's store cannot be reached", e->title);
}

static void restore_cache(const entry *pool, lt_pages *cache) {
    off_t end = lseek(pool->description_fd, 0, SEEK_END);
    char *file = mmap(NULL, (size_t)end, PROT_READ, MAP_PRIVATE, pool->description_fd, 0);
    if (file == MAP_FAILED) {
        lt_log(LOG_WARNING, "dropping the kept prefix cache: %m");
        return;
    }
    int32_t count = lt_pages_restore(cache, file + sizeof(description), (size_t)end - sizeof(description));
    munmap(file, (size_t)end);
    lt_log(LOG_INFO, "reusing the kept prefix cache: %d tokens", count * lt_pages_tokens(cache));
}

void lt_store_settle(lt_store *store, lt_pages *cache) {
    if (!store)
        return;
    if (store->memory.weights.was_adopted)
        lt_log(LOG_INFO, "reusing the kept weights: %s; crashes since they were loaded: %d",
               lt_size(store->memory.weights.bytes).text, store->weights.description.crashes - 1);
    else
        keep(&store->weights, 1, NULL, 0);
    if (store->memory.pool.was_adopted && cache)
        restore_cache(&store->pool, cache);
    close_fd(&store->pool.description_fd);
}

void lt_store_keep_cache(lt_store *store, const lt_pages *cache) {
    size_t bytes = 0;
    void *saved = store ? lt_pages_save(cache, &bytes) : NULL;
    if (saved)
        keep(&store->pool, 0, saved, bytes);
    free(saved);
}
