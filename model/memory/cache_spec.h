/* An architecture's description of its KV cache: each layer's regions, with their bytes per page and per slot. */
#pragma once

#include "kernels/formats.h"
#include "model/config/config.h"

typedef struct lt_cache_bytes {
    uint64_t page;     /* for each page of tokens */
    uint64_t slot;     /* for each running sequence: windows and compressors' state */
    uint64_t snapshot; /* what the prefix cache must keep of a slot */
} lt_cache_bytes;

/* An array of pages or of slots. All sizes are multiples of 16. */
typedef struct lt_cache_region {
    lt_cache_bytes bytes;
    /* If not 0, each group of `page_group` pages is interleaved: it has so many bytes of each page in turn, and then
     * the next so many, until a shorter rest. */
    uint32_t interleave_bytes;
    lt_cache_bytes before; /* the sum over the regions that lie before it */
} lt_cache_region;

enum { LT_CACHE_REGIONS = 5 };

typedef struct lt_cache_spec {
    lt_dtype dtype;
    int32_t layers; /* the drafter's included */

    int32_t page_tokens; /* a multiple of LT_PAGE_TOKENS */
    int32_t page_group;  /* regions are allocated in multiples of so many pages */
    /* With slots: one can be saved at position p for as long as it has stored nothing beyond p + slot_slack - 2. */
    int32_t slot_slack;
    lt_cache_region region[LT_MAX_LAYERS + LT_MAX_DRAFT_LAYERS][LT_CACHE_REGIONS]; /* unused ones are zeroed */

    lt_cache_bytes total; /* of all regions; this and each `before` are summed by lt_cache_spec_make */
} lt_cache_spec;

/* For a rank's config. The defaults, which the architecture may change, are pages of LT_PAGE_TOKENS in groups of one.
 */
void lt_cache_spec_make(const lt_model_config *config, lt_dtype dtype, int32_t layers, lt_cache_spec *spec);
