/* The engine thread. One lock guards the schedulers, and is never held while the device or another rank is called. */
#include "daemon/engine/engine.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/engine/masks.h"
#include "daemon/engine/state.h"
#include "daemon/log.h"
#include "daemon/startup.h"
#include "model/step.h"

/* A step that takes longer counts as hung. The longest prefill chunk takes far less on either device. */
enum { GPU_STEP_TIMEOUT_S = 120, CPU_STEP_TIMEOUT_S = 1800, STOP_POLL_US = 1000 };

/* How long the thread has to come out of a collective that was aborted. */
enum { ABORT_TIMEOUT_MS = 3000 };

/* How long an orderly stop waits for the prefix cache to reach its tiers. */
static const double STOP_SAVE_SECONDS = 5;

/* A step can wait for its token masks while the device runs its layers, which take at least this part of its time. */
static const double LAYERS_SHARE = 0.75;

/* ---- Loading ---- */

static bool is_cancelled(void *context) {
    lt_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    bool stopping = engine->stopping || engine->failure < 0;
    pthread_mutex_unlock(&engine->lock);
    return stopping;
}

static bool note_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    lt_engine *engine = context;
    float progress = total_bytes ? (float)done_bytes / (float)total_bytes : 0;
    pthread_mutex_lock(&engine->lock);
    engine->load_progress = LT_MAX(engine->load_progress, progress);
    pthread_mutex_unlock(&engine->lock);
    bool stopping = is_cancelled(engine);
    if (!stopping)
        lt_startup_weights(done_bytes, total_bytes);
    return !stopping;
}

static bool note_own_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    lt_engine *engine = context;
    lt_rank_progress all = lt_ranks_progress(engine->ranks, (lt_rank_progress){done_bytes, total_bytes});
    return note_progress(engine, all.done_bytes, all.total_bytes);
}

static void note_own_answer(void *engine, int32_t id, int status) {
    lt_engine_note_answer(engine, 0, id, status);
}

static int rendezvous(void *context, lt_served *served, const lt_runner_options *options, lt_error *error) {
    return lt_ranks_rendezvous(((lt_engine *)context)->ranks, served, options, error);
}

/* The time that prompts may take of a step which other requests share. A newcomer's first token takes up to 1.5 times
 * as long. The CPU's steps are bounded by work alone, since no chunk worth running is that quick there. */
static const double GPU_STEP_SECONDS = 0.18;

static lt_dp_router *new_pools(const lt_engine *engine) {
    const lt_runner_info *info = &engine->served.info;
    lt_scheduler_options options = {
        .slots = info->slots,
        .step_rows = info->step_rows,
        .prefill_chunk = info->prefill_chunk,
        .pages = info->pages,
        .page_tokens = info->page_tokens,
        .snapshots = info->snapshots,
        .snapshot_lag = info->snapshot_lag,
        .prefill_cost = info->prefill_cost,
        .step_seconds = engine->served.backend->is_gpu ? GPU_STEP_SECONDS : 0,
        .tiers = engine->served.tiers.options,
        .prefix_cache = engine->config->prefix_cache,
        .max_drafts = info->max_drafts,
        .shares_drafts = info->shares_drafts,
        .adapts_drafts = engine->config->mtp == LT_MTP_AUTO,
    };
    arc4random_buf(&options.hash_seed, sizeof options.hash_seed);
    return lt_dp_router_new(&options, engine->served.pools);
}

static int load(lt_engine *engine, lt_error *error) {
    lt_served *served = &engine->served;
    lt_loading loading = {0, engine->store, rendezvous, note_own_progress, is_cancelled, note_own_answer, engine};
    int status = lt_served_load(served, engine->config, &loading, error);
    if (status < 0)
        return status;
    int32_t shutdown_id = served->memory.shutdown_id = lt_fd_store_shutdown_id(engine->store);
    if ((status = lt_ranks_await_ready(engine->ranks, &served->memory, served->info.slots, error)) < 0)
        return status;
    lt_startup_stage("setting up the scheduler");
    lt_dp_router *pools = new_pools(engine);
    if (!pools)
        return lt_fail(error, -ENOMEM, "out of memory for the scheduler");
    if ((status = lt_engine_open_tiers(engine, pools, error)) < 0) {
        lt_dp_router_free(pools);
        return status;
    }
    bool pools_match = served->memory.shutdown_id == shutdown_id;
    if (!pools_match)
        lt_log(LOG_NOTICE, "dropping the kept prefix cache: the ranks' pools were not kept together");
    lt_pages *caches[LT_MAX_RANKS];
    lt_fd_store_restore_caches(engine->store, caches, pools_match ? lt_dp_router_caches(pools, caches) : 0);
    lt_startup_end(0);
    pthread_mutex_lock(&engine->lock);
    engine->pools = pools;
    engine->load_progress = 1;
    if (!engine->is_abandoned)
        engine->wake(engine->context);
    pthread_mutex_unlock(&engine->lock);
    return 0;
}

