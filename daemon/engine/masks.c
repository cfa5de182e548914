/* A few resident threads take the masks in turn. A job that is known to be slow, or that is stuck behind slow ones,
 * gets a thread of its own, so that no quick job waits for a slow one. */
#include "daemon/engine/masks.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "model/grammar/constraint.h"

enum { MAX_RESIDENT_THREADS = 8, COSTLY_NICENESS = 10 };

/* CPU time. A job that takes more than the first is slow. A sequence whose jobs have exceeded that by the second in
 * all runs at a lower priority, so that many such cannot starve the daemon's other threads. */
static const double SLOW_SECONDS = 0.002, COSTLY_SECONDS = 0.25;
/* A queue from which no job has been taken for so long is stuck behind slow ones. */
static const double STUCK_SECONDS = 0.0005;

STAILQ_HEAD(job_queue, lt_sequence_state);

struct lt_mask_pool {
    pthread_mutex_t *lock;
    lt_masks_filled *filled;
    void *context;
    pthread_cond_t has_jobs, has_ended; /* the latter: the last awaited job, or the last thread */
    struct job_queue shared, solitary;  /* for the resident threads, and for one new thread each */
    int32_t residents, max_residents, threads, awaited;
    double moved_seconds; /* when a resident last took a job */
    bool stopping;
};

lt_mask_pool *lt_mask_pool_new(pthread_mutex_t *lock, lt_masks_filled *filled, void *context) {
    lt_mask_pool *pool = malloc(sizeof *pool);
    if (!pool)
        return NULL;
    cpu_set_t cores;
    int half = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) / 2 : MAX_RESIDENT_THREADS;
    *pool = (lt_mask_pool){lock,
                           filled,
                           context,
                           PTHREAD_COND_INITIALIZER,
                           PTHREAD_COND_INITIALIZER,
                           .max_residents = LT_MAX(LT_MIN(half, MAX_RESIDENT_THREADS), 1)};
    STAILQ_INIT(&pool->shared);
    STAILQ_INIT(&pool->solitary);
    return pool;
}

void lt_mask_pool_free(lt_mask_pool *pool) {
    if (!pool)
        return;
    pool->stopping = true;
    pthread_cond_broadcast(&pool->has_jobs);
    while (pool->threads > 0)
        pthread_cond_wait(&pool->has_ended, pool->lock);
    free(pool);
}

/* ---- The threads ---- */

static lt_sequence_state *take_first(struct job_queue *queue) {
    lt_sequence_state *sequence = STAILQ_FIRST(queue);
    STAILQ_REMOVE_HEAD(queue, mask_job.link);
    return sequence;
}

static void end_job(lt_mask_pool *pool, lt_sequence_state *sequence, lt_outcome failure) {
    if (sequence->mask_job.is_awaited && --pool->awaited == 0)
        pthread_cond_signal(&pool->has_ended);
    sequence->mask_job.is_awaited = false;
    pool->filled(pool->context, sequence, failure);
}

static double thread_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

/* Lets go of the lock while it fills. */
static void run_job(lt_mask_pool *pool, lt_sequence_state *sequence) {
    lt_mask_job *job = &sequence->mask_job;
    pthread_mutex_unlock(pool->lock);
    double start = lt_now_seconds(), cpu_start = thread_seconds();
    int status = lt_constraint_fill(sequence->task.constraint, sequence->tokens + sequence->task.prompt_tokens,
                                    job->reply_tokens, job->drafts, job->draft_count);
    /* The lesser of the two times, since some sandboxes charge CPU time in ticks of 10 ms. */
    double elapsed = lt_now_seconds() - start;
    double excess = (elapsed > SLOW_SECONDS ? fmin(elapsed, thread_seconds() - cpu_start) : elapsed) - SLOW_SECONDS;
    pthread_mutex_lock(pool->lock);
    job->was_slow = excess > 0;
    job->excess_seconds = fmax(job->excess_seconds + excess, 0);
    end_job(pool, sequence,
            status == 0        ? LT_OUTCOME_NONE
            : status == -ETIME ? LT_OUTCOME_COSTLY_MASK
                               : LT_OUTCOME_DEAD_END);
}

static void *leave(lt_mask_pool *pool) {
    pthread_mutex_t *lock = pool->lock;
    if (--pool->threads == 0)
        pthread_cond_signal(&pool->has_ended);
    pthread_mutex_unlock(lock);
    return NULL;
}

static void *run_resident(void *context) {
    lt_mask_pool *pool = context;
    pthread_setname_np(pthread_self(), "latentd-masks");
    pthread_mutex_lock(pool->lock);
    while (!pool->stopping) {
        if (STAILQ_EMPTY(&pool->shared)) {
            pthread_cond_wait(&pool->has_jobs, pool->lock);
        } else {
            pool->moved_seconds = lt_now_seconds();
            run_job(pool, take_first(&pool->shared));
        }
    }
    return leave(pool);
}

static void *run_solitary(void *context) {
    lt_mask_pool *pool = context;
    pthread_setname_np(pthread_self(), "latentd-masks");
    pthread_mutex_lock(pool->lock);
    lt_sequence_state *sequence = take_first(&pool->solitary);
    if (sequence->mask_job.excess_seconds > COSTLY_SECONDS)
        (void)!nice(COSTLY_NICENESS); /* on Linux, of this thread alone */
    if (!pool->stopping)
        run_job(pool, sequence);
    return leave(pool);
}

