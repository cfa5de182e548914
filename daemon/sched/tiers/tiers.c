/* Which blocks a sequence takes from the tiers, and which it leaves there. */
#include <openssl/sha.h>
#include <stdlib.h>

#include "daemon/sched/tiers/state.h"

lt_tiers *lt_tiers_new(lt_scheduler *scheduler) {
    const lt_scheduler_options *options = &scheduler->options;
    lt_tiers *tiers = calloc(1, sizeof *tiers);
    if (!tiers)
        return NULL;
    tiers->scheduler = scheduler;
    tiers->lookahead = LT_MIN(2 * options->slots, options->tiers.slots[LT_HOST_TIER][LT_PAGE_BLOCK] / 8);
    tiers->pool = calloc(options->pages, sizeof *tiers->pool);
    tiers->next_to_go = calloc(tiers->lookahead + 1, sizeof *tiers->next_to_go);
    for (int queue = 0; queue < LT_TRANSFER_QUEUES; queue++)
        TAILQ_INIT(&tiers->queues[queue]);
    TAILQ_INIT(&tiers->cancels);
    bool is_complete = tiers->pool && tiers->next_to_go;
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++)
            is_complete &=
                lt_tier_index_init(&tiers->index[tier][kind], options->tiers.slots[tier][kind], options->hash_seed);
    if (is_complete)
        return tiers;
    lt_tiers_free(tiers);
    return NULL;
}

void lt_tiers_free(lt_tiers *tiers) {
    if (!tiers)
        return;
    lt_free_copies(tiers);
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++)
            lt_tier_index_release(&tiers->index[tier][kind]);
    free(tiers->pool);
    free(tiers->next_to_go);
    free(tiers);
}

void lt_tiers_restore(lt_tiers *tiers, const lt_kept_blocks *kept) {
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++)
            lt_tier_index_restore(&tiers->index[tier][kind], kept->labels[tier][kind], kept->count[tier][kind]);
}

void lt_tiers_set_time(lt_tiers *tiers, uint32_t time) {
    tiers->time = time;
}

void lt_tiers_describe(const lt_tiers *tiers, lt_tiers_stats *sum) {
    for (lt_tier tier = 0; tier < LT_TIERS; tier++) {
        const lt_tier_index *pages = &tiers->index[tier][LT_PAGE_BLOCK];
        sum->tier[tier].pages += pages->count;
        sum->tier[tier].held_pages += pages->used - pages->writing;
        sum->tier[tier].unwritten_blocks += pages->writing + tiers->index[tier][LT_SNAPSHOT_BLOCK].writing;
        sum->tier[tier].hit_pages += tiers->hit_pages[tier];
    }
    sum->pool_transfers += tiers->pool_transfers;
}

/* ---- Keys ---- */

static lt_block_key digest(const void *data, size_t bytes) {
    lt_block_key key;
    SHA256(data, bytes, (unsigned char *)key.words);
    return key;
}

/* Of one of the sequence's full pages. Each is computed once. */
static const lt_block_key *key_of(const lt_tiers *tiers, lt_sequence_state *sequence, int32_t position) {
    lt_sequence_tiers *own = &sequence->tiers;
    int32_t page_tokens = tiers->scheduler->options.page_tokens;
    if (own->key_count == 0)
        own->tenant = digest(sequence->task.scope.tenant, sequence->task.scope.tenant_bytes).words[0];
    for (; own->key_count <= position; own->key_count++) {
        struct {
            lt_block_key parent;
            int32_t tokens[LT_MAX_PAGE_TOKENS];
        } page;
        page.parent = own->key_count ? own->keys[own->key_count - 1] : digest(&sequence->task.scope, sizeof(lt_scope));
        memcpy(page.tokens, sequence->tokens + (size_t)own->key_count * page_tokens, page_tokens * sizeof(int32_t));
        own->keys[own->key_count] = digest(&page, sizeof page.parent + page_tokens * sizeof(int32_t));
    }
    return &own->keys[position];
}

static lt_tier_slot *find(const lt_tiers *tiers, lt_tier tier, lt_block_kind kind, lt_sequence_state *sequence,
                          int32_t position) {
    return lt_tier_index_find(&tiers->index[tier][kind], key_of(tiers, sequence, position));
}

/* Records what the sequence's cached pages from `first` on hold. */
static void label_pages(lt_tiers *tiers, lt_sequence_state *sequence, int32_t first) {
    for (int32_t position = first; position < sequence->cached_pages; position++) {
        lt_pool_page *page = &tiers->pool[sequence->pages[position]];
        const lt_block_key *key = key_of(tiers, sequence, position);
        page->label = (lt_block_label){*key, position ? key[-1].words[0] : 0, sequence->tiers.tenant,
                                       sequence->task.uid, tiers->time};
        page->was_next_to_go = false;
    }
}