/* ---- Steps ---- */

static void note_starts(const lt_engine *engine, const lt_joint_step *step) {
    double now = lt_now_seconds();
    for (int32_t pool = 0; pool < engine->served.pools; pool++)
        for (int32_t i = 0; step->plans[pool] && i < step->plans[pool]->count; i++)
            if (step->plans[pool]->sequences[i]->progress.started_seconds == 0)
                step->plans[pool]->sequences[i]->progress.started_seconds = now;
}

typedef enum next_work { NO_STEP, STEP, STOP } next_work;

/* Plans a step and takes transfers. With `may_wait`, it waits for either, or for a reason to stop, sleep or wake. */
static next_work find_work(lt_engine *engine, lt_joint_step *step, bool may_wait) {
    pthread_mutex_lock(&engine->lock);
    bool is_planned = false;
    for (; !engine->stopping; pthread_cond_wait(&engine->changed, &engine->lock)) {
        lt_engine_set_tier_time(engine);
        is_planned = engine->state == LT_AWAKE && lt_dp_router_plan(engine->pools, step);
        if (lt_engine_take_transfers(engine) || is_planned || !may_wait || lt_engine_state_is_due(engine))
            break;
    }
    if (is_planned)
        note_starts(engine, step);
    next_work next = engine->stopping ? STOP : is_planned ? STEP : NO_STEP;
    pthread_mutex_unlock(&engine->lock);
    return next;
}

static int step_timeout_s(const lt_engine *engine) {
    if (engine->config->step_timeout_s)
        return engine->config->step_timeout_s;
    return engine->served.backend->is_gpu ? GPU_STEP_TIMEOUT_S : CPU_STEP_TIMEOUT_S;
}

/* Starts the step timeout, before a call that may block on the device or on another rank. */
static void enter_device(lt_engine *engine) {
    int64_t hang_ms = lt_now_ms() + 1000 * (int64_t)step_timeout_s(engine);
    pthread_mutex_lock(&engine->lock);
    engine->hang_ms = hang_ms;
    pthread_mutex_unlock(&engine->lock);
}

/* Ends the timing of a device call. Returns its status, or -ETIMEDOUT if the engine was given up as hung meanwhile. */
static int leave_device(lt_engine *engine, int status) {
    pthread_mutex_lock(&engine->lock);
    engine->hang_ms = 0;
    bool is_abandoned = engine->is_abandoned;
    pthread_mutex_unlock(&engine->lock);
    return is_abandoned ? -ETIMEDOUT : status;
}

static int await_results(lt_engine *engine, lt_joint_step *step, lt_error *error) {
    enter_device(engine);
    int status = lt_ranks_collect(engine->ranks, error);
    if (status == 0)
        status = lt_runner_collect(engine->served.runner, &step->results[0], error);
    if (status == 0)
        status = lt_ranks_await_results(engine->ranks, step, error);
    return leave_device(engine, status);
}

static int collect(lt_engine *engine, lt_error *error) {
    lt_joint_step *step = &engine->steps[engine->collected++ % LT_STEPS_IN_FLIGHT];
    int status = await_results(engine, step, error);
    if (status < 0)
        return status;
    double now = lt_now_seconds(), seconds = now - engine->step_start;
    engine->step_start = now;
    engine->step_seconds[engine->collected % 2] = seconds;
    pthread_mutex_lock(&engine->lock);
    lt_dp_router_complete(engine->pools, step, seconds);
    if (step->is_masked)
        lt_mask_pool_start(engine->masks, step, engine->served.pools);
    bool has_updates = lt_dp_router_have_updates(engine->pools);
    pthread_mutex_unlock(&engine->lock);
    if (has_updates)
        engine->wake(engine->context);
    return 0;
}

/* Tells the scheduler that a sequence's masks are filled or have failed. Called from a mask thread, under the lock. */
static void note_masks(void *context, lt_sequence_state *sequence, lt_outcome failure) {
    lt_engine *engine = context;
    if (sequence->awaits_masks || failure)
        pthread_cond_signal(&engine->changed);
    lt_scheduler_note_masks(lt_dp_router_scheduler_of(engine->pools, sequence), sequence, failure);
    if (sequence->progress.outcome && !engine->is_abandoned)
        engine->wake(engine->context);
}

/* Supplies the latest step's token masks, while the device runs its layers. Those of another rank are sent from this
 * rank's buffer. */
