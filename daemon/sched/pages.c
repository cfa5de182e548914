/* The page pool and the prefix cache's index. A page is held, or on the empty list, or on the idle list of cached
 * pages. */
#include "daemon/sched/pages.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <xxhash.h>

#include "base/integer.h"

/* All that a page's content depends on. The hash only picks a bucket; a hit compares the whole key. Keys are
 * kept only as far as a page has tokens. */
typedef struct page_key {
    uint64_t parent_serial; /* 0 at a sequence's start */
    lt_scope scope;
    int32_t tokens[LT_MAX_PAGE_TOKENS];
} page_key;

static_assert(sizeof(page_key) == sizeof(uint64_t) + sizeof(lt_scope) + LT_MAX_PAGE_TOKENS * sizeof(int32_t),
              "keys are hashed and compared as bytes, so they must have no padding");

typedef struct page {
    int32_t holders;
    uint64_t serial; /* 0 unless cached. Never reused, so a recycled page cannot pass for an evicted parent. */
    TAILQ_ENTRY(page) unheld;
    LIST_ENTRY(page) indexed;
} page;

TAILQ_HEAD(page_queue, page);
LIST_HEAD(bucket, page);

struct lt_pages {
    page *all;
    char *keys; /* apart from `all`, so that the memory is touched only as the cache fills */
    struct bucket *buckets;
    lt_snapshots *snapshots;
    size_t key_bytes;
    int32_t count, available, page_tokens;
    struct page_queue empty, idle; /* both are taken from the front */
    uint64_t seed, last_serial, evictions;
};

lt_pages *lt_pages_new(int32_t count, int32_t page_tokens, int32_t snapshots, uint64_t seed) {
    assert(page_tokens <= LT_MAX_PAGE_TOKENS);
    size_t key_bytes = offsetof(page_key, tokens) + page_tokens * sizeof(int32_t);
    lt_pages *pages = malloc(sizeof *pages);
    if (!pages)
        return NULL;
    *pages = (lt_pages){
        .all = calloc(count, sizeof(page)),
        .keys = calloc(count, key_bytes),
        .buckets = calloc(count, sizeof(struct bucket)),
        .snapshots = snapshots ? lt_snapshots_new(snapshots, count) : NULL,
        .key_bytes = key_bytes,
        .page_tokens = page_tokens,
        .count = count,
        .available = count,
        .seed = seed,
    };
    if (!pages->all || !pages->keys || !pages->buckets || (snapshots && !pages->snapshots)) {
        lt_pages_free(pages);
        return NULL;
    }
    TAILQ_INIT(&pages->empty);
    TAILQ_INIT(&pages->idle);
    for (int32_t id = 0; id < count; id++)
        TAILQ_INSERT_TAIL(&pages->empty, &pages->all[id], unheld);
    return pages;
}

void lt_pages_free(lt_pages *pages) {
    if (!pages)
        return;
    free(pages->all);
    free(pages->keys);
    free(pages->buckets);
    lt_snapshots_free(pages->snapshots);
    free(pages);
}

int32_t lt_pages_tokens(const lt_pages *pages) {
    return pages->page_tokens;
}

lt_snapshots *lt_pages_snapshots(const lt_pages *pages) {
    return pages->snapshots;
}

int32_t lt_pages_available(const lt_pages *pages) {
    return pages->available;
}

uint64_t lt_pages_evictions(const lt_pages *pages) {
    return pages->evictions;
}

static void drop_snapshot(lt_pages *pages, int32_t id) {
    if (pages->snapshots)
        lt_snapshots_drop(pages->snapshots, id);
}

static int32_t hold(lt_pages *pages, page *held) {
    if (held->holders++ == 0) {
        TAILQ_REMOVE(held->serial ? &pages->idle : &pages->empty, held, unheld);
        pages->available--;
    }
    return (int32_t)(held - pages->all);
}

static int32_t take(lt_pages *pages, page *taken) {
    assert(taken);
    int32_t id = hold(pages, taken);
    if (taken->serial) {
        LIST_REMOVE(taken, indexed);
        taken->serial = 0;
        pages->evictions++;
        drop_snapshot(pages, id);
    }
    return id;
}

int32_t lt_pages_take(lt_pages *pages) {
    return take(pages, TAILQ_FIRST(TAILQ_EMPTY(&pages->empty) ? &pages->idle : &pages->empty));
}

int32_t lt_pages_next_evicted(const lt_pages *pages, int32_t *ids, int32_t count) {
    int32_t listed = 0;
    for (const page *next = TAILQ_FIRST(&pages->empty); next && count > 0; next = TAILQ_NEXT(next, unheld))
        count--;
    for (const page *next = TAILQ_FIRST(&pages->idle); next && listed < count; next = TAILQ_NEXT(next, unheld))
        ids[listed++] = (int32_t)(next - pages->all);
    return listed;
}

void lt_pages_clear(lt_pages *pages) {
    while (!TAILQ_EMPTY(&pages->idle))
        lt_pages_release(pages, &(int32_t){take(pages, TAILQ_FIRST(&pages->idle))}, 1);
}

