/* The parts of several ranks that need no process: messages, the hosts' terms, and the pools of --dp-attention, whose
 * steps reach a fake model for each rank through a socket. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/ranks/compatibility.h"
#include "daemon/ranks/steps.h"
#include "daemon/sched/dp_router.h"
#include "tests/unit/fake_model.h"

enum { RANKS = 4, SLOTS = 12, PAGES = 12, CONTEXT = 512, MAX_SEQUENCES = 256 };

static const lt_runner_info info = {.slots = SLOTS,
                                    .step_rows = 128,
                                    .prefill_chunk = 64,
                                    .max_context = CONTEXT,
                                    .max_drafts = 2,
                                    .pages = PAGES,
                                    .page_tokens = LT_PAGE_TOKENS};

typedef struct fake_rank {
    fake_model *model;
    lt_step_sequence inputs[LT_STEPS_IN_FLIGHT][SLOTS];
    struct lt_planned_setup setups[SLOTS];
    lt_plan plans[LT_STEPS_IN_FLIGHT];
    lt_rank_message order, answer;
    lt_step_result results[SLOTS];
} fake_rank;

static struct world {
    lt_dp_router *pools;
    fake_rank ranks[RANKS];
    int sockets[2];
    lt_rank_message sent;
    lt_joint_step steps[LT_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
    lt_sequence_state *sequences[MAX_SEQUENCES];
    int32_t count, released;
} world;

static int open_world(void **state) {
    (void)state;
    world = (struct world){0};
    lt_scheduler_options options = {SLOTS,
                                    info.step_rows,
                                    info.prefill_chunk,
                                    PAGES,
                                    .prefix_cache = true,
                                    .max_drafts = info.max_drafts,
                                    .adapts_drafts = true};
    world.pools = lt_dp_router_new(&options, RANKS);
    for (int i = 0; i < RANKS; i++)
        world.ranks[i].model = fake_model_new(&info);
    return socketpair(AF_UNIX, SOCK_STREAM, 0, world.sockets);
}

static int close_world(void **state) {
    (void)state;
    lt_dp_router_free(world.pools);
    for (fake_rank *rank = world.ranks; rank < world.ranks + RANKS; rank++) {
        fake_model_free(rank->model);
        lt_rank_message_free(&rank->order);
        lt_rank_message_free(&rank->answer);
    }
    for (int32_t i = 0; i < world.count; i++)
        lt_sequence_free(world.sequences[i]);
    lt_rank_message_free(&world.sent);
    close(world.sockets[0]);
    close(world.sockets[1]);
    return 0;
}

static void carry(lt_rank_message *to) {
    assert_int_equal(lt_rank_message_send(world.sockets[0], &world.sent), 0);
    assert_int_equal(lt_rank_message_receive(world.sockets[1], to, LT_MAX_RANK_MESSAGE_BYTES, true), 0);
}

static void submit(const lt_joint_step *step) {
    int32_t turn = (int32_t)(world.submitted++ % LT_STEPS_IN_FLIGHT), drafts = -1;
    for (int i = 0; i < RANKS; i++) {
        fake_rank *rank = &world.ranks[i];
        lt_plan *plan = &rank->plans[turn];
        *plan = (lt_plan){.inputs = rank->inputs[turn], .setups = rank->setups};
        const lt_step_shape sent[RANKS] = {[RANKS - 1].rows = i}, *shapes = NULL;
        lt_put_step(&world.sent, step->plans[i], sent, RANKS);
        carry(&rank->order);
        assert_true(lt_take_step(&rank->order, plan, SLOTS, &shapes, RANKS));
        assert_int_equal(shapes[RANKS - 1].rows, i);
        if (plan->count == 0)
            continue;
        assert_true(drafts < 0 || drafts == plan->drafts);
        drafts = plan->drafts;
        for (int32_t j = 0; j < plan->setup_count; j++)
            fake_model_setup_slot(rank->model, plan->setups[j].slot, &plan->setups[j].setup);
        fake_model_submit(rank->model, plan->inputs, plan->count, plan->drafts);
    }
}

static void collect(void) {
    int32_t turn = (int32_t)(world.collected++ % LT_STEPS_IN_FLIGHT);
    lt_joint_step *step = &world.steps[turn];
    for (int i = 0; i < RANKS; i++) {
        fake_rank *rank = &world.ranks[i];
        lt_put_results(&world.sent, &rank->plans[turn],
                       rank->plans[turn].count ? fake_model_collect(rank->model) : NULL);
        carry(&rank->answer);
        assert_true(lt_take_results(&rank->answer, step->plans[i], rank->results));
        step->results[i] = rank->results;
    }
    lt_dp_router_complete(world.pools, step, (double)(1 + lt_mix64(world.collected) % 100));
}

/* Returns whether there was anything to do. */
static bool advance(void) {
    lt_joint_step *step = &world.steps[world.submitted % LT_STEPS_IN_FLIGHT];
    if (world.submitted - world.collected < LT_STEPS_IN_FLIGHT && lt_dp_router_plan(world.pools, step))
        submit(step);
    else if (world.submitted > world.collected)
        collect();
    else
        return false;
    for (lt_updates updates; lt_dp_router_take_updates(world.pools, &updates, 1);)
        world.released += updates.progress.released;
    return true;
}

