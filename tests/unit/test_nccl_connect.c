/* How ranks start NCCL, with a stand-in for it. Each rank is a process, since NCCL's settings are a process's. */
#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/comm/nccl_connect.h"

#include <cmocka.h>

enum { RANKS = 3, IN_PROGRESS = 7, LONG_MS = 120000, SHORT_MS = 100 };

typedef struct scenario {
    const char *variables[RANKS][3]; /* NAME=VALUE */
    int32_t init_timeout_ms, all_reduce_timeout_ms;
    bool registers;
} scenario;

typedef struct outcome {
    int status;
    lt_error error;
    char log[2048], cumem[8];
    bool has_window, is_registered; /* the second is the window's memory: see the stand-in */
} outcome;

static char stand_in[PATH_MAX];
static outcome *outcomes; /* [RANKS], shared with the ranks */

static int select_nothing(int32_t device_index, lt_error *error) {
    (void)device_index, (void)error;
    return 0;
}

static int all_reduce(const lt_nccl *nccl, lt_nccl_comm *comm, int32_t *values, size_t count, const bool *is_cancelled,
                      lt_error *error) {
    int result = nccl->all_reduce(values, values, count, LT_NCCL_INT32, LT_NCCL_SUM, comm, NULL);
    while (result == IN_PROGRESS && !__atomic_load_n(is_cancelled, __ATOMIC_ACQUIRE))
        usleep(1000);
    return lt_nccl_check(nccl, result, error);
}

static int all_reduce_in_place(const lt_nccl *nccl, lt_nccl_comm *comm, void *values, size_t count,
                               const bool *is_cancelled, lt_error *error) {
    (void)nccl, (void)comm, (void)values, (void)count;
    while (getenv("WINDOW_HANGS") && !__atomic_load_n(is_cancelled, __ATOMIC_ACQUIRE))
        usleep(1000);
    return getenv("WINDOW_HANGS") ? lt_fail(error, -ECANCELED, "cancelled") : 0;
}

static void note(void *context, const char *line) {
    outcome *own = context;
    size_t used = strlen(own->log);
    snprintf(own->log + used, sizeof own->log - used, "%s\n", line);
}

static void be_rank(const scenario *s, int32_t rank, const int *sockets) {
    outcome *own = &outcomes[rank];
    unsetenv("NCCL_NVLS_ENABLE");
    unsetenv("NCCL_CUMEM_ENABLE");
    unsetenv("NCCL_WIN_ENABLE");
    for (size_t i = 0; i < LT_COUNT(s->variables[rank]) && s->variables[rank][i]; i++)
        putenv((char *)s->variables[rank][i]);
    const lt_nccl_device device = {select_nothing, all_reduce, all_reduce_in_place,
                                   s->init_timeout_ms ? s->init_timeout_ms : LONG_MS,
                                   s->all_reduce_timeout_ms ? s->all_reduce_timeout_ms : LONG_MS};
    lt_backend *backend;
    lt_group *group;
    if (!dlopen(stand_in, RTLD_NOW) || lt_cpu_open(&(lt_backend_options){0}, &backend, NULL) < 0 ||
        lt_group_open(backend, rank, RANKS, sockets, &group, NULL) < 0)
        _exit(1);
    lt_nccl nccl;
    lt_nccl_comm *comm = NULL;
    lt_nccl_window *window = NULL;
    const lt_connect_log log = {note, note, own};
    if ((own->status = lt_nccl_load(&nccl, &own->error)) == 0)
        own->status = lt_nccl_connect(group, &device, &log, &nccl, &comm, &own->error);
    if (own->status == 0 && s->registers)
        own->status =
            lt_nccl_register(group, &device, &log, &nccl, &comm, &own->is_registered, 1, &window, &own->error);
    own->has_window = window;
    const char *cumem = getenv("NCCL_CUMEM_ENABLE");
    snprintf(own->cumem, sizeof own->cumem, "%s", cumem ? cumem : "unset");
    _exit((own->status == 0) != (comm != NULL));
}

