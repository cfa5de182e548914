/* Rank 0's side of the worker ranks: starts them, sends them commands and stops them. The thread that gives a command
 * writes it to the socket itself, without the lock. */
#include "daemon/ranks/ranks.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/log.h"
#include "daemon/ranks/network.h"
#include "daemon/ranks/state.h"
#include "daemon/ranks/steps.h"
#include "daemon/startup.h"
#include "model/parallel/fit.h"

/* How long the ranks have to exit, after an abort and after an orderly stop. */
enum { ABORT_TIMEOUT_MS = 3000, STOP_TIMEOUT_MS = 20000, LISTENER_TIMEOUT_S = 3 };

/* ---- Starting ---- */

static int start_processes(lt_ranks *ranks, lt_fd_store *store, lt_error *error) {
    for (int32_t rank = 1; rank < lt_ranks_per_host(ranks->config); rank++) {
        int theirs[LT_RANK_SOCKETS];
        for (int i = 0; i < LT_RANK_SOCKETS; i++) {
            int pair[2];
            if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
                return lt_fail(error, -EIO, "cannot make a socket for rank %d: %m", rank);
            ranks->peers[rank].sockets[i] = pair[0];
            theirs[i] = pair[1];
        }
        int status = lt_start_rank(ranks->config, store, rank, theirs, &ranks->pids[rank], error);
        if (status < 0)
            return status;
    }
    return 0;
}

static int start(lt_ranks *ranks, lt_fd_store *store, lt_error *error) {
    const lt_config *config = ranks->config;
    if (ranks->wake_fd < 0)
        return lt_fail(error, -EIO, "cannot make an eventfd: %m");
    if (config->hosts > 1 && (ranks->listen_fd = lt_listen_for_hosts(config, error)) < 0)
        return ranks->listen_fd;
    int status = start_processes(ranks, store, error);
    if (status < 0)
        return status;
    int number = pthread_create(&ranks->listener, NULL, lt_listen_to_ranks, ranks);
    return number ? lt_fail(error, -number, "cannot start a thread: %s", strerror(number)) : 0;
}

int lt_ranks_start(const lt_config *config, lt_fd_store *store, lt_ranks_hooks hooks, lt_ranks **ranks,
                   lt_error *error) {
    *ranks = NULL;
    if (!lt_has_other_ranks(config))
        return 0;
    lt_ranks *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_ranks){.config = config,
                        .hooks = hooks,
                        .count = config->ranks,
                        .wake_fd = eventfd(0, EFD_CLOEXEC),
                        .listen_fd = -1,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
    for (int32_t rank = 0; rank < fresh->count; rank++)
        fresh->peers[rank] = (lt_rank_state){.sockets = {-1, -1}};
    int status = start(fresh, store, error);
    if (status < 0) {
        lt_reap_ranks(fresh->pids, fresh->count, 0);
        lt_ranks_free(fresh);
        return status;
    }
    *ranks = fresh;
    return 0;
}

/* ---- Sending commands and awaiting replies ---- */

/* Sleeps until the flag at this offset is set in the state of every worker rank. */
static int await_all(lt_ranks *ranks, size_t flag, lt_error *error) {
    pthread_mutex_lock(&ranks->lock);
    for (int32_t rank = 1; rank < ranks->count; rank++)
        while (!*((bool *)&ranks->peers[rank] + flag) && !ranks->is_aborted)
            pthread_cond_wait(&ranks->changed, &ranks->lock);
    int status = ranks->is_aborted ? lt_fail(error, ranks->failure, "%s", ranks->error.message) : 0;
    pthread_mutex_unlock(&ranks->lock);
    return status;
}

static int check_sent(int status, int32_t rank, lt_error *error) {
    return status < 0 ? lt_fail(error, status, "cannot reach rank %d: %s", rank, strerror(-status)) : 0;
}

static int send_to_all(lt_ranks *ranks, lt_rank_message_kind kind, const void *body, size_t bytes, lt_error *error) {
    int status = 0;
    for (int32_t rank = 1; rank < ranks->count && status == 0; rank++)
        status =
            check_sent(lt_rank_send(ranks->peers[rank].sockets[LT_CONTROL_SOCKET], kind, body, bytes), rank, error);
    return status;
}

