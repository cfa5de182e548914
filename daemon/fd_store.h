/* What systemd's descriptor store holds for the next process: the weights and any tables in host memory from the end of
 * their loading on, and the KV pool only from an orderly stop to the next start, so that a crash takes it along. Each
 * rank stores its own. The prefix cache's tier in host memory, one for each host, is there from the start. One thread
 * at a time may use a store.
 */
#pragma once

#include "daemon/config.h"
#include "daemon/sched/pages.h"

typedef struct lt_fd_store lt_fd_store;

/* Four for the device, two for tables in host memory, and then the host tier. */
enum { LT_DEVICE_FDS = 4, LT_HOST_TIER_FD = LT_DEVICE_FDS + 2, LT_KEPT_FDS };

/* What was stored for one rank; -1 for what was not. */
typedef struct lt_kept_fds {
    int fds[LT_KEPT_FDS];
} lt_kept_fds;

/* Takes what the process inherited. `*listen_fd` is the socket, or -1. Nothing is kept unless $FDSTORE says that
 * systemd has a store. Weights that have been through more crashes than the configuration allows will not be used. */
int lt_fd_store_open(const lt_config *config, int *listen_fd, lt_fd_store **store, lt_error *error);

/* The same for a rank other than 0, whose parent has passed on its descriptors. */
int lt_fd_store_open_rank(const lt_config *config, int32_t rank, lt_kept_fds kept, lt_fd_store **store,
                          lt_error *error);

/* Without `orderly`, the next process counts a crash. All of the calls below accept a NULL store. */
void lt_fd_store_close(lt_fd_store *store, bool orderly);

/* The descriptors of another rank of this host, which become the caller's. */
lt_kept_fds lt_fd_store_take_rank_fds(lt_fd_store *store, int32_t rank);

/* For lt_runner_options. The runner stores fresh weights through it, as soon as they are loaded. */
lt_persistent_memory *lt_fd_store_memory(lt_fd_store *store);

/* The memfd of this host's tier of the prefix cache, which stays the store's; -1 if there is none. */
int lt_fd_store_host_tier(const lt_fd_store *store);

/* Lets go of the device's memory, here and in systemd, once the runner is closed. */
void lt_fd_store_release_device(lt_fd_store *store);

/* The pools of several ranks belong together only if one stop kept them all, and it marks them with a random shutdown
 * id. This is the adopted pool's, or 0 without one. */
int32_t lt_fd_store_shutdown_id(const lt_fd_store *store);

/* Once the runner is open: logs what was reused, and enters the kept pages in `caches`, one for each scheduler. */
void lt_fd_store_restore_caches(lt_fd_store *store, lt_pages *const *caches, int32_t count);

/* Hands over the pool, which no step may change afterwards. Returns the shutdown id, or 0 if there was nothing to keep.
 */
int32_t lt_fd_store_keep_caches(lt_fd_store *store, lt_pages *const *caches, int32_t count);

/* The same for another rank's pool, whose pages rank 0 knows. It does nothing for a shutdown id of 0. */
void lt_fd_store_keep_pool(lt_fd_store *store, int32_t shutdown_id);
