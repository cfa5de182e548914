/* API keys. Only their digests are kept, and a key's digest is the name of its tenant. Any thread may call these. */
#pragma once

#include "base/error.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

enum { LT_LABEL_BYTES = 64 };

typedef struct lt_tenant {
    char name[64];              /* for the daemon, whose shares and caches go by it */
    char label[LT_LABEL_BYTES]; /* for the journal and the metrics */
    const struct lt_peer *user; /* without keys, the Unix user on this host that it is; or NULL */
} lt_tenant;

/* Initialise the lock, and zero the rest. */
typedef struct lt_keys {
    pthread_mutex_t lock;
    lt_tenant *tenants;
    size_t count;
} lt_keys;

/* Replaces the keys with a file's, unless that fails. A line is a key, then perhaps a space and a note; or a comment
 * after #, ; or //. Any other line is an error, since a title's first word would be a key that anyone can guess. So is
 * a file without a key. */
int lt_keys_read(const char *path, lt_keys *keys, lt_error *error);
void lt_keys_release(lt_keys *keys);

/* `key` may be NULL. A key that is not known leaves `tenant` unchanged. */
bool lt_keys_admit(lt_keys *keys, const char *key, lt_tenant *tenant);

/* Whether a text has a run of mixed letters and digits, as keys in hex, base64 or a UUID do, and words and dates do
 * not. */
bool lt_may_hold_a_key(const char *text);