int lt_ranks_root_cause(lt_ranks *ranks, int status, lt_error *error) {
    if (!ranks)
        return status;
    pthread_mutex_lock(&ranks->lock);
    lt_ranks_note_failure(ranks, status, error->message);
    while (!ranks->is_aborted)
        pthread_cond_wait(&ranks->changed, &ranks->lock);
    *error = ranks->error;
    status = ranks->failure;
    pthread_mutex_unlock(&ranks->lock);
    return status;
}

/* ---- Loading ---- */

static int32_t ranks_on_device(const lt_ranks *ranks, const lt_rank_state *peer) {
    int32_t count = 0;
    for (const lt_rank_state *other = ranks->peers; other < ranks->peers + ranks->count; other++)
        count += memcmp(other->device.uuid, peer->device.uuid, sizeof peer->device.uuid) == 0;
    return count;
}

/* Counts the GPUs, and finds how much memory the rank with the least has. */
static int compare_devices(const lt_ranks *ranks, lt_served *served, uint64_t *least_bytes, lt_error *error) {
    double gpus = 0;
    *least_bytes = UINT64_MAX;
    for (int32_t rank = 0; rank < ranks->count; rank++) {
        const lt_rank_state *peer = &ranks->peers[rank];
        if (peer->device.is_gpu != served->backend->is_gpu)
            return lt_fail(error, -ENODEV, "rank %d has no GPU, but rank %d has one; give --device",
                           peer->device.is_gpu ? 0 : rank, peer->device.is_gpu ? rank : 0);
        int32_t sharers = ranks_on_device(ranks, peer);
        *least_bytes = LT_MIN(*least_bytes, peer->device.free_bytes / sharers + peer->device.kept_bytes);
        gpus += peer->device.is_gpu ? 1.0 / sharers : 0;
    }
    served->gpus = (int32_t)(gpus + 0.5);
    return 0;
}

static int open_group(lt_ranks *ranks, lt_served *served, lt_error *error) {
    int sockets[LT_MAX_RANKS];
    pthread_mutex_lock(&ranks->lock);
    for (int32_t rank = 1; rank < ranks->count; rank++) {
        sockets[rank - 1] = ranks->peers[rank].sockets[LT_GROUP_SOCKET];
        ranks->peers[rank].sockets[LT_GROUP_SOCKET] = -1;
    }
    int status = lt_group_open(served->backend, 0, ranks->count, sockets, &served->group, error);
    if (status == 0 && ranks->is_aborted)
        status = lt_fail(error, ranks->failure, "%s", ranks->error.message);
    ranks->group = status == 0 ? served->group : NULL;
    pthread_mutex_unlock(&ranks->lock);
    return status;
}

int lt_ranks_rendezvous(lt_ranks *ranks, lt_served *served, const lt_runner_options *options, lt_error *error) {
    if (!ranks)
        return 0;
    lt_startup_stage("waiting for the other ranks to open their devices");
    lt_rank_device own = lt_served_device(served, options);
    pthread_mutex_lock(&ranks->lock);
    ranks->peers[0].device = own;
    pthread_mutex_unlock(&ranks->lock);
    uint64_t least_bytes;
    int status = await_all(ranks, offsetof(lt_rank_state, has_device), error);
    if (status < 0 || (status = compare_devices(ranks, served, &least_bytes, error)) < 0)
        return status;
    if (ranks->config->chooses_layout) {
        lt_startup_stage("choosing a layout");
        if ((status = lt_layout_choose(options, ranks->count, least_bytes, &served->layout, error)) < 0)
            return status;
        lt_log(LOG_NOTICE, "no layout was given; chose %s", lt_name_of_layout(served->layout).text);
    }
    ranks->layout = served->layout;
    status = send_to_all(ranks, LT_RANK_LAYOUT, &served->layout, sizeof served->layout, error);
    return status < 0 ? status : open_group(ranks, served, error);
}