static int supply_masks(void *context, uint32_t *masks, int32_t count, lt_error *error) {
    (void)count;
    lt_engine *engine = context;
    int status = engine->submitted - engine->collected > 1 ? collect(engine, error) : 0;
    const lt_joint_step *step = &engine->steps[engine->collected % LT_STEPS_IN_FLIGHT];
    if (status < 0)
        return status;
    /* Estimated from the shorter of the last two steps, since the other may have been a long prefill. */
    double layers_end = engine->step_start + LAYERS_SHARE * fmin(engine->step_seconds[0], engine->step_seconds[1]);
    pthread_mutex_lock(&engine->lock);
    lt_mask_pool_await(engine->masks, step, engine->served.pools, layers_end);
    pthread_mutex_unlock(&engine->lock);
    enter_device(engine);
    for (int32_t rank = engine->served.pools - 1; rank >= 0 && status == 0; rank--) {
        size_t bytes = lt_copy_masks(step->plans[rank], engine->served.info.vocab, masks);
        if (rank > 0 && bytes > 0)
            status = lt_ranks_send_masks(engine->ranks, rank, masks, bytes, error);
    }
    return status;
}

static int submit(lt_engine *engine, lt_error *error) {
    const lt_joint_step *step = &engine->steps[engine->submitted++ % LT_STEPS_IN_FLIGHT];
    const lt_masker masker = {supply_masks, engine};
    enter_device(engine);
    lt_step_shape shapes[LT_MAX_RANKS];
    int status = lt_ranks_submit(engine->ranks, step, &engine->served.info, shapes, error);
    if (status == 0)
        status = lt_served_submit(&engine->served, step->plans[0], engine->served.pools > 1 ? shapes : NULL,
                                  step->is_masked ? &masker : NULL, error);
    return leave_device(engine, status);
}

static int run_steps(lt_engine *engine, lt_error *error) {
    /* A GPU gets its next step while it runs one. The CPU runs a step inside the submit, where a second step would only
     * hold back the first one's tokens. */
    int depth = engine->served.backend->is_gpu ? LT_STEPS_IN_FLIGHT : 1;
    for (;;) {
        int in_flight = (int)(engine->submitted - engine->collected);
        lt_joint_step *step = &engine->steps[engine->submitted % LT_STEPS_IN_FLIGHT];
        next_work next = in_flight < depth ? find_work(engine, step, in_flight == 0) : NO_STEP;
        if (next == STOP && in_flight == 0)
            return 0;
        if (in_flight == 0)
            engine->step_start = lt_now_seconds();
        int status = lt_engine_start_transfers(engine, error);
        if (status == 0)
            status = next == STEP    ? submit(engine, error)
                     : in_flight > 0 ? collect(engine, error)
                                     : lt_engine_change_state(engine, error);
        if (status < 0)
            return lt_fail(error, status, "the model failed: %s", error->message);
    }
}

/* ---- Starting and stopping ---- */

/* Records the engine's first failure, and wakes the I/O thread to report it. Any thread may call it. */
static void note_failure(void *context, int status, const lt_error *error) {
    lt_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    if (engine->failure == 0) {
        engine->failure = status;
        engine->error = *error;
    }
    if (!engine->is_abandoned)
        engine->wake(engine->context);
    pthread_mutex_unlock(&engine->lock);
}

static int64_t unwritten_blocks(const lt_tiers_stats *stats) {
    return stats->tier[LT_HOST_TIER].unwritten_blocks + stats->tier[LT_DISK_TIER].unwritten_blocks;
}

static int serve(lt_engine *engine, lt_error *error) {
    int status = run_steps(engine, error);
    /* The flag was set with `stopping`, which has been seen under the lock. */
    if (status == 0 && engine->keeps_cache)
        status = lt_engine_drain_transfers(engine, unwritten_blocks, STOP_SAVE_SECONDS, error);
    return status;
}

static void *run(void *context) {
    lt_engine *engine = context;
    pthread_setname_np(pthread_self(), "latentd-engine");
    lt_error error = {0};
    engine->masks = lt_mask_pool_new(&engine->lock, note_masks, engine);
    int status = engine->masks ? load(engine, &error) : lt_fail(&error, -ENOMEM, "out of memory");
    if (status == 0)
        status = serve(engine, &error);
    else
        lt_startup_end(status);
    if (status < 0)
        note_failure(engine, lt_ranks_root_cause(engine->ranks, status, &error), &error);
    pthread_mutex_lock(&engine->lock);
    lt_mask_pool_free(engine->masks);
    engine->finished = true;
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

int lt_engine_start(const lt_config *config, lt_fd_store *store, void (*wake)(void *context), void *context,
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
    int status =
        lt_ranks_start(config, store, (lt_ranks_hooks){note_progress, note_failure, lt_engine_note_answer, fresh},
                       &fresh->ranks, error);
    if (status < 0) {
        free(fresh);
        return status;
    }
    int number = pthread_create(&fresh->thread, NULL, run, fresh);
    if (number) {
        lt_ranks_abort(fresh->ranks);
        if (lt_ranks_join(fresh->ranks))
            lt_engine_free(fresh);
        return lt_fail(error, -number, "cannot start the engine thread: %s", strerror(number));
    }
    *engine = fresh;
    return 0;
}

static void unlock_and_signal(lt_engine *engine) {
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->changed);
}

