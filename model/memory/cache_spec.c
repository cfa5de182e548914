/* Has an architecture describe its cache, and sums up the description. */
#include "model/memory/cache_spec.h"

#include "model/arch/arch.h"

void lt_cache_spec_make(const lt_model_config *config, lt_dtype dtype, int32_t layers, lt_cache_spec *spec) {
    *spec = (lt_cache_spec){.dtype = dtype, .layers = layers, .page_tokens = LT_PAGE_TOKENS, .page_group = 1};
    config->arch->declare_cache(config, spec);
    for (int32_t layer = 0; layer < layers; layer++) {
        for (lt_cache_region *r = spec->region[layer]; r < spec->region[layer] + LT_CACHE_REGIONS; r++) {
            r->before = spec->total;
            spec->total.page += r->bytes.page;
            spec->total.slot += r->bytes.slot;
            spec->total.snapshot += r->bytes.snapshot;
        }
    }
}
