/* One rank's threads that run transfers beside the steps. A block goes through a thread's pinned buffer, so that the
 * tiers' own memory need not be pinned or mapped, which would take seconds at every start and every crash. */
#pragma once

#include "daemon/tiers/file.h"

typedef struct lt_copier lt_copier;

/* Takes the answer to a transfer, from any thread, one at a time. It must not call the copier. */
typedef void lt_transfer_answer(void *context, int32_t id, int status);

typedef struct lt_copier_options {
    lt_backend *backend;
    lt_runner *const *runner;     /* may change while no transfer uses the pool */
    lt_tier_file files[LT_TIERS]; /* one with no slots is not used */
    bool writes;                  /* false if another rank saves the same bytes */
    int32_t host_threads;         /* for loads from host memory */
    lt_transfer_answer *answer;
    void *context;
} lt_copier_options;

int lt_copier_start(const lt_copier_options *options, lt_copier **copier, lt_error *error);

/* It does not wait. Fails with -EPROTO for a transfer that makes no sense. */
int lt_copier_submit(lt_copier *copier, const lt_transfer *transfers, int32_t count, lt_error *error);

/* Drops the queued transfers, and returns when no thread can use the pool or answer any more. False if a thread is
 * still stuck on the disk, and the files must stay open. */
bool lt_copier_stop(lt_copier *copier);
