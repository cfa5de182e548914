/* The whole daemon in a thread, driven through libclient, on a fake GPU whose loading and failures the test controls.
 * Defining the runner and the back ends here keeps the real ones out of the link. */
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cmocka.h>
#include <latent/client.h>

#include "daemon/engine/fabric.h"
#include "daemon/service.h"
#include "tests/unit/fake_model.h"

enum { CONTEXT = 4096, NAP_US = 1000, WEIGHT_BYTES = 1 << 30 };

static const lt_runner_info info = {
    .model_type = "fake",
    .vocab = FAKE_VOCAB,
    .max_context = 2 * CONTEXT,
    .slots = 2,
    .step_rows = 64,
    .prefill_chunk = 64,
    .pages = CONTEXT / LT_PAGE_TOKENS,
    .page_tokens = LT_PAGE_TOKENS,
    .weight_bytes = WEIGHT_BYTES,
};

/* What the test and the daemon's threads share. */
static struct fixture {
    char folder[32];
    lt_config config;
    pthread_t thread;
    int stop_fd, result;
    bool joined;
    latent_client *client;
    fake_model *_Atomic model;
    atomic_bool may_finish_loading, may_collect, fails, poisons, hangs, memory_is_taken, stops_while_loading;
    atomic_int step_us;
    atomic_int fabric_refusals; /* how many more times the GPU is not ready */
    atomic_int in_flight;
} fixture;

static size_t free_bytes(lt_backend *backend) {
    (void)backend;
    return fixture.model || fixture.memory_is_taken ? 0 : WEIGHT_BYTES;
}

static void close_backend(lt_backend *backend) {
    (void)backend;
}

bool lt_fabric_is_pending(int device_index) {
    (void)device_index;
    return fixture.fabric_refusals > 0 && fixture.fabric_refusals--;
}

int lt_cuda_open(const lt_backend_options *options, lt_backend **backend, lt_error *error) {
    if (lt_fabric_is_pending(options->device_index))
        return lt_fail(error, -EAGAIN, "Fabric Manager is not ready");
    static const lt_device_calls calls = {.close = close_backend, .free_bytes = free_bytes};
    static lt_backend gpu = {.device = &calls, .is_gpu = true, .name = "cuda:0 (Fake (rev. 2))"};
    *backend = &gpu;
    return 0;
}

int lt_cpu_open(const lt_backend_options *options, lt_backend **backend, lt_error *error) {
    (void)options, (void)backend;
    return lt_fail(error, -ENODEV, "this test has only a GPU");
}

/* The real ones would bring the real back ends with them. */
int lt_group_open(lt_backend *backend, int32_t rank, int32_t ranks, const int *sockets, lt_group **group,
                  lt_error *error) {
    (void)backend, (void)rank, (void)ranks, (void)sockets, (void)group;
    return lt_fail(error, -ENODEV, "this test has only one rank");
}

void lt_group_abort(lt_group *group) {
    (void)group;
}

void lt_group_close(lt_group *group) {
    (void)group;
}

int lt_runner_open(lt_backend *backend, const lt_runner_options *options, lt_runner **runner, lt_error *error) {
    (void)backend;
    if (options->takes_reserve &&
        (options->kv_tokens != CONTEXT || options->max_batch != info.slots ||
         options->prefill_chunk != info.prefill_chunk || options->tables != LT_TABLES_ON_DEVICE))
        return lt_fail(error, -EINVAL, "a wake must leave the runner no choice");
    if (fixture.stops_while_loading)
        eventfd_write(fixture.stop_fd, 1);
    for (; !fixture.may_finish_loading; usleep(NAP_US))
        if (!options->progress(options->context, 1, 4))
            return lt_fail(error, -ECANCELED, "cancelled");
    fixture.model = fake_model_new(&info);
    *runner = (lt_runner *)&fixture;
    return 0;
}

void lt_runner_close(lt_runner *runner) {
    (void)runner;
    fake_model_free(fixture.model);
    fixture.model = NULL;
}

