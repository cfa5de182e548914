/* See host_tables.h. */
#include "model/memory/host_tables.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/host_memory.h"
#include "model/report.h"

int lt_host_tables_map(lt_host_tables *tables, size_t bytes, lt_persistent *persistent, lt_error *error) {
    bool is_kept = persistent && persistent->was_adopted;
    uint64_t available = LT_MIN(lt_available_host_memory(), lt_host_memory_limit(""));
    if (!is_kept && bytes > available)
        return lt_fail(error, -ENOMEM, "Engram's tables need %s of host memory for each rank, and %s is available",
                       lt_size(bytes).text, lt_size(available).text);
    int fd = is_kept ? persistent->fd : memfd_create("latentd-tables", MFD_CLOEXEC);
    void *memory = fd >= 0 && (is_kept || ftruncate(fd, (off_t)bytes) == 0)
                       ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                       : MAP_FAILED;
    int status = memory == MAP_FAILED ? lt_fail(error, -ENOMEM, "cannot map %s of host memory for Engram's tables: %m",
                                                lt_size(bytes).text)
                                      : 0;
    if (persistent) {
        persistent->fd = fd;
        persistent->bytes = bytes;
    } else if (fd >= 0) {
        close(fd);
    }
    if (status)
        return status;
    madvise(memory, bytes, MADV_HUGEPAGE); /* only a hint: look-ups are random, so each would miss the TLB */
    *tables = (lt_host_tables){.memory = memory, .bytes = bytes};
    return 0;
}

int lt_host_tables_pin(lt_host_tables *tables, lt_backend *backend, lt_error *error) {
    if (!backend->device->pin)
        return 0;
    int status = backend->device->pin(backend, tables->memory, tables->bytes, error);
    tables->is_pinned = status == 0;
    return status;
}

void lt_host_tables_close(lt_host_tables *tables, lt_backend *backend) {
    if (tables->is_pinned)
        backend->device->unpin(backend, tables->memory);
    if (tables->memory)
        munmap(tables->memory, tables->bytes);
    *tables = (lt_host_tables){0};
}
