/* Which files a repository of the hub has at one commit. */
#pragma once

#include "hub/http.h"

#include <limits.h>

enum { LT_DIGEST_BYTES = 65 }; /* in hex, with the NUL */

typedef struct lt_hub_file {
    char name[NAME_MAX + 1];
    int64_t size_bytes;
    /* In hex: the SHA-256 of a large file (64 digits), git's blob id of a small one (40), or empty. */
    char digest[LT_DIGEST_BYTES];
} lt_hub_file;

/* Only the files that the daemon reads. */
typedef struct lt_hub_listing {
    const char *repo, *revision;
    char commit[LT_DIGEST_BYTES];
    lt_hub_file *files;
    size_t count;
} lt_hub_listing;

/* Whether `repo` is OWNER/NAME, both parts being safe in a path and in a URL. */
bool lt_hub_is_repo(const char *repo);

/* Whether git allows a branch, tag or commit to have this name, as far as paths and URLs depend on it. */
bool lt_hub_is_revision(const char *revision);

bool lt_hub_is_digest(const char *text);

/* Whether the daemon reads a file of this name. A name that could leave the model's folder is never wanted. */
bool lt_hub_is_wanted(const char *name);

/* Lists `revision`, or with NULL the main branch. The listing borrows both names; the caller frees `files`, also after
 * a failure. */
int lt_hub_list(lt_hub *hub, const char *repo, const char *revision, lt_hub_listing *listing, lt_error *error);

/* NULL if it is not listed. */
const lt_hub_file *lt_hub_find(const lt_hub_listing *listing, const char *name);

/* What tells this version of a file from others: its digest, or from a mirror that lists none, the commit. */
const char *lt_hub_version(const lt_hub_listing *listing, const lt_hub_file *file);