int lt_runner_copy_block(lt_runner *runner, const lt_block_copy *copy, lt_error *error) {
    (void)runner, (void)copy;
    return lt_fail(error, -ENOTSUP, "this test has no tiers");
}

const lt_runner_info *lt_runner_describe(const lt_runner *runner) {
    (void)runner;
    return &info;
}

int lt_runner_setup_slot(lt_runner *runner, int32_t slot, const lt_slot_setup *setup, lt_error *error) {
    (void)runner, (void)error;
    fake_model_setup_slot(fixture.model, slot, setup);
    return 0;
}

int lt_runner_submit(lt_runner *runner, const lt_step_sequence *sequences, int32_t count, int32_t drafts,
                     const lt_step_shape *shapes, const lt_masker *masker, lt_error *error) {
    (void)runner, (void)shapes, (void)masker, (void)error;
    if (atomic_exchange(&fixture.poisons, false))
        fake_model_poison(fixture.model, sequences[0].slot);
    fake_model_submit(fixture.model, sequences, count, drafts);
    fixture.in_flight++;
    return 0;
}

int lt_runner_collect(lt_runner *runner, const lt_step_result **results, lt_error *error) {
    (void)runner;
    while (!fixture.may_collect)
        usleep(NAP_US);
    if (fixture.hangs)
        for (;;)
            pause();
    if (fixture.step_us)
        usleep(fixture.step_us);
    if (fixture.fails)
        return lt_fail(error, -EIO, "the card fell off the bus");
    *results = fake_model_collect(fixture.model);
    fixture.in_flight--;
    return 0;
}

static void *serve(void *unused) {
    fixture.result = lt_serve(&fixture.config, NULL, -1, fixture.stop_fd);
    return unused;
}

/* The state is one more flag, or NULL. */
static int start_daemon(void **state) {
    fixture = (struct fixture){.folder = "/tmp/latent-test-XXXXXX", .stop_fd = eventfd(0, 0), .may_collect = true};
    assert_non_null(mkdtemp(fixture.folder));
    char socket[64];
    snprintf(socket, sizeof socket, "%s/socket", fixture.folder);
    char *flags[] = {"latentd",
                     "--config=/dev/null",
                     "--synthetic-weights",
                     "--model",
                     fixture.folder,
                     "--socket",
                     socket,
                     *state ? *state : "--drain-timeout=0"};
    lt_error error;
    assert_int_equal(lt_config_read(LT_COUNT(flags), flags, &fixture.config, &error), 0);
    assert_int_equal(pthread_create(&fixture.thread, NULL, serve, NULL), 0);
    latent_options options = {.size = sizeof options, .socket_path = socket};
    while (latent_connect(&options, &fixture.client, NULL) < 0)
        usleep(NAP_US);
    return 0;
}

static int daemon_result(void) {
    if (!fixture.joined)
        pthread_join(fixture.thread, NULL);
    fixture.joined = true;
    return fixture.result;
}

static int stop_daemon(void **state) {
    (void)state;
    fixture.may_collect = true;
    eventfd_write(fixture.stop_fd, 1);
    daemon_result();
    latent_close(fixture.client);
    close(fixture.stop_fd);
    return rmdir(fixture.folder);
}

static const latent_status *status_now(void) {
    const latent_status *status;
    assert_int_equal(latent_get_status(fixture.client, &status, NULL), 0);
    return status;
}

enum { PROMPT_TOKENS = 3 };

typedef struct reply {
    uint64_t id;
    int32_t tokens[CONTEXT]; /* with the prompt */
    int32_t length;
    char ending[32], message[512]; /* the finish reason, or the error */
} reply;

