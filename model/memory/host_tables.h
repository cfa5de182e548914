/* A rank's part of the row tables (V4.1's Engram) in host memory, for a GPU that has no room for it. The memory is a
 * memfd, so that it can outlive the process as the weights do, and is pinned, so that kernels read it over the bus. */
#pragma once

#include "model/runner.h"

typedef struct lt_host_tables {
    void *memory;
    size_t bytes;
    bool is_pinned;
} lt_host_tables;

/* Maps the memfd of `persistent`, which may be NULL, or makes it a new one. */
int lt_host_tables_map(lt_host_tables *tables, size_t bytes, lt_persistent *persistent, lt_error *error);

/* Best done once they are filled, since pinning touches every page on one thread. */
int lt_host_tables_pin(lt_host_tables *tables, lt_backend *backend, lt_error *error);

/* Accepts zeroed tables. */
void lt_host_tables_close(lt_host_tables *tables, lt_backend *backend);