static void touch(lt_tiers *tiers, lt_block_kind kind, lt_sequence_state *sequence, int32_t position) {
    for (lt_tier tier = 0; tier < LT_TIERS; tier++) {
        lt_tier_slot *slot = find(tiers, tier, kind, sequence, position);
        if (slot)
            lt_tier_index_touch(&tiers->index[tier][kind], slot, tiers->time);
    }
}

/* From the last to the first, so that later pages are evicted before earlier ones. */
static void touch_pages(lt_tiers *tiers, lt_sequence_state *sequence, int32_t count) {
    while (count-- > 0)
        touch(tiers, LT_PAGE_BLOCK, sequence, count);
}

/* ---- Saving ---- */

/* It stops at a gap, since nothing after one could be found. */
static void save_pages(lt_tiers *tiers, lt_tier tier, lt_sequence_state *sequence, int32_t first) {
    bool is_whole = first == 0 || find(tiers, tier, LT_PAGE_BLOCK, sequence, first - 1);
    for (int32_t position = first; is_whole && position < sequence->cached_pages; position++)
        is_whole = find(tiers, tier, LT_PAGE_BLOCK, sequence, position) ||
                   lt_queue_save(tiers, tier, LT_PAGE_BLOCK, sequence->pages[position]);
}

/* The latest goes first, since it is worth the most. */
static void save_snapshots(lt_tiers *tiers, lt_sequence_state *sequence, int32_t first, bool also_passing) {
    const lt_snapshots *snapshots = lt_pages_snapshots(tiers->scheduler->pages);
    for (int32_t position = sequence->cached_pages - 1; snapshots && position >= first; position--) {
        int32_t page = sequence->pages[position];
        if (lt_snapshots_of(snapshots, page) == LT_NO_SNAPSHOT ||
            (!also_passing && lt_snapshots_is_passing(snapshots, page)))
            continue;
        for (lt_tier tier = 0; tier < LT_TIERS; tier++)
            if (!find(tiers, tier, LT_SNAPSHOT_BLOCK, sequence, position))
                lt_queue_save(tiers, tier, LT_SNAPSHOT_BLOCK, page);
    }
}

void lt_tiers_note_published(lt_tiers *tiers, lt_sequence_state *sequence, int32_t first) {
    if (!tiers || first == sequence->cached_pages)
        return;
    label_pages(tiers, sequence, first);
    for (lt_tier tier = 0; tier < LT_TIERS; tier++)
        save_pages(tiers, tier, sequence, first);
    save_snapshots(tiers, sequence, first, false);
}

static void save_before_eviction(lt_tiers *tiers, int32_t page) {
    const lt_block_label *label = &tiers->pool[page].label;
    if (lt_has_block(label) && !lt_tier_index_find(&tiers->index[LT_HOST_TIER][LT_PAGE_BLOCK], &label->key))
        lt_queue_save(tiers, LT_HOST_TIER, LT_PAGE_BLOCK, page);
}

void lt_save_next_to_go(lt_tiers *tiers) {
    int32_t count =
        tiers->has_evicted ? lt_pages_next_evicted(tiers->scheduler->pages, tiers->next_to_go, tiers->lookahead) : 0;
    for (const int32_t *page = tiers->next_to_go; page < tiers->next_to_go + count; page++) {
        if (!tiers->pool[*page].was_next_to_go)
            save_before_eviction(tiers, *page);
        tiers->pool[*page].was_next_to_go = true;
    }
    tiers->has_evicted = false;
}

void lt_tiers_note_taken(lt_tiers *tiers, lt_sequence_state *sequence, int32_t first) {
    for (int32_t position = first; tiers && position < sequence->page_count; position++) {
        lt_pool_page *page = &tiers->pool[sequence->pages[position]];
        tiers->has_evicted |= lt_has_block(&page->label);
        save_before_eviction(tiers, sequence->pages[position]);
        page->label = (lt_block_label){0};
        if (page->disk_save)
            lt_cancel_copy(tiers, page->disk_save);
        if (page->copies) {
            page->waiter = sequence;
            sequence->tiers.busy_pages++;
        }
    }
}

/* ---- Loading ---- */

/* The fastest tier that has the block, or LT_TIERS. A save to host memory is worth waiting for, and one to disk is not.
 */
static lt_tier best_tier(const lt_tiers *tiers, lt_block_kind kind, lt_sequence_state *sequence, int32_t position) {
    if (find(tiers, LT_HOST_TIER, kind, sequence, position))
        return LT_HOST_TIER;
    const lt_tier_slot *slot = find(tiers, LT_DISK_TIER, kind, sequence, position);
    return slot && !slot->is_writing ? LT_DISK_TIER : LT_TIERS;
}

