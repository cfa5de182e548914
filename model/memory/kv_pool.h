/* The KV pool: one allocation in which each layer has pages of its own. V4's also holds a state for each slot, and
 * snapshots of such states for the prefix cache. */
#pragma once

#include "kernels/formats.h"
#include "model/config/config.h"

/* With a drafter, the last page is a spare one that no sequence owns. It takes the rows whose stored values do not
 * matter. */
typedef struct lt_kv_pool {
    char *memory;
    lt_dtype dtype;
    int32_t layers; /* the drafter's included */
    int32_t pages;
    int32_t slots;
    bool has_snapshots; /* for a model that needs them */
} lt_kv_pool;

int32_t lt_kv_page_tokens(const lt_model_config *config);

/* Two for each slot, which are a prompt's end and a reply's, and more in proportion to the pages. */
int32_t lt_kv_snapshots(const lt_model_config *config, lt_kv_pool pool);

/* Of one page, one slot and one snapshot, in all layers together. */
typedef struct lt_kv_costs {
    uint64_t page, slot, snapshot;
} lt_kv_costs;

lt_kv_costs lt_kv_costs_of(const lt_model_config *config, lt_dtype dtype, int32_t layers);

/* Of the whole allocation. */
uint64_t lt_kv_pool_bytes(const lt_model_config *config, lt_kv_pool pool);

/* The most pages, up to a bound that keeps cache rows within 32 bits, with which such a pool takes at most `bytes`. */
int32_t lt_kv_pages_within(const lt_model_config *config, lt_kv_pool pool, uint64_t bytes);
