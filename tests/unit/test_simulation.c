/* Seeded random traffic from several users, over a million events in all. The rig checks every token and page. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "tests/unit/rig.h"

enum { SEEDS = 50, EVENTS = 10000, USERS = 3, TENANTS = 2 };

/* Goes on from another request's prompt and reply, or leaves them at some point. */
static void follow_another(rig *r, lt_task *task, int32_t *prompt) {
    const lt_sequence_state *other = r->live[rig_below(r, 24)].sequence;
    if (!other)
        return;
    int32_t common = lt_sequence_length(other);
    common = rig_below(r, 2) ? common : (int32_t)rig_below(r, common);
    int32_t length = common + 1 + (int32_t)rig_below(r, 150);
    task->prompt_tokens = LT_MIN(length, r->info.max_context - 1);
    for (int32_t i = 0; i < task->prompt_tokens; i++)
        prompt[i] = i < common ? other->tokens[i] : (int32_t)rig_below(r, FAKE_VOCAB);
    task->prompt = prompt;
    task->scope = other->task.scope;
}

static void add_random(rig *r) {
    static const int32_t stop = 7;
    lt_task task = {
        .prompt_tokens = 1 + (int32_t)rig_below(r, r->info.max_context - 1),
        .max_tokens = rig_below(r, 6) ? (int32_t)rig_below(r, 200) : 0,
        .sampling = {.seed = rig_below(r, 2), .top_p = 1, .repetition_penalty = 1},
        .stop_tokens = &stop,
        .stop_token_count = rig_below(r, 3) == 0,
        .score_prompt = rig_below(r, 5) == 0,
        .background = rig_below(r, 3) == 0,
    };
    task.prompt_tokens = 1 + (task.prompt_tokens - 1) / (1 + (int32_t)rig_below(r, 4));
    task.sampling.presence_penalty = (float)rig_below(r, 2);
    task.sampling.top_logprobs = (int32_t)rig_below(r, 3);
    uint32_t uid = rig_below(r, USERS);
    task = rig_task_of(uid, rig_below(r, TENANTS), task);
    if (uid > 0) { /* these are in a group whose number is also a uid */
        task.scope.uid = 0;
        task.scope.is_group = true;
    }
    int32_t prompt[MAX_V4_PROMPT];
    if (rig_below(r, 2))
        follow_another(r, &task, prompt);
    rig_add(r, (int)rig_below(r, 2), task);
}

static void forget(tracked *entry) {
    lt_sequence_free(entry->sequence);
    entry->sequence = NULL;
}

/* As the engine does: submits a step, completes the one before, and finds some of the step's masks late. */
static void submit_with_late_masks(rig *r) {
    const lt_plan *plan = rig_submit(r);
    if (plan && r->in_flight > 1)
        rig_collect(r);
    for (int32_t i = 0; plan && i < plan->count; i++) {
        lt_sequence_state *sequence = plan->sequences[i];
        if (plan->inputs[i].sampling && sequence->progress.generated > 0 && !sequence->progress.outcome &&
            rig_below(r, 4) == 0) {
            sequence->masks_are_pending = true;
            lt_discard_sample(sequence);
        }
    }
}

static void fill_late_masks(rig *r) {
    for (int i = 0; i < MAX_LIVE; i++)
        if (r->live[i].sequence && r->live[i].sequence->masks_are_pending)
            lt_scheduler_note_masks(r->scheduler, r->live[i].sequence, LT_OUTCOME_NONE);
}

static void random_event(rig *r) {
    tracked *entry = &r->live[rig_below(r, 24)];
    uint32_t kind = rig_below(r, 100);
    if (kind < 3) {
        submit_with_late_masks(r);
    } else if (kind < 15) {
        fill_late_masks(r);
    } else if (kind < 75) {
        rig_advance(r);
    } else if (kind < 85) {
        rig_read_updates(r);
    } else if (!entry->sequence) {
        add_random(r);
    } else if (entry->seen.released) {
        forget(entry);
    } else if (kind == 99) {
        entry->cancelled = true;
        lt_scheduler_cancel(r->scheduler, entry->sequence);
    } else {
        lt_scheduler_pause(r->scheduler, entry->sequence, kind > 95);
    }
}

static void drain_and_close(rig *r) {
    fill_late_masks(r);
    for (int i = 0; i < MAX_LIVE; i++)
        if (r->live[i].sequence)
            lt_scheduler_pause(r->scheduler, r->live[i].sequence, false);
    rig_run_until_idle(r);
    for (int i = 0; i < MAX_LIVE; i++)
        assert_true(!r->live[i].sequence || r->live[i].seen.released);
    lt_scheduler_stats stats = lt_scheduler_describe(r->scheduler);
    assert_int_equal(stats.held_pages, 0);
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        assert_int_equal(stats.tiers.tier[tier].unwritten_blocks, 0);
    rig_close(r);
}

