/* How the scheduler treats a newcomer, at a GPU's sizes. No model runs: every token drawn is 0. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "tests/unit/rig.h"

enum { SLOTS = 256, CHUNK = 8192, PARITY = 4800, LONG = 100000, MOST_SEQUENCES = 1024 };

static const double SECONDS_PER_WORK = 25e-6;

typedef struct bench {
    lt_scheduler *scheduler;
    lt_sequence_state *sequences[MOST_SEQUENCES];
    int count;
    int32_t longest_chunk; /* of the latest step */
} bench;

static bench open_paced_bench(int32_t pages, lt_prefill_cost cost, double step_seconds) {
    lt_scheduler_options options = {SLOTS, CHUNK + SLOTS - 1,    CHUNK,
                                    pages, .prefill_cost = cost, .step_seconds = step_seconds};
    return (bench){.scheduler = lt_scheduler_new(&options)};
}

static bench open_bench(int32_t pages) {
    return open_paced_bench(pages, (lt_prefill_cost){.paged.parity = PARITY}, 0);
}

static void close_bench(bench *b) {
    lt_scheduler_free(b->scheduler);
    for (int i = 0; i < b->count; i++)
        lt_sequence_free(b->sequences[i]);
}

static lt_sequence_state *add(bench *b, uint32_t uid, uint32_t tenant, int32_t prompt_tokens, int32_t max_tokens) {
    static const int32_t zeros[LONG];
    lt_task task = rig_task_of(uid, tenant, (lt_task){zeros, prompt_tokens, max_tokens, .sampling = rig_plain});
    assert_int_equal(lt_sequence_new(&task, INT32_MAX, &b->sequences[b->count], NULL), 0);
    lt_scheduler_add(b->scheduler, b->sequences[b->count]);
    return b->sequences[b->count++];
}

/* Returns its work, in rows at the start of a prompt. */
static double step(bench *b) {
    static const lt_sampled zero;
    static const int32_t none;
    lt_step_result results[SLOTS];
    const lt_plan *plan = lt_scheduler_plan(b->scheduler);
    assert_non_null(plan);
    double work = 0;
    b->longest_chunk = 0;
    for (int32_t i = 0; i < plan->count; i++) {
        const lt_step_sequence *input = &plan->inputs[i];
        work += input->rows * (1 + (input->position + input->rows / 2.0) / PARITY);
        b->longest_chunk = LT_MAX(b->longest_chunk, input->rows);
        results[i] = (lt_step_result){.sampled = &zero, .accepted = &none};
    }
    lt_scheduler_complete(b->scheduler, results, work * SECONDS_PER_WORK);
    return work;
}

static void a_lone_prompt_takes_full_chunks(void **state) {
    (void)state;
    bench b = open_bench(4096);
    const lt_sequence_state *prompt = add(&b, 1, 0, LONG, 1);
    for (step(&b); !prompt->progress.generated; step(&b))
        assert_int_equal(b.longest_chunk, CHUNK);
    assert_int_equal(b.longest_chunk, LONG % CHUNK);
    close_bench(&b);
}

static void beside_a_stream_it_runs_in_steps_of_equal_work(void **state) {
    (void)state;
    bench b = open_bench(4096);
    const lt_sequence_state *stream = add(&b, 1, 0, 8, 1000);
    step(&b);
    const lt_sequence_state *prompt = add(&b, 1, 0, LONG, 1);
    int32_t steps = 2;
    for (double work = step(&b); !prompt->progress.generated; work = step(&b), steps++)
        assert_in_range(work, 1.2 * CHUNK, 1.25 * CHUNK);
    assert_int_equal(stream->progress.generated, steps);
    close_bench(&b);
}

static void timed_steps_keep_to_their_seconds(void **state) {
    (void)state;
    bench b = open_paced_bench(4096, (lt_prefill_cost){.paged.parity = PARITY}, 0.1);
    add(&b, 1, 0, 8, 1000);
    const lt_sequence_state *prompt = add(&b, 1, 0, LONG, 1);
    step(&b);
    for (double work = step(&b); !prompt->progress.generated; work = step(&b))
        assert_in_range(work * SECONDS_PER_WORK * 1e3, 95, 101);
    close_bench(&b);
}

/* One rank of eight of R1: the bound must not push its chunks into the absorbed form, which is three times the work. */
static void chunks_stay_long_enough_for_expanded_attention(void **state) {
    (void)state;
    enum { WAVE = 1024 };
    bench b = open_paced_bench(4096, (lt_prefill_cost){{PARITY, 0}, {PARITY * 1088 / 320, 410}, WAVE}, 0);
    add(&b, 1, 0, 8, 1000);
    step(&b);
    const lt_sequence_state *prompt = add(&b, 1, 0, LONG, 1);
    for (step(&b); !prompt->progress.generated; step(&b))
        assert_true(b.longest_chunk >= WAVE && b.longest_chunk % WAVE == 0);
    close_bench(&b);
}

static void no_step_is_queued_behind_a_long_one(void **state) {
    (void)state;
    bench b = open_paced_bench(4096, (lt_prefill_cost){.paged.parity = PARITY}, 0.1);
    add(&b, 1, 0, 8, 1000);
    assert_non_null(lt_scheduler_plan(b.scheduler));
    assert_false(lt_scheduler_is_saturated(b.scheduler));
    add(&b, 1, 0, LONG, 1);
    assert_non_null(lt_scheduler_plan(b.scheduler));
    assert_true(lt_scheduler_is_saturated(b.scheduler));
    close_bench(&b);
}

