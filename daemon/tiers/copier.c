/* Each queue has its own threads, which work on one block at a time: read it into the buffer, write it out. A thread
 * that waits for the disk holds nothing but its buffer, so its job can be answered without it. A watchdog thread does
 * that when the disk is too slow. */
#include "daemon/tiers/copier.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "daemon/log.h"

enum { SAVE_THREADS = 2, DISK_LOAD_THREADS = 8, MOST_HOST_THREADS = 12, RING_ENTRIES = 2, JOIN_TIMEOUT_S = 3 };

/* Loads from disk are given up once they are this far behind what prefill would have done. */
static const double LOAD_SLACK_SECONDS = 2;
/* So long may a save to disk go on after it is cancelled, since a healthy disk ends it sooner. */
static const double SAVE_GRACE_SECONDS = 0.1;
/* After either has run out, the disk gets no such patience for this long. */
static const double BACKOFF_SECONDS = 10;
static const double SECONDS_BETWEEN_WARNINGS = 600;

typedef enum job_state { FREE, QUEUED, COPYING, ON_DISK } job_state;

typedef struct job {
    lt_transfer transfer;
    job_state state;
    bool is_cancelled;
    struct worker *worker; /* once it has left the queue */
    TAILQ_ENTRY(job) link;
} job;

typedef struct queue {
    TAILQ_HEAD(, job) jobs;
    pthread_cond_t has_jobs;
    int32_t open_jobs;
    double deadline;   /* of a disk's queue: when the watchdog steps in; 0 for never */
    double slow_until; /* likewise: the end of the backoff */
    double next_warning;
} queue;

typedef struct worker {
    lt_copier *copier;
    lt_transfer_queue queue;
    pthread_t thread;
    job *job; /* NULL once that has been answered, which may be before the thread is done with it */
    void *staging;
    lt_tier_io io;
    struct io_uring ring;
} worker;

struct lt_copier {
    lt_copier_options options;
    worker workers[2 * SAVE_THREADS + DISK_LOAD_THREADS + MOST_HOST_THREADS];
    int32_t worker_count;
    pthread_t watchdog;
    bool has_watchdog;

    pthread_mutex_t lock; /* over the rest, and each worker's `job` */
    pthread_cond_t changed;
    queue queues[LT_TRANSFER_QUEUES];
    job jobs[LT_MAX_TRANSFERS]; /* by id */
    bool is_stopping;
};

/* ---- Jobs, under the lock ---- */

static void answer(lt_copier *copier, job *done, int status) {
    lt_transfer_queue which = lt_queue_of(&done->transfer);
    queue *q = &copier->queues[which];
    if (done->state == QUEUED)
        TAILQ_REMOVE(&q->jobs, done, link);
    else
        done->worker->job = NULL;
    done->state = FREE;
    if (--q->open_jobs == 0) {
        q->deadline = 0;
        pthread_cond_broadcast(&copier->changed);
    } else if (which == LT_DISK_LOADS && q->deadline > 0 && status != -ECANCELED) {
        double earned = done->transfer.prefill_seconds > 0 ? done->transfer.prefill_seconds : LOAD_SLACK_SECONDS;
        double latest = lt_now_seconds() + LOAD_SLACK_SECONDS;
        q->deadline = LT_MIN(q->deadline + earned, latest);
    }
    if (!copier->is_stopping)
        copier->options.answer(copier->options.context, done->transfer.id, status);
}

/* A job that is copying memory ends soon, or is given up before it turns to the disk. */
static void give_up(lt_copier *copier, job *open) {
    open->is_cancelled = true;
    if (open->state == QUEUED || open->state == ON_DISK)
        answer(copier, open, -ECANCELED);
}

