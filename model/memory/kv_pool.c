/* The size of the KV pool, and where each region and page lies in it. */
#include "model/memory/kv_pool.h"

enum { TOKENS_PER_SNAPSHOT = 4096 };

int32_t lt_kv_snapshots(const lt_kv_pool *pool) {
    if (!pool->spec->total.snapshot || !pool->has_snapshots)
        return 0;
    return 2 * pool->slots + pool->pages / (TOKENS_PER_SNAPSHOT / pool->spec->page_tokens);
}

static uint64_t offset_after(const lt_kv_pool *pool, lt_cache_bytes regions) {
    return LT_ROUND_UP(pool->pages, pool->spec->page_group) * regions.page + pool->slots * regions.slot;
}

uint64_t lt_kv_pool_bytes(const lt_kv_pool *pool) {
    return offset_after(pool, pool->spec->total) + pool->spec->total.snapshot * lt_kv_snapshots(pool);
}

int32_t lt_kv_pages_within(lt_kv_pool pool, uint64_t bytes) {
    int32_t fits = 0;
    for (int32_t most = INT32_MAX / pool.spec->page_tokens; fits < most;) {
        pool.pages = most - (most - fits) / 2;
        if (lt_kv_pool_bytes(&pool) <= bytes)
            fits = pool.pages;
        else
            most = pool.pages - 1;
    }
    return fits;
}

char *lt_kv_region(const lt_kv_pool *pool, int32_t layer, int32_t region) {
    return pool->memory ? pool->memory + offset_after(pool, pool->spec->region[layer][region].before) : NULL;
}

char *lt_kv_snapshot_memory(const lt_kv_pool *pool) {
    return pool->memory ? pool->memory + offset_after(pool, pool->spec->total) : NULL;
}

int32_t lt_kv_page_runs(const lt_kv_pool *pool, lt_page_run *out) {
    const lt_cache_spec *spec = pool->spec;
    int32_t count = 0;
    for (int32_t layer = 0; layer < spec->layers; layer++) {
        for (const lt_cache_region *r = spec->region[layer]; r < spec->region[layer] + LT_CACHE_REGIONS; r++) {
            uint32_t group = r->interleave_bytes ? (uint32_t)spec->page_group : 1;
            uint64_t step = r->interleave_bytes ? r->interleave_bytes : r->bytes.page;
            for (uint64_t done = 0; done < r->bytes.page; done += step, count++)
                if (out)
                    out[count] = (lt_page_run){.offset = offset_after(pool, r->before) + done * group,
                                               .stride = r->bytes.page * group,
                                               .bytes = (uint32_t)LT_MIN(step, r->bytes.page - done),
                                               .group = group};
        }
    }
    return count;
}
