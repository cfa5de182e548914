/* The life of transfers: when each may start, and what its answers lead to.
 *
 * Transfers are not ordered with steps. So a load waits for the steps that may still use its page, and a page or
 * snapshot is not written again before the copies of it have ended. */
#include <errno.h>
#include <stdlib.h>

#include "daemon/sched/tiers/state.h"

/* Transfers are handed out only between steps, so those that run must be enough to last through a long step. */
static const int32_t most_running[LT_TRANSFER_QUEUES] = {
    [LT_HOST_LOADS] = 2048, [LT_DISK_LOADS] = 1024, [LT_HOST_SAVES] = 512, [LT_DISK_SAVES] = 256};

static lt_tier_index *index_at(lt_tiers *tiers, const lt_copy *copy, lt_block_place place) {
    return &tiers->index[place.tier][copy->transfer.kind];
}

static lt_block_place place_of(const lt_tiers *tiers, lt_tier tier, lt_block_kind kind, const lt_tier_slot *slot) {
    return (lt_block_place){tier, (int32_t)(slot - tiers->index[tier][kind].slots)};
}

static bool uses_pool(const lt_copy *copy) {
    return !copy->source || !copy->target;
}

/* Whether it counts in `copies` of its page. */
static bool guards_page(const lt_copy *copy) {
    return copy->transfer.kind == LT_PAGE_BLOCK && uses_pool(copy) &&
           (copy->answers > 0 || copy->transfer.to.tier == LT_HOST_TIER);
}

/* Whether the pool still has the page that is to be saved. */
static bool is_in_pool(const lt_tiers *tiers, const lt_copy *copy) {
    return lt_same_block(&tiers->pool[copy->page].label.key, &copy->transfer.label.key);
}

/* ---- Snapshots ---- */

/* Each running sequence may need one, and copies may hold the others. */
static bool may_hold_snapshot(const lt_tiers *tiers) {
    const lt_scheduler_options *options = &tiers->scheduler->options;
    return tiers->held_snapshots < options->snapshots - options->slots;
}

/* Steps that have been planned may still save into it or restore from it. */
static void hold_snapshot(lt_tiers *tiers, lt_copy *copy, int32_t snapshot) {
    copy->snapshot = snapshot;
    copy->after_step = tiers->scheduler->plans_made;
    tiers->held_snapshots++;
}

void lt_release_snapshot(lt_tiers *tiers, int32_t *snapshot) {
    if (*snapshot == LT_NO_SNAPSHOT)
        return;
    lt_snapshots_release(lt_pages_snapshots(tiers->scheduler->pages), *snapshot);
    tiers->held_snapshots--;
    *snapshot = LT_NO_SNAPSHOT;
}

/* Returns 0 if the save has its source in the pool, -EAGAIN if it must wait, and -ECANCELED if the source has gone. */
static int secure_pool_source(lt_tiers *tiers, lt_copy *copy) {
    if (guards_page(copy) || copy->snapshot != LT_NO_SNAPSHOT)
        return 0;
    if (!is_in_pool(tiers, copy))
        return -ECANCELED;
    if (copy->transfer.kind == LT_PAGE_BLOCK)
        return 0;
    lt_snapshots *snapshots = lt_pages_snapshots(tiers->scheduler->pages);
    int32_t snapshot = lt_snapshots_of(snapshots, copy->page);
    if (snapshot == LT_NO_SNAPSHOT)
        return -ECANCELED;
    if (!may_hold_snapshot(tiers))
        return -EAGAIN;
    lt_snapshots_hold(snapshots, snapshot);
    hold_snapshot(tiers, copy, snapshot);
    return 0;
}

/* ---- Queueing ---- */