static void run(scenario s) {
    memset(outcomes, 0, RANKS * sizeof *outcomes);
    int first[RANKS - 1];
    pid_t pids[RANKS];
    for (int32_t rank = RANKS - 1; rank >= 0; rank--) {
        int pair[2] = {-1, -1};
        if (rank) {
            assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
            first[rank - 1] = pair[0];
        }
        if ((pids[rank] = fork()) == 0) {
            for (int32_t i = rank; rank && i < RANKS; i++)
                close(first[i - 1]);
            be_rank(&s, rank, rank ? &pair[1] : first);
        }
        if (rank)
            close(pair[1]);
    }
    for (int32_t i = 0; i < RANKS - 1; i++)
        close(first[i]);
    for (int32_t rank = 0, status; rank < RANKS; rank++) {
        assert_int_equal(waitpid(pids[rank], &status, 0), pids[rank]);
        assert_int_equal(status, 0);
    }
}

static scenario on_every_rank(const char *first, const char *second) {
    return (scenario){.variables = {{first, second}, {first, second}, {first, second}}};
}

static void assert_holds(const char *text, const char *words) {
    if (!strstr(text, words))
        fail_msg("'%s' is not in '%s'", words, text);
}

static void assert_all(int status, bool have_retried, const char *words) {
    for (const outcome *o = outcomes; o < outcomes + RANKS; o++) {
        assert_int_equal(o->status, status);
        assert_int_equal(strstr(o->log, "starting NCCL without NVLS\n") != NULL, have_retried);
        if (status)
            assert_holds(o->error.message, words);
    }
    if (!status)
        assert_holds(outcomes[0].log, words);
}

static void a_healthy_host_starts_once_and_tries_an_all_reduce(void **state) {
    (void)state;
    run((scenario){0});
    for (const outcome *o = outcomes; o < outcomes + RANKS; o++) {
        assert_int_equal(o->status, 0);
        assert_string_equal(o->log, "starting NCCL 2.28.9\ntrying an all-reduce\n");
    }
}

static void all_ranks_start_again_without_nvls(void **state) {
    (void)state;
    run(on_every_rank("FAULT=init fails", NULL));
    assert_all(0, true, "NCCL: unhandled cuda error. no multicast");
    run((scenario){.variables[1] = {"FAULT=init fails"}});
    assert_all(0, true, "on rank 1: NCCL: unhandled cuda error");
    run((scenario){.variables[2] = {"FAULT=large sums are wrong"}});
    assert_all(0, true, "on rank 2: the first all-reduce gave a wrong sum");
}

static void ranks_that_wait_for_a_failed_one_start_again_too(void **state) {
    (void)state;
    run((scenario){.variables = {{"FAULT=init hangs"}, {"FAULT=all-reduce hangs"}, {"FAULT=init fails"}}});
    assert_all(0, true, "on rank 2: NCCL: unhandled cuda error");
}

static void a_hang_ends_at_its_deadline_and_is_named(void **state) {
    (void)state;
    scenario s = on_every_rank("NCCL_NVLS_ENABLE=1", "FAULT=init hangs");
    s.init_timeout_ms = SHORT_MS;
    run(s);
    assert_all(-EIO, false, "ncclCommInitRank has not returned in 0.1 s");
    s = on_every_rank("FAULT_STAYS=1", "FAULT=all-reduce hangs");
    s.all_reduce_timeout_ms = SHORT_MS;
    run(s);
    assert_all(-EIO, true, "the first all-reduce has not ended in 0.1 s; if PCIe ACS");
}