static void finish(void) {
    while (advance())
        continue;
    assert_int_equal(world.released, world.count);
}

/* Prompts of one family have the same tokens. */
static lt_sequence_state *add(int family, lt_task task) {
    int32_t prompt[CONTEXT];
    for (int32_t i = 0; i < task.prompt_tokens; i++)
        prompt[i] = (int32_t)(lt_mix64((uint64_t)family * CONTEXT + i) % FAKE_VOCAB);
    task.prompt = prompt;
    task.sampling.top_p = task.sampling.repetition_penalty = 1;
    lt_sequence_state **sequence = &world.sequences[world.count++];
    assert_int_equal(lt_sequence_new(&task, CONTEXT, sequence, NULL), 0);
    lt_dp_router_add(world.pools, *sequence);
    return *sequence;
}

static void test_every_rank_gets_its_steps_whole_with_two_in_flight(void **state) {
    (void)state;
    for (int i = 0; i < MAX_SEQUENCES; i++) {
        uint64_t dice = lt_mix64(i);
        add(i % 9, (lt_task){.prompt_tokens = 1 + (int32_t)(dice % 300),
                             .max_tokens = (int32_t)(dice >> 16 & 127),
                             .score_prompt = i % 5 == 0,
                             .sampling = {.frequency_penalty = i % 3 ? 0 : 1, .top_logprobs = i % 4}});
        for (uint64_t moves = dice >> 32 & 7; moves > 0; moves--)
            advance();
    }
    finish();
    for (int32_t i = 0; i < world.count; i++) {
        const lt_sequence_state *s = world.sequences[i];
        int32_t prompt = s->task.prompt_tokens;
        assert_int_equal(s->progress.generated, s->task.max_tokens);
        for (int32_t at = prompt; at < lt_sequence_length(s); at++)
            assert_int_equal(s->tokens[at],
                             fake_expected_sample(s->tokens, at, prompt, &s->task.sampling).chosen.token);
        for (int32_t at = 0; at < lt_sequence_targets(s); at++)
            assert_true(s->scores[at].logprob == fake_expected_score(s->tokens, at + 1, s->tokens[at + 1]).logprob);
    }
    lt_scheduler_stats stats = lt_dp_router_describe(world.pools);
    assert_true(stats.preemptions > 0);
    assert_true(stats.accepted_tokens > 0);
    assert_int_equal(stats.running + stats.waiting + stats.held_pages, 0);
}

static void test_new_prompts_go_to_the_least_loaded(void **state) {
    (void)state;
    int32_t heavy = add(0, (lt_task){.prompt_tokens = 500, .max_tokens = 1})->rank, held[RANKS] = {0};
    for (int i = 1; i <= 9; i++)
        held[add(i, (lt_task){.prompt_tokens = 10, .max_tokens = 1})->rank]++;
    for (int i = 0; i < RANKS; i++)
        assert_int_equal(held[i], i == heavy ? 0 : 3);
    finish();
}

static void test_a_prefix_draws_requests_until_its_rank_is_crowded(void **state) {
    (void)state;
    const lt_task task = {.prompt_tokens = 130, .max_tokens = 1};
    int32_t holder = add(0, task)->rank, held[RANKS] = {0};
    finish();
    for (int i = 0; i < 5; i++)
        assert_int_equal(add(0, task)->rank, holder);
    lt_task stranger = task;
    stranger.scope.uid = 1;
    assert_int_not_equal(add(0, stranger)->rank, holder);
    for (int i = 0; i < 100; i++)
        held[add(0, task)->rank]++;
    for (int i = 0; i < RANKS; i++)
        assert_in_range(held[i], 20, 30);
    finish();
}

static void test_a_user_who_fills_every_pool_does_not_hold_back_another(void **state) {
    (void)state;
    for (int i = 0; i < 200; i++)
        add(i, (lt_task){.prompt_tokens = 5, .max_tokens = 40});
    for (int i = 0; i < 10; i++)
        advance();
    for (int i = 0; i < 8; i++)
        add(i, (lt_task){.prompt_tokens = 5, .max_tokens = 5, .uid = 1, .scope.uid = 1});
    while (world.released < 8)
        assert_true(advance());
    for (int32_t i = 0; i < world.count; i++)
        assert_int_equal(world.sequences[i]->progress.outcome != 0, i >= 200);
    finish();
}

