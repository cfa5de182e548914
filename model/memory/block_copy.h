/* Copies a page or a snapshot between the KV pool and host memory, for every architecture. On the host a page is its
 * runs one after another, whatever the size of the pool. */
#pragma once

#include "model/memory/kv_pool.h"
#include "model/runner.h"

/* A page as a few 2D copies. Runs of equal size at equal distances, as those of like layers are, make one. */
typedef struct lt_page_layout {
    struct lt_page_rows {
        lt_page_run first;
        uint64_t host_offset, host_pitch, device_pitch;
        uint32_t rows;
    } * parts;
    int32_t count;
} lt_page_layout;

int lt_page_layout_make(const lt_kv_pool *pool, lt_page_layout *layout, lt_error *error);
void lt_page_layout_free(lt_page_layout *layout);

/* As lt_runner_copy_block. */
int lt_copy_block(lt_backend *backend, const lt_kv_pool *pool, const lt_page_layout *layout, const lt_block_copy *copy,
                  lt_error *error);
