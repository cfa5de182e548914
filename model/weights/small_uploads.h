/* Collects uploads of a few bytes each, such as the scales of each expert, and sends those that are adjacent on the
 * device as one copy. Any thread may add to it. */
#pragma once

#include <pthread.h>

#include "kernels/backend.h"

/* It starts zeroed, but for the lock. */
typedef struct lt_small_uploads {
    pthread_mutex_t lock;
    struct lt_small_upload **items;
    size_t count, capacity;
} lt_small_uploads;

/* Copies `data`. No two uploads may overlap on the device. */
int lt_small_uploads_add(lt_small_uploads *uploads, void *device, const void *data, size_t bytes, lt_error *error);

/* `staging` is pinned memory, at least as large as any one upload. */
int lt_small_uploads_send(lt_small_uploads *uploads, lt_backend *backend, void *staging, size_t staging_bytes,
                          lt_error *error);

void lt_small_uploads_free(lt_small_uploads *uploads);
