/* Decides which sequences run in each step and which pages and slots they hold. It does no I/O, reads no clock and is
 * not thread-safe.
 *
 * Slots, pages and the rows for prompts are divided by priority, then by uid, then by tenant; see shares.h. Every
 * running sequence decodes in every step. One that gives up its slot and pages is recomputed later. */
#pragma once

#include "daemon/sched/sequence.h"
#include "daemon/sched/tiers/tiers.h"

typedef struct lt_scheduler lt_scheduler;

/* A sequence that has had no result for so many steps may be given a turn, of at least so many tokens. As many steps
 * pass between two turns. */
enum { LT_PATIENCE_STEPS = 512, LT_TURN_TOKENS = 64 };

typedef struct lt_scheduler_options {
    int32_t slots, step_rows, prefill_chunk, pages; /* as in lt_runner_info */
    bool prefix_cache;
    uint64_t hash_seed;
    int32_t max_drafts;              /* as in lt_runner_info */
    bool adapts_drafts;              /* or else every step makes max_drafts */
    lt_prefill_cost prefill_cost;    /* as in lt_runner_info */
    int32_t page_tokens;             /* as in lt_runner_info; 0 for LT_PAGE_TOKENS */
    int32_t snapshots, snapshot_lag; /* as in lt_runner_info; a model that has them needs them for a prefix cache */
    bool shares_drafts;              /* as in lt_runner_info */
    double step_seconds;             /* as in lt_pacing */
    lt_tier_options tiers;
} lt_scheduler_options;

/* NULL when memory runs out. Sequences always belong to the caller. */
lt_scheduler *lt_scheduler_new(const lt_scheduler_options *options);
void lt_scheduler_free(lt_scheduler *scheduler);

/* For saving and restoring the prefix cache; NULL if that is off. */
lt_pages *lt_scheduler_cache(lt_scheduler *scheduler);

/* NULL if it has none. */
lt_tiers *lt_scheduler_tiers(lt_scheduler *scheduler);

/* Empties the pool, whose memory is about to be freed. No sequence may be running. */
void lt_scheduler_clear_pool(lt_scheduler *scheduler);

/* How many of a new sequence's tokens the prefix cache, with its tiers, would supply now. */
int32_t lt_scheduler_cached_tokens(const lt_scheduler *scheduler, lt_sequence_state *sequence);

/* The sequence must have been made for a context that the pool can hold, and must live until updates of its release. */
void lt_scheduler_add(lt_scheduler *scheduler, lt_sequence_state *sequence);

/* Frees its pages and slot at once. Harmless if the sequence has ended. */
void lt_scheduler_cancel(lt_scheduler *scheduler, lt_sequence_state *sequence);

/* A paused sequence joins no further step, and keeps its pages and slot only until another needs them. */
void lt_scheduler_pause(lt_scheduler *scheduler, lt_sequence_state *sequence, bool paused);

/* For a sequence whose token masks are not ready for its one step in flight. The step's sample is ignored, and once the
 * masks are there, the sequence's last token runs again. */
void lt_discard_sample(lt_sequence_state *sequence);

/* The sequence's pending masks are filled, or with a `failure`, cannot be. It is not released before this call. */
void lt_scheduler_note_masks(lt_scheduler *scheduler, lt_sequence_state *sequence, lt_outcome failure);

typedef struct lt_plan {
    lt_step_sequence *inputs;
    lt_sequence_state **sequences;
    int32_t count;
    int32_t drafts;      /* as in lt_runner_submit */
    double prefill_work; /* of its prompts, as lt_chunk_work counts it */
    /* Slots to set up before the step is submitted. */
    struct lt_planned_setup {
        int32_t slot;
        lt_slot_setup setup;
    } * setups;
    int32_t setup_count;
} lt_plan;

/* How many token masks the step needs. `plan` may be NULL. */
static inline int32_t lt_plan_masks(const lt_plan *plan) {
    int32_t masks = 0;
    for (int32_t i = 0; plan && i < plan->count; i++)
        masks += lt_masks_of(&plan->inputs[i]);
    return masks;
}

/* Whether the steps in flight will take long. The next one is then better planned after them, when it can include
 * whoever arrives meanwhile. */
bool lt_scheduler_is_saturated(const lt_scheduler *scheduler);

/* Under data-parallel attention, whether other ranks have sequences, which wait for this rank's steps too. */
void lt_scheduler_note_other_ranks(lt_scheduler *scheduler, bool are_busy);

/* The next step, or NULL if nothing can run before something else happens. Fewer than LT_STEPS_IN_FLIGHT must be in
 * flight. Submit it before the next plan or completion; the other calls leave it and all it points to intact. */
const lt_plan *lt_scheduler_plan(lt_scheduler *scheduler);
/* The same, but the caller says the step's `drafts`: 0 to max_drafts. */
const lt_plan *lt_scheduler_plan_with(lt_scheduler *scheduler, int32_t drafts);

/* Takes in the results of the oldest step in flight, and how long it had the device. */
void lt_scheduler_complete(lt_scheduler *scheduler, const lt_step_result *results, double seconds);

typedef struct lt_updates {
    lt_sequence_state *sequence;
    lt_progress progress;
} lt_updates;

/* Updates is of a sequence whose progress has changed since it was last taken. Returns how many were written. */
int32_t lt_scheduler_take_updates(lt_scheduler *scheduler, lt_updates *updates, int32_t capacity);
bool lt_scheduler_has_updates(const lt_scheduler *scheduler);

typedef struct lt_scheduler_stats {
    int32_t running, waiting, held_pages;
    uint64_t preemptions, evicted_pages;
    int32_t drafts;                           /* of the latest step */
    uint64_t drafted_tokens, accepted_tokens; /* drafts verified so far, and accepted */
    lt_tiers_stats tiers;
} lt_scheduler_stats;

lt_scheduler_stats lt_scheduler_describe(const lt_scheduler *scheduler);
