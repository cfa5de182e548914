/* The trials of peer memory and of symmetric memory, between CPU ranks. Their sockets stand in for both ways, and one
 * of those is given faults.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/comm/trial.h"
#include "tests/unit/thread_ranks.h"

#include <cmocka.h>

enum { RANKS = 3, SLOW_US = 40000, FAST_UP_TO = 28 << 10, CAPACITY = 500 << 10 };

static struct {
    enum { WRONG_SUM, LOST_WORD, SLOW_WHEN_LARGE, WRONG_IN_WINDOW, NO_FAULT } fault;
    char *window[RANKS];
    const lt_collectives *sockets;
    int failure[RANKS], lines, window_lines;
    const char *objection[RANKS];
} world;

static void all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    bool takes_peers = lt_links_of(group)->peer_bytes[LT_ALL_REDUCE], is_last = group->rank == RANKS - 1;
    size_t bytes = sizeof(float) * count;
    if (world.fault == SLOW_WHEN_LARGE && bytes % (14 << 10) == 0 && takes_peers == (bytes > FAST_UP_TO))
        usleep(SLOW_US);
    world.sockets->all_reduce(group, values, count, merges);
    uintptr_t offset = (uintptr_t)values - (uintptr_t)world.window[group->rank];
    if (world.fault == WRONG_IN_WINDOW ? is_last && offset < LT_LEAST_REGISTERED_BYTES
                                       : takes_peers && is_last && world.fault == WRONG_SUM)
        ((float *)values)[count - 1]++;
    if (takes_peers && is_last && world.fault == LOST_WORD)
        world.failure[group->rank] = 1;
}

static void count_line(void *context, const char *line) {
    (void)context;
    world.lines += strstr(line, "over peer memory up to") && strstr(line, ", 448: ") && !strstr(line, ", 896: ");
    world.window_lines += strstr(line, "symmetric memory") && strstr(line, ", 7168: ");
}

static void run_trial(thread_rank *rank) {
    lt_group *group = rank->group;
    lt_collectives faulty = *world.sockets;
    faulty.all_reduce = all_reduce;
    group->collectives = &faulty;
    lt_links *links = lt_links_of(group);
    const lt_connect_log log = {.line = count_line};
    for (lt_collective i = 0; i < LT_COLLECTIVES; i++)
        links->peer_bytes[i] = CAPACITY;
    world.objection[group->rank] = world.window[group->rank]
                                       ? lt_try_symmetric_memory(links, world.window[group->rank], &log)
                                       : lt_try_peer_memory(links, &world.failure[group->rank], &log);
    group->collectives = world.sockets;
}

static void run_ranks(thread_rank *ranks, void (*run)(thread_rank *)) {
    assert_int_equal(thread_ranks_open(ranks, RANKS, lt_cpu_open, (lt_backend_options){0}), 0);
    world.sockets = ranks[0].group->collectives;
    memset(world.failure, 0, sizeof world.failure);
    thread_ranks_start(ranks, RANKS, run, -1);
    thread_ranks_join(ranks, RANKS);
    for (int32_t i = 0; i < RANKS; i++)
        assert_int_equal(ranks[i].status, 0);
}

static void a_fault_on_one_rank_makes_all_refuse(void **state) {
    (void)state;
    for (world.fault = WRONG_SUM; world.fault <= LOST_WORD; world.fault++) {
        thread_rank ranks[RANKS];
        run_ranks(ranks, run_trial);
        for (int32_t i = 0; i < RANKS; i++)
            assert_non_null(strstr(world.objection[i], world.fault == WRONG_SUM ? "other results" : "did not arrive"));
        thread_ranks_close(ranks, RANKS);
    }
}

static void all_ranks_take_the_sizes_at_which_it_is_faster(void **state) {
    (void)state;
    thread_rank ranks[RANKS];
    world.fault = SLOW_WHEN_LARGE;
    run_ranks(ranks, run_trial);
    const size_t *limits = lt_links_of(ranks[0].group)->peer_bytes;
    assert_int_equal(limits[LT_ALL_REDUCE], FAST_UP_TO);
    assert_int_equal(world.lines, 3);
    for (int32_t i = 0; i < RANKS; i++) {
        assert_null(world.objection[i]);
        assert_memory_equal(lt_links_of(ranks[i].group)->peer_bytes, limits, LT_COLLECTIVES * sizeof *limits);
    }
    thread_ranks_close(ranks, RANKS);
}

static void symmetric_memory_must_give_the_same_results_and_is_left_zeroed(void **state) {
    (void)state;
    static _Alignas(256) char windows[RANKS][LT_LEAST_REGISTERED_BYTES], zeros[LT_LEAST_REGISTERED_BYTES];
    for (world.fault = WRONG_IN_WINDOW; world.fault <= NO_FAULT; world.fault++) {
        thread_rank ranks[RANKS];
        for (int32_t i = 0; i < RANKS; i++)
            world.window[i] = windows[i];
        run_ranks(ranks, run_trial);
        for (int32_t i = 0; i < RANKS; i++) {
            world.window[i] = NULL;
            assert_int_equal(world.objection[i] != NULL, world.fault == WRONG_IN_WINDOW);
            assert_int_equal(lt_links_of(ranks[i].group)->peer_bytes[LT_ALL_GATHER], CAPACITY);
            assert_int_equal(memcmp(windows[i], zeros, sizeof zeros), 0);
        }
        assert_int_equal(world.window_lines, world.fault == NO_FAULT ? 3 : 0);
        thread_ranks_close(ranks, RANKS);
    }
}

/* Rank 1 has no descriptor to give. Each other rank's file is as long as its number. */
static void share_files(thread_rank *rank) {
    int32_t own = rank->group->rank;
    int fds[RANKS] = {-1, -1, -1};
    fds[own] = own == 1 ? -1 : memfd_create("rank", MFD_CLOEXEC);
    rank->is_right = own == 1 || ftruncate(fds[own], own) == 0;
    lt_share_descriptors(lt_links_of(rank->group), fds);
    for (int32_t i = 0; i < RANKS; i++)
        rank->is_right &= i == 1 ? fds[i] == -1 : lseek(fds[i], 0, SEEK_END) == i && close(fds[i]) == 0;
}

static void every_rank_gets_every_descriptor(void **state) {
    (void)state;
    thread_rank ranks[RANKS];
    run_ranks(ranks, share_files);
    for (int32_t i = 0; i < RANKS; i++)
        assert_true(ranks[i].is_right);
    thread_ranks_close(ranks, RANKS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fault_on_one_rank_makes_all_refuse),
        cmocka_unit_test(all_ranks_take_the_sizes_at_which_it_is_faster),
        cmocka_unit_test(symmetric_memory_must_give_the_same_results_and_is_left_zeroed),
        cmocka_unit_test(every_rank_gets_every_descriptor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