static int record(const latent_event *event, void *user) {
    reply *r = user;
    for (size_t i = 0; i < event->token_count; i++)
        r->tokens[r->length++] = event->tokens[i];
    if (event->type == LATENT_EVENT_FINISH)
        snprintf(r->ending, sizeof r->ending, "%s", event->finish_reason);
    if (event->type == LATENT_EVENT_ERROR) {
        snprintf(r->ending, sizeof r->ending, "%s", event->error->code);
        snprintf(r->message, sizeof r->message, "%s", event->error->message);
    }
    return 0;
}

static const lt_sampling sampling = {.seed = 5, .repetition_penalty = 1, .presence_penalty = 1};

static void ask(reply *r, int32_t first_token, int32_t max_tokens) {
    *r = (reply){.tokens = {first_token, 1, 2}, .length = PROMPT_TOKENS};
    latent_request *request = latent_request_new();
    latent_request_set_tokens(request, r->tokens, PROMPT_TOKENS);
    latent_request_set_max_tokens(request, max_tokens);
    latent_request_set_seed(request, sampling.seed);
    latent_request_set_presence_penalty(request, sampling.presence_penalty);
    assert_int_equal(latent_submit(fixture.client, request, record, r, &r->id, NULL), 0);
    latent_request_free(request);
}

static void wait_for_replies(void) {
    while (latent_in_flight(fixture.client))
        latent_wait(fixture.client, -1, NULL);
}

static void assert_plain(const reply *r, int32_t generated) {
    assert_string_equal(r->ending, "length");
    assert_int_equal(r->length, PROMPT_TOKENS + generated);
    for (int32_t i = PROMPT_TOKENS; i < r->length; i++)
        assert_int_equal(r->tokens[i], fake_expected_sample(r->tokens, i, PROMPT_TOKENS, &sampling).chosen.token);
}

static void requests_wait_for_the_model_and_status_does_not(void **state) {
    (void)state;
    reply kept, dropped;
    ask(&kept, 0, 5);
    ask(&dropped, 1, 5);
    while (status_now()->load_progress != 0.25F)
        usleep(NAP_US);
    assert_true(!status_now()->ready && status_now()->queued == 2);
    latent_cancel(fixture.client, dropped.id);
    assert_int_equal(status_now()->queued, 1);

    fixture.may_finish_loading = true;
    wait_for_replies();
    assert_plain(&kept, 5);
    assert_string_equal(dropped.ending, "cancelled");
    const latent_status *status = status_now();
    assert_true(status->ready && status->queued == 0 && status->max_context == CONTEXT);
    assert_string_equal(status->device, "cuda:0");
    assert_string_equal(status->device_name, "Fake (rev. 2)");
}

/* The fixture's daemon has opened its GPU already, so this replaces it. */
static void restart_with_fabric_refusals(int count) {
    eventfd_write(fixture.stop_fd, 1);
    assert_int_equal(daemon_result(), 0);
    fixture.joined = false;
    fixture.may_finish_loading = true;
    fixture.fabric_refusals = count;
    assert_int_equal(pthread_create(&fixture.thread, NULL, serve, NULL), 0);
    while (fixture.fabric_refusals > count - 2)
        usleep(NAP_US);
}

static void the_start_waits_for_fabric_manager_and_can_be_stopped(void **state) {
    (void)state;
    restart_with_fabric_refusals(1000);
    restart_with_fabric_refusals(2);
    latent_close(fixture.client);
    latent_options options = {.size = sizeof options, .socket_path = fixture.config.socket};
    assert_int_equal(latent_connect(&options, &fixture.client, NULL), 0);
    while (!status_now()->ready)
        usleep(NAP_US);
    assert_string_equal(status_now()->device, "cuda:0");
}

