/* See rig.h. */
#include "tests/unit/rig.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/sched/shares.h"
#include "kernels/v4_cache.h"

uint32_t rig_below(rig *r, uint64_t bound) {
    return (uint32_t)(lt_mix64(++r->random) % bound);
}

static bool is_dspark(lt_scheduler_options o) {
    return o.shares_drafts || o.max_drafts > LT_MAX_MTP_DRAFTS;
}

rig rig_open_with(lt_scheduler_options o) {
    rig r = {.info = {.slots = o.slots,
                      .step_rows = o.step_rows,
                      .prefill_chunk = o.prefill_chunk,
                      .max_drafts = o.max_drafts,
                      .pages = o.pages,
                      .page_tokens = o.page_tokens ? o.page_tokens : LT_PAGE_TOKENS,
                      .draft_block = is_dspark(o) ? LT_MAX_DRAFTS : 0,
                      .shares_drafts = o.shares_drafts,
                      .snapshots = o.snapshots},
             .depth = 1};
    r.info.max_context = LT_MIN(o.pages * r.info.page_tokens, o.snapshots ? MAX_V4_PROMPT : MAX_PROMPT);
    r.options = o;
    r.scheduler = lt_scheduler_new(&o);
    r.model = fake_model_new(&r.info);
    if (lt_scheduler_tiers(r.scheduler))
        r.tiers = fake_tiers_new(lt_scheduler_tiers(r.scheduler), &o.tiers, r.model);
    return r;
}

rig rig_open_v4(lt_scheduler_options o, int32_t more_snapshots) {
    o.page_tokens = LT_V4_PAGE_TOKENS;
    o.snapshots = 2 * o.slots + more_snapshots;
    o.snapshot_lag = LT_V4_SLACK - 1 - (is_dspark(o) ? 0 : o.max_drafts);
    return rig_open_with(o);
}

rig rig_open(int32_t slots, int32_t step_rows, int32_t chunk, int32_t pages, bool cache) {
    return rig_open_with((lt_scheduler_options){slots, step_rows, chunk, pages, cache, .hash_seed = 1});
}

static void close_all_but_tiers(rig *r) {
    for (int i = 0; i < MAX_LIVE; i++) {
        lt_sequence_free(r->live[i].sequence);
        r->live[i].sequence = NULL;
    }
    lt_scheduler_free(r->scheduler);
    fake_model_free(r->model);
}

void rig_close(rig *r) {
    close_all_but_tiers(r);
    fake_tiers_free(r->tiers);
}

void rig_restart(rig *r) {
    close_all_but_tiers(r);
    r->in_flight = 0;
    r->scheduler = lt_scheduler_new(&r->options);
    r->model = fake_model_new(&r->info);
    fake_tiers_restart(r->tiers, lt_scheduler_tiers(r->scheduler), r->model);
}

static bool run_transfer(rig *r) {
    bool fails = r->damage_odds && rig_below(r, r->damage_odds) == 0;
    return fake_tiers_run_one(r->tiers, rig_below(r, UINT32_MAX), fails);
}

void rig_sleep(rig *r) {
    for (tracked *entry = r->live; entry < r->live + MAX_LIVE; entry++) {
        entry->cancelled = true;
        if (entry->sequence)
            lt_scheduler_cancel(r->scheduler, entry->sequence);
    }
    while (r->in_flight)
        rig_collect(r);
    lt_scheduler_clear_pool(r->scheduler);
    while (lt_scheduler_describe(r->scheduler).tiers.pool_transfers)
        assert_true(fake_tiers_take(r->tiers) || run_transfer(r));
    for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++)
        for (int32_t id = 0; id < (kind == LT_PAGE_BLOCK ? r->info.pages : r->info.snapshots); id++)
            fake_model_copy(r->model, kind, id, &(fake_block){0}, true);
}

const lt_sampling rig_plain = {.top_p = 1, .repetition_penalty = 1};

tracked *rig_add(rig *r, int family, lt_task task) {
    int32_t prompt[MAX_V4_PROMPT];
    for (int32_t i = 0; i < task.prompt_tokens; i++)
        prompt[i] = (int32_t)(lt_mix64(family * MAX_PROMPT + i) % FAKE_VOCAB);
    task.prompt = task.prompt ? task.prompt : prompt;
    task.sampling = task.sampling.top_p != 0 ? task.sampling : rig_plain;
    tracked *entry = r->live;
    while (entry->sequence)
        entry++;
    *entry = (tracked){0};
    assert_int_equal(lt_sequence_new(&task, r->info.max_context, &entry->sequence, NULL), 0);
    entry->sequence->owner = entry;
    lt_scheduler_add(r->scheduler, entry->sequence);
    return entry;
}

static void check_updates(tracked *entry, lt_progress now) {
    const lt_sequence_state *sequence = entry->sequence;
    const lt_task *task = &sequence->task;
    assert_false(entry->seen.released);
    assert_in_range(now.generated, entry->seen.generated, task->max_tokens);
    assert_true(!entry->seen.outcome || (now.outcome == entry->seen.outcome && now.generated == entry->seen.generated));
    for (int32_t i = entry->seen.scored; i < now.scored; i++) {
        lt_scored want = fake_expected_score(sequence->tokens, i + 1, sequence->tokens[i + 1]);
        assert_memory_equal(&sequence->scores[i], &want, sizeof want);
    }
    for (int32_t i = entry->seen.generated; i < now.generated; i++) {
        int32_t at = task->prompt_tokens + i, top = task->sampling.top_logprobs;
        lt_sampled want = fake_expected_sample(sequence->tokens, at, task->prompt_tokens, &task->sampling);
        assert_int_equal(sequence->tokens[at], want.chosen.token);
        assert_true(sequence->logprobs[i] == want.chosen.logprob);
        assert_memory_equal(sequence->top + i * top, want.top, top * sizeof *want.top);
        bool is_stop = task->stop_token_count && want.chosen.token == task->stop_tokens[0];
        assert_int_equal(is_stop, now.outcome == LT_OUTCOME_STOP && i == now.generated - 1);
    }
    if (now.outcome == LT_OUTCOME_LENGTH)
        assert_true(now.generated == task->max_tokens && now.scored == lt_sequence_targets(sequence));
    assert_true(now.outcome != LT_OUTCOME_NOT_FINITE || entry->poisoned);
    assert_true(now.outcome != LT_OUTCOME_CANCELLED || entry->cancelled);
    assert_true(!task->score_prompt || now.cached_tokens == 0);
    entry->seen = now;
}