lt_hit lt_tiers_look_up(const lt_tiers *tiers, lt_sequence_state *sequence, int32_t start) {
    int32_t page_tokens = tiers->scheduler->options.page_tokens, limit = lt_longest_hit(tiers->scheduler, sequence);
    lt_hit found = {start, start};
    for (int32_t position = start / page_tokens;
         found.matched < limit && best_tier(tiers, LT_PAGE_BLOCK, sequence, position) != LT_TIERS; position++) {
        found.matched += page_tokens;
        if (!tiers->scheduler->options.snapshots || best_tier(tiers, LT_SNAPSHOT_BLOCK, sequence, position) != LT_TIERS)
            found.usable = found.matched;
    }
    return found;
}

static bool load(lt_tiers *tiers, lt_block_kind kind, lt_sequence_state *sequence, int32_t position) {
    lt_tier tier = best_tier(tiers, kind, sequence, position);
    return lt_queue_load(tiers, tier, kind, find(tiers, tier, kind, sequence, position), sequence, position);
}

void lt_tiers_note_admitted(lt_tiers *tiers, lt_sequence_state *sequence) {
    if (!tiers)
        return;
    int32_t page_tokens = tiers->scheduler->options.page_tokens, first = sequence->cached_pages;
    lt_hit found = lt_tiers_look_up(tiers, sequence, sequence->planned);
    int32_t end = found.usable / page_tokens;
    sequence->fork = LT_MAX(sequence->fork, found.matched);
    label_pages(tiers, sequence, 0);
    touch_pages(tiers, sequence, found.matched / page_tokens);
    if (end > 0)
        touch(tiers, LT_SNAPSHOT_BLOCK, sequence, end - 1);

    lt_sequence_tiers *own = &sequence->tiers;
    own->hit_end = first;
    own->disk_loads = 0;
    own->snapshot = LT_NO_SNAPSHOT;
    while (own->hit_end < end && load(tiers, LT_PAGE_BLOCK, sequence, own->hit_end))
        own->hit_end++;
    if (tiers->scheduler->options.snapshots && end > first && own->hit_end == end)
        load(tiers, LT_SNAPSHOT_BLOCK, sequence, end - 1);
    /* Only now, since saving what the new pages held could evict the blocks to be loaded. */
    lt_tiers_note_taken(tiers, sequence, first);
}

/* Without snapshots, the pages before one that failed are still of use. */
static void finish_loading(lt_tiers *tiers, lt_sequence_state *sequence) {
    lt_scheduler *scheduler = tiers->scheduler;
    lt_sequence_tiers *own = &sequence->tiers;
    if (scheduler->options.snapshots && own->snapshot == LT_NO_SNAPSHOT)
        own->hit_end = sequence->cached_pages;
    int32_t pages = own->hit_end - sequence->cached_pages, from_disk = LT_MIN(own->disk_loads, pages);
    tiers->hit_pages[LT_HOST_TIER] += pages - from_disk;
    tiers->hit_pages[LT_DISK_TIER] += from_disk;
    if (pages > 0)
        lt_extend_hit(scheduler, sequence, own->hit_end * scheduler->options.page_tokens, own->snapshot);
    lt_release_snapshot(tiers, &own->snapshot);
}

void lt_note_load(lt_tiers *tiers, lt_copy *copy) {
    lt_sequence_state *sequence = copy->loader;
    lt_sequence_tiers *own = &sequence->tiers;
    if (copy->status < 0) {
        own->hit_end =
            tiers->scheduler->options.snapshots ? sequence->cached_pages : LT_MIN(own->hit_end, copy->position);
    } else if (copy->transfer.kind == LT_SNAPSHOT_BLOCK) {
        own->snapshot = copy->snapshot;
        copy->snapshot = LT_NO_SNAPSHOT;
    } else {
        own->disk_loads += copy->transfer.from.tier == LT_DISK_TIER;
    }
    if (--own->loads == 0)
        finish_loading(tiers, sequence);
}

/* ---- Leaving ---- */

void lt_tiers_note_stopped(lt_tiers *tiers, lt_sequence_state *sequence) {
    if (!tiers)
        return;
    lt_sequence_tiers *own = &sequence->tiers;
    if (own->loads) {
        lt_abandon_loads(tiers, sequence);
        lt_release_snapshot(tiers, &own->snapshot);
    }
    for (int32_t position = sequence->cached_pages; own->busy_pages && position < sequence->page_count; position++) {
        lt_pool_page *page = &tiers->pool[sequence->pages[position]];
        own->busy_pages -= page->waiter != NULL;
        page->waiter = NULL;
    }
    /* The disk gets no second chance at eviction, so its gaps are filled now. */
    touch_pages(tiers, sequence, sequence->cached_pages);
    save_pages(tiers, LT_DISK_TIER, sequence, 0);
    save_snapshots(tiers, sequence, LT_MAX(own->hit_end - 1, 0), true);
}
