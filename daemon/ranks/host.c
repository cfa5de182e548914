/* The parent process on a host other than 0: it joins the coordinator, starts the ranks and waits for them. The ranks
 * talk to rank 0 themselves, over sockets that are opened here. */
#include "daemon/ranks/host.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/engine/watchdog.h"
#include "daemon/log.h"
#include "daemon/ranks/handshake.h"
#include "daemon/ranks/network.h"
#include "daemon/ranks/process.h"
#include "daemon/startup.h"

enum { RETRY_MS = 200, FAILURE_TIMEOUT_MS = 3000 };

typedef struct host {
    const lt_config *config;
    int stop_fd, child_fd;
    int64_t watchdog_ms; /* 0 if systemd does not watch */
    int32_t first_rank, ranks;
    pid_t pids[LT_MAX_RANKS]; /* from first_rank on; 0 once reaped */
} host;

/* Sleeps until a rank ends, or for `timeout_ms` unless that is -1, or less. -ECANCELED tells of a stop signal. */
static int wait_for_signal(const host *self, int timeout_ms) {
    if (self->watchdog_ms) {
        sd_notify(0, "WATCHDOG=1");
        timeout_ms = (int)LT_MIN(self->watchdog_ms, timeout_ms < 0 ? INT_MAX : timeout_ms);
    }
    struct pollfd signals[] = {{.fd = self->stop_fd, .events = POLLIN}, {.fd = self->child_fd, .events = POLLIN}};
    poll(signals, LT_COUNT(signals), timeout_ms);
    for (struct signalfd_siginfo info; read(self->child_fd, &info, sizeof info) > 0;)
        continue;
    return signals[0].revents ? -ECANCELED : 0;
}

static int try_join(const host *self, const lt_compatibility *compatibility, lt_rank_socket_id socket_id,
                    lt_error *error) {
    int fd = lt_connect_to_coordinator(self->config, error);
    int status = fd < 0 ? fd : lt_handshake_join(fd, compatibility, socket_id, error);
    if (status < 0 && fd >= 0)
        close(fd);
    if (status == 0 && socket_id.socket == LT_CONTROL_SOCKET)
        lt_set_send_timeout(fd);
    return status < 0 ? status : fd;
}

/* Connects one of a rank's sockets. Only the host's first is retried: if a later one fails, the coordinator has gone.
 */
static int join_socket(const host *self, const lt_compatibility *compatibility, lt_rank_socket_id socket_id,
                       lt_error *error) {
    bool is_first = socket_id.rank == self->first_rank && socket_id.socket == 0;
    int fd;
    for (bool has_logged = false; (fd = try_join(self, compatibility, socket_id, error)) == -EAGAIN && is_first;
         has_logged = true) {
        if (!has_logged)
            lt_log(LOG_NOTICE, "waiting for the coordinator: %s", error->message);
        if (wait_for_signal(self, RETRY_MS) < 0)
            return -ECANCELED;
    }
    return fd < 0 ? lt_fail(error, fd, "cannot join %s: %s", self->config->coordinator, error->message) : fd;
}

static int start_rank(host *self, lt_fd_store *store, const lt_compatibility *compatibility, int32_t place,
                      lt_error *error) {
    int32_t rank = self->first_rank + place;
    int sockets[LT_RANK_SOCKETS], count = 0, status = 0;
    while (count < LT_RANK_SOCKETS &&
           (status = join_socket(self, compatibility, (lt_rank_socket_id){rank, count}, error)) >= 0)
        sockets[count++] = status;
    if (status >= 0 && place == 0) /* only now is there sure to be a route to the coordinator */
        status = lt_set_nccl_defaults(self->config, error);
    if (status >= 0)
        return lt_start_rank(self->config, store, rank, sockets, &self->pids[place], error);
    while (count > 0)
        close(sockets[--count]);
    return status;
}

static int start_ranks(host *self, lt_fd_store *store, lt_error *error) {
    lt_compatibility compatibility;
    lt_startup_stage("hashing the model, to compare it with the coordinator's");
    int status = lt_compatibility_read(self->config, &compatibility, error);
    lt_startup_end(status);
    if (status == 0) /* a boot should not wait for another host */
        sd_notifyf(0, "READY=1\nSTATUS=Waiting for the coordinator at %s", self->config->coordinator);
    for (int32_t place = 0; place < self->ranks && status == 0; place++)
        status = start_rank(self, store, &compatibility, place, error);
    return status;
}

static int await_ranks(host *self, lt_error *error) {
    for (int32_t left = self->ranks; left > 0;) {
        if (wait_for_signal(self, -1) < 0)
            return -ECANCELED;
        for (int32_t i = 0; i < self->ranks; i++) {
            lt_exit_status outcome = self->pids[i] ? lt_await_rank(self->pids[i], 0) : (lt_exit_status){0};
            if (!outcome.has_ended)
                continue;
            self->pids[i] = 0;
            left--;
            if (!outcome.was_orderly)
                return lt_fail(error, -EIO, "rank %d %s; the coordinator's log has the cause", self->first_rank + i,
                               outcome.text);
        }
    }
    return 0;
}

int lt_join_coordinator(const lt_config *config, lt_fd_store *store, int stop_fd) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    host self = {.config = config,
                 .stop_fd = stop_fd,
                 .child_fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK),
                 .watchdog_ms = lt_watchdog_start().interval_ms,
                 .first_rank = config->host_index * lt_ranks_per_host(config),
                 .ranks = lt_ranks_per_host(config)};
    lt_error error;
    int status = self.child_fd < 0 ? lt_fail(&error, -EIO, "cannot watch for signals: %m") : 0;
    if (status == 0 && (status = start_ranks(&self, store, &error)) == 0) {
        lt_log(LOG_INFO, "joined %s with ranks %d to %d of %d", config->coordinator, self.first_rank,
               self.first_rank + self.ranks - 1, config->ranks);
        sd_notifyf(0, "STATUS=Joined the coordinator at %s", config->coordinator);
        status = await_ranks(&self, &error);
    }
    status = status == -ECANCELED ? 0 : status;
    lt_log_stopping(status < 0 ? error.message : NULL);
    lt_reap_ranks(self.pids, self.ranks, status < 0 ? lt_now_ms() + FAILURE_TIMEOUT_MS : 0);
    if (self.child_fd >= 0)
        close(self.child_fd);
    return status;
}
