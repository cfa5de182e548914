/* The planning of steps, and what their results lead to. */
#include "daemon/sched/scheduler.h"

#include <assert.h>
#include <stdlib.h>

#include "daemon/sched/state.h"

lt_scheduler *lt_scheduler_new(const lt_scheduler_options *options) {
    lt_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return NULL;
    scheduler->options = *options;
    scheduler->options.page_tokens = options->page_tokens ? options->page_tokens : LT_PAGE_TOKENS;
    scheduler->options.snapshots = options->prefix_cache ? options->snapshots : 0;
    scheduler->draft_policy.max_drafts = options->max_drafts;
    scheduler->draft_policy.shares_drafts = options->shares_drafts;
    scheduler->pacing = (lt_pacing){options->prefill_cost, options->step_rows, options->step_seconds, 0};
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->updates);
    lt_shares_init(&scheduler->shares, options->slots, options->pages);
    scheduler->pages =
        lt_pages_new(options->pages, scheduler->options.page_tokens, scheduler->options.snapshots, options->hash_seed);
    scheduler->free_slots = calloc(options->slots, sizeof(int32_t));
    scheduler->scratch = calloc(options->slots, sizeof(lt_sequence_state *));
    bool complete = scheduler->pages && scheduler->free_slots && scheduler->scratch;
    for (int i = 0; i < LT_STEPS_IN_FLIGHT; i++) {
        lt_plan *plan = &scheduler->plans[i];
        plan->inputs = calloc(options->slots, sizeof *plan->inputs);
        plan->sequences = calloc(options->slots, sizeof(lt_sequence_state *));
        plan->setups = calloc(options->slots, sizeof *plan->setups);
        complete = complete && plan->inputs && plan->sequences && plan->setups;
    }
    if (options->prefix_cache && options->tiers.ranks)
        complete = complete && (scheduler->tiers = lt_tiers_new(scheduler));
    if (!complete) {
        lt_scheduler_free(scheduler);
        return NULL;
    }
    for (int32_t i = 0; i < options->slots; i++)
        scheduler->free_slots[i] = options->slots - 1 - i;
    return scheduler;
}

void lt_scheduler_free(lt_scheduler *scheduler) {
    if (!scheduler)
        return;
    for (int i = 0; i < LT_STEPS_IN_FLIGHT; i++) {
        free(scheduler->plans[i].inputs);
        free(scheduler->plans[i].sequences);
        free(scheduler->plans[i].setups);
    }
    lt_shares_free(&scheduler->shares);
    free(scheduler->scratch);
    free(scheduler->free_slots);
    lt_tiers_free(scheduler->tiers);
    lt_pages_free(scheduler->pages);
    free(scheduler);
}

lt_pages *lt_scheduler_cache(lt_scheduler *scheduler) {
    return scheduler->options.prefix_cache ? scheduler->pages : NULL;
}

lt_tiers *lt_scheduler_tiers(lt_scheduler *scheduler) {
    return scheduler->tiers;
}

void lt_scheduler_clear_pool(lt_scheduler *scheduler) {
    if (scheduler->tiers)
        lt_tiers_forget_pool(scheduler->tiers);
    lt_pages_clear(scheduler->pages);
}

lt_scheduler_stats lt_scheduler_describe(const lt_scheduler *scheduler) {
    lt_scheduler_stats stats = scheduler->stats;
    stats.held_pages = scheduler->options.pages - lt_pages_available(scheduler->pages);
    stats.evicted_pages = lt_pages_evictions(scheduler->pages);
    if (scheduler->tiers)
        lt_tiers_describe(scheduler->tiers, &stats.tiers);
    return stats;
}

/* ---- Updates ---- */

static void announce(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    sequence->progress.released = sequence->progress.outcome && sequence->steps == 0 && !sequence->masks_are_pending;
    if (!sequence->has_updates)
        TAILQ_INSERT_TAIL(&scheduler->updates, sequence, updates_link);
    sequence->has_updates = true;
}

bool lt_scheduler_has_updates(const lt_scheduler *scheduler) {
    return !TAILQ_EMPTY(&scheduler->updates);
}