static void warn(queue *q, lt_transfer_queue which, const char *cause) {
    static const char *const what[] = {[LT_HOST_LOADS] = "read from host memory",
                                       [LT_DISK_LOADS] = "read from --kv-disk",
                                       [LT_HOST_SAVES] = "write to host memory",
                                       [LT_DISK_SAVES] = "write to --kv-disk"};
    if (lt_now_seconds() < q->next_warning)
        return;
    q->next_warning = lt_now_seconds() + SECONDS_BETWEEN_WARNINGS;
    lt_log(LOG_WARNING, "the prefix cache cannot %s: %s; such tokens are computed again", what[which], cause);
}

static void set_deadline(lt_copier *copier, queue *q, double seconds) {
    if (q->deadline > 0)
        return;
    q->deadline = lt_now_seconds() + seconds;
    pthread_cond_broadcast(&copier->changed);
}

static bool is_slow(const queue *q) {
    return lt_now_seconds() < q->slow_until;
}

static void cancel(lt_copier *copier, job *open) {
    queue *saves = &copier->queues[LT_DISK_SAVES];
    if (lt_queue_of(&open->transfer) != LT_DISK_SAVES || is_slow(saves)) {
        give_up(copier, open);
        return;
    }
    open->is_cancelled = true;
    set_deadline(copier, saves, SAVE_GRACE_SECONDS);
}

static void enqueue(lt_copier *copier, job *fresh, const lt_transfer *transfer) {
    lt_transfer_queue which = lt_queue_of(transfer);
    queue *q = &copier->queues[which];
    *fresh = (job){.transfer = *transfer, .state = QUEUED};
    TAILQ_INSERT_TAIL(&q->jobs, fresh, link);
    q->open_jobs++;
    if (which == LT_DISK_LOADS)
        set_deadline(copier, q, LOAD_SLACK_SECONDS);
    if (which == LT_DISK_LOADS && is_slow(q))
        answer(copier, fresh, -ECANCELED);
    else if (transfer->to.tier != LT_DEVICE_TIER && !copier->options.writes)
        answer(copier, fresh, 0);
    else
        pthread_cond_signal(&q->has_jobs);
}

static bool is_valid_place(const lt_copier *copier, lt_block_kind kind, lt_block_place place) {
    return place.tier == LT_DEVICE_TIER || ((unsigned)place.tier < LT_TIERS && place.index >= 0 &&
                                            place.index < copier->options.files[place.tier].format.slots[kind]);
}

static bool is_valid(const lt_copier *copier, const lt_transfer *t) {
    return (uint32_t)t->id < LT_MAX_TRANSFERS && (unsigned)t->kind < LT_BLOCK_KINDS && t->from.tier != t->to.tier &&
           is_valid_place(copier, t->kind, t->from) && is_valid_place(copier, t->kind, t->to) &&
           (t->cancels || copier->jobs[t->id].state == FREE);
}

int lt_copier_submit(lt_copier *copier, const lt_transfer *transfers, int32_t count, lt_error *error) {
    const lt_transfer *t = transfers;
    pthread_mutex_lock(&copier->lock);
    for (; t < transfers + count && is_valid(copier, t); t++) {
        if (!t->cancels)
            enqueue(copier, &copier->jobs[t->id], t);
        else if (copier->jobs[t->id].state != FREE)
            cancel(copier, &copier->jobs[t->id]);
    }
    pthread_mutex_unlock(&copier->lock);
    return t == transfers + count ? 0 : lt_fail(error, -EPROTO, "a transfer of the prefix cache makes no sense");
}

/* ---- The watchdog ---- */

static void expire(lt_copier *copier, lt_transfer_queue which) {
    queue *q = &copier->queues[which];
    q->deadline = 0;
    for (job *open = copier->jobs; open < copier->jobs + LT_MAX_TRANSFERS; open++) {
        if (open->state == FREE || lt_queue_of(&open->transfer) != which ||
            (which == LT_DISK_SAVES && !open->is_cancelled))
            continue;
        q->slow_until = lt_now_seconds() + BACKOFF_SECONDS;
        warn(q, which, "the disk is too slow");
        give_up(copier, open);
    }
}

