/* What the scheduler keeps in the prefix cache's tiers, and who waits for it. test_simulation.c has random traffic. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/sched/tiers/index.h"
#include "tests/unit/rig.h"

enum { PAGE = LT_PAGE_TOKENS, PROMPT_PAGES = 4 };

static lt_scheduler_options options_with(int32_t pages, int32_t host, int32_t disk) {
    return (lt_scheduler_options){.slots = 2,
                                  .step_rows = 130,
                                  .prefill_chunk = 128,
                                  .pages = pages,
                                  .prefix_cache = true,
                                  .tiers = {{{host}, {disk}}, .ranks = 1}};
}

/* Runs a request to its end, and returns its cached tokens. */
static int32_t ask(rig *r, int family, lt_task task) {
    tracked *entry = rig_add(r, family, task);
    rig_run_until_idle(r);
    assert_int_equal(entry->seen.outcome, LT_OUTCOME_LENGTH);
    lt_sequence_free(entry->sequence);
    entry->sequence = NULL;
    return entry->seen.cached_tokens;
}

static int32_t ask_as(rig *r, uint32_t uid, uint32_t tenant, int family) {
    return ask(r, family,
               rig_task_of(uid, tenant, (lt_task){.prompt_tokens = PROMPT_PAGES * PAGE + 1, .max_tokens = 1}));
}

static void conversations_of_four_times_the_pool_always_hit(void **state) {
    (void)state;
    for (lt_tier tier = 0; tier < LT_TIERS; tier++) {
        rig r = rig_open_with(options_with(14, tier == LT_HOST_TIER ? 56 : 0, tier == LT_DISK_TIER ? 56 : 0));
        for (int32_t pages = 1; pages <= 7; pages++)
            for (int family = 0; family < 8; family++)
                assert_int_equal(ask(&r, family, (lt_task){.prompt_tokens = pages * PAGE + 1, .max_tokens = 3}),
                                 (pages - 1) * PAGE);
        assert_true(lt_scheduler_describe(r.scheduler).tiers.tier[tier].hit_pages > 100);
        rig_close(&r);
    }
}

/* Write-through alone would fill it with pages that the pool still has. */
static void host_memory_smaller_than_the_pool_adds_to_it(void **state) {
    (void)state;
    rig r = rig_open_with(options_with(12 * PROMPT_PAGES + 1, 8 * PROMPT_PAGES, 0));
    for (int family = 0; family < 14; family++)
        ask_as(&r, 1, 0, family);
    assert_int_equal(ask_as(&r, 1, 0, 0), PROMPT_PAGES * PAGE);
    rig_close(&r);
}

static void a_flood_leaves_other_users_and_tenants_their_shares(void **state) {
    (void)state;
    rig r = rig_open_with(options_with(PROMPT_PAGES + 1, 6 * PROMPT_PAGES, 0));
    ask_as(&r, 1, 1, 0);
    ask_as(&r, 2, 1, 0);
    for (int family = 0; family < 30; family++) {
        ask_as(&r, 1, 2, family);
        ask_as(&r, 3, 1 + family, family);
    }
    assert_int_equal(ask_as(&r, 1, 1, 0), PROMPT_PAGES * PAGE);
    assert_int_equal(ask_as(&r, 2, 1, 0), PROMPT_PAGES * PAGE);
    assert_int_equal(ask_as(&r, 2, 2, 0), 0);
    assert_int_equal(ask_as(&r, 4, 1, 0), 0);

    lt_tiers_set_time(lt_scheduler_tiers(r.scheduler), LT_TIER_STALE_SECONDS + 1);
    for (int family = 0; family < 12; family++)
        assert_int_equal(ask_as(&r, 5, 0, family % 6), family < 6 ? 0 : PROMPT_PAGES * PAGE);
    rig_close(&r);
}

static void a_prompt_longer_than_the_tier_keeps_its_start_there(void **state) {
    (void)state;
    rig r = rig_open_with(options_with(PROMPT_PAGES + 1, 0, 3));
    ask_as(&r, 1, 0, 0);
    rig_restart(&r);
    assert_int_equal(ask_as(&r, 1, 0, 0), 3 * PAGE);
    rig_close(&r);
}

static void after_a_restart_the_ends_of_the_oldest_prompts_go_first(void **state) {
    (void)state;
    rig r = rig_open_with(options_with(PROMPT_PAGES + 1, 0, 2 * PROMPT_PAGES));
    const int32_t turns[][2] = {{0, 2}, {1, 4}, {0, 4}};
    for (uint32_t i = 0; i < LT_COUNT(turns); i++) {
        lt_tiers_set_time(lt_scheduler_tiers(r.scheduler), i);
        ask(&r, turns[i][0], rig_task_of(1, 0, (lt_task){.prompt_tokens = turns[i][1] * PAGE + 1, .max_tokens = 1}));
    }
    rig_restart(&r);
    ask(&r, 2, rig_task_of(1, 0, (lt_task){.prompt_tokens = PAGE + 1, .max_tokens = 1}));
    assert_int_equal(ask_as(&r, 1, 0, 0), PROMPT_PAGES * PAGE);
    assert_int_equal(ask_as(&r, 1, 0, 1), (PROMPT_PAGES - 1) * PAGE);
    rig_close(&r);
}