bool lt_queue_save(lt_tiers *tiers, lt_tier tier, lt_block_kind kind, int32_t page) {
    lt_block_label label = tiers->pool[page].label;
    label.used_time = tiers->time;
    label.parent = kind == LT_PAGE_BLOCK ? label.parent : 0;
    lt_copy *copy = malloc(sizeof *copy);
    lt_tier_slot *target = copy ? lt_tier_index_insert(&tiers->index[tier][kind], &label) : NULL;
    if (!target) {
        free(copy);
        return false;
    }
    *copy = (lt_copy){.transfer = {.kind = kind,
                                   .from = {LT_DEVICE_TIER, page},
                                   .to = place_of(tiers, tier, kind, target),
                                   .label = label},
                      .page = page,
                      .target = target,
                      .snapshot = LT_NO_SNAPSHOT};
    tiers->pool[page].copies += guards_page(copy);
    if (tier == LT_HOST_TIER)
        secure_pool_source(tiers, copy);
    TAILQ_INSERT_TAIL(&tiers->queues[lt_queue_of(&copy->transfer)], copy, link);
    return true;
}

bool lt_queue_load(lt_tiers *tiers, lt_tier tier, lt_block_kind kind, lt_tier_slot *source, lt_sequence_state *sequence,
                   int32_t position) {
    lt_copy *copy = malloc(sizeof *copy);
    if (!copy)
        return false;
    const lt_scheduler *scheduler = tiers->scheduler;
    int32_t page = sequence->pages[position], tokens = scheduler->options.page_tokens;
    double work = lt_chunk_work(&scheduler->pacing, position * tokens, tokens);
    *copy = (lt_copy){.transfer = {.kind = kind,
                                   .from = place_of(tiers, tier, kind, source),
                                   .to = {LT_DEVICE_TIER, page},
                                   .label = source->label,
                                   .prefill_seconds = (float)(work * scheduler->pacing.seconds_per_work)},
                      .page = page,
                      .source = source,
                      .loader = sequence,
                      .position = position,
                      .after_step = scheduler->plans_made,
                      .snapshot = LT_NO_SNAPSHOT};
    source->readers++;
    sequence->tiers.loads++;
    TAILQ_INSERT_TAIL(&tiers->queues[lt_queue_of(&copy->transfer)], copy, link);
    return true;
}

/* ---- Ending ---- */

static void unguard(lt_pool_page *page, const lt_copy *copy) {
    if (page->disk_save == copy)
        page->disk_save = NULL;
    if (--page->copies == 0 && page->waiter) {
        page->waiter->tiers.busy_pages--;
        page->waiter = NULL;
    }
}

/* Of a copy that is on no list. */
static void end_copy(lt_tiers *tiers, lt_copy *copy) {
    if (guards_page(copy))
        unguard(&tiers->pool[copy->page], copy);
    if (copy->source)
        lt_tier_index_end_read(index_at(tiers, copy, copy->transfer.from), copy->source, copy->status);
    if (copy->target)
        lt_tier_index_end_write(index_at(tiers, copy, copy->transfer.to), copy->target, copy->status);
    if (copy->loader)
        lt_note_load(tiers, copy);
    lt_release_snapshot(tiers, &copy->snapshot);
    free(copy);
}

static void give_up_queued(lt_tiers *tiers, lt_copy *copy) {
    TAILQ_REMOVE(&tiers->queues[lt_queue_of(&copy->transfer)], copy, link);
    copy->status = -ECANCELED;
    end_copy(tiers, copy);
}

bool lt_tiers_answer(lt_tiers *tiers, int32_t id, int status) {
    lt_copy *copy = id >= 0 && id < LT_MAX_TRANSFERS ? tiers->running[id] : NULL;
    if (!copy)
        return false;
    if (status < 0 && (copy->status == 0 || copy->status == -ECANCELED))
        copy->status = status;
    if (copy->answers > 1) {
        copy->answers--;
        return true;
    }
    tiers->running[id] = NULL;
    tiers->running_count[lt_queue_of(&copy->transfer)]--;
    tiers->pool_transfers -= uses_pool(copy);
    if (copy->sends_cancel)
        TAILQ_REMOVE(&tiers->cancels, copy, link);
    end_copy(tiers, copy);
    return true;
}

