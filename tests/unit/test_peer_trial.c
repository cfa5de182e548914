/* The trial of peer memory, between CPU ranks. Their sockets stand in for both ways, and one of those is given faults.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/comm/peer_trial.h"
#include "tests/unit/thread_ranks.h"

#include <cmocka.h>

enum { RANKS = 3, SLOW_US = 40000, FAST_UP_TO = 28 << 10 };

static struct {
    enum { WRONG_SUM, LOST_WORD, SLOW_WHEN_LARGE } fault;
    const lt_collectives *sockets;
    int failure[RANKS], lines;
    const char *objection[RANKS];
} world;

static void all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    bool takes_peers = lt_links_of(group)->peer_bytes[LT_ALL_REDUCE], is_last = group->rank == RANKS - 1;
    size_t bytes = sizeof(float) * count;
    if (world.fault == SLOW_WHEN_LARGE && bytes % (14 << 10) == 0 && takes_peers == (bytes > FAST_UP_TO))
        usleep(SLOW_US);
    world.sockets->all_reduce(group, values, count, merges);
    if (takes_peers && is_last && world.fault == WRONG_SUM)
        ((float *)values)[count - 1]++;
    if (takes_peers && is_last && world.fault == LOST_WORD)
        world.failure[group->rank] = 1;
}

static void count_line(void *context, const char *line) {
    (void)context;
    world.lines += strstr(line, "over peer memory up to") != NULL;
}

static void run_trial(thread_rank *rank) {
    lt_group *group = rank->group;
    lt_collectives faulty = *world.sockets;
    faulty.all_reduce = all_reduce;
    group->collectives = &faulty;
    world.objection[group->rank] =
        lt_try_peer_memory(lt_links_of(group), &world.failure[group->rank], &(lt_connect_log){.line = count_line});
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
        cmocka_unit_test(every_rank_gets_every_descriptor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
