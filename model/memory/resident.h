/* Brings a model folder onto a device: checks it, budgets the memory, allocates it and fills in the weights. */
#pragma once

#include "model/memory/block_copy.h"
#include "model/memory/budget.h"
#include "model/memory/host_tables.h"

/* A model with the allocations that it owns: weights, work buffers, the KV pool, and any tables in host memory. */
typedef struct lt_resident {
    lt_model model;
    lt_runner_info info;
    lt_work_extras work;
    lt_page_layout page_layout;
    void *weight_memory, *work_memory, *exchanged_memory, *pool_memory;
    lt_host_tables tables;
} lt_resident;

/* `resident` starts zeroed, and is to be closed after a failure too. */
int lt_resident_open(lt_resident *resident, lt_backend *backend, const lt_runner_options *options, lt_error *error);
void lt_resident_close(lt_resident *resident);