static void a_chat_is_answered_by_the_next_step_and_that_is_short(void **state) {
    (void)state;
    bench b = open_bench(8192);
    for (uint32_t uid = 1; uid <= 3; uid++)
        add(&b, uid, 0, LONG, 1);
    for (uint32_t i = 0; i < 40; i++) {
        for (uint32_t j = 0; j <= i % 5; j++)
            step(&b);
        const lt_sequence_state *chat = add(&b, 4, 0, 50, 1);
        assert_in_range(step(&b), 50, CHUNK / 3);
        assert_int_equal(chat->progress.generated, 1);
    }
    close_bench(&b);
}

static void so_is_one_behind_its_own_tenants_long_prompts(void **state) {
    (void)state;
    bench b = open_bench(8192);
    for (int i = 0; i < 4; i++)
        add(&b, 1, 0, LONG, 1);
    step(&b);
    const lt_sequence_state *chat = add(&b, 1, 0, 50, 1);
    step(&b);
    assert_int_equal(chat->progress.generated, 1);
    close_bench(&b);
}

/* A chat that arrives just after a step has begun waits for that step and for its own. */
static void chats_that_come_and_go_wait_under_300_ms_and_then_chunks_are_full_again(void **state) {
    (void)state;
    bench b = open_paced_bench(4096, (lt_prefill_cost){.paged.parity = PARITY}, 0.18);
    const lt_sequence_state *prompt = add(&b, 1, 0, LONG, 1);
    step(&b);
    add(&b, 2, 0, 50, 1);
    step(&b);
    for (int i = 0; i < 12; i++) {
        for (int j = 0; j < i % 4; j++)
            step(&b);
        double work = step(&b);
        const lt_sequence_state *chat = add(&b, 2, 0, 50, 1);
        work += step(&b);
        assert_int_equal(chat->progress.generated, 1);
        assert_in_range(work * SECONDS_PER_WORK * 1e3, 100, 300);
    }
    for (int i = 0; i < 16; i++)
        step(&b);
    assert_int_equal(b.longest_chunk, CHUNK);
    assert_int_equal(prompt->progress.generated, 0);
    close_bench(&b);
}

static void a_new_user_displaces_the_latest_request_of_the_heaviest(void **state) {
    (void)state;
    bench b = open_bench(4096);
    for (uint32_t i = 0; i < 2 * SLOTS; i++)
        add(&b, i < 56 ? 1 : 2, i < 56 ? i : 0, 8, 1000);
    step(&b);
    const lt_sequence_state *chat = add(&b, 3, 0, 50, 10);
    step(&b);
    assert_int_equal(chat->progress.generated, 1);
    assert_int_equal(lt_scheduler_describe(b.scheduler).preemptions, 1);
    assert_int_equal(b.sequences[SLOTS - 1]->slot, LT_NO_SLOT);
    close_bench(&b);
}

static void a_prompt_beyond_its_share_displaces_and_blocks_nobody(void **state) {
    (void)state;
    bench b = open_bench(200);
    for (int i = 0; i < 16; i++)
        add(&b, 1, 0, 600, 1000);
    step(&b);
    step(&b);
    const lt_sequence_state *large = add(&b, 2, 0, 150 * LT_PAGE_TOKENS, 1), *chat = add(&b, 3, 0, 50, 1);
    step(&b);
    assert_true(large->slot == LT_NO_SLOT && chat->progress.generated == 1);
    assert_int_equal(lt_scheduler_describe(b.scheduler).preemptions, 0);
    close_bench(&b);
}

static void a_lone_tenant_is_admitted_in_order_and_never_preempted_for_a_slot(void **state) {
    (void)state;
    bench b = open_bench(1 << 14);
    for (int i = 0; i < MOST_SEQUENCES; i++)
        add(&b, 1, 0, 8, 600 + i % 100);
    while (!b.sequences[MOST_SEQUENCES - 1]->progress.generated) {
        step(&b);
        for (int i = 1; i < MOST_SEQUENCES; i++)
            assert_true(b.sequences[i - 1]->has_run >= b.sequences[i]->has_run);
    }
    assert_int_equal(lt_scheduler_describe(b.scheduler).preemptions, 0);
    close_bench(&b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lone_prompt_takes_full_chunks),
        cmocka_unit_test(beside_a_stream_it_runs_in_steps_of_equal_work),
        cmocka_unit_test(timed_steps_keep_to_their_seconds),
        cmocka_unit_test(chunks_stay_long_enough_for_expanded_attention),
        cmocka_unit_test(no_step_is_queued_behind_a_long_one),
        cmocka_unit_test(a_chat_is_answered_by_the_next_step_and_that_is_short),
        cmocka_unit_test(so_is_one_behind_its_own_tenants_long_prompts),
        cmocka_unit_test(chats_that_come_and_go_wait_under_300_ms_and_then_chunks_are_full_again),
        cmocka_unit_test(a_new_user_displaces_the_latest_request_of_the_heaviest),
        cmocka_unit_test(a_prompt_beyond_its_share_displaces_and_blocks_nobody),
        cmocka_unit_test(a_lone_tenant_is_admitted_in_order_and_never_preempted_for_a_slot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
