/* Starts and reaps the processes of worker ranks. A rank gets its parent's settings as bytes and runs its parent's
 * file, so neither an edit of the configuration nor an upgrade can come between the two. */
#include "daemon/ranks/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

#define RANK_NAME "latentd-rank"

/* The assignment's descriptor comes first, and those that it names follow. */
enum { ASSIGNMENT_FD = 3, PASSED_FDS = 1 + LT_RANK_SOCKETS + LT_KEPT_FDS };

/* A killed process ends only once the driver has freed its memory. */
enum { POLL_US = 1000, KILL_TIMEOUT_MS = 10000 };

/* Leaves in `*fd` the number that the child will find it under. The copy lies beyond all such numbers, so that moving
 * one descriptor into place cannot close another. */
static int pass(posix_spawn_file_actions_t *actions, int *fd, int place, int *copy) {
    if (*fd < 0)
        return 0;
    *copy = fcntl(*fd, F_DUPFD_CLOEXEC, ASSIGNMENT_FD + PASSED_FDS);
    int number = *copy < 0 ? errno : posix_spawn_file_actions_adddup2(actions, *copy, place);
    close(*fd);
    *fd = place;
    return number;
}

int lt_start_rank(const lt_config *config, lt_fd_store *store, int32_t rank, const int sockets[LT_RANK_SOCKETS],
                  pid_t *pid, lt_error *error) {
    lt_assignment assignment = {*config, rank, {sockets[0], sockets[1]}, lt_fd_store_take_rank_fds(store, rank)};
    int file = memfd_create("latentd-assignment", MFD_CLOEXEC), number = file < 0 ? errno : 0, copies[PASSED_FDS];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int i = 0; i < PASSED_FDS; i++) {
        int *fd = i == 0                 ? &file
                  : i <= LT_RANK_SOCKETS ? &assignment.sockets[i - 1]
                                         : &assignment.kept.fds[i - 1 - LT_RANK_SOCKETS];
        copies[i] = -1;
        int failure = pass(&actions, fd, ASSIGNMENT_FD + i, &copies[i]);
        number = number ? number : failure;
    }
    if (!number && write(copies[0], &assignment, sizeof assignment) != sizeof assignment)
        number = ENOSPC;
    char label[16]; /* for whoever reads a list of processes */
    snprintf(label, sizeof label, "%d", rank);
    if (!number)
        number = posix_spawn(pid, "/proc/self/exe", &actions, NULL, (char *[]){RANK_NAME, label, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    for (int i = 0; i < PASSED_FDS; i++)
        if (copies[i] >= 0)
            close(copies[i]);
    return number ? lt_fail(error, -number, "cannot start rank %d: %s", rank, strerror(number)) : 0;
}

bool lt_is_rank_process(int argc, char **argv) {
    return argc == 2 && strcmp(argv[0], RANK_NAME) == 0;
}

/* Should the parent have died already, the rank finds its sockets closed. */
int lt_take_assignment(lt_assignment *assignment, lt_error *error) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, RANK_NAME);
    if (pread(ASSIGNMENT_FD, assignment, sizeof *assignment, 0) != sizeof *assignment)
        return lt_fail(error, -EINVAL, "only latentd itself can start a rank");
    close(ASSIGNMENT_FD);
    return 0;
}

lt_exit_status lt_await_rank(pid_t pid, int64_t deadline_ms) {
    int status = 0;
    pid_t found;
    while ((found = waitpid(pid, &status, WNOHANG)) == 0 && lt_now_ms() < deadline_ms)
        usleep(POLL_US);
    lt_exit_status outcome = {.has_ended = found != 0, .was_orderly = found != 0 && status == 0};
    if (WIFSIGNALED(status))
        snprintf(outcome.text, sizeof outcome.text, "died of signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    else
        snprintf(outcome.text, sizeof outcome.text, "exited with %d", WEXITSTATUS(status));
    return outcome;
}

void lt_reap_ranks(const pid_t *pids, int32_t count, int64_t deadline_ms) {
    bool was_killed[LT_MAX_RANKS] = {0};
    for (int32_t i = 0; i < count; i++)
        was_killed[i] = pids[i] && !lt_await_rank(pids[i], deadline_ms).has_ended && kill(pids[i], SIGKILL) == 0;
    deadline_ms = lt_now_ms() + KILL_TIMEOUT_MS;
    for (int32_t i = 0; i < count; i++)
        if (was_killed[i])
            lt_await_rank(pids[i], deadline_ms);
}