typedef struct totals {
    uint64_t preemptions, drafted_tokens, accepted_tokens;
    int steps_with[1 + LT_MAX_DRAFTS], restores;
    uint64_t hit_pages[LT_TIERS];
} totals;

/* Host memory, the disk or both, from far smaller than the pool to far larger. */
static lt_tier_options random_tiers(rig *dice) {
    lt_tier_options tiers = {.ranks = 1 + (int32_t)rig_below(dice, 2)};
    uint32_t off = rig_below(dice, LT_TIERS + 2);
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        for (lt_block_kind kind = 0; tier != off && kind < LT_BLOCK_KINDS; kind++)
            tiers.slots[tier][kind] = 2 << rig_below(dice, 8);
    return tiers;
}

static void run_events(rig *r, totals *total) {
    for (int event = 1; event <= EVENTS; event++) {
        random_event(r);
        if (!r->tiers || event % (EVENTS / 4) != EVENTS / 8)
            continue;
        if (event < EVENTS / 2) {
            rig_sleep(r);
            continue;
        }
        for (lt_tier tier = 0; tier < LT_TIERS; tier++)
            total->hit_pages[tier] += lt_scheduler_describe(r->scheduler).tiers.tier[tier].hit_pages;
        rig_restart(r);
    }
}

static totals simulate(bool drafting, bool snapshots, bool tiers) {
    totals total = {0};
    for (uint64_t seed = 0; seed < (snapshots || tiers ? SEEDS / 2 : SEEDS); seed++) {
        rig dice = {.random = seed << 32};
        int32_t slots = 1 + (int32_t)rig_below(&dice, 12), chunk = 1 + (int32_t)rig_below(&dice, 150);
        int32_t step_rows = slots + (int32_t)rig_below(&dice, 200);
        int32_t pages = 1 + (int32_t)rig_below(&dice, seed % 2 ? 8 : 40);
        int32_t drafts = drafting ? 1 + (int32_t)(seed % LT_MAX_DRAFTS) : 0;
        lt_scheduler_options options = {slots,
                                        step_rows + slots * drafts,
                                        chunk,
                                        pages,
                                        seed % 5 != 0,
                                        1,
                                        drafts,
                                        .adapts_drafts = seed % 7 < 4,
                                        .shares_drafts = drafting && seed % 7 < 2,
                                        .prefill_cost.paged.parity = (int32_t)rig_below(&dice, 300)};
        if (tiers)
            options.tiers = random_tiers(&dice);
        rig r = snapshots ? rig_open_v4(options, seed % 3 ? 0 : 20) : rig_open_with(options);
        r.info.max_context = LT_MIN(r.info.max_context, seed % 8 ? MAX_PROMPT : 3 * MAX_PROMPT);
        r.random = dice.random;
        r.depth = seed % 4 == 0 ? 1 : 2;
        r.poison_odds = 500;
        r.damage_odds = 100;
        r.transfer_odds = seed % 3 * 4;
        run_events(&r, &total);

        lt_scheduler_stats stats = lt_scheduler_describe(r.scheduler);
        total.preemptions += stats.preemptions;
        total.drafted_tokens += stats.drafted_tokens;
        total.accepted_tokens += stats.accepted_tokens;
        for (int i = 0; i <= LT_MAX_DRAFTS; i++)
            total.steps_with[i] += r.steps_with[i];
        total.restores += r.restores;
        drain_and_close(&r);
    }
    return total;
}

static void random_traffic_matches_plain_runs_and_leaks_nothing(void **state) {
    (void)state;
    totals total = simulate(false, false, false);
    assert_true(total.preemptions > 1000 && total.drafted_tokens == 0);
}

static void so_does_random_traffic_with_drafts(void **state) {
    (void)state;
    totals total = simulate(true, false, false);
    assert_true(total.preemptions > 1000);
    assert_in_range(100 * total.accepted_tokens / total.drafted_tokens, 55, 75);
    for (int i = 0; i <= LT_MAX_DRAFTS; i++)
        assert_true(total.steps_with[i] > 1000);
}

static void and_with_snapshots(void **state) {
    (void)state;
    for (int drafting = 0; drafting < 2; drafting++) {
        totals total = simulate(drafting, true, false);
        assert_true(total.preemptions > 500 && total.restores > 500);
    }
}