void rig_read_updates(rig *r) {
    for (lt_updates updates; lt_scheduler_take_updates(r->scheduler, &updates, 1);)
        check_updates(updates.sequence->owner, updates.progress);
}

/* The pool's count is that of the pages in use, and a page is shared only if it is cached, and within one scope. */
static void audit_pages(const rig *r) {
    const lt_sequence_state *holder[MAX_PAGES] = {0};
    int32_t held = 0, unfinished = 0;
    for (const tracked *entry = r->live; entry < r->live + MAX_LIVE; entry++) {
        const lt_sequence_state *sequence = entry->sequence;
        unfinished += sequence && !sequence->progress.outcome;
        for (int32_t i = 0; sequence && i < sequence->page_count; i++) {
            const lt_sequence_state *other = holder[sequence->pages[i]];
            assert_true(sequence->slot != LT_NO_SLOT);
            if (other) {
                assert_true(i < sequence->cached_pages && i < other->cached_pages);
                assert_memory_equal(&other->task.scope, &sequence->task.scope, sizeof(lt_scope));
            }
            held += !other;
            holder[sequence->pages[i]] = sequence;
        }
    }
    lt_scheduler_stats stats = lt_scheduler_describe(r->scheduler);
    assert_int_equal(stats.held_pages, held);
    assert_int_equal(stats.running + stats.waiting, unfinished);
}

/* Takes each sequence off its shares, which must leave them empty, and puts it back. */
static void audit_shares(const rig *r) {
    for (int sign = -1; sign <= 1; sign += 2) {
        for (const tracked *entry = r->live; entry < r->live + MAX_LIVE; entry++)
            if (entry->sequence && entry->sequence->slot != LT_NO_SLOT)
                lt_shares_hold(entry->sequence, sign, sign * entry->sequence->page_count);
        for (const tracked *entry = r->live; sign < 0 && entry < r->live + MAX_LIVE; entry++)
            for (int level = 0; entry->sequence && !entry->sequence->progress.outcome && level < LT_LEVELS; level++)
                if (entry->sequence->shares[level]->slots || entry->sequence->shares[level]->pages)
                    fail_msg("a share at level %d is charged for what none of its sequences holds", level);
    }
}

void rig_audit(const rig *r) {
    audit_pages(r);
    audit_shares(r);
}

const lt_plan *rig_submit(rig *r) {
    const lt_plan *plan = r->in_flight < r->depth ? lt_scheduler_plan(r->scheduler) : NULL;
    if (!plan)
        return NULL;
    for (int32_t i = 0; i < plan->setup_count; i++)
        fake_model_setup_slot(r->model, plan->setups[i].slot, &plan->setups[i].setup);
    for (int32_t i = 0; i < plan->count; i++) {
        const lt_sequence_state *sequence = plan->sequences[i];
        assert_false(sequence->paused);
        r->restores += plan->inputs[i].restore.position > 0;
        assert_true(plan->inputs[i].position + plan->inputs[i].rows <
                    sequence->task.prompt_tokens + sequence->task.max_tokens);
        if (r->poison_odds && rig_below(r, r->poison_odds) == 0) {
            ((tracked *)sequence->owner)->poisoned = true;
            fake_model_poison(r->model, plan->inputs[i].slot);
        }
    }
    fake_model_submit(r->model, plan->inputs, plan->count, plan->drafts);
    r->steps_with[plan->drafts]++;
    r->in_flight++;
    return plan;
}

/* Erratic times keep an adapting scheduler changing its number of drafts. */
void rig_collect(rig *r) {
    lt_scheduler_complete(r->scheduler, fake_model_collect(r->model), 1 + rig_below(r, 100));
    r->in_flight--;
}

bool rig_advance(rig *r) {
    bool moved = rig_submit(r) != NULL, has_taken = r->tiers && fake_tiers_take(r->tiers);
    if (!moved && r->in_flight) {
        rig_collect(r);
        moved = true;
    }
    if (r->tiers && (!moved || !r->transfer_odds || rig_below(r, r->transfer_odds) == 0))
        moved |= run_transfer(r) || has_taken;
    rig_audit(r);
    return moved;
}

void rig_run_steps(rig *r, int steps) {
    for (int i = 0; i < 2 * steps; i++)
        assert_true(rig_advance(r));
    rig_read_updates(r);
}

void rig_run_until_idle(rig *r) {
    for (int moves = 0; rig_advance(r); moves++)
        assert_true(moves < 100000);
    rig_read_updates(r);
}

lt_task rig_task_of(uint32_t uid, uint32_t tenant, lt_task task) {
    task.uid = uid;
    task.scope = (lt_scope){.uid = uid, .tenant_bytes = tenant ? sizeof tenant : 0};
    memcpy(task.scope.tenant, &tenant, sizeof tenant);
    return task;
}
