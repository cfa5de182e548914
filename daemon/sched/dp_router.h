/* The schedulers: one, or with --dp-attention one for each rank's pool. A sequence stays with the one that it is given
 * to. The calls are those of scheduler.h; they do no I/O and are not thread-safe. */
#pragma once

#include "daemon/sched/scheduler.h"

typedef struct lt_dp_router lt_dp_router;

/* One step of all ranks. A pool with nothing to run has no plan. */
typedef struct lt_joint_step {
    const lt_plan *plans[LT_MAX_RANKS];
    const lt_step_result *results[LT_MAX_RANKS];
    bool is_masked; /* some plan has a masked sequence */
} lt_joint_step;

/* NULL when memory runs out. The options hold for each pool. */
lt_dp_router *lt_dp_router_new(const lt_scheduler_options *options, int32_t count);
void lt_dp_router_free(lt_dp_router *pools);

/* Fills `caches` [count], and returns how many there are: none if the prefix cache is off. */
int32_t lt_dp_router_caches(lt_dp_router *pools, lt_pages **caches);

lt_scheduler *lt_dp_router_scheduler(lt_dp_router *pools, int32_t rank);

/* To the pool that has most of its prompt cached, unless that one is crowded, and otherwise to the least loaded. */
void lt_dp_router_add(lt_dp_router *pools, lt_sequence_state *sequence);
lt_scheduler *lt_dp_router_scheduler_of(lt_dp_router *pools, const lt_sequence_state *sequence);

/* False if no pool can run anything. All plans make the same number of drafts. */
bool lt_dp_router_plan(lt_dp_router *pools, lt_joint_step *step);
void lt_dp_router_complete(lt_dp_router *pools, const lt_joint_step *step, double seconds);

int32_t lt_dp_router_take_updates(lt_dp_router *pools, lt_updates *updates, int32_t capacity);
bool lt_dp_router_have_updates(const lt_dp_router *pools);

/* Of all pools together. */
lt_scheduler_stats lt_dp_router_describe(const lt_dp_router *pools);
