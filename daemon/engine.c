/* The engine thread. One lock guards the scheduler, and is never held while the device is called. */
#include "daemon/engine.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/clock.h"
#include "daemon/log.h"

/* Far beyond the longest chunk of prefill on either device. */
enum { GPU_STEP_TIMEOUT_S = 120, CPU_STEP_TIMEOUT_S = 1800, STOP_POLL_US = 1000 };

struct lt_engine {
    const lt_config *config;
    lt_store *store;
    void (*wake)(void *context);
    void *context;
    pthread_t thread;
    lt_served served;
    double step_start; /* when the device began the oldest step in flight */

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    lt_scheduler *scheduler; /* NULL while loading */
    float load_progress;
    bool stopping, finished;
    bool is_abandoned; /* nobody waits for the thread any more, and `wake` is gone */
    int64_t hang_ms;   /* when the call that the thread is in counts as hung; 0 outside the device */
    int failure;
    lt_error error;
};

static bool note_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    lt_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    engine->load_progress = total_bytes ? (float)done_bytes / (float)total_bytes : 0;
    bool stopping = engine->stopping;
    pthread_mutex_unlock(&engine->lock);
    if (!stopping)
        lt_log_loading(done_bytes, total_bytes);
    return !stopping;
}

static int load(lt_engine *engine, lt_error *error) {
    int status =
        lt_served_load(&engine->served, engine->config, lt_store_memory(engine->store), note_progress, engine, error);
    if (status < 0)
        return status;
    const lt_runner_info *info = &engine->served.info;
    lt_scheduler_options options = {
        .slots = info->slots,
        .step_rows = info->step_rows,
        .prefill_chunk = info->prefill_chunk,
        .pages = info->pages,
        .page_tokens = info->page_tokens,
        .snapshots = info->snapshots,
        .snapshot_lag = info->snapshot_lag,
        .attention_parity = info->attention_parity,
        .prefix_cache = engine->config->prefix_cache,
        .max_drafts = info->max_drafts,
        .adapts_drafts = engine->config->mtp == LT_MTP_AUTO,
    };
    arc4random_buf(&options.hash_seed, sizeof options.hash_seed);
    lt_scheduler *scheduler = lt_scheduler_new(&options);
    if (!scheduler)
        return lt_fail(error, -ENOMEM, "out of memory for the scheduler");
    lt_store_settle(engine->store, lt_scheduler_cache(scheduler));
    pthread_mutex_lock(&engine->lock);
    engine->scheduler = scheduler;
    engine->load_progress = 1;
    pthread_mutex_unlock(&engine->lock);
    engine->wake(engine->context);
    return 0;
}

/* With `may_sleep`, it returns NULL only when the engine is stopping. */
static const lt_plan *next_plan(lt_engine *engine, bool may_sleep) {
    const lt_plan *plan = NULL;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping && !(plan = lt_scheduler_plan(engine->scheduler)) && may_sleep)
        pthread_cond_wait(&engine->changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    return plan;
}

static int step_timeout_s(const lt_engine *engine) {
    if (engine->config->step_timeout_s)
        return engine->config->step_timeout_s;
    return engine->served.backend->is_gpu ? GPU_STEP_TIMEOUT_S : CPU_STEP_TIMEOUT_S;
}

static void enter_device(lt_engine *engine) {
    int64_t hang_ms = lt_now_ms() + 1000 * (int64_t)step_timeout_s(engine);
    pthread_mutex_lock(&engine->lock);
    engine->hang_ms = hang_ms;
    pthread_mutex_unlock(&engine->lock);
}

/* Returns the call's status, or a failure if it came back too late. */
static int leave_device(lt_engine *engine, int status) {
    pthread_mutex_lock(&engine->lock);
    engine->hang_ms = 0;
    bool is_abandoned = engine->is_abandoned;
    pthread_mutex_unlock(&engine->lock);
    return is_abandoned ? -ETIMEDOUT : status;
}

static int submit(lt_engine *engine, const lt_plan *plan, lt_error *error) {
    lt_runner *runner = engine->served.runner;
    int status = 0;
    enter_device(engine);
    for (int32_t i = 0; i < plan->setup_count && status == 0; i++)
        status = lt_runner_setup_slot(runner, plan->setups[i].slot, &plan->setups[i].setup, error);
    if (status == 0)
        status = lt_runner_submit(runner, plan->inputs, plan->count, plan->drafts, error);
    return leave_device(engine, status);
}

static int collect(lt_engine *engine, lt_error *error) {
    const lt_step_result *results;
    enter_device(engine);
    int status = leave_device(engine, lt_runner_collect(engine->served.runner, &results, error));
    if (status < 0)
        return status;
    double now = lt_now_seconds(), seconds = now - engine->step_start;
    engine->step_start = now;
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_complete(engine->scheduler, results, seconds);
    bool has_news = lt_scheduler_has_news(engine->scheduler);
    pthread_mutex_unlock(&engine->lock);
    if (has_news)
        engine->wake(engine->context);
    return 0;
}