static bool start_thread(lt_mask_pool *pool, void *(*run)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, pool) != 0)
        return false;
    pthread_detach(thread);
    pool->threads++;
    return true;
}

static void run_alone(lt_mask_pool *pool, lt_sequence_state *sequence) {
    if (start_thread(pool, run_solitary))
        STAILQ_INSERT_TAIL(&pool->solitary, sequence, mask_job.link);
    else
        end_job(pool, sequence, LT_OUTCOME_NO_MEMORY);
}

/* ---- The engine's side ---- */

static void start_job(lt_mask_pool *pool, lt_sequence_state *sequence, const int32_t *drafts, int32_t draft_count) {
    lt_mask_job *job = &sequence->mask_job;
    job->reply_tokens = sequence->progress.generated;
    job->draft_count = draft_count;
    for (int32_t i = 0; i < draft_count; i++)
        job->drafts[i] = drafts[i];
    sequence->masks_are_pending = true;
    if (job->was_slow) {
        run_alone(pool, sequence);
        return;
    }
    bool has_backlog = pool->residents == 0 || !STAILQ_EMPTY(&pool->shared);
    if (has_backlog && pool->residents < pool->max_residents)
        pool->residents += start_thread(pool, run_resident);
    STAILQ_INSERT_TAIL(&pool->shared, sequence, mask_job.link);
    pthread_cond_signal(&pool->has_jobs);
}

void lt_mask_pool_start(lt_mask_pool *pool, const lt_joint_step *step, int32_t plans) {
    for (int32_t rank = 0; rank < plans; rank++) {
        const lt_plan *plan = step->plans[rank];
        for (int32_t i = 0; plan && i < plan->count; i++) {
            lt_sequence_state *sequence = plan->sequences[i];
            const int32_t *drafts = step->results[rank][i].drafts;
            if (plan->inputs[i].is_masked && !sequence->progress.outcome &&
                sequence->progress.generated > sequence->mask_job.reply_tokens)
                start_job(pool, sequence, drafts, drafts ? plan->drafts : 0);
        }
    }
}

static void await_until(lt_mask_pool *pool, double deadline) {
    const struct timespec until = {(time_t)deadline, (long)(1e9 * fmod(deadline, 1))};
    while (pool->awaited > 0 && pthread_cond_clockwait(&pool->has_ended, pool->lock, CLOCK_MONOTONIC, &until) == 0)
        continue;
}

static void for_each_pending(lt_mask_pool *pool, const lt_joint_step *step, int32_t plans,
                             void (*visit)(lt_mask_pool *pool, lt_sequence_state *sequence)) {
    for (int32_t rank = 0; rank < plans; rank++) {
        const lt_plan *plan = step->plans[rank];
        for (int32_t i = 0; plan && i < plan->count; i++)
            if (plan->inputs[i].is_masked && plan->sequences[i]->masks_are_pending)
                visit(pool, plan->sequences[i]);
    }
}

static void await_job(lt_mask_pool *pool, lt_sequence_state *sequence) {
    pool->awaited += !sequence->mask_job.is_awaited;
    sequence->mask_job.is_awaited = true;
}

static void await_if_quick(lt_mask_pool *pool, lt_sequence_state *sequence) {
    if (!sequence->mask_job.was_slow)
        await_job(pool, sequence);
}

static void give_up_on(lt_mask_pool *pool, lt_sequence_state *sequence) {
    pool->awaited -= sequence->mask_job.is_awaited;
    sequence->mask_job.is_awaited = false;
    lt_discard_sample(sequence);
}

void lt_mask_pool_await(lt_mask_pool *pool, const lt_joint_step *step, int32_t plans, double layers_end) {
    double now = lt_now_seconds(), deadline = fmax(layers_end, now + SLOW_SECONDS);
    for_each_pending(pool, step, plans, await_if_quick);
    await_until(pool, (now + deadline) / 2);
    /* Starting a thread costs more than a quick mask, so a queue that moves is left alone. */
    while (pool->awaited > 0 && !STAILQ_EMPTY(&pool->shared) &&
           lt_now_seconds() < fmin(pool->moved_seconds + STUCK_SECONDS, deadline))
        await_until(pool, fmin(pool->moved_seconds + STUCK_SECONDS, deadline));
    while (!STAILQ_EMPTY(&pool->shared))
        run_alone(pool, take_first(&pool->shared));
    await_until(pool, deadline);
    for_each_pending(pool, step, plans, await_job);
    await_until(pool, layers_end);
    for_each_pending(pool, step, plans, give_up_on);
}

size_t lt_copy_masks(const lt_plan *plan, int32_t vocab, uint32_t *masks) {
    char *to = (char *)masks;
    for (int32_t i = 0; plan && i < plan->count; i++) {
        const lt_sequence_state *sequence = plan->sequences[i];
        size_t bytes = sizeof *masks * lt_masks_of(&plan->inputs[i]) * lt_mask_words(vocab);
        if (sequence->sample_is_discarded)
            memset(to, 0xFF, bytes);
        else if (bytes > 0)
            memcpy(to, lt_constraint_masks(sequence->task.constraint), bytes);
        to += bytes;
    }
    return (size_t)(to - (char *)masks);
}
