/* The worker ranks (all but rank 0), as rank 0 sees them. A failure of any rank is final for all. With a single process
 * there is no lt_ranks, and every call accepts NULL and does nothing. */
#pragma once

#include "daemon/engine/load.h"
#include "daemon/fd_store.h"
#include "daemon/sched/dp_router.h"

typedef struct lt_ranks lt_ranks;

/* Called from the listener thread, until lt_ranks_join. */
typedef struct lt_ranks_hooks {
    lt_load_progress *progress; /* of all ranks together */
    void (*failed)(void *context, int status, const lt_error *error);
    void (*answered)(void *context, int32_t rank, int32_t id, int status); /* a transfer */
    void *context;
} lt_ranks_hooks;

/* ---- For the main thread ---- */

/* Starts the processes of this host's ranks, and listens for other hosts until all have joined. */
int lt_ranks_start(const lt_config *config, lt_fd_store *store, lt_ranks_hooks hooks, lt_ranks **ranks,
                   lt_error *error);

/* Tells the ranks to shut down cleanly, and to keep their pools under `shutdown_id` unless that is 0. No step may be in
 * flight.
 */
void lt_ranks_stop(lt_ranks *ranks, int32_t shutdown_id);

/* Makes whatever waits for another rank fail, on every rank. It does not wait itself. */
void lt_ranks_abort(lt_ranks *ranks);

/* After a stop or an abort: waits a few seconds for the processes, and kills the rest. False if the listener thread is
 * stuck, and `ranks` must not be freed. */
bool lt_ranks_join(lt_ranks *ranks);
void lt_ranks_free(lt_ranks *ranks);

/* ---- For the engine thread. None of its waits has a time limit. ---- */

/* As `rendezvous` in lt_loading: waits for every rank's device, sends them the layout and opens the group. */
int lt_ranks_rendezvous(lt_ranks *ranks, lt_served *served, const lt_runner_options *options, lt_error *error);

/* Takes rank 0's own progress, and gives that of all. */
lt_rank_progress lt_ranks_progress(lt_ranks *ranks, lt_rank_progress own);

/* Waits until all have loaded, and adds their memory to `memory`, whose shutdown_id is cleared unless all have the
 * same. */
int lt_ranks_await_ready(lt_ranks *ranks, lt_rank_memory *memory, int32_t slots, lt_error *error);

/* Each comes before rank 0's own call to its runner. Under data-parallel attention the first also fills in every rank's
 * shape, and sends those along. */
int lt_ranks_submit(lt_ranks *ranks, const lt_joint_step *step, const lt_runner_info *info, lt_step_shape *shapes,
                    lt_error *error);
int lt_ranks_send_masks(lt_ranks *ranks, int32_t rank, const uint32_t *masks, size_t bytes, lt_error *error);
int lt_ranks_collect(lt_ranks *ranks, lt_error *error);

/* Once all are ready: what the rank's tiers held, which lasts as long as `ranks`. */
lt_kept_blocks lt_ranks_kept_blocks(lt_ranks *ranks, int32_t rank);

/* To the pool's own rank with --dp-attention, and otherwise to all. */
int lt_ranks_send_transfers(lt_ranks *ranks, int32_t pool, const lt_transfer *transfers, int32_t count,
                            lt_error *error);

/* Sends all an empty message. */
int lt_ranks_command(lt_ranks *ranks, lt_rank_message_kind kind, lt_error *error);

/* Fills in the results of the other ranks' pools, which last until the next lt_ranks_collect. */
int lt_ranks_await_results(lt_ranks *ranks, lt_joint_step *step, lt_error *error);

/* Aborts all ranks after a failure of rank 0. Returns the failure of the rank that caused it, or else `status`. */
int lt_ranks_root_cause(lt_ranks *ranks, int status, lt_error *error);