int32_t lt_scheduler_take_updates(lt_scheduler *scheduler, lt_updates *updates, int32_t capacity) {
    int32_t count = 0;
    for (lt_sequence_state *sequence; count < capacity && (sequence = TAILQ_FIRST(&scheduler->updates));) {
        TAILQ_REMOVE(&scheduler->updates, sequence, updates_link);
        sequence->has_updates = false;
        updates[count++] = (lt_updates){sequence, sequence->progress};
    }
    return count;
}

/* ---- Coming and going ---- */

static void end(lt_scheduler *scheduler, lt_sequence_state *sequence, lt_outcome outcome) {
    lt_withdraw(scheduler, sequence);
    sequence->progress.outcome = outcome;
    announce(scheduler, sequence);
}

void lt_scheduler_add(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    assert(sequence->task.prompt_tokens + sequence->task.max_tokens <=
           (int64_t)scheduler->options.pages * scheduler->options.page_tokens);
    sequence->arrival = scheduler->arrivals++;
    sequence->advanced_step = scheduler->plans_made;
    if (sequence->task.max_tokens == 0 && lt_sequence_targets(sequence) == 0)
        sequence->progress.outcome = LT_OUTCOME_LENGTH;
    else if (!lt_shares_join(&scheduler->shares, sequence))
        sequence->progress.outcome = LT_OUTCOME_NO_MEMORY;
    if (sequence->progress.outcome)
        announce(scheduler, sequence);
    else
        lt_start_waiting(scheduler, sequence);
}

void lt_scheduler_cancel(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    if (!sequence->progress.outcome)
        end(scheduler, sequence, LT_OUTCOME_CANCELLED);
}

/* ---- Token masks ---- */

void lt_discard_sample(lt_sequence_state *sequence) {
    sequence->sample_is_discarded = sequence->awaits_masks = true;
}

void lt_scheduler_note_masks(lt_scheduler *scheduler, lt_sequence_state *sequence, lt_outcome failure) {
    sequence->masks_are_pending = sequence->awaits_masks = false;
    if (sequence->progress.outcome)
        announce(scheduler, sequence);
    else if (failure)
        end(scheduler, sequence, failure);
}

/* Caches are indexed by position, so running the last token again overwrites what the discarded step left there. The
 * slot's token, drafts and counts for penalties have moved on, and are set anew. */
static void rewind_to_last_token(lt_sequence_state *sequence) {
    if (sequence->slot != LT_NO_SLOT)
        sequence->planned = lt_sequence_length(sequence) - 1;
    sequence->sample_is_discarded = sequence->slot_has_token = false;
    sequence->drafts = 0;
    sequence->needs_setup = true;
}

/* ---- Planning ---- */

static bool is_masked(const lt_sequence_state *sequence) {
    return sequence->task.constraint && sequence->progress.generated < sequence->task.masked_tokens;
}

static void plan_setup(lt_plan *plan, const lt_sequence_state *sequence) {
    const lt_task *task = &sequence->task;
    if (!lt_sampling_has_penalties(&task->sampling) && !task->sampling.has_bias)
        return;
    plan->setups[plan->setup_count++] = (struct lt_planned_setup){
        .slot = sequence->slot,
        .setup = {sequence->tokens, task->prompt_tokens, lt_sequence_length(sequence), task->biases, task->bias_count},
    };
}

/* The most drafts that a sequence verifies in this step, and that the step makes for it. A constrained sequence gets no
 * more than the average, since the host would have to fill a token mask for every draft on offer. */
static int32_t most_drafts(const lt_scheduler *scheduler, const lt_plan *plan, const lt_sequence_state *sequence) {
    bool shares = scheduler->options.shares_drafts && plan->drafts && !is_masked(sequence);
    return shares ? scheduler->options.max_drafts : plan->drafts;
}

/* Never so many that the reply could pass its limit. */
static int32_t drafts_to_check(const lt_scheduler *scheduler, const lt_plan *plan, const lt_sequence_state *sequence) {
    int32_t made = LT_MIN(sequence->drafts, most_drafts(scheduler, plan, sequence)),
            room = lt_tokens_left(sequence) - 1;
    return made ? LT_MIN(made, room) : 0;
}