void lt_pages_release(lt_pages *pages, const int32_t *ids, int32_t count) {
    for (int32_t i = count - 1; i >= 0; i--) {
        page *released = &pages->all[ids[i]];
        assert(released->holders > 0);
        if (--released->holders > 0)
            continue;
        pages->available++;
        /* Reusing the latest empty page keeps a pool in host memory small. */
        if (released->serial) {
            TAILQ_INSERT_TAIL(&pages->idle, released, unheld);
        } else {
            TAILQ_INSERT_HEAD(&pages->empty, released, unheld);
            drop_snapshot(pages, ids[i]);
        }
    }
}

void lt_pages_hold(lt_pages *pages, const int32_t *ids, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        hold(pages, &pages->all[ids[i]]);
}

static page_key make_key(const lt_pages *pages, const lt_scope *scope, int32_t parent, const int32_t *tokens) {
    page_key key = {.parent_serial = parent == LT_NO_PAGE ? 0 : pages->all[parent].serial, .scope = *scope};
    assert(parent == LT_NO_PAGE || key.parent_serial);
    memcpy(key.tokens, tokens, pages->page_tokens * sizeof *tokens);
    return key;
}

static char *key_of(const lt_pages *pages, const page *cached) {
    return pages->keys + (cached - pages->all) * pages->key_bytes;
}

static struct bucket *bucket_of(const lt_pages *pages, const void *key) {
    return &pages->buckets[XXH3_64bits_withSeed(key, pages->key_bytes, pages->seed) % (uint64_t)pages->count];
}

static int32_t find_equal(const lt_pages *pages, const struct bucket *bucket, const page_key *key) {
    page *candidate;
    LIST_FOREACH(candidate, bucket, indexed) {
        if (memcmp(key_of(pages, candidate), key, pages->key_bytes) == 0)
            return (int32_t)(candidate - pages->all);
    }
    return LT_NO_PAGE;
}

int32_t lt_pages_find(const lt_pages *pages, const lt_scope *scope, int32_t parent, const int32_t *tokens) {
    page_key key = make_key(pages, scope, parent, tokens);
    return find_equal(pages, bucket_of(pages, &key), &key);
}

int32_t lt_pages_publish(lt_pages *pages, const lt_scope *scope, int32_t parent, const int32_t *tokens, int32_t id) {
    page *fresh = &pages->all[id];
    assert(fresh->holders == 1 && !fresh->serial);
    page_key key = make_key(pages, scope, parent, tokens);
    struct bucket *bucket = bucket_of(pages, &key);
    int32_t equal = find_equal(pages, bucket, &key);
    if (equal != LT_NO_PAGE) {
        if (pages->snapshots)
            lt_snapshots_move(pages->snapshots, id, equal);
        lt_pages_release(pages, &id, 1);
        return hold(pages, &pages->all[equal]);
    }
    memcpy(key_of(pages, fresh), &key, pages->key_bytes);
    fresh->serial = ++pages->last_serial;
    LIST_INSERT_HEAD(bucket, fresh, indexed);
    return id;
}

/* A stored format: see `magic` in daemon/fd_store.c. Each record is followed by its page's key. */
typedef struct saved_page {
    int32_t id;
    int32_t snapshot; /* its id plus 1 */
    uint64_t serial;
} saved_page;

static size_t record_bytes(const lt_pages *pages) {
    return sizeof(saved_page) + pages->key_bytes;
}

static void save(const lt_pages *pages, const page *cached, char *saved, size_t *bytes) {
    int32_t id = (int32_t)(cached - pages->all);
    if (id == pages->count - 1)
        return;
    const saved_page record = {id, pages->snapshots ? lt_snapshots_of(pages->snapshots, id) + 1 : 0, cached->serial};
    memcpy(saved + *bytes, &record, sizeof record);
    memcpy(saved + *bytes + sizeof record, key_of(pages, cached), pages->key_bytes);
    *bytes += record_bytes(pages);
}

void *lt_pages_save(const lt_pages *pages, size_t *bytes) {
    char *saved = calloc(pages->count, record_bytes(pages));
    if (!saved)
        return NULL;
    *bytes = 0;
    const page *idle;
    TAILQ_FOREACH(idle, &pages->idle, unheld) {
        save(pages, idle, saved, bytes);
    }
    for (int32_t id = pages->count - 1; id >= 0; id--)
        if (pages->all[id].serial && pages->all[id].holders)
            save(pages, &pages->all[id], saved, bytes);
    if (*bytes)
        return saved;
    free(saved);
    return NULL;
}

int32_t lt_pages_restore(lt_pages *pages, const void *saved, size_t bytes) {
    int32_t restored = 0;
    for (size_t at = 0; at + record_bytes(pages) <= bytes; at += record_bytes(pages)) {
        const saved_page *record = (const saved_page *)((const char *)saved + at);
        if (record->id < 0 || record->id >= pages->count || !record->serial || pages->all[record->id].serial)
            continue;
        page *cached = &pages->all[record->id];
        cached->serial = record->serial;
        memcpy(key_of(pages, cached), record + 1, pages->key_bytes);
        pages->last_serial = LT_MAX(pages->last_serial, record->serial);
        TAILQ_REMOVE(&pages->empty, cached, unheld);
        TAILQ_INSERT_TAIL(&pages->idle, cached, unheld);
        LIST_INSERT_HEAD(bucket_of(pages, record + 1), cached, indexed);
        if (pages->snapshots && record->snapshot > 0)
            lt_snapshots_adopt(pages->snapshots, record->id, record->snapshot - 1);
        restored++;
    }
    return restored;
}