static void *watch_disk(void *context) {
    lt_copier *copier = context;
    pthread_setname_np(pthread_self(), "latentd-disk");
    pthread_mutex_lock(&copier->lock);
    while (!copier->is_stopping) {
        double loads = copier->queues[LT_DISK_LOADS].deadline, saves = copier->queues[LT_DISK_SAVES].deadline;
        lt_transfer_queue first = loads > 0 && (saves == 0 || loads < saves) ? LT_DISK_LOADS : LT_DISK_SAVES;
        double deadline = copier->queues[first].deadline;
        struct timespec until = lt_timespec_at(deadline);
        if (deadline == 0)
            pthread_cond_wait(&copier->changed, &copier->lock);
        else if (lt_now_seconds() < deadline)
            pthread_cond_clockwait(&copier->changed, &copier->lock, CLOCK_MONOTONIC, &until);
        else
            expire(copier, first);
    }
    pthread_mutex_unlock(&copier->lock);
    return NULL;
}

/* ---- Workers ---- */

/* Reads the block into the buffer, or writes it from there. */
static int move_block(worker *self, const lt_transfer *t, bool writes, lt_error *error) {
    const lt_copier_options *options = &self->copier->options;
    lt_block_place place = writes ? t->to : t->from;
    if (!self->io.buffer)
        return lt_fail(error, -ECANCELED, "there is no pinned memory");
    if (place.tier == LT_DEVICE_TIER) {
        const lt_block_copy copy = {t->kind, place.index, self->io.buffer, .to_device = writes};
        return lt_runner_copy_block(*options->runner, &copy, error) < 0 ? -ECANCELED : 0;
    }
    const lt_tier_file *file = &options->files[place.tier];
    return writes ? lt_tier_file_write(file, &self->io, t->kind, place.index, &t->label, error)
                  : lt_tier_file_read(file, &self->io, t->kind, place.index, &t->label.key, error);
}

/* Called under the lock, which it releases while bytes move. */
static void run_job(worker *self) {
    lt_copier *copier = self->copier;
    queue *q = &copier->queues[self->queue];
    const lt_transfer t = self->job->transfer;
    lt_error error;
    int status = 0;
    for (int writes = 0; writes <= 1 && status == 0 && self->job; writes++) {
        bool uses_disk = (writes ? t.to : t.from).tier == LT_DISK_TIER;
        if (copier->is_stopping || (uses_disk && self->job->is_cancelled && is_slow(q))) {
            answer(copier, self->job, -ECANCELED);
            return;
        }
        self->job->state = uses_disk ? ON_DISK : COPYING;
        pthread_mutex_unlock(&copier->lock);
        status = move_block(self, &t, writes, &error);
        pthread_mutex_lock(&copier->lock);
    }
    if (self->job && status < 0)
        warn(q, self->queue, error.message);
    if (self->job)
        answer(copier, self->job, status);
}

/* Each thread sets itself up, so that pinning its buffer does not hold up the start. */
static void set_up(worker *self) {
    const lt_copier_options *options = &self->copier->options;
    const uint64_t *block_bytes = options->files[LT_HOST_TIER].format.block_bytes;
    size_t bytes = LT_MAX(block_bytes[LT_PAGE_BLOCK], block_bytes[LT_SNAPSHOT_BLOCK]) + 2UL * LT_TIER_ALIGNMENT;
    pthread_setname_np(pthread_self(), "latentd-copy");
    if ((self->staging = options->backend->device->allocate_staging(options->backend, bytes)))
        self->io.buffer = (char *)self->staging + -(uintptr_t)self->staging % LT_TIER_ALIGNMENT;
    bool uses_disk = self->queue == LT_DISK_LOADS || self->queue == LT_DISK_SAVES;
    if (uses_disk && io_uring_queue_init(RING_ENTRIES, &self->ring, 0) == 0)
        self->io.ring = &self->ring;
}

