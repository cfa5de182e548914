/* What the engine's files have in common. */
#pragma once

#include <pthread.h>

#include "daemon/engine/engine.h"
#include "daemon/ranks/ranks.h"

/* The transfers of one pool that have been taken from its scheduler, and not yet started. */
typedef struct lt_transfer_batch {
    int32_t count;
    lt_transfer transfers[LT_MAX_TRANSFERS];
} lt_transfer_batch;

struct lt_engine {
    const lt_config *config;
    lt_fd_store *store;
    void (*wake)(void *context);
    void *context;
    pthread_t thread;
    lt_served served;
    lt_ranks *ranks;        /* NULL for a single process */
    double step_start;      /* when the device began the oldest step in flight */
    double step_seconds[2]; /* of the latest two steps */
    lt_joint_step steps[LT_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
    lt_transfer_batch *transfers; /* [served.pools]; NULL without tiers */

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    lt_dp_router *pools; /* NULL while loading */
    struct lt_mask_pool *masks;
    float load_progress;
    bool stopping, finished;
    bool is_abandoned; /* nobody waits for the thread any more, and `wake` is gone */
    int64_t hang_ms;   /* when the call that the thread is in counts as hung; 0 outside the device */
    bool keeps_cache;  /* with `stopping`: the stop is orderly */
    lt_sleep_state state;
    bool wants_sleep, has_wake_failure;
    lt_error wake_failure;
    int failure;
    lt_error error;
};

/* transfers.c. All but lt_engine_note_answer are for the engine thread. */

/* Enters what earlier processes left in the tiers, before `pools` becomes the engine's. */
int lt_engine_open_tiers(lt_engine *engine, lt_dp_router *pools, lt_error *error);

/* Under the lock. The second returns whether anything has changed, and must be followed by the third. */
void lt_engine_set_tier_time(lt_engine *engine);
bool lt_engine_take_transfers(lt_engine *engine);
/* Without the lock. */
int lt_engine_start_transfers(lt_engine *engine, lt_error *error);

/* With no step in flight: runs transfers until `left` gives 0, for at most so long, and not while they stall. */
typedef int64_t lt_transfers_left(const lt_tiers_stats *stats);
int lt_engine_drain_transfers(lt_engine *engine, lt_transfers_left *left, double seconds, lt_error *error);

void lt_engine_note_answer(void *engine, int32_t rank, int32_t id, int status);

/* sleep.c */

/* Under the lock: whether the engine is to sleep or to wake. */
static inline bool lt_engine_state_is_due(const lt_engine *engine) {
    return !engine->stopping && engine->wants_sleep != (engine->state == LT_ASLEEP);
}

/* Does that, if it is due. No step may be in flight. */
int lt_engine_change_state(lt_engine *engine, lt_error *error);