void lt_cancel_copy(lt_tiers *tiers, lt_copy *copy) {
    if (copy->is_cancelled)
        return;
    copy->is_cancelled = copy->sends_cancel = true;
    TAILQ_INSERT_TAIL(&tiers->cancels, copy, link);
}

void lt_abandon_loads(lt_tiers *tiers, lt_sequence_state *sequence) {
    for (lt_transfer_queue queue = LT_HOST_LOADS; queue <= LT_DISK_LOADS; queue++) {
        for (lt_copy *next = TAILQ_FIRST(&tiers->queues[queue]), *copy; (copy = next);) {
            next = TAILQ_NEXT(copy, link);
            if (copy->loader == sequence) {
                copy->loader = NULL;
                give_up_queued(tiers, copy);
            }
        }
    }
    for (lt_copy **copy = tiers->running; copy < tiers->running + LT_MAX_TRANSFERS; copy++) {
        if (*copy && (*copy)->loader == sequence) {
            (*copy)->loader = NULL;
            lt_cancel_copy(tiers, *copy);
        }
    }
    sequence->tiers.loads = 0;
}

void lt_tiers_forget_pool(lt_tiers *tiers) {
    for (int32_t page = 0; page < tiers->scheduler->options.pages; page++)
        tiers->pool[page].label = (lt_block_label){0};
    for (lt_copy *next = TAILQ_FIRST(&tiers->queues[LT_HOST_SAVES]), *copy; (copy = next);) {
        next = TAILQ_NEXT(copy, link);
        give_up_queued(tiers, copy);
    }
    lt_copy *queued;
    TAILQ_FOREACH(queued, &tiers->queues[LT_DISK_SAVES], link) {
        lt_release_snapshot(tiers, &queued->snapshot);
    }
    for (lt_copy **copy = tiers->running; copy < tiers->running + LT_MAX_TRANSFERS; copy++)
        if (*copy && uses_pool(*copy))
            lt_cancel_copy(tiers, *copy);
}

void lt_free_copies(lt_tiers *tiers) {
    for (struct lt_copy_queue *queue = tiers->queues; queue < tiers->queues + LT_TRANSFER_QUEUES; queue++) {
        for (lt_copy *next = TAILQ_FIRST(queue), *copy; (copy = next);) {
            next = TAILQ_NEXT(copy, link);
            free(copy);
        }
    }
    for (int32_t id = 0; id < LT_MAX_TRANSFERS; id++)
        free(tiers->running[id]);
}

/* ---- Starting. Each `prepare` returns 0, -EAGAIN to wait, or -ECANCELED to give the copy up. ---- */

/* A load must not wait for a slow disk to let go of the snapshots. */
static void take_snapshots_from_disk_saves(lt_tiers *tiers) {
    for (lt_copy **copy = tiers->running; copy < tiers->running + LT_MAX_TRANSFERS; copy++)
        if (*copy && (*copy)->snapshot != LT_NO_SNAPSHOT && (*copy)->transfer.to.tier == LT_DISK_TIER)
            lt_cancel_copy(tiers, *copy);
}

static int prepare_load(lt_tiers *tiers, lt_copy *copy) {
    if (copy->source->is_void)
        return -ECANCELED;
    if (copy->source->is_writing)
        return -EAGAIN;
    if (copy->transfer.kind == LT_PAGE_BLOCK)
        return tiers->pool[copy->page].copies ? -EAGAIN : 0;
    if (copy->snapshot != LT_NO_SNAPSHOT)
        return 0;
    if (!may_hold_snapshot(tiers)) {
        take_snapshots_from_disk_saves(tiers);
        return -EAGAIN;
    }
    hold_snapshot(tiers, copy, lt_snapshots_hold_unused(lt_pages_snapshots(tiers->scheduler->pages)));
    return 0;
}