static void *work(void *context) {
    worker *self = context;
    lt_copier *copier = self->copier;
    queue *q = &copier->queues[self->queue];
    set_up(self);
    pthread_mutex_lock(&copier->lock);
    while (!copier->is_stopping) {
        if (!(self->job = TAILQ_FIRST(&q->jobs))) {
            pthread_cond_wait(&q->has_jobs, &copier->lock);
            continue;
        }
        TAILQ_REMOVE(&q->jobs, self->job, link);
        self->job->state = COPYING;
        self->job->worker = self;
        run_job(self);
    }
    pthread_mutex_unlock(&copier->lock);
    if (self->io.ring)
        io_uring_queue_exit(self->io.ring);
    return NULL;
}

/* ---- Starting and stopping ---- */

static int32_t threads_for(const lt_copier_options *options, lt_transfer_queue which) {
    lt_tier tier = which == LT_HOST_LOADS || which == LT_HOST_SAVES ? LT_HOST_TIER : LT_DISK_TIER;
    if (!options->files[tier].format.slots[LT_PAGE_BLOCK])
        return 0;
    if (which == LT_HOST_SAVES || which == LT_DISK_SAVES)
        return options->writes ? SAVE_THREADS : 0;
    return which == LT_DISK_LOADS ? DISK_LOAD_THREADS : LT_MIN(options->host_threads, MOST_HOST_THREADS);
}

int lt_copier_start(const lt_copier_options *options, lt_copier **copier, lt_error *error) {
    lt_copier *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    fresh->options = *options;
    pthread_mutex_init(&fresh->lock, NULL);
    pthread_cond_init(&fresh->changed, NULL);
    int number = 0;
    for (lt_transfer_queue which = 0; which < LT_TRANSFER_QUEUES; which++) {
        TAILQ_INIT(&fresh->queues[which].jobs);
        pthread_cond_init(&fresh->queues[which].has_jobs, NULL);
        for (int32_t i = threads_for(options, which); i > 0 && !number; i--) {
            worker *next = &fresh->workers[fresh->worker_count];
            *next = (worker){.copier = fresh, .queue = which};
            number = pthread_create(&next->thread, NULL, work, next);
            fresh->worker_count += !number;
        }
    }
    if (!number && threads_for(options, LT_DISK_LOADS))
        fresh->has_watchdog = !(number = pthread_create(&fresh->watchdog, NULL, watch_disk, fresh));
    if (number) {
        lt_copier_stop(fresh);
        return lt_fail(error, -number, "cannot start a thread: %s", strerror(number));
    }
    *copier = fresh;
    return 0;
}

bool lt_copier_stop(lt_copier *copier) {
    pthread_mutex_lock(&copier->lock);
    copier->is_stopping = true;
    for (job *open = copier->jobs; open < copier->jobs + LT_MAX_TRANSFERS; open++)
        give_up(copier, open);
    pthread_cond_broadcast(&copier->changed);
    for (queue *q = copier->queues; q < copier->queues + LT_TRANSFER_QUEUES; q++) {
        pthread_cond_broadcast(&q->has_jobs);
        while (q->open_jobs)
            pthread_cond_wait(&copier->changed, &copier->lock);
    }
    pthread_mutex_unlock(&copier->lock);
    if (copier->has_watchdog)
        pthread_join(copier->watchdog, NULL);

    lt_backend *backend = copier->options.backend;
    const struct timespec until = {.tv_sec = time(NULL) + JOIN_TIMEOUT_S};
    bool have_all_ended = true;
    for (worker *w = copier->workers; w < copier->workers + copier->worker_count; w++) {
        if (pthread_timedjoin_np(w->thread, NULL, &until) == 0)
            backend->device->release_staging(backend, w->staging);
        else
            have_all_ended = false;
    }
    if (have_all_ended)
        free(copier);
    return have_all_ended;
}
