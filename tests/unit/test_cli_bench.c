/* The figures of `latent bench`, from timelines whose true rates are known. */
#include "client/measure/bench_figures.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define assert_near(value, expected) assert_true(fabs((value) - (expected)) <= 1e-9 * (expected))

static void median_takes_the_middle(void **state) {
    (void)state;
    assert_near(lt_bench_median((double[]){9, 1, 2}, 3), 2);
    assert_near(lt_bench_median((double[]){9, 1, 2, 4}, 4), 3);
    assert_true(isnan(lt_bench_median((double[]){1, NAN, 2}, 3)));
}

static void decode_rate_leaves_out_the_ramps(void **state) {
    (void)state;
    /* Both make a token a second from 4 to 7. Before, one is slowed by the other's prefill; after, one runs alone. */
    const lt_bench_stream streams[] = {
        {0, (double[]){1, 4, 5, 6, 7}, .tokens = 5},
        {0, (double[]){4, 5, 6, 7, 7.5}, .tokens = 5},
    };
    double figures[LT_BENCH_FIGURE_COUNT], scratch[2];
    lt_bench_figures(streams, 2, 100, scratch, figures);
    assert_near(figures[LT_BENCH_TTFT_MS], 2500);
    assert_near(figures[LT_BENCH_PREFILL_RATE], 50);
    assert_near(figures[LT_BENCH_TPOT_MS], (1500 + 875) / 2.0);
    assert_near(figures[LT_BENCH_DECODE_RATE], 2);
    assert_near(figures[LT_BENCH_DECODE_WINDOW], 3);
    assert_near(figures[LT_BENCH_OUTPUT_RATE], 10 / 7.5);
}

static void place_in_the_batch_and_tokens_per_event_do_not_bias_the_rate(void **state) {
    (void)state;
    const lt_bench_stream streams[] = {
        {0, (double[]){1.00, 1.00, 2.00, 2.00, 3.00, 3.00, 4.00, 4.00}, .tokens = 8},
        {0, (double[]){1.01, 1.01, 2.01, 2.01, 3.01, 3.01, 4.01, 4.01}, .tokens = 8},
    };
    double figures[LT_BENCH_FIGURE_COUNT], scratch[2];
    lt_bench_figures(streams, 2, 1, scratch, figures);
    assert_near(figures[LT_BENCH_DECODE_RATE], 4);
}

static void accepted_drafts_are_not_steps(void **state) {
    (void)state;
    const lt_bench_stream stream = {0, (double[]){1, 2, 2, 2, 3}, .tokens = 5, .drafted_tokens = 4,
                                    .accepted_tokens = 2};
    double figures[LT_BENCH_FIGURE_COUNT], scratch[1];
    lt_bench_figures(&stream, 1, 1, scratch, figures);
    assert_near(figures[LT_BENCH_TPOT_MS], 500);
    assert_near(figures[LT_BENCH_STEP_MS], 1000);
    assert_near(figures[LT_BENCH_ACCEPTANCE], 0.5);
}

static void no_rate_is_made_up(void **state) {
    (void)state;
    double figures[LT_BENCH_FIGURE_COUNT], scratch[2];
    const lt_bench_stream one_after_another[] = {{0, (double[]){1, 2, 3}, .tokens = 3},
                                                 {0, (double[]){4, 5, 6}, .tokens = 3}};
    lt_bench_figures(one_after_another, 2, 1, scratch, figures);
    assert_true(isnan(figures[LT_BENCH_DECODE_RATE]));
    assert_near(figures[LT_BENCH_TPOT_MS], 1000);

    const lt_bench_stream prefill_only = {1, (double[]){3}, .tokens = 1};
    lt_bench_figures(&prefill_only, 1, 8192, scratch, figures);
    assert_near(figures[LT_BENCH_PREFILL_RATE], 4096);
    assert_true(isnan(figures[LT_BENCH_DECODE_RATE]) && isnan(figures[LT_BENCH_TPOT_MS]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(median_takes_the_middle),
        cmocka_unit_test(decode_rate_leaves_out_the_ramps),
        cmocka_unit_test(place_in_the_batch_and_tokens_per_event_do_not_bias_the_rate),
        cmocka_unit_test(accepted_drafts_are_not_steps),
        cmocka_unit_test(no_rate_is_made_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
