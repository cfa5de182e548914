/* What the scheduler's files have in common. A sequence runs if it has a slot; otherwise it waits until it has ended.
 */
#pragma once

#include "daemon/sched/drafts.h"
#include "daemon/sched/pacing.h"
#include "daemon/sched/scheduler.h"
#include "daemon/sched/shares.h"

struct lt_scheduler {
    lt_scheduler_options options;
    lt_pages *pages;
    lt_tiers *tiers; /* NULL if there are none */
    lt_shares shares;
    int32_t *free_slots;              /* a stack of options.slots - stats.running */
    struct lt_sequence_queue running; /* by arrival */
    struct lt_sequence_queue updates;
    lt_sequence_state **scratch; /* [slots] */
    lt_plan plans[LT_STEPS_IN_FLIGHT];
    uint64_t plans_made, plans_completed, arrivals;
    uint64_t rounds;    /* of admission */
    uint64_t vacancies; /* times that a sequence has stopped running or been paused */

    lt_sequence_state *favoured; /* has the turn; may be NULL */
    int32_t turn_tokens;         /* how long its reply is when the turn ends */
    uint64_t turn_ended_step;

    lt_pacing pacing;
    bool other_ranks_are_busy;

    lt_draft_policy draft_policy;
    lt_scheduler_stats stats;
};

/* If every draft in flight is accepted. */
static inline int32_t lt_tokens_left(const lt_sequence_state *sequence) {
    return sequence->task.max_tokens - sequence->progress.generated - sequence->awaited;
}

/* The positions that could run now, drafts aside. A token that is still being drawn counts, since the runner can
 * continue from it. */
static inline int32_t lt_ready_rows(const lt_sequence_state *sequence) {
    if (sequence->paused || sequence->sample_is_discarded || sequence->awaits_masks)
        return 0;
    if (sequence->tiers.loads || sequence->tiers.busy_pages)
        return 0;
    if (sequence->task.max_tokens == 0)
        return lt_sequence_targets(sequence) - sequence->planned;
    if (lt_tokens_left(sequence) == 0)
        return 0;
    return lt_sequence_length(sequence) + sequence->awaited - sequence->planned;
}

/* Of a lookup in the prefix cache, in tokens. */
typedef struct lt_hit {
    int32_t matched;
    int32_t usable; /* up to the last of those pages after which a sequence can start */
} lt_hit;

/* admission.c */

void lt_start_waiting(lt_scheduler *scheduler, lt_sequence_state *sequence);

/* Takes a sequence out for good, whether it waits or runs. */
void lt_withdraw(lt_scheduler *scheduler, lt_sequence_state *sequence);

/* Settles who runs in the next step, and gives each of them its pages. */
void lt_assign_room(lt_scheduler *scheduler);

/* prefix.c */

/* Gives a sequence without pages those that the prefix cache has for it, and sets `planned` to their end. */
void lt_take_cached_prefix(lt_scheduler *scheduler, lt_sequence_state *sequence);

/* The most tokens that a hit may supply. */
int32_t lt_longest_hit(const lt_scheduler *scheduler, const lt_sequence_state *sequence);

/* Before its first step in a slot: its pages up to `tokens` have been loaded, and with snapshots that one too. */
void lt_extend_hit(lt_scheduler *scheduler, lt_sequence_state *sequence, int32_t tokens, int32_t snapshot);

/* Lets go of all its pages. */
void lt_drop_pages(lt_scheduler *scheduler, lt_sequence_state *sequence);

/* Enters the full pages among so many of its tokens in the prefix cache. */
void lt_publish_pages(lt_scheduler *scheduler, lt_sequence_state *sequence, int32_t sound_tokens);

/* `rows`, or fewer if they would run too far past a position at which a snapshot is due. */
int32_t lt_cut_for_snapshot(const lt_scheduler *scheduler, const lt_sequence_state *sequence, int32_t rows);

static inline int32_t lt_wanted_rows(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    int32_t ready = lt_ready_rows(sequence);
    return lt_cut_for_snapshot(scheduler, sequence, LT_MIN(ready, scheduler->options.prefill_chunk));
}

/* Sets `restore` and `save` of the sequence's part in a step, before the sequence itself takes note of that. */
void lt_plan_snapshots(lt_scheduler *scheduler, lt_sequence_state *sequence, lt_step_sequence *input);

/* tiers/tiers.c. The four notes accept NULL. */

lt_tiers *lt_tiers_new(lt_scheduler *scheduler);
void lt_tiers_free(lt_tiers *tiers);

/* What the tiers add to a hit of `start` tokens in the pool. */
lt_hit lt_tiers_look_up(const lt_tiers *tiers, lt_sequence_state *sequence, int32_t start);

/* The sequence has its cached prefix and the pages for the rest, which the tiers fill as far as they can. */
void lt_tiers_note_admitted(lt_tiers *tiers, lt_sequence_state *sequence);
/* Its pages from `first` on have just been taken from the pool, or have just entered the prefix cache. */
void lt_tiers_note_taken(lt_tiers *tiers, lt_sequence_state *sequence, int32_t first);
void lt_tiers_note_published(lt_tiers *tiers, lt_sequence_state *sequence, int32_t first);
/* It is about to drop its pages. */
void lt_tiers_note_stopped(lt_tiers *tiers, lt_sequence_state *sequence);
/* No later step saves the sequence's slot at a position before this one. */
int32_t lt_earliest_snapshot(const lt_scheduler *scheduler, const lt_sequence_state *sequence);

/* prefill.c */

/* Sets `granted_rows` of the `count` sequences in `scratch`, which have prompts to run and are in order of arrival. */
void lt_divide_prefill(lt_scheduler *scheduler, int32_t count, int32_t spare_rows);