static void a_disk_that_hangs_in_writes_delays_nobody(void **state) {
    (void)state;
    for (int32_t host = 0; host <= 12; host += 12) {
        rig r = rig_open_with(options_with(PROMPT_PAGES + 1, host, 100));
        fake_tiers_hang_disk(r.tiers);
        for (int family = 0; family < 20; family++)
            ask_as(&r, 1, 0, family);
        assert_int_equal(ask_as(&r, 1, 0, 18), host ? PROMPT_PAGES * PAGE : 0);
        rig_close(&r);
    }
}

static void others_decode_while_a_sequence_loads(void **state) {
    (void)state;
    rig r = rig_open_with(options_with(12, 0, 100));
    ask_as(&r, 1, 0, 0);
    rig_restart(&r);
    fake_tiers_hang_disk(r.tiers);
    tracked *loading = rig_add(&r, 0, rig_task_of(1, 0, (lt_task){.prompt_tokens = 300, .max_tokens = 1}));
    ask(&r, 1, rig_task_of(1, 0, (lt_task){.prompt_tokens = 10, .max_tokens = 100}));
    assert_int_equal(loading->sequence->tiers.loads, PROMPT_PAGES);
    loading->cancelled = true;
    lt_scheduler_cancel(r.scheduler, loading->sequence);
    ask(&r, 2, (lt_task){.prompt_tokens = 500, .max_tokens = 10});
    rig_close(&r);
}

static void with_snapshots_a_reply_is_resumed_from_its_last_page(void **state) {
    (void)state;
    lt_scheduler_options options = options_with(6, 40, 0);
    options.tiers.slots[LT_HOST_TIER][LT_SNAPSHOT_BLOCK] = 4;
    rig r = rig_open_v4(options, 0);
    tracked *first = rig_add(&r, 0, (lt_task){.prompt_tokens = 150, .max_tokens = 500});
    rig_run_until_idle(&r);
    ask(&r, 1, (lt_task){.prompt_tokens = 700, .max_tokens = 1});
    assert_int_equal(ask(&r, 0, (lt_task){.prompt = first->sequence->tokens, .prompt_tokens = 650, .max_tokens = 5}),
                     640);
    assert_int_equal(ask(&r, 0, (lt_task){.prompt_tokens = 300, .max_tokens = 5}), 128);
    rig_close(&r);
}

static void the_victim_is_always_the_largest_tenant_of_the_largest_user(void **state) {
    (void)state;
    enum { USERS = 7, TENANTS = 9 };
    lt_owner root = {0}, *owners[USERS][TENANTS] = {0};
    int32_t blocks[USERS][TENANTS] = {0}, sums[USERS] = {0};
    for (uint64_t i = 0; i < 20000; i++) {
        uint32_t user = lt_mix64(3 * i) % USERS, tenant = lt_mix64(3 * i + 1) % TENANTS;
        int32_t change = blocks[user][tenant] && lt_mix64(3 * i + 2) % 5 < 3 ? -1 : 1;
        if (change > 0)
            owners[user][tenant] = lt_owners_add(&root, user, tenant);
        else
            lt_owners_remove(owners[user][tenant]);
        blocks[user][tenant] += change;
        sums[user] += change;
        const lt_owner *victim = lt_owners_victim(&root, user, tenant);
        for (int other = 0; victim && other < USERS * TENANTS; other++)
            assert_true(sums[victim->parent->key] >= sums[other % USERS] &&
                        victim->blocks >= blocks[victim->parent->key][other % TENANTS]);
    }
    lt_owners_free(&root);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(conversations_of_four_times_the_pool_always_hit),
        cmocka_unit_test(host_memory_smaller_than_the_pool_adds_to_it),
        cmocka_unit_test(a_flood_leaves_other_users_and_tenants_their_shares),
        cmocka_unit_test(a_prompt_longer_than_the_tier_keeps_its_start_there),
        cmocka_unit_test(after_a_restart_the_ends_of_the_oldest_prompts_go_first),
        cmocka_unit_test(a_disk_that_hangs_in_writes_delays_nobody),
        cmocka_unit_test(others_decode_while_a_sequence_loads),
        cmocka_unit_test(with_snapshots_a_reply_is_resumed_from_its_last_page),
        cmocka_unit_test(the_victim_is_always_the_largest_tenant_of_the_largest_user),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
