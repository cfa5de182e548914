/* The engine thread's part in sleeping and waking. The schedulers stay, with empty pools, and so do their tiers. */
#include <errno.h>

#include "base/clock.h"
#include "daemon/engine/release.h"
#include "daemon/engine/state.h"
#include "daemon/log.h"

/* How long the prefix cache has to leave the pool. */
static const double SAVE_SECONDS = 1.5;

/* The disk can take from host memory later, if there is that tier. */
static int64_t unsaved_blocks(const lt_tiers_stats *stats) {
    return stats->tier[stats->tier[LT_HOST_TIER].pages ? LT_HOST_TIER : LT_DISK_TIER].unwritten_blocks;
}

static int64_t pool_transfers(const lt_tiers_stats *stats) {
    return stats->pool_transfers;
}

static int empty_pools(lt_engine *engine, lt_error *error) {
    int status = lt_engine_drain_transfers(engine, unsaved_blocks, SAVE_SECONDS, error);
    pthread_mutex_lock(&engine->lock);
    for (int32_t pool = 0; pool < engine->served.pools; pool++)
        lt_scheduler_clear_pool(lt_dp_router_scheduler(engine->pools, pool));
    /* Cancelled transfers end soon, whatever the disk does. */
    while (status == 0 && lt_dp_router_describe(engine->pools).tiers.pool_transfers && engine->failure == 0) {
        pthread_mutex_unlock(&engine->lock);
        status = lt_engine_drain_transfers(engine, pool_transfers, SAVE_SECONDS, error);
        pthread_mutex_lock(&engine->lock);
    }
    if (status == 0 && engine->failure < 0)
        status = lt_fail(error, engine->failure, "%s", engine->error.message);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

static int fall_asleep(lt_engine *engine, lt_error *error) {
    double start = lt_now_seconds();
    int status = empty_pools(engine, error);
    if (status < 0 || (status = lt_ranks_command(engine->ranks, LT_RANK_SLEEP, error)) < 0 ||
        (status = lt_served_release(&engine->served, engine->store, error)) < 0)
        return status;
    lt_log(LOG_INFO, "asleep: freed the memory on %s in %.2f s", engine->served.device, lt_now_seconds() - start);
    lt_log_asleep();
    return 0;
}

static int wake_up(lt_engine *engine, lt_error *error) {
    lt_log(LOG_INFO, "waking");
    int status = lt_ranks_command(engine->ranks, LT_RANK_WAKE, error);
    if (status < 0)
        return status == -EAGAIN ? -EIO : status;
    if ((status = lt_served_reload(&engine->served, engine->store, error)) == 0)
        lt_log_ready(engine->config->model, engine->served.device);
    if (status == -EAGAIN) {
        lt_error_set(error, "latentd stays asleep: %s", error->message);
        lt_log(LOG_WARNING, "%s", error->message);
        lt_log_asleep();
    }
    return status;
}

int lt_engine_change_state(lt_engine *engine, lt_error *error) {
    pthread_mutex_lock(&engine->lock);
    bool is_due = lt_engine_state_is_due(engine), sleeps = engine->wants_sleep;
    if (is_due)
        engine->state = sleeps ? LT_FALLING_ASLEEP : LT_WAKING;
    pthread_mutex_unlock(&engine->lock);
    if (!is_due)
        return 0;
    int status = sleeps ? fall_asleep(engine, error) : wake_up(engine, error);
    bool stays_asleep = !sleeps && status == -EAGAIN;
    if (status < 0 && !stays_asleep)
        return status;
    pthread_mutex_lock(&engine->lock);
    engine->state = sleeps || stays_asleep ? LT_ASLEEP : LT_AWAKE;
    if (stays_asleep) {
        engine->wants_sleep = engine->has_wake_failure = true;
        engine->wake_failure = *error;
    }
    if (!engine->is_abandoned)
        engine->wake(engine->context);
    pthread_mutex_unlock(&engine->lock);
    return 0;
}

void lt_engine_want_sleep(lt_engine *engine, bool wants_sleep) {
    pthread_mutex_lock(&engine->lock);
    engine->wants_sleep = wants_sleep;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->changed);
}

lt_sleep_state lt_engine_sleep_state(lt_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    lt_sleep_state state = engine->state;
    pthread_mutex_unlock(&engine->lock);
    return state;
}

bool lt_engine_take_wake_failure(lt_engine *engine, lt_error *error) {
    pthread_mutex_lock(&engine->lock);
    bool has_failed = engine->has_wake_failure;
    if (has_failed)
        *error = engine->wake_failure;
    engine->has_wake_failure = false;
    pthread_mutex_unlock(&engine->lock);
    return has_failed;
}
