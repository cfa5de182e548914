/* Rank 0's listener thread: reads the worker ranks' messages, accepts other hosts, and aborts the group when anything
 * fails. */
#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/log.h"
#include "daemon/ranks/handshake.h"
#include "daemon/ranks/network.h"
#include "daemon/ranks/state.h"
#include "daemon/startup.h"

enum { ROOT_CAUSE_WAIT_MS = 500, EXIT_STATUS_MS = 100, REMINDER_MS = 10000 };

void lt_ranks_wake_listener(lt_ranks *ranks) {
    eventfd_write(ranks->wake_fd, 1);
}

/* Records the first failure. A lost connection is only a consequence of some rank's failure, whose own report may come
 * later, so that gets a moment to replace it. */
void lt_ranks_note_failure(lt_ranks *ranks, int status, const char *message) {
    bool is_secondary = lt_is_lost_contact(status);
    if (ranks->is_aborted || (ranks->failure && (is_secondary || !lt_is_lost_contact(ranks->failure))))
        return;
    ranks->failure = lt_fail(&ranks->error, status, "%s", message);
    ranks->root_cause_deadline_ms = lt_now_ms() + (is_secondary ? ROOT_CAUSE_WAIT_MS : 0);
    lt_ranks_wake_listener(ranks);
}

/* Shuts the control sockets for writing. A healthy rank then aborts, and closes its own end by exiting. */
void lt_ranks_shut_sockets(lt_ranks *ranks) {
    ranks->is_aborted = true;
    for (int32_t rank = 1; rank < ranks->count; rank++)
        if (ranks->peers[rank].sockets[LT_CONTROL_SOCKET] >= 0)
            shutdown(ranks->peers[rank].sockets[LT_CONTROL_SOCKET], SHUT_WR);
    pthread_cond_broadcast(&ranks->changed);
    lt_ranks_wake_listener(ranks);
}

/* Sums the ranks' loading progress. A rank that has not begun is taken to have as much to load as any, unless it has
 * memory from an earlier process. */
lt_rank_progress lt_ranks_sum_progress(const lt_ranks *ranks) {
    lt_rank_progress sum = {0};
    uint64_t largest = 0, silent = 0;
    for (const lt_rank_state *peer = ranks->peers; peer < ranks->peers + ranks->count; peer++) {
        sum.done_bytes += peer->progress.done_bytes;
        sum.total_bytes += peer->progress.total_bytes;
        largest = LT_MAX(largest, peer->progress.total_bytes);
        silent += !peer->has_progress && !peer->device.kept_bytes;
    }
    sum.total_bytes += silent * largest;
    return sum;
}

/* ---- Messages, under the lock ---- */

static void note_disconnect(lt_ranks *ranks, int32_t rank, int status) {
    ranks->peers[rank].is_disconnected = true;
    if (ranks->is_aborted || ranks->is_stopping)
        return;
    lt_exit_status outcome = {0};
    if (ranks->pids[rank])
        outcome = lt_await_rank(ranks->pids[rank], lt_now_ms() + EXIT_STATUS_MS);
    if (outcome.has_ended)
        ranks->pids[rank] = 0;
    lt_error error;
    if (outcome.has_ended)
        lt_error_set(&error, "rank %d %s", rank, outcome.text);
    else
        lt_error_set(&error, "rank %d, on host %d, has gone: %s", rank, rank / lt_ranks_per_host(ranks->config),
                     strerror(-status));
    lt_ranks_note_failure(ranks, -EIO, error.message);
}

static void take_failure(lt_ranks *ranks, int32_t rank) {
    lt_rank_failure failure;
    if (!lt_rank_message_read(&ranks->peers[rank].incoming, LT_RANK_FAILURE, &failure, sizeof failure))
        failure.status = lt_fail(&failure.error, -EPROTO, "it sent a message that makes no sense here");
    lt_error error;
    lt_error_set(&error, "rank %d: %.*s", rank, (int)sizeof failure.error - 1, failure.error.message);
    ranks->peers[rank].is_disconnected = true;
    lt_ranks_note_failure(ranks, LT_MIN(failure.status, -1), error.message);
}

