/* The engine's part in the prefix cache's tiers: it hands the schedulers' transfers to the ranks, and their answers
 * back. A pool's transfers go to its own rank, or to all if there is one pool. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "daemon/engine/state.h"
#include "daemon/log.h"
#include "model/report.h"

/* Saves are not waited for once none has ended for this long. */
static const double STALL_SECONDS = 1;

static lt_tiers *tiers_of(const lt_engine *engine, int32_t pool) {
    return lt_scheduler_tiers(lt_dp_router_scheduler(engine->pools, pool));
}

static void log_tiers(const lt_served *served, const lt_tiers_stats *stats) {
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        if (served->tier_bytes[tier])
            lt_log(LOG_INFO, "prefix cache %s: up to %s for %" PRId64 " tokens; %" PRId64 " tokens were kept",
                   lt_tier_place(tier), lt_size(served->tier_bytes[tier]).text,
                   stats->tier[tier].pages * served->info.page_tokens,
                   stats->tier[tier].held_pages * served->info.page_tokens);
}

int lt_engine_open_tiers(lt_engine *engine, lt_dp_router *pools, lt_error *error) {
    lt_served *served = &engine->served;
    if (!served->tiers.copier)
        return 0;
    if (!(engine->transfers = calloc(served->pools, sizeof *engine->transfers)))
        return lt_fail(error, -ENOMEM, "out of memory");
    for (int32_t pool = 0; pool < served->pools; pool++) {
        lt_kept_blocks kept = pool ? lt_ranks_kept_blocks(engine->ranks, pool) : served->tiers.kept;
        lt_tiers_restore(lt_scheduler_tiers(lt_dp_router_scheduler(pools, pool)), &kept);
    }
    lt_kept_blocks_free(&served->tiers.kept);
    lt_scheduler_stats stats = lt_dp_router_describe(pools);
    log_tiers(served, &stats.tiers);
    return 0;
}

void lt_engine_note_answer(void *context, int32_t rank, int32_t id, int status) {
    lt_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    if (engine->pools && engine->transfers)
        lt_tiers_answer(tiers_of(engine, engine->served.pools > 1 ? rank : 0), id, status);
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->changed);
}

void lt_engine_set_tier_time(lt_engine *engine) {
    for (int32_t pool = 0; engine->transfers && pool < engine->served.pools; pool++)
        lt_tiers_set_time(tiers_of(engine, pool), (uint32_t)time(NULL));
}

bool lt_engine_take_transfers(lt_engine *engine) {
    bool has_changed = false;
    for (int32_t pool = 0; engine->transfers && pool < engine->served.pools; pool++) {
        lt_transfer_batch *batch = &engine->transfers[pool];
        batch->count = lt_tiers_take_transfers(tiers_of(engine, pool), batch->transfers, &has_changed);
        has_changed |= batch->count > 0;
    }
    return has_changed;
}

int lt_engine_start_transfers(lt_engine *engine, lt_error *error) {
    int status = 0;
    for (int32_t pool = 0; engine->transfers && pool < engine->served.pools && status == 0; pool++) {
        lt_transfer_batch *batch = &engine->transfers[pool];
        if (batch->count == 0)
            continue;
        if (pool == 0)
            status = lt_copier_submit(engine->served.tiers.copier, batch->transfers, batch->count, error);
        if (status == 0)
            status = lt_ranks_send_transfers(engine->ranks, pool, batch->transfers, batch->count, error);
        batch->count = 0;
    }
    return status;
}

int lt_engine_drain_transfers(lt_engine *engine, lt_transfers_left *left, double seconds, lt_error *error) {
    double deadline = lt_now_seconds() + seconds, stall_deadline = 0;
    int status = 0;
    pthread_mutex_lock(&engine->lock);
    for (int64_t before = -1; status == 0;) {
        lt_scheduler_stats stats = lt_dp_router_describe(engine->pools);
        int64_t count = left(&stats.tiers);
        double now = lt_now_seconds();
        stall_deadline = count == before ? stall_deadline : now + STALL_SECONDS;
        before = count;
        if (count == 0 || now >= deadline || now >= stall_deadline || engine->failure < 0)
            break;
        struct timespec until = lt_timespec_at(LT_MIN(deadline, stall_deadline));
        if (!lt_engine_take_transfers(engine))
            pthread_cond_clockwait(&engine->changed, &engine->lock, CLOCK_MONOTONIC, &until);
        pthread_mutex_unlock(&engine->lock);
        status = lt_engine_start_transfers(engine, error);
        pthread_mutex_lock(&engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return status;
}
