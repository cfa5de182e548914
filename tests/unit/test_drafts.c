/* The choice of the number of drafts, on a made-up device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/sched/drafts.h"

enum { MAX_SEQUENCES = 200 };

typedef struct conditions {
    int32_t sequences;
    uint64_t acceptance_percent;
    double cost_of_a_draft, cost_of_drafting; /* in plain steps */
    uint64_t confidence_percent;              /* DSpark's */
} conditions;

/* Returns the tokens that the step gives each sequence. */
static double run_step(lt_draft_policy *policy, conditions c, int32_t drafts, uint64_t *dice) {
    lt_step_sequence inputs[MAX_SEQUENCES];
    lt_step_result results[MAX_SEQUENCES];
    int32_t accepted[MAX_SEQUENCES], total = 0;
    lt_draft_share share = {.verified = drafts};
    for (int32_t i = 0; i < LT_MAX_DRAFTS; i++)
        share.survival[i] = (i ? share.survival[i - 1] : 1) * (float)c.confidence_percent / 100;
    bool shares = drafts && policy->shares_drafts;
    for (int32_t s = 0; s < c.sequences; total += accepted[s++]) {
        for (accepted[s] = 0; accepted[s] < drafts && lt_mix64(++*dice) % 100 < c.acceptance_percent;)
            accepted[s]++;
        inputs[s] = (lt_step_sequence){.rows = 1 + (shares ? policy->max_drafts : drafts)};
        results[s] = (lt_step_result){.accepted = &accepted[s], .share = shares ? &share : NULL};
    }
    lt_draft_policy_note_results(policy, inputs, results, c.sequences);
    return 1 + (double)total / c.sequences;
}

typedef struct outcome {
    int32_t choice; /* in at least 85% of the later steps, or -1 */
    double speedup; /* over plain steps, from the first step on */
} outcome;

/* Times vary by 5%, and every 50th step stalls. */
static outcome simulate(lt_draft_policy *policy, conditions c) {
    enum { SETTLING = 1500, COUNTED = 1000 };
    int32_t counts[1 + LT_MAX_DRAFTS] = {0};
    uint64_t dice = 0;
    double tokens = 0, seconds = 0;
    for (int32_t step = 0; step < SETTLING + COUNTED; step++) {
        int32_t drafts = lt_draft_policy_choose(policy, c.sequences);
        assert_in_range(drafts, 0, policy->max_drafts);
        counts[drafts] += step >= SETTLING;
        tokens += run_step(policy, c, drafts, &dice);
        double cost = 1 + c.cost_of_a_draft * drafts + (drafts ? c.cost_of_drafting : 0);
        double noise = step % 50 == 49 ? 30 : 1 + (double)(lt_mix64(++dice) % 100) / 2000;
        lt_draft_policy_note_time(policy, c.sequences, drafts, noise * cost);
        seconds += cost;
    }
    outcome result = {-1, tokens / seconds};
    for (int32_t drafts = 0; drafts <= LT_MAX_DRAFTS; drafts++)
        result.choice = 100 * counts[drafts] >= 85 * COUNTED ? drafts : result.choice;
    return result;
}

static int32_t settled_choice(lt_draft_policy *policy, int32_t sequences, uint64_t acceptance_percent,
                              double cost_of_a_draft) {
    return simulate(policy, (conditions){sequences, acceptance_percent, .cost_of_a_draft = cost_of_a_draft}).choice;
}

static void load_lowers_the_number_and_its_end_raises_it(void **state) {
    (void)state;
    lt_draft_policy policy = {.max_drafts = 3};
    assert_int_equal(settled_choice(&policy, 1, 90, 0.05), 3);
    assert_int_equal(settled_choice(&policy, 64, 75, 1), 0);
    assert_int_equal(settled_choice(&policy, 1, 90, 0.05), 3);
}

static void so_does_acceptance(void **state) {
    (void)state;
    lt_draft_policy policy = {.max_drafts = 2};
    assert_int_equal(settled_choice(&policy, 4, 90, 0.2), 2);
    assert_int_equal(settled_choice(&policy, 4, 2, 0.2), 0);
    assert_int_equal(settled_choice(&policy, 4, 90, 0.2), 2);
}

static void a_heavy_load_gets_no_drafts_until_steps_have_been_timed(void **state) {
    (void)state;
    lt_draft_policy policy = {.max_drafts = 3};
    assert_int_equal(lt_draft_policy_choose(&policy, 1), 1);
    assert_int_equal(lt_draft_policy_choose(&policy, 200), 0);
    assert_int_equal(settled_choice(&policy, 200, 90, 0.05), 3);
}

static outcome with_dspark(conditions c) {
    lt_draft_policy policy = {.max_drafts = LT_MAX_DRAFTS, .shares_drafts = true};
    return simulate(&policy, c);
}

static void dspark_gains_where_one_draft_alone_would_lose(void **state) {
    (void)state;
    assert_int_equal(with_dspark((conditions){1, 85, 0.05, 0.2, 85}).choice, 5);
    assert_int_equal(with_dspark((conditions){200, 95, 0.1, 1, 95}).choice, 5);
    assert_int_equal(with_dspark((conditions){100, 50, 0.13, 0.1, 50}).choice, 2);
}

static void dspark_costs_little_where_it_cannot_gain_whatever_its_confidence_says(void **state) {
    (void)state;
    static const conditions hopeless[] = {
        {200, 80, 1, 0.4, 80}, {64, 0, 0.3, 0.2, 90}, {1, 0, 0.05, 0.15, 50}, {8, 10, 0.2, 0.2, 99}};
    for (size_t i = 0; i < LT_COUNT(hopeless); i++) {
        outcome result = with_dspark(hopeless[i]);
        assert_int_equal(result.choice, 0);
        assert_in_range((int)(1000 * result.speedup), 970, 1000);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(load_lowers_the_number_and_its_end_raises_it),
        cmocka_unit_test(so_does_acceptance),
        cmocka_unit_test(a_heavy_load_gets_no_drafts_until_steps_have_been_timed),
        cmocka_unit_test(dspark_gains_where_one_draft_alone_would_lose),
        cmocka_unit_test(dspark_costs_little_where_it_cannot_gain_whatever_its_confidence_says),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