static void it_stays_asleep_while_its_memory_is_taken(void **state) {
    (void)state;
    fixture.may_finish_loading = true;
    while (!status_now()->asleep)
        usleep(NAP_US);
    fixture.memory_is_taken = true;
    reply r;
    ask(&r, 3, 10);
    wait_for_replies();
    assert_string_equal(r.ending, "unavailable");
    assert_non_null(strstr(r.message, "stays asleep: other programs have taken its memory on cuda:0"));
    fixture.memory_is_taken = false;
    ask(&r, 3, 10);
    wait_for_replies();
    assert_plain(&r, 10);

    latent_error error;
    assert_int_equal(latent_sleep(fixture.client, NULL), 0);
    fixture.memory_is_taken = true;
    assert_int_equal(latent_wake(fixture.client, &error), -EAGAIN);
    assert_non_null(strstr(error.message, "1.00 GiB of that is missing"));
    fixture.memory_is_taken = false;
    ask(&r, 3, 10);
    wait_for_replies();
    assert_non_null(strstr(r.message, "latent wake"));
    assert_true(status_now()->asleep && !fixture.model);
    assert_int_equal(latent_wake(fixture.client, NULL), 0);
}

static void a_sleep_waits_for_requests_and_a_stop_ends_a_wake(void **state) {
    (void)state;
    fixture.may_finish_loading = true;
    reply r;
    ask(&r, 3, 200);
    assert_int_equal(latent_sleep(fixture.client, NULL), 0);
    assert_plain(&r, 200);

    fixture.may_finish_loading = false;
    fixture.stops_while_loading = true;
    assert_int_equal(latent_wake(fixture.client, NULL), -EAGAIN);
    assert_int_equal(daemon_result(), 0);
}

static void a_stop_during_loading_is_orderly(void **state) {
    (void)state;
    reply waiting;
    ask(&waiting, 0, 5);
    assert_int_equal(status_now()->queued, 1);
    eventfd_write(fixture.stop_fd, 1);
    assert_int_equal(daemon_result(), 0);
    wait_for_replies();
    assert_string_equal(waiting.ending, "unavailable");
}

static void hold_two_steps(reply *r, int32_t max_tokens) {
    fixture.may_collect = false;
    fixture.may_finish_loading = true;
    ask(r, 0, max_tokens);
    while (fixture.in_flight < LT_STEPS_IN_FLIGHT)
        usleep(NAP_US);
}

static void two_steps_are_in_flight_and_replies_are_plain(void **state) {
    (void)state;
    reply replies[4];
    hold_two_steps(&replies[0], INT32_MAX);
    for (int i = 1; i < 4; i++)
        ask(&replies[i], i, 1000 * i);
    fixture.may_collect = true;
    wait_for_replies();
    for (int i = 0; i < 4; i++)
        assert_plain(&replies[i], i ? 1000 * i : CONTEXT - PROMPT_TOKENS);
}

static void a_cancel_does_not_wait_for_the_device(void **state) {
    (void)state;
    reply r;
    hold_two_steps(&r, 100);
    assert_int_equal(status_now()->kv_tokens_held, LT_PAGE_TOKENS);
    latent_cancel(fixture.client, r.id);
    wait_for_replies();
    assert_string_equal(r.ending, "cancelled");
    assert_true(status_now()->kv_tokens_held == 0 && status_now()->running == 0);
}

static void a_nan_fails_its_own_request_alone(void **state) {
    (void)state;
    reply poisoned, sound;
    fixture.poisons = fixture.may_finish_loading = true;
    ask(&poisoned, 0, 100);
    ask(&sound, 0, 100);
    wait_for_replies();
    assert_string_equal(poisoned.ending, "non_finite");
    assert_plain(&sound, 100);
}

static void a_device_failure_fails_every_request_and_the_daemon(void **state) {
    (void)state;
    reply replies[3];
    hold_two_steps(&replies[0], 100);
    ask(&replies[1], 1, 100);
    ask(&replies[2], 2, 100);
    assert_int_equal(status_now()->queued, 2);
    fixture.fails = true;
    fixture.may_collect = true;
    assert_int_equal(daemon_result(), -EIO);
    wait_for_replies();
    for (int i = 0; i < 3; i++) {
        assert_string_equal(replies[i].ending, "unavailable");
        assert_non_null(strstr(replies[i].message, "fell off the bus"));
    }
}

