/* A worker rank's process. The main thread sleeps on the control socket and repeats rank 0's calls in their order, so
 * it has as many steps in flight. A second thread only waits for rank 0 to disconnect, which the first cannot notice
 * from inside a collective. */
#include "daemon/ranks/follower.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/engine/release.h"
#include "daemon/log.h"
#include "daemon/ranks/network.h"
#include "daemon/ranks/process.h"
#include "daemon/ranks/steps.h"
#include "daemon/startup.h"

enum { PROGRESS_INTERVAL_MS = 100, ABORT_TIMEOUT_S = 2 };

typedef struct follower {
    lt_assignment assignment;
    int control;
    pthread_mutex_t send_lock; /* the copier's threads write to it too */
    lt_fd_store *store;
    lt_served served;
    int64_t next_progress_ms;

    lt_rank_message command, reply;
    lt_plan plans[LT_STEPS_IN_FLIGHT]; /* once submitted, their pointers into the message are stale */
    uint64_t submitted, collected;

    pthread_mutex_t lock; /* over `group`, and held for good by the thread that ends the process */
    lt_group *group;
} follower;

/* Aborts the collectives and exits. SIGALRM ends the process should the abort hang. */
static _Noreturn void abort_and_exit(follower *self) {
    alarm(ABORT_TIMEOUT_S);
    pthread_mutex_lock(&self->lock);
    if (self->group)
        lt_group_abort(self->group);
    _exit(EXIT_FAILURE);
}

static void *watch_rank_0(void *context) {
    follower *self = context;
    while (poll(&(struct pollfd){.fd = self->control, .events = POLLRDHUP}, 1, -1) < 1)
        continue;
    abort_and_exit(self);
}

static void set_group(follower *self, lt_group *group) {
    pthread_mutex_lock(&self->lock);
    self->group = group;
    pthread_mutex_unlock(&self->lock);
}

static int check_contact(int status, lt_error *error) {
    return status < 0 ? lt_fail(error, status, "lost contact with rank 0: %s", strerror(-status)) : 0;
}

static int unexpected_message(lt_error *error) {
    return lt_fail(error, -EPROTO, "rank 0 sent a message that makes no sense here");
}

static int send_message(follower *self, const lt_rank_message *message) {
    pthread_mutex_lock(&self->send_lock);
    int status = lt_rank_message_send(self->control, message);
    pthread_mutex_unlock(&self->send_lock);
    return status;
}

static int send_body(follower *self, lt_rank_message_kind kind, const void *body, size_t bytes) {
    return send_message(self, &(lt_rank_message){.head = {kind, (uint32_t)bytes}, .body = (char *)body});
}

static void send_answer(void *context, int32_t id, int status) {
    send_body(context, LT_RANK_ANSWER, &(lt_rank_answer){id, status}, sizeof(lt_rank_answer));
}

/* ---- Loading ---- */

static void forward_stage(void *context, const lt_stage_name *name) {
    send_body(context, LT_RANK_STAGE, name, sizeof *name);
}

static bool note_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    follower *self = context;
    if (done_bytes < total_bytes && lt_now_ms() < self->next_progress_ms)
        return true;
    self->next_progress_ms = lt_now_ms() + PROGRESS_INTERVAL_MS;
    lt_rank_progress progress = {done_bytes, total_bytes};
    send_body(self, LT_RANK_PROGRESS, &progress, sizeof progress);
    return true;
}

static int rendezvous(void *context, lt_served *served, const lt_runner_options *options, lt_error *error) {
    follower *self = context;
    lt_startup_stage("waiting for the layout");
    lt_rank_device device = lt_served_device(served, options);
    int status = send_body(self, LT_RANK_DEVICE, &device, sizeof device);
    if (status < 0 ||
        (status = lt_rank_message_receive(self->control, &self->command, LT_MAX_RANK_MESSAGE_BYTES, true)) < 0)
        return check_contact(status, error);
    if (!lt_rank_message_read(&self->command, LT_RANK_LAYOUT, &served->layout, sizeof served->layout))
        return unexpected_message(error);
    status = lt_group_open(served->backend, self->assignment.rank, served->layout.ranks,
                           &self->assignment.sockets[LT_GROUP_SOCKET], &served->group, error);
    set_group(self, served->group);
    return status;
}

static int load(follower *self, lt_error *error) {
    const lt_assignment *assignment = &self->assignment;
    int status = lt_fd_store_open_rank(&assignment->config, assignment->rank, assignment->kept, &self->store, error);
    if (status < 0)
        return status;
    lt_loading loading = {assignment->rank, self->store, rendezvous, note_progress, NULL, send_answer, self};
    lt_startup_forward(forward_stage, self);
    status = lt_served_load(&self->served, &assignment->config, &loading, error);
    lt_startup_end(status);
    if (status < 0)
        return status;
    for (lt_plan *plan = self->plans; plan < self->plans + LT_STEPS_IN_FLIGHT; plan++) {
        plan->inputs = calloc(self->served.info.slots, sizeof *plan->inputs);
        plan->setups = calloc(self->served.info.slots, sizeof *plan->setups);
        if (!plan->inputs || !plan->setups)
            return lt_fail(error, -ENOMEM, "out of memory");
    }
    lt_put_kept_blocks(&self->reply, &self->served.tiers.kept);
    lt_kept_blocks_free(&self->served.tiers.kept);
    if ((status = send_message(self, &self->reply)) < 0)
        return check_contact(status, error);
    lt_rank_memory memory = self->served.memory;
    memory.shutdown_id = lt_fd_store_shutdown_id(self->store);
    lt_fd_store_restore_caches(self->store, NULL, 0);
    return check_contact(send_body(self, LT_RANK_READY, &memory, sizeof memory), error);
}

