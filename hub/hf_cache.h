/* The cache that Hugging Face's own libraries keep, and so vLLM and SGLang. It is only read. */
#pragma once

#include "base/paths.h"
#include "hub/listing.h"

/* Finds a file of the right size where the cache would keep this one. Its content is not checked. */
bool lt_hf_cache_find(const lt_hub_listing *listing, const lt_hub_file *file, lt_path *path);

/* Finds the folder that the cache has for `revision` (NULL for main), if it holds a config and some weights. */
bool lt_hf_cache_find_snapshot(const char *repo, const char *revision, lt_path *folder);