lt_rank_progress lt_ranks_progress(lt_ranks *ranks, lt_rank_progress own) {
    if (!ranks)
        return own;
    pthread_mutex_lock(&ranks->lock);
    ranks->peers[0].progress = own;
    ranks->peers[0].has_progress = true;
    lt_rank_progress sum = lt_ranks_sum_progress(ranks);
    pthread_mutex_unlock(&ranks->lock);
    return sum;
}

int lt_ranks_await_ready(lt_ranks *ranks, lt_rank_memory *memory, int32_t slots, lt_error *error) {
    if (ranks)
        lt_startup_stage("waiting for the other ranks to warm up");
    int status = ranks ? await_all(ranks, offsetof(lt_rank_state, is_ready), error) : 0;
    for (int32_t rank = 1; ranks && rank < ranks->count && status == 0; rank++) {
        lt_rank_state *peer = &ranks->peers[rank];
        memory->weight_bytes += peer->memory.weight_bytes;
        memory->kv_bytes += peer->memory.kv_bytes;
        memory->work_bytes += peer->memory.work_bytes;
        memory->used_bytes += peer->memory.used_bytes;
        memory->shutdown_id = peer->memory.shutdown_id == memory->shutdown_id ? memory->shutdown_id : 0;
        if (!(peer->results = calloc(slots, sizeof *peer->results)))
            status = lt_fail(error, -ENOMEM, "out of memory");
    }
    return status;
}

/* ---- Steps ---- */

int lt_ranks_submit(lt_ranks *ranks, const lt_joint_step *step, const lt_runner_info *info, lt_step_shape *shapes,
                    lt_error *error) {
    int status = 0;
    for (int32_t rank = 0; ranks && ranks->layout.dp_attention && rank < ranks->count && status == 0; rank++) {
        const lt_plan *plan = step->plans[rank] ? step->plans[rank] : &(lt_plan){0};
        status = lt_step_measure(info, plan->inputs, plan->count, plan->drafts, &shapes[rank], error);
    }
    for (int32_t rank = 1; ranks && rank < ranks->count && status == 0; rank++) {
        if (ranks->layout.dp_attention)
            lt_put_step(&ranks->command, step->plans[rank], shapes, ranks->count);
        else if (rank == 1)
            lt_put_step(&ranks->command, step->plans[0], NULL, 0);
        if (step->is_masked)
            ranks->command.head.kind = LT_RANK_SUBMIT_MASKED;
        status = check_sent(lt_rank_message_send(ranks->peers[rank].sockets[LT_CONTROL_SOCKET], &ranks->command), rank,
                            error);
    }
    return status;
}

int lt_ranks_send_masks(lt_ranks *ranks, int32_t rank, const uint32_t *masks, size_t bytes, lt_error *error) {
    int socket = ranks->peers[rank].sockets[LT_CONTROL_SOCKET];
    return check_sent(lt_rank_send(socket, LT_RANK_MASKS, masks, bytes), rank, error);
}

int lt_ranks_collect(lt_ranks *ranks, lt_error *error) {
    if (!ranks)
        return 0;
    pthread_mutex_lock(&ranks->lock);
    for (int32_t rank = 1; rank < ranks->count; rank++)
        ranks->peers[rank].has_results = false;
    pthread_mutex_unlock(&ranks->lock);
    return send_to_all(ranks, LT_RANK_COLLECT, NULL, 0, error);
}

int lt_ranks_await_results(lt_ranks *ranks, lt_joint_step *step, lt_error *error) {
    if (!ranks || !ranks->layout.dp_attention)
        return 0;
    int status = await_all(ranks, offsetof(lt_rank_state, has_results), error);
    for (int32_t rank = 1; rank < ranks->count && status == 0; rank++) {
        lt_rank_state *peer = &ranks->peers[rank];
        if (!lt_take_results(&peer->reply, step->plans[rank], peer->results))
            status = lt_fail(error, -EPROTO, "rank %d sent results that do not fit its step", rank);
        step->results[rank] = peer->results;
    }
    return status;
}