static int run_steps(lt_engine *engine, lt_error *error) {
    /* A GPU gets its next step while it runs one. The CPU runs a step inside the submit, where a second step would only
     * hold back the first one's tokens. */
    int depth = engine->served.backend->is_gpu ? LT_STEPS_IN_FLIGHT : 1;
    for (int in_flight = 0;;) {
        const lt_plan *plan = in_flight < depth ? next_plan(engine, in_flight == 0) : NULL;
        if (!plan && in_flight == 0)
            return 0;
        if (in_flight == 0)
            engine->step_start = lt_now_seconds();
        int status = plan ? submit(engine, plan, error) : collect(engine, error);
        if (status < 0)
            return lt_fail(error, status, "the model failed: %s", error->message);
        in_flight += plan ? 1 : -1;
    }
}

static void *run(void *context) {
    lt_engine *engine = context;
    pthread_setname_np(pthread_self(), "latentd-engine");
    lt_error error = {0};
    int status = load(engine, &error);
    if (status == 0)
        status = run_steps(engine, &error);
    pthread_mutex_lock(&engine->lock);
    engine->failure = status;
    engine->error = error;
    engine->finished = true;
    bool is_abandoned = engine->is_abandoned;
    pthread_mutex_unlock(&engine->lock);
    if (!is_abandoned)
        engine->wake(engine->context);
    return NULL;
}

int lt_engine_start(const lt_config *config, lt_store *store, void (*wake)(void *context), void *context,
                    lt_engine **engine, lt_error *error) {
    lt_engine *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_engine){
        .config = config,
        .store = store,
        .wake = wake,
        .context = context,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    int number = pthread_create(&fresh->thread, NULL, run, fresh);
    if (number) {
        free(fresh);
        return lt_fail(error, -number, "cannot start the engine thread: %s", strerror(number));
    }
    *engine = fresh;
    return 0;
}

static void unlock_and_signal(lt_engine *engine) {
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->changed);
}

/* Under the lock. */
static int check_progress(const lt_engine *engine, lt_error *error) {
    if (!engine->hang_ms || lt_now_ms() < engine->hang_ms)
        return 0;
    return lt_fail(error, -ETIMEDOUT, "the model hangs: a step on %s has not ended in %d s", engine->served.device,
                   step_timeout_s(engine));
}

int lt_engine_check_progress(lt_engine *engine, lt_error *error) {
    pthread_mutex_lock(&engine->lock);
    int status = check_progress(engine, error);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

int lt_engine_stop(lt_engine *engine, bool keep_cache, lt_error *error) {
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    while (!engine->finished && check_progress(engine, error) == 0) {
        unlock_and_signal(engine);
        usleep(STOP_POLL_US);
        pthread_mutex_lock(&engine->lock);
    }
    bool hangs = engine->is_abandoned = !engine->finished;
    pthread_mutex_unlock(&engine->lock);
    if (hangs) {
        pthread_detach(engine->thread);
        return -ETIMEDOUT;
    }
    pthread_join(engine->thread, NULL);
    if (!engine->scheduler)
        return 0;
    if (engine->failure < 0)
        return lt_fail(error, engine->failure, "%s", engine->error.message);
    if (keep_cache && lt_scheduler_cache(engine->scheduler))
        lt_store_keep_cache(engine->store, lt_scheduler_cache(engine->scheduler));
    return 0;
}

void lt_engine_free(lt_engine *engine) {
    if (!engine)
        return;
    lt_scheduler_free(engine->scheduler);
    lt_served_close(&engine->served);
    free(engine);
}

int lt_engine_check(lt_engine *engine, const lt_served **served, lt_error *error) {
    pthread_mutex_lock(&engine->lock);
    int failure = engine->failure;
    if (failure < 0)
        *error = engine->error;
    else
        *served = engine->scheduler ? &engine->served : NULL;
    pthread_mutex_unlock(&engine->lock);
    return failure;
}

float lt_engine_load_progress(lt_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    float progress = engine->load_progress;
    pthread_mutex_unlock(&engine->lock);
    return progress;
}

void lt_engine_add(lt_engine *engine, lt_sequence_state *sequence) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_add(engine->scheduler, sequence);
    unlock_and_signal(engine);
}

void lt_engine_cancel(lt_engine *engine, lt_sequence_state *sequence) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_cancel(engine->scheduler, sequence);
    unlock_and_signal(engine);
}

void lt_engine_pause(lt_engine *engine, lt_sequence_state *sequence, bool paused) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_pause(engine->scheduler, sequence, paused);
    unlock_and_signal(engine);
}

int32_t lt_engine_take_news(lt_engine *engine, lt_news *news, int32_t capacity) {
    pthread_mutex_lock(&engine->lock);
    int32_t count = lt_scheduler_take_news(engine->scheduler, news, capacity);
    pthread_mutex_unlock(&engine->lock);
    return count;
}

lt_scheduler_stats lt_engine_describe(lt_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_stats stats = lt_scheduler_describe(engine->scheduler);
    pthread_mutex_unlock(&engine->lock);
    return stats;
}