static void the_users_setting_of_nvls_stands(void **state) {
    (void)state;
    run((scenario){.variables = {{"FAULT=init fails"}, {"NCCL_NVLS_ENABLE=1"}}});
    assert_all(-EIO, false, "on rank 0: NCCL: unhandled cuda error");
    scenario s = on_every_rank("NCCL_NVLS_ENABLE=0", "FAULT_STAYS=1");
    s.variables[1][2] = "FAULT=init fails";
    run(s);
    assert_all(-EIO, false, "on rank 1: NCCL: unhandled cuda error");
}

static void versions_with_large_graphs_go_without_cumem(void **state) {
    (void)state;
    static const char *const cases[][3] = {{"VERSION=21903", NULL, "0"},
                                           {"VERSION=22105", NULL, "0"},
                                           {"VERSION=22105", "NCCL_CUMEM_ENABLE=1", "1"},
                                           {"VERSION=22203", NULL, "unset"}};
    for (size_t i = 0; i < LT_COUNT(cases); i++) {
        run(on_every_rank(cases[i][0], cases[i][1]));
        assert_all(0, false, "");
        assert_string_equal(outcomes[1].cumem, cases[i][2]);
    }
}

static void old_or_mixed_versions_are_refused(void **state) {
    (void)state;
    run(on_every_rank("VERSION=21701", NULL));
    assert_all(-ENOTSUP, false, "NCCL 2.18 or later, and this is 2.17.1");
    run((scenario){.variables[2] = {"VERSION=22707"}});
    assert_all(-EINVAL, false, "rank 0 has NCCL 2.28.9, but rank 2 has 2.27.7");
}

static void run_registration(scenario s, bool has_window, bool starts_again, const char *words) {
    s.registers = true;
    run(s);
    assert_all(0, false, words);
    for (const outcome *o = outcomes; o < outcomes + RANKS; o++) {
        assert_int_equal(o->has_window, has_window);
        assert_int_equal(strstr(o->log + 1, "starting NCCL") != NULL, starts_again);
    }
}

static void all_ranks_get_a_window_or_none_does(void **state) {
    (void)state;
    run_registration((scenario){0}, true, false, "trying symmetric memory");
    assert_true(outcomes[0].is_registered);
    run_registration((scenario){.variables[1] = {"NCCL_WIN_ENABLE=0"}}, false, false, "since NCCL_WIN_ENABLE is 0");
    run_registration((scenario){.variables[2] = {"FAULT=no window"}}, false, false, "since NCCL does not offer it");
    assert_false(outcomes[0].is_registered);
}

static void a_registration_that_fails_or_hangs_leaves_plain_nccl(void **state) {
    (void)state;
    run_registration((scenario){.variables = {{NULL}, {"FAULT=registration hangs"}, {"FAULT=registration fails"}}},
                     false, true, "not used, since it failed on rank 2: NCCL: invalid argument");
    assert_false(outcomes[0].is_registered);
    run_registration((scenario){.variables[1] = {"WINDOW_HANGS=1"}, .all_reduce_timeout_ms = 20 * SHORT_MS}, false,
                     true, "on rank 1: its registration has not ended in 2 s");
}

int main(int argc, char **argv) {
    (void)argc;
    snprintf(stand_in, sizeof stand_in, "%s/../stand_ins/libnccl.so.2", dirname(argv[0]));
    outcomes = mmap(NULL, RANKS * sizeof *outcomes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_healthy_host_starts_once_and_tries_an_all_reduce),
        cmocka_unit_test(all_ranks_start_again_without_nvls),
        cmocka_unit_test(ranks_that_wait_for_a_failed_one_start_again_too),
        cmocka_unit_test(a_hang_ends_at_its_deadline_and_is_named),
        cmocka_unit_test(the_users_setting_of_nvls_stands),
        cmocka_unit_test(versions_with_large_graphs_go_without_cumem),
        cmocka_unit_test(old_or_mixed_versions_are_refused),
        cmocka_unit_test(all_ranks_get_a_window_or_none_does),
        cmocka_unit_test(a_registration_that_fails_or_hangs_leaves_plain_nccl),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
