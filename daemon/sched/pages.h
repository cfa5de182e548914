/* Who holds each KV page, and the prefix cache: full pages that keep their content after their last holder has gone,
 * until the pool needs them. It holds ids only, does no I/O and is not thread-safe. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "daemon/sched/snapshots.h"

enum { LT_NO_PAGE = -1, LT_MAX_TENANT_BYTES = 128, LT_MAX_PAGE_TOKENS = 128 };

/* Cached pages are shared only between equal scopes. */
typedef struct lt_scope {
    uint32_t uid; /* or with is_group, a gid */
    uint16_t tenant_bytes, is_group;
    char tenant[LT_MAX_TENANT_BYTES]; /* padded with zeros */
    uint8_t salt[16];                 /* a digest of the request's cache_salt, or zeros */
} lt_scope;

typedef struct lt_pages lt_pages;

/* NULL when memory runs out. The seed should be secret, so that clients cannot aim at one bucket of the index. */
lt_pages *lt_pages_new(int32_t count, int32_t page_tokens, int32_t snapshots, uint64_t seed);
void lt_pages_free(lt_pages *pages);

/* Of each page. */
int32_t lt_pages_tokens(const lt_pages *pages);

/* NULL if there are none. A page loses its snapshot with its content, and hands it on when it is merged. */
lt_snapshots *lt_pages_snapshots(const lt_pages *pages);

/* How many pages nobody holds, cached ones included. */
int32_t lt_pages_available(const lt_pages *pages);

/* How many cached pages have been taken for another use. */
uint64_t lt_pages_evictions(const lt_pages *pages);

/* Holds an empty page, or failing that the cached page that has gone unused longest. One must be available. */
int32_t lt_pages_take(lt_pages *pages);

/* Lists the cached pages that would be evicted if `count` pages were taken now, and returns their number. */
int32_t lt_pages_next_evicted(const lt_pages *pages, int32_t *ids, int32_t count);

/* Evicts every cached page that nobody holds. */
void lt_pages_clear(lt_pages *pages);

/* Lets go of a sequence's pages. Its later pages will be evicted before its earlier ones. */
void lt_pages_release(lt_pages *pages, const int32_t *ids, int32_t count);

/* Holds pages that have just been found or released. No page may have been taken in between. */
void lt_pages_hold(lt_pages *pages, const int32_t *ids, int32_t count);

/* The cached page with these tokens that follows `parent`, a cached page or LT_NO_PAGE at a sequence's start.
 * LT_NO_PAGE if there is none. */
int32_t lt_pages_find(const lt_pages *pages, const lt_scope *scope, int32_t parent, const int32_t *tokens);

/* Enters a full page, held by the caller alone, in the cache. Returns the page that the caller now holds in its place:
 * the same, or an equal one that was there first. */
int32_t lt_pages_publish(lt_pages *pages, const lt_scope *scope, int32_t parent, const int32_t *tokens, int32_t id);

/* The cached pages and their snapshots, in the order of their eviction, as bytes that the caller frees; NULL if there
 * are none, or no memory. The pool's last page is left out, since a runner overwrites it on opening. */
void *lt_pages_save(const lt_pages *pages, size_t *bytes);

/* Enters saved pages in a new pool of the same size, and returns their number. `saved` is aligned as malloc aligns. */
int32_t lt_pages_restore(lt_pages *pages, const void *saved, size_t bytes);