/* ---- Steps ---- */

static int collect(follower *self, lt_error *error) {
    const lt_step_result *results;
    int status = lt_runner_collect(self->served.runner, &results, error);
    if (status < 0 || !self->served.layout.dp_attention)
        return status;
    lt_put_results(&self->reply, &self->plans[self->collected++ % LT_STEPS_IN_FLIGHT], results);
    return check_contact(send_message(self, &self->reply), error);
}

/* Rank 0 needs the results of the step before to make the masks. Without --dp-attention it alone uses them. */
static int receive_masks(void *context, uint32_t *masks, int32_t count, lt_error *error) {
    follower *self = context;
    size_t bytes = sizeof *masks * count * lt_mask_words(self->served.info.vocab);
    while (count > 0 && self->served.layout.dp_attention) {
        int status = lt_rank_message_receive(self->control, &self->command, LT_MAX_RANK_MESSAGE_BYTES, true);
        if (status < 0)
            return check_contact(status, error);
        if (lt_rank_message_read(&self->command, LT_RANK_MASKS, masks, bytes))
            break;
        status = self->command.head.kind == LT_RANK_COLLECT ? collect(self, error) : unexpected_message(error);
        if (status < 0)
            return status;
    }
    return 0;
}

static int submit(follower *self, const lt_masker *masker, lt_error *error) {
    lt_plan *plan = &self->plans[self->submitted++ % LT_STEPS_IN_FLIGHT];
    const lt_layout layout = self->served.layout;
    const lt_step_shape *shapes;
    if (!lt_take_step(&self->command, plan, self->served.info.slots, &shapes, layout.dp_attention ? layout.ranks : 0))
        return unexpected_message(error);
    return lt_served_submit(&self->served, plan, shapes, masker, error);
}

static int start_transfers(follower *self, lt_error *error) {
    size_t bytes = self->command.head.size;
    if (!self->served.tiers.copier || bytes % sizeof(lt_transfer))
        return unexpected_message(error);
    return lt_copier_submit(self->served.tiers.copier, (const lt_transfer *)self->command.body,
                            (int32_t)(bytes / sizeof(lt_transfer)), error);
}

static int run_command(follower *self, lt_error *error) {
    uint32_t kind = self->command.head.kind;
    if (kind == LT_RANK_TRANSFERS)
        return start_transfers(self, error);
    if (!self->served.runner) {
        int status =
            kind == LT_RANK_WAKE ? lt_served_reload(&self->served, self->store, error) : unexpected_message(error);
        return status == -EAGAIN ? 0 : status;
    }
    switch (kind) {
    case LT_RANK_SUBMIT:
        return submit(self, NULL, error);
    case LT_RANK_SUBMIT_MASKED:
        return submit(self, &(lt_masker){receive_masks, self}, error);
    case LT_RANK_COLLECT:
        return collect(self, error);
    case LT_RANK_SLEEP:
        return lt_served_release(&self->served, self->store, error);
    default:
        return unexpected_message(error);
    }
}

static int run_commands(follower *self, lt_error *error) {
    for (int32_t shutdown_id;;) {
        int status = lt_rank_message_receive(self->control, &self->command, LT_MAX_RANK_MESSAGE_BYTES, true);
        if (status < 0)
            return check_contact(status, error);
        if (lt_rank_message_read(&self->command, LT_RANK_STOP, &shutdown_id, sizeof shutdown_id)) {
            lt_tier_storage_close(&self->served.tiers);
            lt_fd_store_keep_pool(self->store, shutdown_id);
            return 0;
        }
        if ((status = run_command(self, error)) < 0)
            return status;
    }
}

/* ---- The process ---- */

static int run(follower *self, lt_error *error) {
    pthread_t watcher;
    int number = pthread_create(&watcher, NULL, watch_rank_0, self);
    if (number)
        return lt_fail(error, -number, "cannot start a thread: %s", strerror(number));
    pthread_detach(watcher);
    int status = load(self, error);
    return status < 0 ? status : run_commands(self, error);
}

int lt_run_worker_rank(void) {
    /* Static, since the second thread outlives this call. */
    static follower self = {.send_lock = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
    lt_rank_failure failure = {0};
    if ((failure.status = lt_take_assignment(&self.assignment, &failure.error)) < 0) {
        lt_log(LOG_ERR, "%s", failure.error.message);
        return failure.status;
    }
    self.control = self.assignment.sockets[LT_CONTROL_SOCKET];
    lt_log_as_rank(self.assignment.rank);
    lt_set_nccl_host_id(&self.assignment.config, self.assignment.rank);

    if ((failure.status = run(&self, &failure.error)) < 0) {
        /* Rank 0 logs it, but that log may be on another host. */
        if (self.assignment.config.host_index > 0 && !lt_is_lost_contact(failure.status))
            lt_log(LOG_ERR, "%s", failure.error.message);
        send_body(&self, LT_RANK_FAILURE, &failure, sizeof failure);
        abort_and_exit(&self);
    }
    lt_fd_store_close(self.store, true);
    set_group(&self, NULL);
    lt_served_close(&self.served);
    for (lt_plan *plan = self.plans; plan < self.plans + LT_STEPS_IN_FLIGHT; plan++) {
        free(plan->inputs);
        free(plan->setups);
    }
    lt_rank_message_free(&self.command);
    lt_rank_message_free(&self.reply);
    return 0;
}