static void plan_rows(lt_scheduler *scheduler, lt_plan *plan, lt_sequence_state *sequence, int32_t rows) {
    int32_t position = sequence->planned, targets = lt_sequence_targets(sequence);
    bool samples = sequence->task.max_tokens > 0 && rows == lt_ready_rows(sequence);
    bool follows_shared = sequence->slot_is_fresh && position > 0;
    int32_t drafts = drafts_to_check(scheduler, plan, sequence);
    bool scores = position < targets && sequence->progress.scored < LT_MIN(position + rows, targets);
    if (sequence->needs_setup)
        plan_setup(plan, sequence);
    if (rows > 1)
        plan->prefill_work += lt_chunk_work(&scheduler->pacing, position, rows);
    plan->sequences[plan->count] = sequence;
    plan->inputs[plan->count++] = (lt_step_sequence){
        .slot = sequence->slot,
        .rows = rows + drafts,
        .tokens = sequence->slot_has_token ? NULL : sequence->tokens + position,
        .position = position,
        .pages = sequence->pages,
        .page_count = sequence->page_count,
        .sampling = samples ? &sequence->task.sampling : NULL,
        .is_masked = samples && is_masked(sequence),
        .targets = scores ? sequence->tokens + position + 1 : NULL,
        .target_count = scores ? LT_MIN(rows, targets - position) : 0,
        .target_top_logprobs = scores ? sequence->task.prompt_top_logprobs : 0,
        .follows_shared = follows_shared,
        .previous_token = follows_shared ? sequence->tokens[position - 1] : 0,
        .next_token = samples ? 0 : sequence->tokens[position + rows],
    };
    if (scheduler->options.snapshots)
        lt_plan_snapshots(scheduler, sequence, &plan->inputs[plan->count - 1]);
    int32_t needed_from = LT_MIN(lt_earliest_snapshot(scheduler, sequence), lt_sequence_length(sequence));
    plan->inputs[plan->count - 1].unneeded = position < targets ? 0 : LT_MAX(needed_from - position - rows, 0);
    sequence->slot_is_fresh = sequence->needs_setup = false;
    sequence->slot_has_token = samples;
    sequence->drafts = samples ? most_drafts(scheduler, plan, sequence) : 0;
    sequence->planned += rows + drafts;
    sequence->awaited += samples + drafts;
    sequence->steps++;
    sequence->has_run = true;
}

static int32_t choose_drafts(lt_scheduler *scheduler) {
    int32_t ready = 0;
    lt_sequence_state *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, queue_link) {
        ready += lt_ready_rows(sequence) > 0;
    }
    if (ready && scheduler->options.max_drafts && scheduler->options.adapts_drafts)
        return lt_draft_policy_choose(&scheduler->draft_policy, ready);
    return scheduler->options.max_drafts;
}

/* It goes first, which is where a model may leave out some of its work: see lt_step_sequence.unneeded. */
static void plan_longest_chunk(lt_scheduler *scheduler, lt_plan *plan) {
    lt_sequence_state *sequence, *longest = NULL;
    TAILQ_FOREACH(sequence, &scheduler->running, queue_link) {
        if (sequence->granted_rows > (longest ? longest->granted_rows : LT_PAGE_TOKENS))
            longest = sequence;
    }
    if (!longest)
        return;
    plan_rows(scheduler, plan, longest, longest->granted_rows);
    longest->granted_rows = 0;
}

/* Among the sequences that lt_assign_room has left running. */
static const lt_plan *plan_step(lt_scheduler *scheduler, int32_t drafts) {
    assert(scheduler->plans_made - scheduler->plans_completed < LT_STEPS_IN_FLIGHT);
    lt_plan *plan = &scheduler->plans[scheduler->plans_made % LT_STEPS_IN_FLIGHT];
    plan->count = plan->setup_count = 0;
    plan->drafts = drafts;
    plan->prefill_work = 0;

    int32_t spare_rows = scheduler->options.step_rows, prompts = 0;
    lt_sequence_state *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, queue_link) {
        sequence->granted_rows = lt_ready_rows(sequence);
        if (sequence->granted_rows == 1)
            spare_rows -= 1 + drafts_to_check(scheduler, plan, sequence);
        else if (sequence->granted_rows > 1)
            scheduler->scratch[prompts++] = sequence;
    }
    if (prompts)
        lt_divide_prefill(scheduler, prompts, spare_rows);
    plan_longest_chunk(scheduler, plan);
    /* Sequences that share drafts come last. */
    for (int last = 0; last <= scheduler->options.shares_drafts; last++) {
        TAILQ_FOREACH(sequence, &scheduler->running, queue_link) {
            if (sequence->granted_rows == 0 || (!last && scheduler->options.shares_drafts && sequence->slot_has_token))
                continue;
            plan_rows(scheduler, plan, sequence, sequence->granted_rows);
            sequence->granted_rows = 0;
        }
    }
    if (plan->count == 0)
        return NULL;
    scheduler->plans_made++;
    scheduler->stats.drafts = plan->drafts;
    return plan;
}