static void a_hung_device_fails_every_request_and_the_daemon(void **state) {
    (void)state;
    reply r;
    fixture.hangs = fixture.may_finish_loading = true;
    ask(&r, 0, 100);
    assert_int_equal(daemon_result(), -ETIMEDOUT);
    wait_for_replies();
    assert_string_equal(r.ending, "unavailable");
    assert_non_null(strstr(r.message, "has not ended in 1 s"));
}

static void loading_idling_and_a_long_queue_are_no_hang(void **state) {
    (void)state;
    enum { LONGER_THAN_THE_TIMEOUT_US = 3200000, TOKENS = 100 };
    reply replies[4];
    ask(&replies[0], 0, 1);
    usleep(LONGER_THAN_THE_TIMEOUT_US);
    fixture.may_finish_loading = true;
    wait_for_replies();
    usleep(LONGER_THAN_THE_TIMEOUT_US);
    fixture.step_us = LONGER_THAN_THE_TIMEOUT_US / (2 * TOKENS);
    for (int i = 0; i < 4; i++)
        ask(&replies[i], i, TOKENS);
    wait_for_replies();
    for (int i = 0; i < 4; i++)
        assert_plain(&replies[i], TOKENS);
}

/* Sends requests until one is refused, and cancels those that came before the signal. */
static void begin_draining(void) {
    eventfd_write(fixture.stop_fd, 1);
    for (reply late = {0}; strcmp(late.ending, "unavailable") != 0;) {
        ask(&late, 9, 1);
        latent_cancel(fixture.client, late.id);
        while (!late.ending[0])
            latent_wait(fixture.client, -1, NULL);
    }
}

static void a_stop_lets_running_and_queued_requests_finish(void **state) {
    (void)state;
    reply replies[4];
    hold_two_steps(&replies[0], 100);
    for (int i = 1; i < 4; i++)
        ask(&replies[i], i, 100);
    assert_int_equal(status_now()->queued, 3);
    begin_draining();
    fixture.may_collect = true;
    wait_for_replies();
    assert_int_equal(daemon_result(), 0);
    for (int i = 0; i < 4; i++)
        assert_plain(&replies[i], 100);
}

static void the_drain_has_a_deadline(void **state) {
    (void)state;
    reply r;
    hold_two_steps(&r, 100);
    eventfd_write(fixture.stop_fd, 1);
    wait_for_replies();
    assert_string_equal(r.ending, "unavailable");
    fixture.may_collect = true;
    assert_int_equal(daemon_result(), 0);
}

#define flag_test(test, flag) cmocka_unit_test_prestate_setup_teardown(test, start_daemon, stop_daemon, flag)
#define daemon_test(test) cmocka_unit_test_setup_teardown(test, start_daemon, stop_daemon)

int main(void) {
    alarm(300); /* the waits above have no deadlines of their own */
    const struct CMUnitTest tests[] = {
        daemon_test(requests_wait_for_the_model_and_status_does_not),
        daemon_test(a_stop_during_loading_is_orderly),
        daemon_test(the_start_waits_for_fabric_manager_and_can_be_stopped),
        daemon_test(two_steps_are_in_flight_and_replies_are_plain),
        daemon_test(a_cancel_does_not_wait_for_the_device),
        daemon_test(a_nan_fails_its_own_request_alone),
        daemon_test(a_device_failure_fails_every_request_and_the_daemon),
        flag_test(loading_idling_and_a_long_queue_are_no_hang, "--step-timeout=2"),
        flag_test(a_stop_lets_running_and_queued_requests_finish, "--drain-timeout=1000"),
        flag_test(it_stays_asleep_while_its_memory_is_taken, "--idle-sleep=1"),
        flag_test(a_sleep_waits_for_requests_and_a_stop_ends_a_wake, "--drain-timeout=1000"),
        flag_test(the_drain_has_a_deadline, "--drain-timeout=1"),
        flag_test(a_hung_device_fails_every_request_and_the_daemon, "--step-timeout=1"), /* last: its thread stays */
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