/* ---- Tiers and sleep ---- */

lt_kept_blocks lt_ranks_kept_blocks(lt_ranks *ranks, int32_t rank) {
    return lt_take_kept_blocks(&ranks->peers[rank].kept_blocks);
}

int lt_ranks_send_transfers(lt_ranks *ranks, int32_t pool, const lt_transfer *transfers, int32_t count,
                            lt_error *error) {
    size_t bytes = count * sizeof *transfers;
    if (!ranks || (ranks->layout.dp_attention && pool == 0))
        return 0;
    if (!ranks->layout.dp_attention)
        return send_to_all(ranks, LT_RANK_TRANSFERS, transfers, bytes, error);
    int socket = ranks->peers[pool].sockets[LT_CONTROL_SOCKET];
    return check_sent(lt_rank_send(socket, LT_RANK_TRANSFERS, transfers, bytes), pool, error);
}

int lt_ranks_command(lt_ranks *ranks, lt_rank_message_kind kind, lt_error *error) {
    return ranks ? send_to_all(ranks, kind, NULL, 0, error) : 0;
}

/* ---- Ending ---- */

void lt_ranks_stop(lt_ranks *ranks, int32_t shutdown_id) {
    if (!ranks)
        return;
    pthread_mutex_lock(&ranks->lock);
    ranks->is_stopping = true;
    pthread_mutex_unlock(&ranks->lock);
    if (send_to_all(ranks, LT_RANK_STOP, &shutdown_id, sizeof shutdown_id, NULL) < 0)
        lt_ranks_abort(ranks);
}

void lt_ranks_abort(lt_ranks *ranks) {
    if (!ranks)
        return;
    pthread_mutex_lock(&ranks->lock);
    ranks->is_stopping = true;
    lt_ranks_note_failure(ranks, -ECANCELED, "latentd is stopping");
    lt_ranks_shut_sockets(ranks);
    pthread_mutex_unlock(&ranks->lock);
}

static bool has_closed_by(int fd, int64_t deadline_ms) {
    int64_t left_ms = deadline_ms - lt_now_ms();
    return fd < 0 || poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, (int)LT_MAX(left_ms, 0)) > 0;
}

bool lt_ranks_join(lt_ranks *ranks) {
    if (!ranks)
        return true;
    int sockets[LT_MAX_RANKS];
    pthread_mutex_lock(&ranks->lock);
    int64_t deadline_ms = lt_now_ms() + (ranks->is_aborted ? ABORT_TIMEOUT_MS : STOP_TIMEOUT_MS);
    int32_t count = ranks->count;
    for (int32_t rank = 1; rank < count; rank++)
        sockets[rank] = ranks->peers[rank].sockets[LT_CONTROL_SOCKET];
    ranks->stops_listener = true;
    lt_ranks_wake_listener(ranks);
    pthread_mutex_unlock(&ranks->lock);

    for (int32_t rank = 1; rank < count; rank++)
        if (!has_closed_by(sockets[rank], deadline_ms))
            lt_log(LOG_ERR, "rank %d does not respond%s", rank, ranks->pids[rank] ? "; killing it" : "");
    lt_reap_ranks(ranks->pids, count, deadline_ms);

    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += LISTENER_TIMEOUT_S;
    return pthread_timedjoin_np(ranks->listener, NULL, &deadline) == 0;
}

static void close_if_open(int fd) {
    if (fd >= 0)
        close(fd);
}

void lt_ranks_free(lt_ranks *ranks) {
    if (!ranks)
        return;
    for (lt_rank_state *peer = ranks->peers; peer < ranks->peers + ranks->count; peer++) {
        for (int i = 0; i < LT_RANK_SOCKETS; i++)
            close_if_open(peer->sockets[i]);
        lt_rank_message_free(&peer->incoming);
        lt_rank_message_free(&peer->reply);
        lt_rank_message_free(&peer->kept_blocks);
        free(peer->results);
    }
    lt_rank_message_free(&ranks->command);
    close_if_open(ranks->listen_fd);
    close_if_open(ranks->wake_fd);
    free(ranks);
}
