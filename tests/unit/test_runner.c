/* The runner on a mock GPU with synthetic weights: steps in flight, graphs and their padding, and the memory budget. */
#include <errno.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "model/memory/budget.h"
#include "model/weights/dtypes.h"
#include "tests/unit/config_folder.h"
#include "tests/unit/queued_backend.h"

#include <cmocka.h>

#define GIB ((size_t)1 << 30)

enum { STREAMS = 9, PAGES_EACH = 3, LENGTH = PAGES_EACH * LT_PAGE_TOKENS, VOCAB = 301, REPLY = 6 };

static const lt_sampling greedy = {.top_p = 1, .repetition_penalty = 1};
static int32_t text[STREAMS][LENGTH], tables[STREAMS][PAGES_EACH];

static int make_streams(void **state) {
    (void)state;
    for (int32_t s = 0; s < STREAMS; s++) {
        for (int32_t i = 0; i < LENGTH; i++)
            text[s][i] = (int32_t)(lt_mix64(s * LENGTH + i + 1) % VOCAB);
        for (int32_t i = 0; i < PAGES_EACH; i++)
            tables[s][i] = (PAGES_EACH - 1 - i) * STREAMS + s;
    }
    return 0;
}

typedef struct rig {
    lt_backend *backend;
    lt_runner *runner;
    queued_tally *tally;
    int32_t drafts; /* that each step makes */
} rig;

static lt_runner_options small_options(const char *config) {
    return (lt_runner_options){.model_dir = config_folder(config, ""),
                               .kv_dtype = LT_FP8,
                               .kv_tokens = STREAMS * LENGTH,
                               .max_batch = STREAMS + 1,
                               .prefill_chunk = STREAMS * LT_PAGE_TOKENS,
                               .graphs = true,
                               .synthetic_weights = true};
}

static rig open_rig(lt_runner_options options, bool poison) {
    rig r = {.backend = queued_backend_open((queued_settings){.free_bytes = 8 * GIB, .poison = poison})};
    lt_error error;
    if (lt_runner_open(r.backend, &options, &r.runner, &error))
        fail_msg("%s", error.message);
    r.tally = queued_backend_tally(r.backend);
    *r.tally = (queued_tally){.graphs = r.tally->graphs, .allocations = r.tally->allocations};
    return r;
}

static void close_rig(rig r) {
    lt_runner_close(r.runner);
    r.backend->device->close(r.backend);
}

static lt_step_sequence chunk(int32_t stream, int32_t position, int32_t rows) {
    return (lt_step_sequence){.slot = stream,
                              .rows = rows,
                              .tokens = text[stream] + position,
                              .position = position,
                              .pages = tables[stream],
                              .page_count = PAGES_EACH};
}

static void submit(rig r, const lt_step_sequence *sequences, int32_t count) {
    lt_error error;
    if (lt_runner_submit(r.runner, sequences, count, r.drafts, NULL, NULL, &error))
        fail_msg("%s", error.message);
}

static const lt_step_result *collect(rig r) {
    const lt_step_result *results = NULL;
    assert_int_equal(lt_runner_collect(r.runner, &results, NULL), 0);
    return results;
}

static void assert_close(float got, float want, float tolerance) {
    if (!(fabsf(got - want) <= tolerance))
        fail_msg("%g is not within %g of %g", got, tolerance, want);
}

/* Prompts end just short of a page, and each step is submitted before the one before it is collected. */
static void generate(rig r, int32_t streams, lt_token_logprob replies[][REPLY]) {
    lt_step_sequence step[STREAMS] = {0};
    for (int32_t s = 0; s < streams; s++) {
        step[s] = chunk(s, 0, LT_PAGE_TOKENS - 1 - s);
        step[s].sampling = &greedy;
    }
    submit(r, step, streams);
    for (int32_t s = 0; s < streams; s++) {
        step[s].tokens = NULL;
        step[s].rows = 1;
    }
    for (int32_t i = 0; i < REPLY; i++) {
        if (i + 1 < REPLY)
            submit(r, step, streams);
        const lt_step_result *results = collect(r);
        for (int32_t s = 0; s < streams; s++)
            replies[s][i] = results[s].sampled->chosen;
    }
}

