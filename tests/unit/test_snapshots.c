/* Where a model with snapshots resumes. The fake model checks that each is right, and the rig every token. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "tests/unit/rig.h"

enum { PAGE = 128, ROOMY = 64 };

static rig open_rig(int32_t slots, int32_t chunk, int32_t drafts, int32_t more_snapshots) {
    rig r =
        rig_open_v4((lt_scheduler_options){slots, chunk + 4 * slots, chunk, MAX_PAGES, true, 1, .max_drafts = drafts},
                    more_snapshots);
    r.depth = 2;
    return r;
}

static const lt_sequence_state *run(rig *r, int family, lt_task task) {
    const tracked *entry = rig_add(r, family, task);
    int32_t promised = lt_scheduler_cached_tokens(r->scheduler, entry->sequence);
    rig_run_until_idle(r);
    assert_int_equal(entry->seen.outcome, LT_OUTCOME_LENGTH);
    assert_int_equal(entry->seen.cached_tokens, promised);
    return entry->sequence;
}

static int32_t cached(rig *r, int family, int32_t length) {
    return run(r, family, (lt_task){.prompt_tokens = length, .max_tokens = 1})->progress.cached_tokens;
}

/* For a prompt that has `common` tokens of another sequence, and then 300 of its own. */
static int32_t cached_after(rig *r, const lt_sequence_state *other, int32_t common) {
    int32_t prompt[MAX_V4_PROMPT];
    for (int32_t i = 0; i < common + 300; i++)
        prompt[i] = i < common ? other->tokens[i] : (int32_t)rig_below(r, FAKE_VOCAB);
    return run(r, 0, (lt_task){prompt, common + 300, .max_tokens = 1})->progress.cached_tokens;
}

static void a_repeated_prompt_recomputes_at_most_a_page(void **state) {
    (void)state;
    const int32_t lengths[] = {1, 128, 129, 136, 137, 140, 255, 256, 257, 1000, 3000}, chunks[] = {1, 37, 128, 4096};
    for (size_t c = 0; c < LT_COUNT(chunks); c++) {
        for (int32_t drafts = 0; drafts <= LT_MAX_DRAFTS; drafts += LT_MAX_DRAFTS) {
            rig r = open_rig(2, chunks[c], drafts, ROOMY);
            for (int i = 0; i < (int)LT_COUNT(lengths); i++) {
                run(&r, i, (lt_task){.prompt_tokens = lengths[i], .max_tokens = 1 + i % 2 * 400});
                assert_in_range(lengths[i] - cached(&r, i, lengths[i]), 1, PAGE);
            }
            rig_close(&r);
        }
    }
}

static void a_conversation_goes_on_from_the_replys_last_page(void **state) {
    (void)state;
    for (int32_t drafts = 0; drafts <= LT_MAX_DRAFTS; drafts++) {
        rig r = open_rig(2, 4096, drafts, ROOMY);
        for (int32_t length = 3 * PAGE - 7; length < 3 * PAGE + 12; length++) {
            const lt_sequence_state *turn = run(&r, length, (lt_task){.prompt_tokens = 50, .max_tokens = length - 50});
            assert_int_equal(cached_after(&r, turn, length), (length - 1) / PAGE * PAGE);
        }
        rig_close(&r);
    }
}

static void a_long_text_has_snapshots_at_intervals(void **state) {
    (void)state;
    for (int32_t prompt = 10; prompt <= 3500; prompt += 3490) {
        rig r = open_rig(1, 200, 2, 3);
        const lt_sequence_state *text = run(&r, 0, (lt_task){.prompt_tokens = prompt, .max_tokens = 3501 - prompt});
        assert_in_range(cached_after(&r, text, 2500), 2048, 2500);
        rig_close(&r);
    }
}

static void a_shared_beginning_gets_a_snapshot_where_prompts_part(void **state) {
    (void)state;
    rig r = open_rig(2, 4096, 0, ROOMY);
    const lt_sequence_state *first = run(&r, 0, (lt_task){.prompt_tokens = 1000, .max_tokens = 1});
    assert_int_equal(cached_after(&r, first, 700), 0);
    assert_int_equal(cached_after(&r, first, 700), 5 * PAGE);
    rig_close(&r);
}

static void the_snapshot_unused_longest_is_evicted(void **state) {
    (void)state;
    rig r = open_rig(1, 4096, 0, 0);
    cached(&r, 0, 200);
    cached(&r, 1, 200);
    assert_int_equal(cached(&r, 0, 200), PAGE);
    cached(&r, 2, 200);
    assert_int_equal(cached(&r, 0, 200), PAGE);
    assert_int_equal(cached(&r, 1, 200), 0);
    assert_int_equal(cached(&r, 1, 200), PAGE);
    rig_close(&r);
}

static void no_other_user_or_tenant_gets_a_snapshot(void **state) {
    (void)state;
    rig r = open_rig(2, 4096, 0, ROOMY);
    const lt_task task = {.prompt_tokens = 300, .max_tokens = 1};
    for (int32_t expected = 0; expected <= 2 * PAGE; expected += 2 * PAGE)
        for (uint32_t party = 0; party < 4; party++)
            assert_int_equal(run(&r, 0, rig_task_of(party / 2, party % 2, task))->progress.cached_tokens, expected);
    rig_close(&r);
}

static void a_paused_reply_that_loses_its_slot_resumes_from_its_last_page(void **state) {
    (void)state;
    rig r = open_rig(1, 4096, 3, 2);
    const tracked *reply = rig_add(&r, 0, (lt_task){.prompt_tokens = 100, .max_tokens = 600});
    while (lt_sequence_length(reply->sequence) < 3 * PAGE + 20)
        rig_advance(&r);
    lt_scheduler_pause(r.scheduler, reply->sequence, true);
    cached(&r, 1, 200);
    assert_int_equal(lt_scheduler_describe(r.scheduler).preemptions, 1);
    lt_scheduler_pause(r.scheduler, reply->sequence, false);
    assert_int_equal(rig_submit(&r)->inputs[0].restore.position, 3 * PAGE);
    rig_run_until_idle(&r);
    assert_int_equal(reply->seen.generated, 600);
    rig_close(&r);
}

static void snapshots_outlast_the_scheduler(void **state) {
    (void)state;
    rig r = open_rig(2, 4096, 1, ROOMY), next = open_rig(2, 4096, 1, ROOMY);
    cached(&r, 0, 200);
    cached(&r, 1, 700);
    size_t bytes;
    void *saved = lt_pages_save(lt_scheduler_cache(r.scheduler), &bytes);
    assert_int_equal(lt_pages_restore(lt_scheduler_cache(next.scheduler), saved, bytes), 6);
    free(saved);
    fake_model *unused = next.model;
    next.model = r.model;
    r.model = unused;
    assert_int_equal(cached(&next, 1, 700), 5 * PAGE);
    assert_int_equal(cached(&next, 0, 200), PAGE);
    rig_close(&r);
    rig_close(&next);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_repeated_prompt_recomputes_at_most_a_page),
        cmocka_unit_test(a_conversation_goes_on_from_the_replys_last_page),
        cmocka_unit_test(a_long_text_has_snapshots_at_intervals),
        cmocka_unit_test(a_shared_beginning_gets_a_snapshot_where_prompts_part),
        cmocka_unit_test(the_snapshot_unused_longest_is_evicted),
        cmocka_unit_test(no_other_user_or_tenant_gets_a_snapshot),
        cmocka_unit_test(a_paused_reply_that_loses_its_slot_resumes_from_its_last_page),
        cmocka_unit_test(snapshots_outlast_the_scheduler),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