static void test_a_step_that_is_cut_short_or_too_large_is_not_taken(void **state) {
    (void)state;
    int32_t rank = add(0, (lt_task){.prompt_tokens = 9, .max_tokens = 1, .sampling.presence_penalty = 1})->rank;
    assert_true(lt_dp_router_plan(world.pools, &world.steps[0]));
    const lt_step_shape sent[RANKS] = {0}, *shapes = NULL;
    lt_put_step(&world.sent, world.steps[0].plans[rank], sent, RANKS);
    lt_plan plan = {.inputs = world.ranks[0].inputs[0], .setups = world.ranks[0].setups};
    for (uint32_t size = 0; size <= world.sent.head.size; size++) {
        lt_rank_message cut = world.sent;
        cut.head.size = size;
        assert_int_equal(lt_take_step(&cut, &plan, SLOTS, &shapes, RANKS), size == world.sent.head.size);
    }
    assert_false(lt_take_step(&world.sent, &plan, 0, &shapes, RANKS));
}

static void test_a_message_may_arrive_a_byte_at_a_time(void **state) {
    (void)state;
    const struct {
        uint32_t kind, size;
        int32_t stamp;
    } sent = {LT_RANK_STOP, sizeof(int32_t), 77};
    lt_rank_message *message = &world.ranks[0].order;
    for (size_t i = 0; i < sizeof sent; i++) {
        assert_int_equal(lt_rank_message_receive(world.sockets[1], message, 4, false), -EAGAIN);
        assert_int_equal(write(world.sockets[0], (const char *)&sent + i, 1), 1);
    }
    assert_int_equal(lt_rank_message_receive(world.sockets[1], message, 4, false), 0);
    int32_t stamp = 0;
    assert_true(lt_rank_message_read(message, LT_RANK_STOP, &stamp, sizeof stamp));
    assert_int_equal(stamp, 77);

    assert_int_equal(lt_rank_send(world.sockets[0], LT_RANK_STOP, "12345", 5), 0);
    assert_int_equal(lt_rank_message_receive(world.sockets[1], message, 4, true), -EMSGSIZE);
    shutdown(world.sockets[1], SHUT_WR);
    assert_int_equal(lt_rank_message_receive(world.sockets[0], &world.sent, 4, true), -ECONNRESET);
}

static void test_terms_name_their_first_difference(void **state) {
    (void)state;
    static const char ours[] = "latentd's version=1.0\n--mtp=auto\n";
    lt_error error;
    assert_int_equal(lt_compatibility_compare(ours, ours, &error), 0);
    assert_int_equal(lt_compatibility_compare(ours, "latentd's version=1.0.1\n--mtp=2\n", &error), -EINVAL);
    assert_string_equal(error.message, "latentd's version is 1.0 on the coordinator, but 1.0.1 on the joining host");
    const char *const others[] = {"", "latentd's version=1.0", "latentd's version=1.0\n--mtp=auto\n--new=1\n", "x\n"};
    for (size_t i = 0; i < LT_COUNT(others); i++)
        assert_int_equal(lt_compatibility_compare(ours, others[i], &error), -EPROTO);
}

static lt_config read_flags(char *first, char *second) {
    char *flags[] = {"latentd", "--config=/dev/null", "--model=m", first, second};
    lt_config config;
    assert_int_equal(lt_config_read(LT_COUNT(flags), flags, &config, NULL), 0);
    return config;
}

static void test_gpus_give_the_ranks_and_ranks_the_gpus(void **state) {
    (void)state;
    lt_config named = read_flags("--device=cuda:3,1,3", "--tp=auto");
    assert_true(named.ranks == 3 && named.chooses_layout);
    assert_true(lt_gpu_of_rank(&named, 1) == 1 && lt_gpu_of_rank(&named, 2) == 3);
    lt_config counted = read_flags("--device=cuda", "--tp=8");
    assert_true(counted.ranks == 8 && !counted.chooses_layout && lt_gpu_of_rank(&counted, 5) == 5);
    assert_false(read_flags("--device=cuda:0,1", "--ep=1").chooses_layout);
    assert_false(read_flags("--device=cuda:2", "--tp=auto").chooses_layout);
}

#define IN_WORLD(test) cmocka_unit_test_setup_teardown(test, open_world, close_world)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_WORLD(test_every_rank_gets_its_steps_whole_with_two_in_flight),
        IN_WORLD(test_new_prompts_go_to_the_least_loaded),
        IN_WORLD(test_a_prefix_draws_requests_until_its_rank_is_crowded),
        IN_WORLD(test_a_user_who_fills_every_pool_does_not_hold_back_another),
        IN_WORLD(test_a_step_that_is_cut_short_or_too_large_is_not_taken),
        IN_WORLD(test_a_message_may_arrive_a_byte_at_a_time),
        cmocka_unit_test(test_terms_name_their_first_difference),
        cmocka_unit_test(test_gpus_give_the_ranks_and_ranks_the_gpus),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