static void check_graphs_against_plain_steps(lt_runner_options options) {
    lt_token_logprob want[STREAMS][REPLY];
    options.graphs = false;
    rig plain = open_rig(options, false);
    generate(plain, STREAMS, want);
    assert_int_equal(plain.tally->graph_launches, 0);
    close_rig(plain);

    static const int32_t padded[STREAMS + 1] = {0, 1, 2, 4, 4, 8, 8, 8, 8, STREAMS + 1};
    options.graphs = true;
    rig r = open_rig(options, true);
    for (int32_t streams = 1; streams <= STREAMS; streams++) {
        lt_token_logprob got[STREAMS][REPLY];
        generate(r, streams, got);
        assert_int_equal(r.tally->last_rows, padded[streams]);
        for (int32_t s = 0; s < streams; s++) {
            for (int32_t i = 0; i < REPLY; i++) {
                assert_int_equal(got[s][i].token, want[s][i].token);
                assert_close(got[s][i].logprob, want[s][i].logprob, 2e-3F);
            }
        }
    }
    assert_int_equal(r.tally->direct_steps, STREAMS);
    assert_int_equal(r.tally->graph_launches, STREAMS * (REPLY - 1));
    assert_int_equal(r.tally->copies, 2 * STREAMS * REPLY);
    assert_int_equal(r.tally->waits, STREAMS * REPLY);
    close_rig(r);
}

static void with_kept_weights_a_graph_is_captured_after_its_first_step(void **state) {
    (void)state;
    lt_persistent_memory memory = {.weights.fd = -1, .pool.fd = -1, .tables.fd = -1};
    lt_runner_options options = small_options(config_small_v3);
    options.persistent = &memory;
    lt_token_logprob replies[2][STREAMS][REPLY];
    for (int restarts = 0; restarts < 2; restarts++) {
        rig r = open_rig(options, false);
        memory.pool.objection = NULL;
        assert_int_equal(r.tally->graphs, restarts ? 0 : 5);
        generate(r, 3, replies[restarts]);
        assert_int_equal(r.tally->graphs, restarts ? 1 : 5);
        assert_int_equal(r.tally->graph_launches, REPLY - 1 - restarts);
        close_rig(r);
    }
    assert_memory_equal(replies[0], replies[1], 3 * sizeof replies[0][0]);
    close(memory.weights.fd);
    close(memory.pool.fd);
}

static void nan_in_padding_never_reaches_a_latent_model(void **state) {
    (void)state;
    lt_runner_options options = small_options(config_small_v3);
    check_graphs_against_plain_steps(options);
    options.quantize = LT_QUANTIZE_FP8;
    check_graphs_against_plain_steps(options);
}

static void nan_in_padding_never_reaches_a_dense_model(void **state) {
    (void)state;
    check_graphs_against_plain_steps(small_options(config_small_qwen2));
}

/* Two tokens are all that the bias leaves, so that a random drafter is often right. */
static const lt_sampling two_tokens = {.temperature = 1, .top_p = 1, .repetition_penalty = 1, .has_bias = true};

enum { DRAFTED_REPLY = 24, DRAFTED_PROMPT = 2 * LT_PAGE_TOKENS - 9 };

typedef struct drafted_reply {
    lt_token_logprob tokens[DRAFTED_REPLY + LT_MAX_DRAFTS];
    int32_t count, steps;
} drafted_reply;

/* Runs the prompts' last chunks in `step`, then decodes until every stream has its reply. */
static void generate_drafted(rig r, lt_step_sequence *step, int32_t streams, drafted_reply *replies) {
    const lt_slot_setup setup = {.biases = (const lt_logit_bias[]){{5, 50}, {6, 50}}, .bias_count = 2};
    for (int32_t s = 0; s < streams; s++) {
        assert_int_equal(lt_runner_setup_slot(r.runner, step[s].slot, &setup, NULL), 0);
        step[s].sampling = &two_tokens;
        replies[step[s].slot] = (drafted_reply){0};
    }
    while (streams > 0) {
        submit(r, step, streams);
        const lt_step_result *results = collect(r);
        int32_t going = 0;
        for (int32_t s = 0; s < streams; s++) {
            drafted_reply *reply = &replies[step[s].slot];
            reply->steps++;
            for (int32_t i = 0; i <= *results[s].accepted; i++)
                reply->tokens[reply->count++] = results[s].sampled[i].chosen;
            step[s].tokens = NULL;
            step[s].follows_shared = false;
            step[s].rows = 1 + r.drafts;
            if (reply->count < DRAFTED_REPLY)
                step[going++] = step[s];
        }
        streams = going;
    }
}

static lt_runner_options drafting_options(void) {
    lt_runner_options options = small_options(config_small_v3);
    options.model_dir = config_folder(config_small_v3, "'num_nextn_predict_layers': 1");
    options.drafter = true;
    return options;
}

