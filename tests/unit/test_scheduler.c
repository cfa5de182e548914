/* The scheduler's rules for one user, one by one. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "tests/unit/rig.h"

static void a_prompt_that_can_never_fit_is_refused(void **state) {
    (void)state;
    const int32_t prompt[65] = {0};
    lt_sequence_state *sequence = NULL;
    lt_error error;
    assert_int_equal(lt_sequence_new(&(lt_task){prompt, 65, .max_tokens = 0}, 64, &sequence, &error), -E2BIG);
    assert_int_equal(lt_sequence_new(&(lt_task){prompt, 64, .max_tokens = 1}, 64, &sequence, &error), -E2BIG);
    assert_non_null(strstr(error.message, "64 tokens"));

    rig r = rig_open(2, 64, 64, 1, true);
    tracked *scored = rig_add(&r, 0, (lt_task){.prompt_tokens = 64, .score_prompt = true});
    tracked *cut = rig_add(&r, 1, (lt_task){.prompt_tokens = 60, .max_tokens = INT32_MAX});
    rig_run_until_idle(&r);
    assert_int_equal(scored->seen.scored, 63);
    assert_int_equal(cut->seen.generated, 4);
    assert_int_equal(cut->seen.outcome, LT_OUTCOME_LENGTH);
    rig_close(&r);
}

static void prefill_is_chunked_beside_decode(void **state) {
    (void)state;
    rig r = rig_open(4, 40, 37, 16, true);
    tracked *stream = rig_add(&r, 0, (lt_task){.prompt_tokens = 3, .max_tokens = 50});
    rig_run_steps(&r, 1);
    rig_add(&r, 1, (lt_task){.prompt_tokens = 200, .max_tokens = 1});
    rig_add(&r, 2, (lt_task){.prompt_tokens = 200, .max_tokens = 1});
    const lt_plan *plan = rig_submit(&r);
    assert_int_equal(plan->count, 3);
    assert_true(plan->inputs[0].rows == 1 && plan->inputs[1].rows == 37 && plan->inputs[2].rows == 2);
    rig_collect(&r);
    rig_run_steps(&r, 8);
    assert_int_equal(stream->seen.generated, 10);
    rig_close(&r);
}

static void the_next_step_continues_from_a_token_not_yet_collected(void **state) {
    (void)state;
    rig r = rig_open(1, 8, 8, 1, true);
    r.depth = 2;
    const int32_t prompt[] = {1, 2, 3}, stop = fake_expected_sample(prompt, 3, 3, &rig_plain).chosen.token;
    tracked *entry = rig_add(&r, 0, (lt_task){prompt, 3, 10, .stop_tokens = &stop, .stop_token_count = 1});
    assert_non_null(rig_submit(&r)->inputs[0].tokens);
    assert_null(rig_submit(&r)->inputs[0].tokens);
    rig_collect(&r);
    rig_read_updates(&r);
    assert_true(entry->seen.outcome == LT_OUTCOME_STOP && !entry->seen.released);
    rig_run_until_idle(&r);
    assert_true(entry->seen.generated == 1 && entry->seen.released);
    rig_close(&r);
}

static void a_reply_is_cached_for_the_next_turn(void **state) {
    (void)state;
    rig r = rig_open(4, 256, 256, 16, true);
    tracked *first = rig_add(&r, 0, (lt_task){.prompt_tokens = 30, .max_tokens = 170});
    rig_run_until_idle(&r);
    const int32_t *history = first->sequence->tokens;
    tracked *next = rig_add(&r, 0, (lt_task){history, 200, .max_tokens = 1});
    tracked *whole_pages = rig_add(&r, 0, (lt_task){history, 128, .max_tokens = 1});
    tracked *stranger = rig_add(&r, 0, (lt_task){history, 200, .max_tokens = 1, .scope.uid = 1});
    rig_run_until_idle(&r);
    assert_int_equal(next->seen.cached_tokens, 192);
    assert_int_equal(whole_pages->seen.cached_tokens, 64);
    assert_int_equal(stranger->seen.cached_tokens, 0);
    rig_close(&r);
}

static void pages_behind_a_nan_are_not_cached(void **state) {
    (void)state;
    rig r = rig_open(1, 64, 64, 16, true);
    tracked *failed = rig_add(&r, 0, (lt_task){.prompt_tokens = 200, .max_tokens = 5});
    r.poison_odds = 1;
    rig_run_steps(&r, 1);
    r.poison_odds = 0;
    tracked *retry = rig_add(&r, 0, (lt_task){.prompt_tokens = 200, .max_tokens = 5});
    rig_run_until_idle(&r);
    assert_int_equal(failed->seen.outcome, LT_OUTCOME_NOT_FINITE);
    assert_true(retry->seen.outcome == LT_OUTCOME_LENGTH && retry->seen.cached_tokens == 0);
    rig_close(&r);
}

static void interactive_requests_displace_background_ones(void **state) {
    (void)state;
    rig r = rig_open(1, 64, 64, 16, true);
    tracked *running = rig_add(&r, 0, (lt_task){.prompt_tokens = 9, .max_tokens = 50, .background = true});
    tracked *queued = rig_add(&r, 1, (lt_task){.prompt_tokens = 9, .max_tokens = 50, .background = true});
    rig_run_steps(&r, 2);
    tracked *urgent = rig_add(&r, 2, (lt_task){.prompt_tokens = 9, .max_tokens = 5});
    rig_run_steps(&r, 6);
    assert_int_equal(urgent->seen.outcome, LT_OUTCOME_LENGTH);
    assert_true(running->seen.generated == 3 && queued->seen.generated == 0);
    rig_close(&r);
}

static void a_paused_sequence_gives_way_and_resumes(void **state) {
    (void)state;
    rig r = rig_open(2, 256, 256, 4, true);
    tracked *slow = rig_add(&r, 0, (lt_task){.prompt_tokens = 200, .max_tokens = 20});
    rig_run_steps(&r, 2);
    lt_scheduler_pause(r.scheduler, slow->sequence, true);
    assert_false(rig_advance(&r));
    tracked *other = rig_add(&r, 1, (lt_task){.prompt_tokens = 200, .max_tokens = 20});
    rig_run_until_idle(&r);
    assert_true(other->seen.generated == 20 && slow->seen.generated == 2);
    lt_scheduler_pause(r.scheduler, slow->sequence, false);
    rig_run_until_idle(&r);
    assert_int_equal(slow->seen.generated, 20);
    rig_close(&r);
}

static void cancelling_frees_pages_at_once(void **state) {
    (void)state;
    rig r = rig_open(1, 64, 64, 8, true);
    r.depth = 2;
    tracked *entry = rig_add(&r, 0, (lt_task){.prompt_tokens = 300, .max_tokens = 100});
    assert_true(rig_submit(&r) && rig_submit(&r));
    entry->cancelled = true;
    lt_scheduler_cancel(r.scheduler, entry->sequence);
    assert_int_equal(lt_scheduler_describe(r.scheduler).held_pages, 0);
    rig_collect(&r);
    rig_collect(&r);
    rig_read_updates(&r);
    assert_true(entry->seen.released);
    rig_close(&r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_that_can_never_fit_is_refused),
        cmocka_unit_test(prefill_is_chunked_beside_decode),
        cmocka_unit_test(the_next_step_continues_from_a_token_not_yet_collected),
        cmocka_unit_test(a_reply_is_cached_for_the_next_turn),
        cmocka_unit_test(pages_behind_a_nan_are_not_cached),
        cmocka_unit_test(interactive_requests_displace_background_ones),
        cmocka_unit_test(a_paused_sequence_gives_way_and_resumes),
        cmocka_unit_test(cancelling_frees_pages_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