/* Its source is host memory if possible, where the block stays longer than in the pool. Such saves keep their sources
 * from eviction, so they may have only a part of that tier. */
static int prepare_disk_save(lt_tiers *tiers, lt_copy *copy) {
    lt_tier_index *host = &tiers->index[LT_HOST_TIER][copy->transfer.kind];
    lt_tier_slot *source = lt_tier_index_find(host, &copy->transfer.label.key);
    if (!source || copy->snapshot != LT_NO_SNAPSHOT)
        return secure_pool_source(tiers, copy);
    if (source->is_writing || tiers->running_count[LT_DISK_SAVES] > host->count / 4)
        return -EAGAIN;
    source->readers++;
    copy->source = source;
    copy->transfer.from = place_of(tiers, LT_HOST_TIER, copy->transfer.kind, source);
    copy->after_step = 0;
    return 0;
}

static int prepare(lt_tiers *tiers, lt_copy *copy, lt_transfer_queue queue) {
    int status = queue == LT_DISK_SAVES   ? prepare_disk_save(tiers, copy)
                 : queue == LT_HOST_SAVES ? secure_pool_source(tiers, copy)
                                          : prepare_load(tiers, copy);
    return status == 0 && tiers->scheduler->plans_completed < copy->after_step ? -EAGAIN : status;
}

static lt_transfer start(lt_tiers *tiers, lt_copy *copy, lt_transfer_queue queue) {
    TAILQ_REMOVE(&tiers->queues[queue], copy, link);
    while (tiers->running[tiers->next_id])
        tiers->next_id = (tiers->next_id + 1) % LT_MAX_TRANSFERS;
    lt_transfer *transfer = &copy->transfer;
    tiers->running[transfer->id = tiers->next_id] = copy;
    tiers->running_count[queue]++;
    tiers->pool_transfers += uses_pool(copy);
    copy->answers = tiers->scheduler->options.tiers.ranks;
    if (copy->snapshot != LT_NO_SNAPSHOT)
        (copy->target ? &transfer->from : &transfer->to)->index = copy->snapshot;
    if (guards_page(copy) && queue != LT_HOST_SAVES)
        tiers->pool[copy->page].copies++;
    if (guards_page(copy) && queue == LT_DISK_SAVES)
        tiers->pool[copy->page].disk_save = copy;
    return *transfer;
}

/* Saves to disk start in order, since there can be very many. In the other queues a copy may pass one that waits. */
static int32_t start_queued(lt_tiers *tiers, lt_transfer_queue queue, lt_transfer *transfers, bool *has_given_up) {
    int32_t count = 0;
    for (lt_copy *next = TAILQ_FIRST(&tiers->queues[queue]), *copy;
         (copy = next) && tiers->running_count[queue] < most_running[queue];) {
        next = TAILQ_NEXT(copy, link);
        int status = prepare(tiers, copy, queue);
        *has_given_up |= status == -ECANCELED;
        if (status == 0)
            transfers[count++] = start(tiers, copy, queue);
        else if (status != -EAGAIN)
            give_up_queued(tiers, copy);
        else if (queue == LT_DISK_SAVES)
            break;
    }
    return count;
}

int32_t lt_tiers_take_transfers(lt_tiers *tiers, lt_transfer *transfers, bool *has_given_up) {
    lt_save_next_to_go(tiers);
    int32_t count = 0;
    for (lt_transfer_queue queue = 0; queue < LT_TRANSFER_QUEUES; queue++)
        count += start_queued(tiers, queue, transfers + count, has_given_up);
    for (lt_copy *copy; (copy = TAILQ_FIRST(&tiers->cancels));) {
        TAILQ_REMOVE(&tiers->cancels, copy, link);
        copy->sends_cancel = false;
        transfers[count] = copy->transfer;
        transfers[count++].cancels = true;
    }
    return count;
}