/* Transfers end in any order, some fail, and the daemon sleeps and crashes. */
static void and_with_tiers(void **state) {
    (void)state;
    for (int variant = 0; variant < 4; variant++) {
        totals total = simulate(variant % 2, variant / 2, true);
        assert_true(total.hit_pages[LT_HOST_TIER] > 100 && total.hit_pages[LT_DISK_TIER] > 30);
    }
}

/* ---- Contests: every party replaces each request that ends, and there is never enough for all ---- */

enum { ANY_TENANT = -1, CONTEST_STEPS = 6000 };

typedef struct party {
    uint32_t uid;
    int tenant; /* ANY_TENANT invents one for each request */
    int requests;
    int32_t prompt_tokens, max_tokens; /* on average */
    bool background;

    double slots, pages, rows;  /* summed over the steps */
    int finished, longest_wait; /* in steps without a token */
} party;

static int32_t about(rig *r, int32_t mean) {
    return mean - mean / 4 + (int32_t)rig_below(r, 1 + mean / 4 * 2);
}

/* The parties' requests lie in `live` in their order, since rig_add takes the first free entry. */
static void replace_ended(rig *r, party *parties, int count) {
    tracked *entry = r->live;
    for (party *p = parties; p < parties + count; p++) {
        for (int i = 0; i < p->requests; i++, entry++) {
            if (entry->sequence && !entry->seen.released)
                continue;
            p->finished += entry->sequence != NULL;
            forget(entry);
            lt_task task = {.prompt_tokens = about(r, p->prompt_tokens), .background = p->background};
            task.max_tokens = about(r, p->max_tokens);
            uint32_t tenant = p->tenant == ANY_TENANT ? 1 + rig_below(r, INT32_MAX) : (uint32_t)p->tenant;
            rig_add(r, (int)rig_below(r, 1 << 20), rig_task_of(p->uid, tenant, task));
        }
    }
}

static void count_step(const lt_plan *plan, party *p, const tracked *first, int *wait) {
    const tracked *end = first + p->requests;
    for (const tracked *entry = first; entry < end; entry++) {
        p->slots += entry->sequence->slot != LT_NO_SLOT;
        p->pages += entry->sequence->page_count;
    }
    ++*wait;
    for (int32_t i = 0; i < plan->count; i++) {
        const tracked *entry = plan->sequences[i]->owner;
        if (entry >= first && entry < end) {
            p->rows += plan->inputs[i].rows;
            *wait = plan->inputs[i].sampling ? 0 : *wait;
        }
    }
    p->longest_wait = LT_MAX(p->longest_wait, *wait);
}

static void contest(int32_t slots, int32_t pages, party *parties, int count) {
    rig r = rig_open(slots, 64 + slots, 64, pages, true);
    r.depth = 2;
    int waits[MAX_LIVE] = {0};
    for (int steps = 0; steps < CONTEST_STEPS;) {
        replace_ended(&r, parties, count);
        const lt_plan *plan = rig_submit(&r);
        if (plan) {
            steps++;
            for (int i = 0, first = 0; i < count; first += parties[i++].requests)
                count_step(plan, &parties[i], &r.live[first], &waits[i]);
        } else {
            assert_true(r.in_flight > 0);
            rig_collect(&r);
            rig_read_updates(&r);
        }
        rig_audit(&r);
    }
    drain_and_close(&r);
}

static void assert_ratio(double a, double b, double wanted, double tolerance) {
    if (!(a / b > wanted * (1 - tolerance) && a / b < wanted * (1 + tolerance)))
        fail_msg("%g to %g is %g, not %g", a, b, a / b, wanted);
}

static void slots_go_by_uid_and_then_by_tenant(void **state) {
    (void)state;
    party p[] = {{1, 0, 10, 8, .max_tokens = 60},
                 {2, ANY_TENANT, 28, 8, .max_tokens = 200},
                 {3, 1, 18, 8, .max_tokens = 100},
                 {3, 2, 6, 8, .max_tokens = 40}};
    contest(18, MAX_PAGES, p, LT_COUNT(p));
    assert_ratio(p[0].slots, p[1].slots, 1, 0.05);
    assert_ratio(p[0].slots, p[2].slots + p[3].slots, 1, 0.05);
    assert_ratio(p[2].slots, p[3].slots, 1, 0.05);
    assert_ratio(p[0].rows, p[1].rows, 1, 0.15);
}

/* A share is met to within a request. */
static void so_do_pages(void **state) {
    (void)state;
    party p[] = {{1, 0, 12, 320, .max_tokens = 100}, {2, ANY_TENANT, 40, 200, .max_tokens = 100}};
    contest(64, 100, p, LT_COUNT(p));
    assert_ratio(p[0].pages, p[1].pages, 1, 0.15);
    assert_true(p[0].pages + p[1].pages > 70 * CONTEST_STEPS);
}

