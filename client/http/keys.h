/* API keys. Only their digests are kept, and a key's digest is the name of its tenant. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct lt_tenant {
    char name[64];
} lt_tenant;

typedef struct lt_keys {
    lt_tenant *tenants;
    size_t count;
} lt_keys;

/* A line is a key, then perhaps a space and a note; or a comment after #, ; or //. Any other line is an error, since a
 * title's first word would be a key that anyone can guess. So is a file without a key. */
int lt_keys_read(const char *path, lt_keys *keys, lt_error *error);
void lt_keys_release(lt_keys *keys);

/* `authorization` is that header, or NULL. */
bool lt_keys_admit(const lt_keys *keys, const char *authorization, lt_tenant *tenant);
