/* One rank's side of the prefix cache's tiers: their sizes, their files and the threads that copy. */
#pragma once

#include "daemon/config.h"
#include "daemon/tiers/copier.h"

void lt_kept_blocks_free(lt_kept_blocks *kept);

typedef struct lt_tier_storage {
    lt_copier *copier; /* NULL if both tiers are off, and the rest is then zero */
    lt_tier_file files[LT_TIERS];
    lt_tier_options options;  /* for the scheduler of this rank's pool */
    uint64_t bytes[LT_TIERS]; /* that each may take, on all hosts together */
    lt_kept_blocks kept;      /* on the first rank of each pool; the caller takes them */
} lt_tier_storage;

typedef struct lt_tier_setup {
    const lt_config *config;
    int32_t rank;
    lt_layout layout;
    lt_group *group;   /* NULL for a single rank */
    int host_fd;       /* the memfd that this host's ranks share, which stays the caller's; -1 for none */
    uint64_t files_id; /* lt_model_files_fingerprint, on rank 0 */
    lt_backend *backend;
    lt_runner *const *runner; /* this and the next two as in lt_copier_options */
    lt_transfer_answer *answer;
    void *context;
} lt_tier_setup;

/* Whether the configuration may lead to a tier in host memory, which `auto` does only once a GPU has been found. */
static inline bool lt_may_have_host_tier(const lt_config *config) {
    return config->prefix_cache &&
           (config->kv_host_mib == LT_AUTO_MIB ? config->device != LT_DEVICE_CPU : config->kv_host_mib > 0);
}

static inline const char *lt_tier_place(lt_tier tier) {
    return tier == LT_HOST_TIER ? "in host memory" : "on disk";
}

/* Every rank calls it, once its runner is open. `storage` starts zeroed, and is to be closed after a failure too. */
int lt_tier_storage_open(lt_tier_storage *storage, const lt_tier_setup *setup, lt_error *error);
void lt_tier_storage_close(lt_tier_storage *storage);