/* Fails if the current device call has passed the step timeout. The caller holds the lock. */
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

/* Asks the engine thread to stop, and returns whether it has. It aborts the other ranks, unless the stop is orderly and
 * the steps in flight can finish. */
static bool await_thread(lt_engine *engine, bool is_orderly, bool *has_aborted, lt_error *error) {
    int64_t give_up_ms = INT64_MAX;
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    is_orderly &= engine->pools != NULL && engine->state != LT_WAKING;
    engine->keeps_cache = is_orderly;
    for (;;) {
        bool hangs = check_progress(engine, error) < 0;
        bool aborts = engine->ranks && !*has_aborted && (!is_orderly || hangs || engine->failure < 0);
        if (!aborts && (engine->finished || hangs || lt_now_ms() >= give_up_ms))
            break;
        unlock_and_signal(engine);
        if (aborts) {
            lt_ranks_abort(engine->ranks);
            *has_aborted = true;
            give_up_ms = lt_now_ms() + ABORT_TIMEOUT_MS;
        }
        usleep(STOP_POLL_US);
        pthread_mutex_lock(&engine->lock);
    }
    bool has_ended = engine->finished;
    if (!has_ended && check_progress(engine, error) == 0)
        lt_error_set(error, "rank 0 is stuck waiting for the other ranks");
    engine->is_abandoned = true;
    pthread_mutex_unlock(&engine->lock);
    return has_ended;
}

int lt_engine_stop(lt_engine *engine, bool keep_cache, lt_error *error) {
    bool has_aborted = false;
    if (!await_thread(engine, keep_cache, &has_aborted, error)) {
        pthread_detach(engine->thread);
        lt_ranks_join(engine->ranks);
        return -ETIMEDOUT;
    }
    pthread_join(engine->thread, NULL);
    lt_tier_storage_close(&engine->served.tiers);
    const lt_served *served = NULL;
    int status = engine->pools && engine->state != LT_WAKING ? lt_engine_check(engine, &served, error) : 0;
    if (served && !has_aborted) {
        lt_pages *caches[LT_MAX_RANKS];
        int32_t count = keep_cache ? lt_dp_router_caches(engine->pools, caches) : 0;
        lt_ranks_stop(engine->ranks, lt_fd_store_keep_caches(engine->store, caches, count));
    } else {
        lt_ranks_abort(engine->ranks);
    }
    if (!lt_ranks_join(engine->ranks))
        return lt_fail(error, -ETIMEDOUT, "the thread that hears the other ranks is stuck");
    /* Closing the runner would wait for steps that other ranks will never finish. */
    return status < 0 && engine->ranks ? -ETIMEDOUT : status;
}

void lt_engine_free(lt_engine *engine) {
    if (!engine)
        return;
    lt_dp_router_free(engine->pools);
    lt_ranks_free(engine->ranks);
    lt_served_close(&engine->served);
    free(engine->transfers);
    free(engine);
}

/* ---- Requests ---- */

int lt_engine_check(lt_engine *engine, const lt_served **served, lt_error *error) {
    pthread_mutex_lock(&engine->lock);
    int failure = engine->failure;
    if (failure < 0)
        *error = engine->error;
    else
        *served = engine->pools ? &engine->served : NULL;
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
    lt_dp_router_add(engine->pools, sequence);
    unlock_and_signal(engine);
}

void lt_engine_cancel(lt_engine *engine, lt_sequence_state *sequence) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_cancel(lt_dp_router_scheduler_of(engine->pools, sequence), sequence);
    unlock_and_signal(engine);
}

void lt_engine_pause(lt_engine *engine, lt_sequence_state *sequence, bool paused) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_pause(lt_dp_router_scheduler_of(engine->pools, sequence), sequence, paused);
    unlock_and_signal(engine);
}

int32_t lt_engine_take_updates(lt_engine *engine, lt_updates *updates, int32_t capacity) {
    pthread_mutex_lock(&engine->lock);
    int32_t count = lt_dp_router_take_updates(engine->pools, updates, capacity);
    pthread_mutex_unlock(&engine->lock);
    return count;
}

lt_scheduler_stats lt_engine_describe(lt_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    lt_scheduler_stats stats = lt_dp_router_describe(engine->pools);
    pthread_mutex_unlock(&engine->lock);
    return stats;
}
