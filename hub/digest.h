/* The hub's checksums: SHA-256 for a digest of 64 digits, and git's blob id for one of 40. */
#pragma once

#include "hub/listing.h"

#include <openssl/evp.h>

/* Starts a checksum of the kind of `digest`, for a file of this size. */
void lt_digest_start(EVP_MD_CTX *sum, const char *digest, int64_t size_bytes);

/* Takes in the rest of an open file, and adds each block's size to `*counter`. Returns the bytes read, or -1 after an
 * error or once the hub is cancelled. */
int64_t lt_digest_read(const lt_hub *hub, EVP_MD_CTX *sum, int fd, _Atomic int64_t *counter);

void lt_digest_finish(EVP_MD_CTX *sum, char hex[LT_DIGEST_BYTES]);

/* Whether there is a regular file at `path` with this size and digest. */
bool lt_digest_matches(const lt_hub *hub, const char *path, int64_t size_bytes, const char *digest,
                       _Atomic int64_t *counter);