/* Handles the rank's incoming message. Returns whether that reported loading progress. */
static bool take_message(lt_ranks *ranks, int32_t rank) {
    lt_rank_state *peer = &ranks->peers[rank];
    lt_rank_message *message = &peer->incoming;
    if (lt_rank_message_read(message, LT_RANK_PROGRESS, &peer->progress, sizeof peer->progress)) {
        peer->has_progress = true;
        return true;
    }
    if (lt_rank_message_read(message, LT_RANK_DEVICE, &peer->device, sizeof peer->device)) {
        peer->has_device = true;
    } else if (lt_rank_message_read(message, LT_RANK_READY, &peer->memory, sizeof peer->memory)) {
        peer->is_ready = true;
    } else if (message->head.kind == LT_RANK_KEPT_BLOCKS && !peer->kept_blocks.body && !peer->is_ready) {
        peer->kept_blocks = *message;
        *message = (lt_rank_message){0};
    } else if (message->head.kind == LT_RANK_RESULTS && !peer->has_results) {
        lt_rank_message spare = peer->reply;
        peer->reply = *message;
        *message = spare;
        peer->has_results = true;
    } else {
        take_failure(ranks, rank);
    }
    pthread_cond_broadcast(&ranks->changed);
    return false;
}

static void receive_from(lt_ranks *ranks, int32_t rank) {
    lt_rank_state *peer = &ranks->peers[rank];
    int status =
        lt_rank_message_receive(peer->sockets[LT_CONTROL_SOCKET], &peer->incoming, LT_MAX_RANK_MESSAGE_BYTES, false);
    if (status == -EAGAIN)
        return;
    lt_rank_answer answer;
    if (status == 0 && lt_rank_message_read(&peer->incoming, LT_RANK_ANSWER, &answer, sizeof answer)) {
        ranks->hooks.answered(ranks->hooks.context, rank, answer.id, answer.status);
        return;
    }
    lt_stage_name stage;
    if (status == 0 && lt_rank_message_read(&peer->incoming, LT_RANK_STAGE, &stage, sizeof stage)) {
        lt_startup_rank_stage(rank, &stage);
        return;
    }
    pthread_mutex_lock(&ranks->lock);
    bool has_progress = status == 0 && take_message(ranks, rank) && !ranks->is_aborted;
    if (status < 0)
        note_disconnect(ranks, rank, status);
    lt_rank_progress sum = has_progress ? lt_ranks_sum_progress(ranks) : (lt_rank_progress){0};
    pthread_mutex_unlock(&ranks->lock);
    if (has_progress)
        ranks->hooks.progress(ranks->hooks.context, sum.done_bytes, sum.total_bytes);
}

/* ---- Other hosts ---- */

static bool has_joined(const lt_rank_state *peer) {
    return peer->sockets[LT_CONTROL_SOCKET] >= 0 && peer->sockets[LT_GROUP_SOCKET] >= 0;
}

/* Until all have joined, this thread alone changes the sockets. */
static int32_t missing_hosts(const lt_ranks *ranks) {
    int32_t missing = 0;
    for (int32_t rank = lt_ranks_per_host(ranks->config); rank < ranks->count; rank++)
        missing += !has_joined(&ranks->peers[rank]);
    return LT_CEIL_DIV(missing, lt_ranks_per_host(ranks->config));
}

static int check_socket_id(void *context, lt_rank_socket_id socket_id, lt_error *error) {
    const lt_ranks *ranks = context;
    int32_t per_host = lt_ranks_per_host(ranks->config);
    if (socket_id.rank < per_host || socket_id.rank >= ranks->count || (uint32_t)socket_id.socket >= LT_RANK_SOCKETS)
        return lt_fail(error, -EINVAL, "there is no place for rank %d", socket_id.rank);
    if (ranks->peers[socket_id.rank].sockets[socket_id.socket] >= 0)
        return lt_fail(error, -EEXIST, "another host has joined with --host-index %d", socket_id.rank / per_host);
    return 0;
}

