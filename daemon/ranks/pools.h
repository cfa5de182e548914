/* The schedulers: one, or with --dp-attention one for each rank's pool. A sequence stays with the one that it is given
 * to. The calls are those of scheduler.h; they do no I/O and are not thread-safe. */
#pragma once

#include "daemon/sched/scheduler.h"

typedef struct lt_pools lt_pools;

/* One step of all ranks. A pool with nothing to run has no plan. */
typedef struct lt_joint_step {
    const lt_plan *plans[LT_MAX_RANKS];
    const lt_step_result *results[LT_MAX_RANKS];
    bool is_masked; /* some plan has a masked sequence */
} lt_joint_step;

/* NULL when memory runs out. The options hold for each pool. */
lt_pools *lt_pools_new(const lt_scheduler_options *options, int32_t count);
void lt_pools_free(lt_pools *pools);

/* Fills `caches` [count], and returns how many there are: none if the prefix cache is off. */
int32_t lt_pools_caches(lt_pools *pools, lt_pages **caches);

/* To the pool that has most of its prompt cached, unless that one is crowded, and otherwise to the least loaded. */
void lt_pools_add(lt_pools *pools, lt_sequence_state *sequence);
lt_scheduler *lt_pools_scheduler_of(lt_pools *pools, const lt_sequence_state *sequence);

/* False if no pool can run anything. All plans make the same number of drafts. */
bool lt_pools_plan(lt_pools *pools, lt_joint_step *step);
void lt_pools_complete(lt_pools *pools, const lt_joint_step *step, double seconds);

int32_t lt_pools_take_news(lt_pools *pools, lt_news *news, int32_t capacity);
bool lt_pools_have_news(const lt_pools *pools);

/* Of all pools together. */
lt_scheduler_stats lt_pools_describe(const lt_pools *pools);
