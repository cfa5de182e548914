#include "model/memory/block_copy.h"

#include <errno.h>
#include <stdlib.h>

enum { COPIES_PER_CALL = 32 };

/* Makes the run the part's next row, if it lies where that would. */
static bool add_row(struct lt_page_rows *part, const lt_page_run *run, uint64_t host_offset) {
    const lt_page_run *first = &part->first;
    if (run->bytes != first->bytes || run->stride != first->stride || run->group != first->group)
        return false;
    if (part->rows == 1) {
        part->device_pitch = run->offset - first->offset;
        part->host_pitch = host_offset - part->host_offset;
    }
    bool fits = run->offset == first->offset + part->rows * part->device_pitch &&
                host_offset == part->host_offset + part->rows * part->host_pitch;
    part->rows += fits;
    return fits;
}

int lt_page_layout_make(const lt_kv_pool *pool, lt_page_layout *layout, lt_error *error) {
    int32_t count = lt_kv_page_runs(pool, NULL);
    lt_page_run *runs = calloc(count + 1, sizeof *runs);
    *layout = (lt_page_layout){.parts = calloc(count + 1, sizeof *layout->parts)};
    if (!runs || !layout->parts) {
        free(runs);
        return lt_fail(error, -ENOMEM, "out of memory");
    }
    lt_kv_page_runs(pool, runs);
    uint64_t host_offset = 0;
    for (const lt_page_run *run = runs; run < runs + count; host_offset += run++->bytes) {
        int32_t part = 0;
        while (part < layout->count && !add_row(&layout->parts[part], run, host_offset))
            part++;
        if (part == layout->count)
            layout->parts[layout->count++] = (struct lt_page_rows){*run, host_offset, run->bytes, run->bytes, 1};
    }
    free(runs);
    return 0;
}

void lt_page_layout_free(lt_page_layout *layout) {
    free(layout->parts);
    *layout = (lt_page_layout){0};
}

static lt_copy_2d copy_of_part(const lt_kv_pool *pool, const struct lt_page_rows *part, const lt_block_copy *copy) {
    const lt_page_run *run = &part->first;
    uint64_t page = (uint64_t)copy->id;
    return (lt_copy_2d){.device = pool->memory + run->offset + page / run->group * run->stride +
                                  page % run->group * run->bytes,
                        .host = (char *)copy->host + part->host_offset,
                        .device_pitch = part->device_pitch,
                        .host_pitch = part->host_pitch,
                        .row_bytes = run->bytes,
                        .rows = part->rows};
}

int lt_copy_block(lt_backend *backend, const lt_kv_pool *pool, const lt_page_layout *layout, const lt_block_copy *copy,
                  lt_error *error) {
    if (copy->id < 0 || copy->id >= (copy->kind == LT_PAGE_BLOCK ? pool->pages : lt_kv_snapshots(pool)))
        return lt_fail(error, -EINVAL, "block %d is outside the KV pool", copy->id);
    if (copy->kind == LT_SNAPSHOT_BLOCK) {
        size_t bytes = pool->spec->total.snapshot;
        const lt_copy_2d whole = {lt_kv_snapshot_memory(pool) + copy->id * bytes, copy->host, bytes, bytes, bytes, 1};
        return backend->device->copy_2d(backend, &whole, 1, copy->to_device, error);
    }
    int status = 0;
    for (int32_t done = 0; done < layout->count && !status;) {
        lt_copy_2d copies[COPIES_PER_CALL];
        int32_t count = 0;
        while (count < COPIES_PER_CALL && done < layout->count)
            copies[count++] = copy_of_part(pool, &layout->parts[done++], copy);
        status = backend->device->copy_2d(backend, copies, count, copy->to_device, error);
    }
    return status;
}
