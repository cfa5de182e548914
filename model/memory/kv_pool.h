/* The KV pool: one allocation with the regions of a cache spec, and after them the snapshots of slots that the prefix
 * cache keeps. */
#pragma once

#include "model/memory/cache_spec.h"

/* With a drafter, the last page is a spare one that no sequence owns. It takes the rows whose stored values do not
 * matter. */
typedef struct lt_kv_pool {
    char *memory;
    const lt_cache_spec *spec;
    int32_t pages;
    int32_t slots;
    bool has_snapshots; /* for a model that needs them */
} lt_kv_pool;

/* Two for each slot, which are a prompt's end and a reply's, and more in proportion to the pages. */
int32_t lt_kv_snapshots(const lt_kv_pool *pool);

/* Of the whole allocation. */
uint64_t lt_kv_pool_bytes(const lt_kv_pool *pool);

/* The most pages, up to a bound that keeps cache rows within 32 bits, with which such a pool takes at most `bytes`. */
int32_t lt_kv_pages_within(lt_kv_pool pool, uint64_t bytes);

/* Both are NULL until the pool is allocated. Snapshot i starts i * spec->total.snapshot bytes into the second. */
char *lt_kv_region(const lt_kv_pool *pool, int32_t layer, int32_t region);
char *lt_kv_snapshot_memory(const lt_kv_pool *pool);

/* A contiguous part of every page. Page p has it at pool.memory + offset + p / group * stride + p % group * bytes. */
typedef struct lt_page_run {
    uint64_t offset, stride;
    uint32_t bytes, group;
} lt_page_run;

/* Lists the runs that make up a page, and returns their number. With NULL it only counts them. */
int32_t lt_kv_page_runs(const lt_kv_pool *pool, lt_page_run *out);
