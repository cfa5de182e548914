#include "tests/unit/thread_ranks.h"

#include <setjmp.h>
#include <stdarg.h>
#include <sys/socket.h>

#include <cmocka.h>

int thread_ranks_open(thread_rank *ranks, int32_t count, backend_opener *open, lt_backend_options options) {
    ranks[0] = (thread_rank){0};
    int status = open(&options, &ranks[0].backend, NULL);
    if (status < 0)
        return status;
    int own_ends[LT_MAX_RANKS];
    for (int32_t i = 1; i < count; i++) {
        int pair[2];
        ranks[i] = (thread_rank){0};
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
        assert_int_equal(open(&options, &ranks[i].backend, NULL), 0);
        assert_int_equal(lt_group_open(ranks[i].backend, i, count, &pair[1], &ranks[i].group, NULL), 0);
        own_ends[i - 1] = pair[0];
    }
    assert_int_equal(lt_group_open(ranks[0].backend, 0, count, own_ends, &ranks[0].group, NULL), 0);
    return 0;
}

static void *run_rank(void *argument) {
    thread_rank *rank = argument;
    rank->run(rank);
    rank->status = rank->group->check(rank->group, &rank->error);
    return NULL;
}

void thread_ranks_start(thread_rank *ranks, int32_t count, void (*run)(thread_rank *), int32_t absent) {
    for (int32_t i = 0; i < count; i++) {
        ranks[i].run = i == absent ? NULL : run;
        if (ranks[i].run)
            assert_int_equal(pthread_create(&ranks[i].thread, NULL, run_rank, &ranks[i]), 0);
    }
}

void thread_ranks_join(thread_rank *ranks, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (ranks[i].run)
            pthread_join(ranks[i].thread, NULL);
}

void thread_ranks_close(thread_rank *ranks, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        lt_group_close(ranks[i].group);
        ranks[i].backend->device->close(ranks[i].backend);
    }
}