/* Accepts one connection and runs the handshake. A refusal affects only the joining host. */
static void accept_host(lt_ranks *ranks) {
    int fd = accept4(ranks->listen_fd, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
        return;
    char peer[NI_MAXHOST];
    lt_name_peer(fd, peer);
    lt_tune_connection(fd);
    lt_rank_socket_id socket_id;
    lt_error error;
    if (lt_handshake_accept(fd, &ranks->compatibility, check_socket_id, ranks, &socket_id, &error) < 0) {
        lt_log(LOG_WARNING, "refused a host at %s: %s", peer, error.message);
        close(fd);
        return;
    }
    int32_t missing = missing_hosts(ranks), per_host = lt_ranks_per_host(ranks->config);
    pthread_mutex_lock(&ranks->lock);
    ranks->peers[socket_id.rank].sockets[socket_id.socket] = fd;
    bool is_complete = missing_hosts(ranks) == 0;
    if (missing_hosts(ranks) < missing)
        lt_log(LOG_INFO, "host %d has joined from %s", socket_id.rank / per_host, peer);
    pthread_mutex_unlock(&ranks->lock);
    if (is_complete) {
        close(ranks->listen_fd);
        ranks->listen_fd = -1;
    }
}

static void read_compatibility(lt_ranks *ranks) {
    lt_error error;
    int status = lt_compatibility_read(ranks->config, &ranks->compatibility, &error);
    if (status == 0) {
        lt_log(LOG_INFO, "waiting at %s for %d more of %d hosts", ranks->config->coordinator, ranks->config->hosts - 1,
               ranks->config->hosts);
        return;
    }
    pthread_mutex_lock(&ranks->lock);
    lt_ranks_note_failure(ranks, status, error.message);
    pthread_mutex_unlock(&ranks->lock);
}

/* ---- The loop ---- */

/* Under the lock. */
static void list_sockets(const lt_ranks *ranks, struct pollfd *fds) {
    fds[0] = (struct pollfd){.fd = ranks->wake_fd, .events = POLLIN};
    for (int32_t rank = 1; rank < ranks->count; rank++) {
        const lt_rank_state *peer = &ranks->peers[rank];
        fds[rank] =
            (struct pollfd){.fd = peer->is_disconnected ? -1 : peer->sockets[LT_CONTROL_SOCKET], .events = POLLIN};
    }
    fds[ranks->count] = (struct pollfd){.fd = ranks->failure ? -1 : ranks->listen_fd, .events = POLLIN};
}

/* Waits for and handles one round of events. Returns false once the thread must end. */
static bool poll_once(lt_ranks *ranks) {
    struct pollfd fds[LT_MAX_RANKS + 1];
    int timeout_ms = ranks->listen_fd >= 0 ? REMINDER_MS : -1;
    pthread_mutex_lock(&ranks->lock);
    if (ranks->failure && (timeout_ms = (int)(ranks->root_cause_deadline_ms - lt_now_ms())) <= 0)
        lt_ranks_shut_sockets(ranks);
    bool ends = ranks->is_aborted || ranks->stops_listener;
    list_sockets(ranks, fds);
    pthread_mutex_unlock(&ranks->lock);
    if (ends)
        return false;
    if (ranks->listen_fd >= 0)
        lt_startup_missing_hosts(missing_hosts(ranks), ranks->config->coordinator);

    poll(fds, ranks->count + 1, timeout_ms);
    if (fds[0].revents)
        eventfd_read(ranks->wake_fd, &(eventfd_t){0});
    for (int32_t rank = 1; rank < ranks->count; rank++)
        if (fds[rank].revents)
            receive_from(ranks, rank);
    if (fds[ranks->count].revents)
        accept_host(ranks);
    return true;
}

void *lt_listen_to_ranks(void *context) {
    lt_ranks *ranks = context;
    pthread_setname_np(pthread_self(), "latentd-ranks");
    if (ranks->listen_fd >= 0)
        read_compatibility(ranks);
    while (poll_once(ranks))
        continue;
    pthread_mutex_lock(&ranks->lock);
    bool reports = ranks->is_aborted && !ranks->is_stopping;
    lt_group *group = ranks->is_aborted ? ranks->group : NULL;
    pthread_mutex_unlock(&ranks->lock);
    if (reports)
        ranks->hooks.failed(ranks->hooks.context, ranks->failure, &ranks->error);
    if (group)
        lt_group_abort(group);
    return NULL;
}
