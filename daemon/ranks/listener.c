/* Hears the ranks, lets other hosts in, and aborts the group when anything fails. */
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

enum { VERDICT_MS = 500, EXIT_STATUS_MS = 100, REMINDER_MS = 10000 };

void lt_ranks_wake_listener(lt_ranks *ranks) {
    eventfd_write(ranks->alarm_fd, 1);
}

/* When one rank fails, the others soon lose contact with it, and their reports may come first. */
void lt_ranks_note_failure(lt_ranks *ranks, int status, const char *message) {
    bool is_vague = lt_is_lost_contact(status);
    if (ranks->is_aborted || (ranks->failure && (is_vague || !lt_is_lost_contact(ranks->failure))))
        return;
    ranks->failure = lt_fail(&ranks->error, status, "%s", message);
    ranks->verdict_ms = lt_now_ms() + (is_vague ? VERDICT_MS : 0);
    lt_ranks_wake_listener(ranks);
}

/* A rank that is well takes this as the order to abort, and closes its own end by exiting. */
void lt_ranks_hang_up(lt_ranks *ranks) {
    ranks->is_aborted = true;
    for (int32_t rank = 1; rank < ranks->count; rank++)
        if (ranks->members[rank].sockets[LT_CONTROL_SOCKET] >= 0)
            shutdown(ranks->members[rank].sockets[LT_CONTROL_SOCKET], SHUT_WR);
    pthread_cond_broadcast(&ranks->changed);
    lt_ranks_wake_listener(ranks);
}

/* A rank that has not begun is taken to have as much to load as any, unless it has memory from an earlier process. */
lt_rank_progress lt_ranks_sum_progress(const lt_ranks *ranks) {
    lt_rank_progress sum = {0};
    uint64_t largest = 0, silent = 0;
    for (const lt_member *member = ranks->members; member < ranks->members + ranks->count; member++) {
        sum.done_bytes += member->progress.done_bytes;
        sum.total_bytes += member->progress.total_bytes;
        largest = LT_MAX(largest, member->progress.total_bytes);
        silent += !member->has_progress && !member->device.kept_bytes;
    }
    sum.total_bytes += silent * largest;
    return sum;
}

/* ---- Messages, under the lock ---- */

static void note_leaving(lt_ranks *ranks, int32_t rank, int status) {
    ranks->members[rank].has_left = true;
    if (ranks->is_aborted || ranks->is_expected)
        return;
    lt_ending ending = {0};
    if (ranks->pids[rank])
        ending = lt_await_rank(ranks->pids[rank], lt_now_ms() + EXIT_STATUS_MS);
    if (ending.has_ended)
        ranks->pids[rank] = 0;
    lt_error error;
    if (ending.has_ended)
        lt_error_set(&error, "rank %d %s", rank, ending.text);
    else
        lt_error_set(&error, "rank %d, on host %d, has gone: %s", rank, rank / lt_ranks_per_host(ranks->config),
                     strerror(-status));
    lt_ranks_note_failure(ranks, -EIO, error.message);
}

static void take_failure(lt_ranks *ranks, int32_t rank) {
    lt_rank_failure failure;
    if (!lt_rank_message_read(&ranks->members[rank].incoming, LT_RANK_FAILURE, &failure, sizeof failure))
        failure.status = lt_fail(&failure.error, -EPROTO, "it sent a message that makes no sense here");
    lt_error error;
    lt_error_set(&error, "rank %d: %.*s", rank, (int)sizeof failure.error - 1, failure.error.message);
    ranks->members[rank].has_left = true;
    lt_ranks_note_failure(ranks, LT_MIN(failure.status, -1), error.message);
}

/* Returns whether it told of progress. */
static bool take_message(lt_ranks *ranks, int32_t rank) {
    lt_member *member = &ranks->members[rank];
    lt_rank_message *message = &member->incoming;
    if (lt_rank_message_read(message, LT_RANK_PROGRESS, &member->progress, sizeof member->progress)) {
        member->has_progress = true;
        return true;
    }
    if (lt_rank_message_read(message, LT_RANK_DEVICE, &member->device, sizeof member->device)) {
        member->has_device = true;
    } else if (lt_rank_message_read(message, LT_RANK_READY, &member->memory, sizeof member->memory)) {
        member->is_ready = true;
    } else if (message->head.kind == LT_RANK_RESULTS && !member->has_results) {
        lt_rank_message spare = member->answer;
        member->answer = *message;
        *message = spare;
        member->has_results = true;
    } else {
        take_failure(ranks, rank);
    }
    pthread_cond_broadcast(&ranks->changed);
    return false;
}

static void hear(lt_ranks *ranks, int32_t rank) {
    lt_member *member = &ranks->members[rank];
    int status = lt_rank_message_receive(member->sockets[LT_CONTROL_SOCKET], &member->incoming,
                                         LT_MAX_RANK_MESSAGE_BYTES, false);
    if (status == -EAGAIN)
        return;
    lt_stage_name stage;
    if (status == 0 && lt_rank_message_read(&member->incoming, LT_RANK_STAGE, &stage, sizeof stage)) {
        lt_startup_rank_stage(rank, &stage);
        return;
    }
    pthread_mutex_lock(&ranks->lock);
    bool has_progress = status == 0 && take_message(ranks, rank) && !ranks->is_aborted;
    if (status < 0)
        note_leaving(ranks, rank, status);
    lt_rank_progress sum = has_progress ? lt_ranks_sum_progress(ranks) : (lt_rank_progress){0};
    pthread_mutex_unlock(&ranks->lock);
    if (has_progress)
        ranks->hooks.progress(ranks->hooks.context, sum.done_bytes, sum.total_bytes);
}