bool lt_scheduler_is_saturated(const lt_scheduler *scheduler) {
    double work = 0;
    for (uint64_t step = scheduler->plans_completed; step < scheduler->plans_made; step++)
        work += scheduler->plans[step % LT_STEPS_IN_FLIGHT].prefill_work;
    return lt_is_long_work(&scheduler->pacing, work);
}

void lt_scheduler_note_other_ranks(lt_scheduler *scheduler, bool are_busy) {
    scheduler->other_ranks_are_busy = are_busy;
}

const lt_plan *lt_scheduler_plan(lt_scheduler *scheduler) {
    lt_assign_room(scheduler);
    return plan_step(scheduler, choose_drafts(scheduler));
}

const lt_plan *lt_scheduler_plan_with(lt_scheduler *scheduler, int32_t drafts) {
    lt_assign_room(scheduler);
    return plan_step(scheduler, drafts);
}

/* ---- Results ---- */

static void settle_drafts(lt_scheduler *scheduler, lt_sequence_state *sequence, const lt_step_sequence *input,
                          const lt_step_result *result) {
    if (sequence->slot != LT_NO_SLOT)
        sequence->planned -= lt_checked_drafts(input) - *result->accepted;
    scheduler->stats.drafted_tokens += lt_verified_drafts(input, result);
    scheduler->stats.accepted_tokens += *result->accepted;
}

/* Whether the step's time tells what decoding with its number of drafts costs. A few sequences may check fewer. */
static bool is_steady_decoding(const lt_plan *plan) {
    int32_t checked = 0;
    for (int32_t i = 0; i < plan->count; i++) {
        if (plan->inputs[i].tokens)
            return false;
        checked += LT_MIN(lt_checked_drafts(&plan->inputs[i]), plan->drafts);
    }
    return 8 * checked >= 7 * plan->count * plan->drafts;
}

static void complete_sequence(lt_scheduler *scheduler, lt_sequence_state *sequence, const lt_step_sequence *input,
                              const lt_step_result *result) {
    sequence->steps--;
    sequence->awaited -= input->sampling ? 1 + lt_checked_drafts(input) : 0;
    /* The step was planned before the sequence was known to have ended. */
    if (sequence->progress.outcome) {
        announce(scheduler, sequence);
        return;
    }
    if (!input->sampling && input->target_count == 0)
        return;

    sequence->advanced_step = scheduler->plans_completed;
    if (sequence->sample_is_discarded) {
        rewind_to_last_token(sequence);
        return;
    }
    if (input->sampling)
        settle_drafts(scheduler, sequence, input, result);
    lt_outcome outcome = lt_sequence_record(sequence, input, result);
    /* A NaN in a page would have reached these logits, so only now are the pages known to be fit for others. */
    if (scheduler->options.prefix_cache && outcome != LT_OUTCOME_NOT_FINITE && sequence->slot != LT_NO_SLOT)
        lt_publish_pages(scheduler, sequence,
                         input->sampling ? lt_sequence_length(sequence) - 1 : input->position + input->target_count);
    if (outcome)
        end(scheduler, sequence, outcome);
    else
        announce(scheduler, sequence);
}

void lt_scheduler_complete(lt_scheduler *scheduler, const lt_step_result *results, double seconds) {
    assert(scheduler->plans_completed < scheduler->plans_made);
    const lt_plan *plan = &scheduler->plans[scheduler->plans_completed++ % LT_STEPS_IN_FLIGHT];
    for (int32_t i = 0; i < plan->count; i++)
        complete_sequence(scheduler, plan->sequences[i], &plan->inputs[i], &results[i]);
    lt_draft_policy_note_results(&scheduler->draft_policy, plan->inputs, results, plan->count);
    lt_pacing_note_step(&scheduler->pacing, plan->prefill_work, seconds);
    if (is_steady_decoding(plan))
        lt_draft_policy_note_time(&scheduler->draft_policy, plan->count, plan->drafts, seconds);
}
