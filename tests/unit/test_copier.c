/* The copier over a disk that hangs when the test says so. Defining the files and the runner here keeps the real ones
 * out of the link. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/tiers/copier.h"

enum { SLOTS = 64, NO_ANSWER = 1 };

static atomic_bool disk_hangs;
static atomic_int answers[SLOTS], pool_writes;

static int use_file(const lt_tier_file *file) {
    while (!file->is_in_memory && disk_hangs)
        usleep(1000);
    return 0;
}

int lt_tier_file_read(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot,
                      const lt_block_key *key, lt_error *error) {
    (void)io, (void)kind, (void)slot, (void)key, (void)error;
    return use_file(file);
}

int lt_tier_file_write(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot,
                       const lt_block_label *label, lt_error *error) {
    (void)io, (void)kind, (void)slot, (void)label, (void)error;
    return use_file(file);
}

int lt_runner_copy_block(lt_runner *runner, const lt_block_copy *copy, lt_error *error) {
    (void)runner, (void)error;
    pool_writes += copy->to_device;
    return 0;
}

static void *allocate(lt_backend *backend, size_t bytes) {
    (void)backend;
    return malloc(bytes);
}

static void release(lt_backend *backend, void *memory) {
    (void)backend;
    free(memory);
}

static void note_answer(void *context, int32_t id, int status) {
    (void)context;
    if (atomic_exchange(&answers[id], status) != NO_ANSWER)
        abort();
}

static int start(void **state) {
    static const lt_device_calls calls = {.allocate_staging = allocate, .release_staging = release};
    static lt_backend backend = {.device = &calls};
    static lt_runner *const runner;
    const lt_tier_format format = {.block_bytes = {16}, .slots = {SLOTS}};
    const lt_copier_options options = {.backend = &backend,
                                       .runner = &runner,
                                       .files = {{format, .is_in_memory = true}, {.format = format}},
                                       .writes = true,
                                       .host_threads = 2,
                                       .answer = note_answer};
    disk_hangs = true;
    pool_writes = 0;
    return lt_copier_start(&options, (lt_copier **)state, NULL);
}

static int stop(void **state) {
    disk_hangs = false;
    return lt_copier_stop(*state) && pool_writes == 1 ? 0 : -1;
}

static void submit(lt_copier *copier, int32_t id, lt_tier from, lt_tier to, bool cancels) {
    if (!cancels)
        answers[id] = NO_ANSWER;
    const lt_transfer transfer = {id, .from = {from, id}, .to = {to, id}, .cancels = cancels};
    assert_int_equal(lt_copier_submit(copier, &transfer, 1, NULL), 0);
}

static int await(int32_t id) {
    while (answers[id] == NO_ANSWER)
        usleep(1000);
    return answers[id];
}

/* `stop` checks that the reads, which end later, no longer reach the pool. */
static void loads_are_given_up_and_host_memory_goes_on(void **state) {
    for (int32_t id = 1; id < SLOTS; id++)
        submit(*state, id, LT_DISK_TIER, LT_DEVICE_TIER, false);
    submit(*state, 0, LT_HOST_TIER, LT_DEVICE_TIER, false);
    assert_int_equal(await(0), 0);
    submit(*state, SLOTS - 1, LT_DISK_TIER, LT_DEVICE_TIER, true);
    assert_int_equal(answers[SLOTS - 1], -ECANCELED);
    for (int32_t id = 1; id < SLOTS; id++)
        assert_int_equal(await(id), -ECANCELED);
    submit(*state, 1, LT_DISK_TIER, LT_DEVICE_TIER, false);
    assert_int_equal(answers[1], -ECANCELED);
}

static void only_the_saves_that_are_cancelled_are_given_up(void **state) {
    for (int32_t id = 1; id < SLOTS; id++)
        submit(*state, id, LT_DEVICE_TIER, LT_DISK_TIER, false);
    for (int32_t id = 1; id < SLOTS; id += 2)
        submit(*state, id, LT_DEVICE_TIER, LT_DISK_TIER, true);
    for (int32_t id = 1; id < SLOTS; id += 2)
        assert_int_equal(await(id), -ECANCELED);
    submit(*state, 0, LT_HOST_TIER, LT_DEVICE_TIER, false);
    assert_int_equal(await(0), 0);
    const lt_transfer outside = {.from = {LT_HOST_TIER, SLOTS}, .to = {LT_DEVICE_TIER, 0}};
    assert_int_equal(lt_copier_submit(*state, &outside, 1, NULL), -EPROTO);
    disk_hangs = false;
    for (int32_t id = 2; id < SLOTS; id += 2)
        assert_int_equal(await(id), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(loads_are_given_up_and_host_memory_goes_on, start, stop),
        cmocka_unit_test_setup_teardown(only_the_saves_that_are_cancelled_are_given_up, start, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
