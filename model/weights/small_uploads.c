/* See small_uploads.h. */
#include "model/weights/small_uploads.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct lt_small_upload {
    char *device;
    size_t bytes;
    char data[];
} upload;

static bool append(lt_small_uploads *uploads, upload *item) {
    if (uploads->count == uploads->capacity) {
        size_t capacity = LT_MAX(2 * uploads->capacity, 1024);
        upload **items = (upload **)reallocarray((void *)uploads->items, capacity, sizeof(upload *));
        if (!items)
            return false;
        uploads->items = items;
        uploads->capacity = capacity;
    }
    uploads->items[uploads->count++] = item;
    return true;
}

int lt_small_uploads_add(lt_small_uploads *uploads, void *device, const void *data, size_t bytes, lt_error *error) {
    upload *item = malloc(sizeof *item + bytes);
    if (!item)
        return lt_fail(error, -ENOMEM, "out of memory");
    *item = (upload){device, bytes};
    memcpy(item->data, data, bytes);
    pthread_mutex_lock(&uploads->lock);
    bool is_kept = append(uploads, item);
    pthread_mutex_unlock(&uploads->lock);
    if (is_kept)
        return 0;
    free(item);
    return lt_fail(error, -ENOMEM, "out of memory");
}

static int by_address(const void *a, const void *b) {
    const upload *left = *(upload *const *)a, *right = *(upload *const *)b;
    return (left->device > right->device) - (left->device < right->device);
}

int lt_small_uploads_send(lt_small_uploads *uploads, lt_backend *backend, void *staging, size_t staging_bytes,
                          lt_error *error) {
    if (uploads->count)
        qsort((void *)uploads->items, uploads->count, sizeof(upload *), by_address);
    int status = 0;
    for (size_t i = 0; i < uploads->count && !status;) {
        char *start = uploads->items[i]->device;
        size_t bytes = 0;
        do {
            memcpy((char *)staging + bytes, uploads->items[i]->data, uploads->items[i]->bytes);
            bytes += uploads->items[i++]->bytes;
        } while (i < uploads->count && uploads->items[i]->device == start + bytes &&
                 bytes + uploads->items[i]->bytes <= staging_bytes);
        status = backend->device->upload(backend, start, staging, bytes, error);
    }
    return status;
}

void lt_small_uploads_free(lt_small_uploads *uploads) {
    for (size_t i = 0; i < uploads->count; i++)
        free(uploads->items[i]);
    free((void *)uploads->items);
}