static void generate_from_prompts(rig r, int32_t streams, drafted_reply *replies) {
    lt_step_sequence step[STREAMS];
    for (int32_t s = 0; s < streams; s++)
        step[s] = chunk(s, 0, DRAFTED_PROMPT - s);
    generate_drafted(r, step, streams, replies);
}

static void assert_same_reply(const drafted_reply *got, const drafted_reply *want) {
    for (int32_t i = 0; i < DRAFTED_REPLY; i++) {
        assert_int_equal(got->tokens[i].token, want->tokens[i].token);
        assert_close(got->tokens[i].logprob, want->tokens[i].logprob, 2e-3F);
    }
}

static void drafts_in_padded_graphs_change_no_token(void **state) {
    (void)state;
    enum { TOGETHER = 3 };
    drafted_reply want[TOGETHER], got[TOGETHER];
    lt_runner_options options = drafting_options();
    options.drafter = false;
    rig plain = open_rig(options, false);
    generate_from_prompts(plain, TOGETHER, want);
    close_rig(plain);

    rig r = open_rig(drafting_options(), true);
    for (r.drafts = 0; r.drafts <= LT_MAX_MTP_DRAFTS; r.drafts++) {
        r.tally->graph_launches = 0;
        generate_from_prompts(r, TOGETHER, got);
        assert_int_equal(r.tally->graph_launches, LT_MAX(LT_MAX(got[0].steps, got[1].steps), got[2].steps) - 1);
        for (int32_t s = 0; s < TOGETHER; s++) {
            assert_same_reply(&got[s], &want[s]);
            assert_int_equal(got[s].steps<DRAFTED_REPLY, r.drafts> 0);
        }
    }
    close_rig(r);
}

/* The pool starts as NaN, so a gap in the drafter's cache would spoil every draft. */
static void the_drafter_follows_chunks_and_shared_pages(void **state) {
    (void)state;
    drafted_reply whole, replies[STREAMS];
    rig r = open_rig(drafting_options(), true);
    r.drafts = 2;
    generate_from_prompts(r, 1, &whole);

    lt_step_sequence part = chunk(0, 0, 1);
    part.slot = 1;
    part.pages = tables[1];
    for (; part.position + part.rows < DRAFTED_PROMPT; part.position += part.rows, part.rows += 20) {
        part.tokens = text[0] + part.position;
        part.next_token = part.tokens[part.rows];
        submit(r, &part, 1);
        collect(r);
    }
    lt_step_sequence step[] = {chunk(0, part.position, DRAFTED_PROMPT - part.position),
                               chunk(0, LT_PAGE_TOKENS, DRAFTED_PROMPT - LT_PAGE_TOKENS)};
    step[0].slot = 1;
    step[0].pages = tables[1];
    const int32_t sharing[] = {tables[0][0], tables[2][1], tables[2][2]};
    step[1].slot = 2;
    step[1].pages = sharing;
    step[1].follows_shared = true;
    step[1].previous_token = text[0][LT_PAGE_TOKENS - 1];
    generate_drafted(r, step, 2, replies);
    for (int32_t slot = 1; slot <= 2; slot++) {
        assert_same_reply(&replies[slot], &whole);
        assert_int_equal(replies[slot].steps, whole.steps);
    }
    assert_true(whole.steps < DRAFTED_REPLY);
    close_rig(r);
}

static void scores_do_not_depend_on_chunks_or_neighbours(void **state) {
    (void)state;
    enum { ROWS = LENGTH - 1, TOGETHER = 2 };
    rig r = open_rig(small_options(config_small_v3), true);
    lt_step_sequence step[TOGETHER];
    for (int32_t s = 0; s < TOGETHER; s++) {
        step[s] = chunk(s, 0, ROWS);
        step[s].targets = text[s] + 1;
        step[s].target_count = ROWS;
    }
    step[1].sampling = &greedy;
    submit(r, step, TOGETHER); /* more rows than the logits hold at once */
    const lt_step_result *results = collect(r);
    lt_scored want[ROWS];
    memcpy(want, results[1].scored, sizeof want);
    assert_null(results[0].sampled);
    assert_int_equal(results[1].sampled->chosen.token, want[ROWS - 1].argmax);

    for (int32_t position = 0, size = 1; position < ROWS; position += size, size += 11) {
        lt_step_sequence part = chunk(1, position, LT_MIN(size, ROWS - position));
        part.pages = tables[4];
        part.targets = text[1] + position + 1;
        part.target_count = part.rows;
        submit(r, &part, 1);
        results = collect(r);
        for (int32_t i = 0; i < part.rows; i++)
            assert_close(results[0].scored[i].logprob, want[position + i].logprob, 2e-3F);
    }
    close_rig(r);
}