/* ---- Other hosts ---- */

static bool has_joined(const lt_member *member) {
    return member->sockets[LT_CONTROL_SOCKET] >= 0 && member->sockets[LT_GROUP_SOCKET] >= 0;
}

/* Until all have joined, this thread alone changes the sockets. */
static int32_t missing_hosts(const lt_ranks *ranks) {
    int32_t missing = 0;
    for (int32_t rank = lt_ranks_per_host(ranks->config); rank < ranks->count; rank++)
        missing += !has_joined(&ranks->members[rank]);
    return LT_CEIL_DIV(missing, lt_ranks_per_host(ranks->config));
}

static int check_seat(void *context, lt_seat seat, lt_error *error) {
    const lt_ranks *ranks = context;
    int32_t per_host = lt_ranks_per_host(ranks->config);
    if (seat.rank < per_host || seat.rank >= ranks->count || (uint32_t)seat.socket >= LT_RANK_SOCKETS)
        return lt_fail(error, -EINVAL, "there is no place for rank %d", seat.rank);
    if (ranks->members[seat.rank].sockets[seat.socket] >= 0)
        return lt_fail(error, -EEXIST, "another host has joined with --host-index %d", seat.rank / per_host);
    return 0;
}

/* A refusal harms only the applicant. */
static void admit(lt_ranks *ranks) {
    int fd = accept4(ranks->listen_fd, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0)
        return;
    char peer[NI_MAXHOST];
    lt_name_peer(fd, peer);
    lt_tune_connection(fd);
    lt_seat seat;
    lt_error error;
    if (lt_handshake_admit(fd, &ranks->terms, check_seat, ranks, &seat, &error) < 0) {
        lt_log(LOG_WARNING, "refused a host at %s: %s", peer, error.message);
        close(fd);
        return;
    }
    int32_t missing = missing_hosts(ranks), per_host = lt_ranks_per_host(ranks->config);
    pthread_mutex_lock(&ranks->lock);
    ranks->members[seat.rank].sockets[seat.socket] = fd;
    bool is_complete = missing_hosts(ranks) == 0;
    if (missing_hosts(ranks) < missing)
        lt_log(LOG_INFO, "host %d has joined from %s", seat.rank / per_host, peer);
    pthread_mutex_unlock(&ranks->lock);
    if (is_complete) {
        close(ranks->listen_fd);
        ranks->listen_fd = -1;
    }
}

static void read_terms(lt_ranks *ranks) {
    lt_error error;
    int status = lt_compatibility_read(ranks->config, &ranks->terms, &error);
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
    fds[0] = (struct pollfd){.fd = ranks->alarm_fd, .events = POLLIN};
    for (int32_t rank = 1; rank < ranks->count; rank++) {
        const lt_member *member = &ranks->members[rank];
        fds[rank] = (struct pollfd){.fd = member->has_left ? -1 : member->sockets[LT_CONTROL_SOCKET], .events = POLLIN};
    }
    fds[ranks->count] = (struct pollfd){.fd = ranks->failure ? -1 : ranks->listen_fd, .events = POLLIN};
}

/* Returns false once there is nothing more to hear. */
static bool turn(lt_ranks *ranks) {
    struct pollfd fds[LT_MAX_RANKS + 1];
    int timeout_ms = ranks->listen_fd >= 0 ? REMINDER_MS : -1;
    pthread_mutex_lock(&ranks->lock);
    if (ranks->failure && (timeout_ms = (int)(ranks->verdict_ms - lt_now_ms())) <= 0)
        lt_ranks_hang_up(ranks);
    bool ends = ranks->is_aborted || ranks->is_over;
    list_sockets(ranks, fds);
    pthread_mutex_unlock(&ranks->lock);
    if (ends)
        return false;
    if (ranks->listen_fd >= 0)
        lt_startup_missing_hosts(missing_hosts(ranks), ranks->config->coordinator);

    poll(fds, ranks->count + 1, timeout_ms);
    if (fds[0].revents)
        eventfd_read(ranks->alarm_fd, &(eventfd_t){0});
    for (int32_t rank = 1; rank < ranks->count; rank++)
        if (fds[rank].revents)
            hear(ranks, rank);
    if (fds[ranks->count].revents)
        admit(ranks);
    return true;
}

void *lt_listen_to_ranks(void *context) {
    lt_ranks *ranks = context;
    pthread_setname_np(pthread_self(), "latentd-ranks");
    if (ranks->listen_fd >= 0)
        read_terms(ranks);
    while (turn(ranks))
        continue;
    pthread_mutex_lock(&ranks->lock);
    bool tells = ranks->is_aborted && !ranks->is_expected;
    lt_group *group = ranks->is_aborted ? ranks->group : NULL;
    pthread_mutex_unlock(&ranks->lock);
    if (tells)
        ranks->hooks.failed(ranks->hooks.context, ranks->failure, &ranks->error);
    if (group)
        lt_group_abort(group);
    return NULL;
}
