/* The ids of text that was tokenized before, so that a conversation sent whole with every turn is tokenized once. An
 * entry is a segment of a prompt between two control tokens. A segment is tokenized alone, so its ids are the same
 * wherever it stands. Any thread may call these. */
#pragma once

#include "model/tokenizer/token_list.h"

typedef struct lt_token_cache lt_token_cache;

/* NULL if memory runs out. */
lt_token_cache *lt_token_cache_new(size_t max_bytes);
void lt_token_cache_free(lt_token_cache *cache);

/* Who uses a cache. It finds only what was stored with the same `owner`. A full cache evicts from the tenant that holds
 * most, least recently used first. */
typedef struct lt_cache_user {
    lt_token_cache *cache;
    uint8_t owner[16]; /* a cryptographic digest, which nobody can make collide */
    uint8_t tenant;    /* a hash: tenants that collide divide one share */
} lt_cache_user;

/* A hash of all that a segment's ids depend on. */
typedef struct lt_segment_key {
    uint64_t hash[2];
} lt_segment_key;

lt_segment_key lt_segment_key_of(lt_string text);
/* The key of several texts together, which is not that of their concatenation. */
lt_segment_key lt_segment_key_with(lt_segment_key key, lt_string more);

/* Appends the segment's ids and returns 1, or returns 0 if they are not known, or -ENOMEM. */
int lt_token_cache_find(const lt_cache_user *user, lt_segment_key key, lt_token_list *tokens);

/* Stores a copy, if there is memory for it. */
void lt_token_cache_store(const lt_cache_user *user, lt_segment_key key, const int32_t *ids, size_t count);