static void and_the_rows_for_prompts(void **state) {
    (void)state;
    party p[] = {{1, 0, 3, 400, .max_tokens = 1},
                 {2, ANY_TENANT, 30, 40, .max_tokens = 1},
                 {3, 1, 8, 100, .max_tokens = 1},
                 {3, 2, 3, 300, .max_tokens = 1}};
    contest(64, MAX_PAGES, p, LT_COUNT(p));
    assert_ratio(p[0].rows, p[1].rows, 1, 0.05);
    assert_ratio(p[0].rows, p[2].rows + p[3].rows, 1, 0.05);
    assert_ratio(p[2].rows, p[3].rows, 1, 0.05);
}

static void background_work_keeps_an_eighth(void **state) {
    (void)state;
    party replies[] = {{1, 0, 30, 8, .max_tokens = 100}, {2, 0, 30, 8, 100, .background = true}};
    contest(16, MAX_PAGES, replies, LT_COUNT(replies));
    assert_ratio(replies[0].slots, replies[1].slots, 7, 0.1);
    party prompts[] = {{1, 0, 8, 200, .max_tokens = 1}, {2, 0, 8, 200, 1, .background = true}};
    contest(64, MAX_PAGES, prompts, LT_COUNT(prompts));
    assert_ratio(prompts[0].rows, prompts[1].rows, 7, 0.1);
}

/* A turn takes the steps for a prompt and for LT_TURN_TOKENS, and a party may have to wait for each of the others'. */
static void assert_nobody_starves(int32_t slots, int32_t pages, party *parties, int count) {
    contest(slots, pages, parties, count);
    for (int i = 0; i < count; i++) {
        assert_true(parties[i].finished >= 2);
        assert_in_range(parties[i].longest_wait, 0, count * (LT_PATIENCE_STEPS + 2 * LT_TURN_TOKENS));
    }
}

static void nobody_starves(void **state) {
    (void)state;
    party one_slot[] = {
        {1, 0, 4, 8, .max_tokens = 20}, {2, 0, 1, 8, 100, .background = true}, {3, 0, 1, 300, 20, .background = true}};
    assert_nobody_starves(1, 16, one_slot, LT_COUNT(one_slot));
    party large_among_users[] = {
        {1, 0, 1, 400, .max_tokens = 8}, {2, ANY_TENANT, 20, 60, .max_tokens = 50}, {3, 0, 20, 8, .max_tokens = 50}};
    assert_nobody_starves(8, 8, large_among_users, LT_COUNT(large_among_users));
    party large_among_tenants[] = {
        {1, 1, 1, 400, .max_tokens = 8}, {1, 2, 20, 60, .max_tokens = 50}, {1, 3, 20, 8, .max_tokens = 50}};
    assert_nobody_starves(8, 8, large_among_tenants, LT_COUNT(large_among_tenants));
    party crowd[12];
    for (uint32_t i = 0; i < LT_COUNT(crowd); i++)
        crowd[i] = (party){i, 0, 2, 100, .max_tokens = 30};
    assert_nobody_starves(2, 16, crowd, LT_COUNT(crowd));
}

static void nor_in_random_contests(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 20; seed++) {
        rig dice = {.random = seed << 32};
        party parties[4];
        for (uint32_t i = 0; i < LT_COUNT(parties); i++) {
            parties[i] = (party){.uid = i, .tenant = i % 2 ? ANY_TENANT : 0, .background = i >= 2};
            parties[i].requests = 1 + (int)rig_below(&dice, 8);
            parties[i].prompt_tokens = 4 << rig_below(&dice, 7);
            parties[i].max_tokens = 1 + (int32_t)rig_below(&dice, 50);
        }
        int32_t slots = 1 + (int32_t)rig_below(&dice, 10);
        assert_nobody_starves(slots, 7 + (int32_t)rig_below(&dice, 6), parties, LT_COUNT(parties));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_traffic_matches_plain_runs_and_leaks_nothing),
        cmocka_unit_test(so_does_random_traffic_with_drafts),
        cmocka_unit_test(and_with_snapshots),
        cmocka_unit_test(and_with_tiers),
        cmocka_unit_test(slots_go_by_uid_and_then_by_tenant),
        cmocka_unit_test(so_do_pages),
        cmocka_unit_test(and_the_rows_for_prompts),
        cmocka_unit_test(background_work_keeps_an_eighth),
        cmocka_unit_test(nobody_starves),
        cmocka_unit_test(nor_in_random_contests),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
