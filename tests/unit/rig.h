/* The scheduler with a fake model, in the engine's loop. Every result is checked against a plain run, and after every
 * move the pages and the shares' accounts are audited. */
#pragma once

#include "daemon/sched/scheduler.h"
#include "tests/unit/fake_tiers.h"

enum { MAX_LIVE = 64, MAX_PAGES = 256, MAX_PROMPT = 512, MAX_V4_PROMPT = 4096 };

typedef struct tracked {
    lt_sequence_state *sequence;
    lt_progress seen;
    bool poisoned, cancelled;
} tracked;

typedef struct rig {
    lt_runner_info info;
    lt_scheduler_options options;
    lt_scheduler *scheduler;
    fake_model *model;
    fake_tiers *tiers; /* NULL without any */
    int depth, in_flight;
    int steps_with[1 + LT_MAX_DRAFTS];
    int restores;
    tracked live[MAX_LIVE];
    uint64_t random, poison_odds, damage_odds;
    uint64_t transfer_odds; /* with any, a move runs a transfer only one time in so many, if it can run a step */
} rig;

extern const lt_sampling rig_plain;

rig rig_open_with(lt_scheduler_options options);
/* With V4's pages, and so many snapshots more than the fewest allowed. */
rig rig_open_v4(lt_scheduler_options options, int32_t more_snapshots);
rig rig_open(int32_t slots, int32_t step_rows, int32_t chunk, int32_t pages, bool cache);
void rig_close(rig *r);

/* As after a crash: only the tiers' content stays. */
void rig_restart(rig *r);

/* Cancels all, frees the pool as for a sleep, and gives the scheduler an empty one. */
void rig_sleep(rig *r);

uint32_t rig_below(rig *r, uint64_t bound);

/* Prompts of one family are prefixes of each other. */
tracked *rig_add(rig *r, int family, lt_task task);
void rig_read_updates(rig *r);

/* NULL if no step can be submitted now. */
const lt_plan *rig_submit(rig *r);
void rig_collect(rig *r);
void rig_audit(const rig *r);

/* One move of the engine's loop. False if it would sleep. */
bool rig_advance(rig *r);
void rig_run_steps(rig *r, int steps);
void rig_run_until_idle(rig *r);

/* A task's uid and scope. Tenant 0 is the unnamed one. */
lt_task rig_task_of(uint32_t uid, uint32_t tenant, lt_task task);