static void each_slot_gets_its_own_setup(void **state) {
    (void)state;
    rig r = open_rig(small_options(config_small_qwen2), false);
    const lt_sampling biased = {.top_p = 1, .repetition_penalty = 1, .frequency_penalty = 100, .has_bias = true};
    lt_step_sequence step[STREAMS];
    for (int32_t s = 0; s < STREAMS; s++) {
        /* Token s has the larger bias but was generated already, and token 20 + s is only in the prompt. */
        const lt_logit_bias biases[] = {{s, 90}, {20 + s, 50}};
        const lt_slot_setup setup = {(const int32_t[]){20 + s, s}, 1, 2, biases, LT_COUNT(biases)};
        assert_int_equal(lt_runner_setup_slot(r.runner, s, &setup, NULL), 0);
        step[s] = chunk(s, 0, 2);
        step[s].sampling = &biased;
    }
    submit(r, step, STREAMS);
    const lt_step_result *results = collect(r);
    for (int32_t s = 0; s < STREAMS; s++)
        assert_int_equal(results[s].sampled->chosen.token, 20 + s);
    const lt_slot_setup outside = {.biases = &(lt_logit_bias){VOCAB, 1}, .bias_count = 1};
    assert_int_equal(lt_runner_setup_slot(r.runner, 0, &outside, NULL), -EINVAL);
    close_rig(r);
}

static void bad_steps_never_reach_the_device(void **state) {
    (void)state;
    rig r = open_rig(small_options(config_small_qwen2), false);
    lt_step_sequence bad[8];
    for (size_t i = 0; i < LT_COUNT(bad); i++)
        bad[i] = chunk(0, 64, 1);
    bad[0].slot = STREAMS + 1;
    bad[1].rows = 0;
    bad[2].tokens = (const int32_t[]){VOCAB};
    bad[3].position = 1024;
    bad[4].page_count = 1;
    bad[5].pages = (const int32_t[]){0, STREAMS * PAGES_EACH};
    bad[6].targets = (const int32_t[]){-1};
    bad[6].target_count = 1;
    bad[7].sampling = &(lt_sampling){.top_logprobs = LT_MAX_TOP_LOGPROBS + 1};
    for (size_t i = 0; i < LT_COUNT(bad); i++)
        assert_int_equal(lt_runner_submit(r.runner, &bad[i], 1, 0, NULL, NULL, NULL), -EINVAL);
    assert_int_equal(r.tally->copies, 0);

    lt_step_sequence good = chunk(0, 0, 3);
    submit(r, &good, 1);
    submit(r, &good, 1);
    assert_int_equal(lt_runner_submit(r.runner, &good, 1, 0, NULL, NULL, NULL), -EBUSY);
    close_rig(r);
}

static void synthetic_weights_stay_tame_and_spread_the_routing(void **state) {
    (void)state;
    enum { LAYERS = 24, ROUTED = 16, PICKS = 3 };
    lt_runner_options options = small_options(config_small_v3);
    options.model_dir = config_folder(config_small_v3, "'num_hidden_layers': 61, 'routed_scaling_factor': 2.5");
    options.synthetic_layers = LAYERS + 1;
    options.quantize = LT_QUANTIZE_FP8;
    options.graphs = false;
    options.prefill_chunk = LENGTH;
    rig r = open_rig(options, false);
    lt_step_sequence step = chunk(0, 0, LENGTH);
    step.sampling = &greedy;
    submit(r, &step, 1);
    assert_true(isfinite(collect(r)->sampled->chosen.logprob));
    assert_true(r.tally->largest_residual > 1 && r.tally->largest_residual < 6);
    int32_t fair = LENGTH * PICKS / ROUTED;
    for (int32_t expert = 0; expert < ROUTED; expert++)
        assert_in_range(r.tally->busiest[expert], fair, 3 * fair);
    assert_int_equal(r.tally->busiest[ROUTED], LENGTH);
    close_rig(r);
}

static bool give_up(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    ++*(int *)context;
    return done_bytes < total_bytes / 2;
}

static void assert_refused(lt_runner_options options, size_t free_bytes, int status, const char *cause) {
    lt_backend *backend = queued_backend_open((queued_settings){.free_bytes = free_bytes});
    lt_runner *runner = NULL;
    lt_error error = {""};
    assert_int_equal(lt_runner_open(backend, &options, &runner, &error), status);
    if (!strstr(error.message, cause))
        fail_msg("\"%s\" lacks \"%s\"", error.message, cause);
    backend->device->close(backend);
}

