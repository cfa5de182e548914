/* A chained hash table under one lock, with an LRU list for each tenant. */
#include "model/tokenizer/cache.h"

#include "base/integer.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <xxhash.h>

enum { BYTES_PER_BUCKET = 1024 };

typedef struct full_key {
    lt_segment_key segment;
    uint8_t owner[16];
} full_key;

typedef struct share {
    TAILQ_HEAD(, entry) entries; /* the least recently used first */
    size_t bytes;
} share;

typedef struct entry {
    full_key key;
    share *holder;
    LIST_ENTRY(entry) bucket_link;
    TAILQ_ENTRY(entry) lru_link;
    size_t count;
    int32_t ids[];
} entry;

typedef LIST_HEAD(bucket, entry) bucket;

struct lt_token_cache {
    pthread_mutex_t lock;
    uint64_t seed; /* secret, so that clients cannot aim at one bucket */
    size_t bytes, max_bytes, bucket_count;
    share shares[UINT8_MAX + 1];
    bucket buckets[];
};

lt_token_cache *lt_token_cache_new(size_t max_bytes) {
    size_t bucket_count = max_bytes / BYTES_PER_BUCKET + 1;
    lt_token_cache *cache = calloc(1, sizeof *cache + bucket_count * sizeof(bucket));
    if (!cache)
        return NULL;
    pthread_mutex_init(&cache->lock, NULL);
    arc4random_buf(&cache->seed, sizeof cache->seed);
    cache->max_bytes = max_bytes;
    cache->bucket_count = bucket_count;
    for (size_t i = 0; i < LT_COUNT(cache->shares); i++)
        TAILQ_INIT(&cache->shares[i].entries);
    return cache;
}

void lt_token_cache_free(lt_token_cache *cache) {
    if (!cache)
        return;
    for (size_t i = 0; i < LT_COUNT(cache->shares); i++) {
        for (entry *item, *next = TAILQ_FIRST(&cache->shares[i].entries); (item = next); free(item))
            next = TAILQ_NEXT(item, lru_link);
    }
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

lt_segment_key lt_segment_key_of(lt_string text) {
    XXH128_hash_t hash = XXH3_128bits(text.data, text.size);
    return (lt_segment_key){{hash.low64, hash.high64}};
}

lt_segment_key lt_segment_key_with(lt_segment_key key, lt_string more) {
    lt_segment_key pair[] = {key, lt_segment_key_of(more)};
    XXH128_hash_t hash = XXH3_128bits_withSeed(pair, sizeof pair, 1);
    return (lt_segment_key){{hash.low64, hash.high64}};
}

static full_key key_for(const lt_cache_user *user, lt_segment_key segment) {
    full_key key = {.segment = segment};
    memcpy(key.owner, user->owner, sizeof key.owner);
    return key;
}

static bucket *bucket_of(lt_token_cache *cache, const full_key *key) {
    return &cache->buckets[XXH3_64bits_withSeed(key, sizeof *key, cache->seed) % cache->bucket_count];
}

static entry *look_up(lt_token_cache *cache, const full_key *key) {
    entry *item = LIST_FIRST(bucket_of(cache, key));
    while (item && memcmp(&item->key, key, sizeof *key) != 0)
        item = LIST_NEXT(item, bucket_link);
    return item;
}

int lt_token_cache_find(const lt_cache_user *user, lt_segment_key segment, lt_token_list *tokens) {
    full_key key = key_for(user, segment);
    int result = 0;
    pthread_mutex_lock(&user->cache->lock);
    entry *item = look_up(user->cache, &key);
    if (item) {
        TAILQ_REMOVE(&item->holder->entries, item, lru_link);
        TAILQ_INSERT_TAIL(&item->holder->entries, item, lru_link);
        result = lt_token_list_extend(tokens, item->ids, item->count) < 0 ? -ENOMEM : 1;
    }
    pthread_mutex_unlock(&user->cache->lock);
    return result;
}

static size_t entry_bytes(size_t count) {
    return sizeof(entry) + count * sizeof(int32_t);
}

static void evict_one(lt_token_cache *cache) {
    share *largest = cache->shares;
    for (share *other = cache->shares; other < cache->shares + LT_COUNT(cache->shares); other++)
        largest = other->bytes > largest->bytes ? other : largest;
    entry *item = TAILQ_FIRST(&largest->entries);
    TAILQ_REMOVE(&largest->entries, item, lru_link);
    LIST_REMOVE(item, bucket_link);
    largest->bytes -= entry_bytes(item->count);
    cache->bytes -= entry_bytes(item->count);
    free(item);
}

void lt_token_cache_store(const lt_cache_user *user, lt_segment_key segment, const int32_t *ids, size_t count) {
    lt_token_cache *cache = user->cache;
    entry *item = count > 0 && entry_bytes(count) <= cache->max_bytes ? malloc(entry_bytes(count)) : NULL;
    if (!item)
        return;
    *item = (entry){.key = key_for(user, segment), .holder = &cache->shares[user->tenant], .count = count};
    memcpy(item->ids, ids, count * sizeof *ids);
    pthread_mutex_lock(&cache->lock);
    if (look_up(cache, &item->key)) { /* another thread was faster */
        free(item);
    } else {
        bucket *home = bucket_of(cache, &item->key);
        LIST_INSERT_HEAD(home, item, bucket_link);
        TAILQ_INSERT_TAIL(&item->holder->entries, item, lru_link);
        item->holder->bytes += entry_bytes(count);
        cache->bytes += entry_bytes(count);
    }
    while (cache->bytes > cache->max_bytes)
        evict_one(cache);
    pthread_mutex_unlock(&cache->lock);
}
