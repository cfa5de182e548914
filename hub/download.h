/* Downloads one file of the hub. Different threads may download different files. */
#pragma once

#include "hub/listing.h"

/* The counters only feed a progress line, so they order nothing. */
typedef struct lt_download_progress {
    _Atomic int64_t held_bytes;     /* on the disk, earlier attempts' included */
    _Atomic int64_t received_bytes; /* over the network */
} lt_download_progress;

/* The file grows at `part_path`, going on from what is there, and is renamed to `path` once its size and checksum are
 * the hub's. Broken connections and rate limits are ridden out. */
int lt_download(lt_hub *hub, const lt_hub_listing *listing, const lt_hub_file *file, const char *part_path,
                const char *path, lt_download_progress *progress, lt_error *error);