static void refusals_give_figures_and_leak_nothing(void **state) {
    (void)state;
    int calls = 0;
    lt_runner_options options = {.model_dir = config_folder(config_v2_lite, ""),
                                 .kv_dtype = LT_FP8,
                                 .synthetic_weights = true,
                                 .progress = give_up,
                                 .context = &calls};
    assert_refused(options, 24 * GIB, -ENOMEM, "weights 29.26 GiB");
    assert_refused(options, 24 * GIB, -ENOMEM, "24.00 GiB is free; --quantize fp8");
    options.kv_tokens = 1000000;
    assert_refused(options, 40 * GIB, -ENOMEM, "KV cache 16.19 GiB for 1000000 tokens");
    options.max_context = 163841;
    assert_refused(options, 80 * GIB, -EINVAL, "limit of 163840");
    options.max_context = 2000;
    options.kv_tokens = 1000;
    assert_refused(options, 80 * GIB, -EINVAL, "does not fit in --kv-tokens 1000");
    options.max_context = 0;
    options.synthetic_layers = 28;
    assert_refused(options, 80 * GIB, -EINVAL, "--synthetic-layers");
    options.synthetic_layers = 0;
    options.kv_dtype = LT_F32;
    assert_refused(options, 80 * GIB, -EINVAL, "only on the CPU");
    assert_int_equal(calls, 0);

    options.kv_dtype = LT_BF16;
    options.model_dir = config_folder(config_small_v3, "");
    assert_refused(options, 80 * GIB, -ECANCELED, "cancelled");
    assert_true(calls > 1);
}

static lt_runner_info budget_for(const char *changes, size_t free_bytes) {
    lt_model model = {.backend = queued_backend_open((queued_settings){.free_bytes = free_bytes})};
    model.backend->act = LT_BF16;
    lt_runner_info info;
    lt_model_source source = {0};
    lt_runner_options options = {
        .model_dir = config_folder(config_v2_lite, changes), .quantize = LT_QUANTIZE_FP8, .synthetic_weights = true};
    assert_int_equal(lt_source_open(&source, &options, &(lt_reporter){0}, NULL), 0);
    model.share = source.share;
    model.config = source.config;
    assert_int_equal(lt_weights_lay_out(&model.weights, &source, NULL, NULL), 0);
    lt_source_close(&source);
    assert_int_equal(lt_budget(&model, &(lt_runner_options){.kv_dtype = LT_FP8}, &info, NULL), 0);
    assert_int_equal(model.limits.gated_rows, 2 * 11008);
    lt_weights_free(&model.weights);
    model.backend->device->close(model.backend);

    assert_true(info.work_bytes + lt_gpu_reserve_bytes(model.share.layout) < 3 * GIB);
    assert_in_range(free_bytes - info.weight_bytes - info.work_bytes - info.kv_bytes, GIB, GIB + (2 << 20));
    return info;
}

static void a_gpu_gives_what_is_left_to_the_kv_cache(void **state) {
    (void)state;
    lt_runner_info roomy = budget_for("", 80 * GIB);
    assert_int_equal(roomy.slots, 256);
    assert_int_equal(roomy.prefill_chunk, 8192);
    assert_int_equal(roomy.max_context, 163840);

    lt_runner_info wide =
        budget_for("'hidden_size': 7168, 'num_attention_heads': 128, 'num_hidden_layers': 8", 80 * GIB);
    assert_in_range(wide.prefill_chunk, 1024, 8191);

    lt_runner_info tight = budget_for("", 18 * GIB);
    assert_int_equal(tight.max_context, tight.pages * LT_PAGE_TOKENS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nan_in_padding_never_reaches_a_latent_model),
        cmocka_unit_test(nan_in_padding_never_reaches_a_dense_model),
        cmocka_unit_test(with_kept_weights_a_graph_is_captured_after_its_first_step),
        cmocka_unit_test(drafts_in_padded_graphs_change_no_token),
        cmocka_unit_test(the_drafter_follows_chunks_and_shared_pages),
        cmocka_unit_test(scores_do_not_depend_on_chunks_or_neighbours),
        cmocka_unit_test(each_slot_gets_its_own_setup),
        cmocka_unit_test(bad_steps_never_reach_the_device),
        cmocka_unit_test(synthetic_weights_stay_tame_and_spread_the_routing),
        cmocka_unit_test(refusals_give_figures_and_leak_nothing),
        cmocka_unit_test(a_gpu_gives_what_is_left_to_the_kv_cache),
    };
    return cmocka_run_group_tests(tests, make_streams, config_folder_remove);
}
