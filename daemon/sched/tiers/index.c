/* A slot is on the free list, or in a hash bucket and two LRU lists: the tier's and its tenant's. A void slot that
 * still has readers is on none. */
#include "daemon/sched/tiers/index.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

/* After a write has found no space, so many inserts evict, since a used slot has its space and a free one has not. */
enum { INSERTS_WHILE_FULL = 4096 };

bool lt_tier_index_init(lt_tier_index *index, int32_t count, uint64_t seed) {
    *index = (lt_tier_index){.slots = calloc(count + 1, sizeof *index->slots),
                             .buckets = calloc(count + 1, sizeof *index->buckets),
                             .count = count,
                             .seed = seed};
    TAILQ_INIT(&index->free);
    TAILQ_INIT(&index->lru);
    return index->slots && index->buckets;
}

void lt_tier_index_release(lt_tier_index *index) {
    lt_owners_free(&index->owners);
    free(index->slots);
    free(index->buckets);
}

/* ---- Lookup ---- */

static struct lt_tier_bucket *bucket_of(const lt_tier_index *index, uint64_t first_word) {
    return &index->buckets[XXH3_64bits_withSeed(&first_word, sizeof first_word, index->seed) % (index->count + 1)];
}

lt_tier_slot *lt_tier_index_find(const lt_tier_index *index, const lt_block_key *key) {
    lt_tier_slot *slot = LIST_FIRST(bucket_of(index, key->words[0]));
    while (slot && !lt_same_block(&slot->label.key, key))
        slot = LIST_NEXT(slot, bucket_link);
    return slot;
}

/* By one word of its key, which is enough for the order of eviction. */
static lt_tier_slot *find_parent(const lt_tier_index *index, const lt_block_label *label) {
    lt_tier_slot *slot = label->parent ? LIST_FIRST(bucket_of(index, label->parent)) : NULL;
    while (slot && slot->label.key.words[0] != label->parent)
        slot = LIST_NEXT(slot, bucket_link);
    return slot;
}

/* ---- Entering and leaving ---- */

static void extend_free_list(lt_tier_index *index) {
    lt_tier_slot *slot = &index->slots[index->untouched++];
    TAILQ_INSERT_TAIL(&index->free, slot, link);
}

/* Gives a free slot its block, which is evicted just before `parent`, or last without one. */
static bool enter(lt_tier_index *index, lt_tier_slot *slot, const lt_block_label *label, lt_tier_slot *parent) {
    lt_owner *owner = lt_owners_add(&index->owners, label->uid, label->tenant);
    if (!owner)
        return false;
    TAILQ_REMOVE(&index->free, slot, link);
    *slot = (lt_tier_slot){.label = *label, .owner = owner};
    LIST_INSERT_HEAD(bucket_of(index, label->key.words[0]), slot, bucket_link);
    if (parent)
        TAILQ_INSERT_BEFORE(parent, slot, link);
    else
        TAILQ_INSERT_TAIL(&index->lru, slot, link);
    if (parent && parent->owner == owner)
        TAILQ_INSERT_BEFORE(parent, slot, owner_link);
    else
        TAILQ_INSERT_TAIL(&owner->slots, slot, owner_link);
    index->used++;
    return true;
}

static void make_void(lt_tier_index *index, lt_tier_slot *slot) {
    LIST_REMOVE(slot, bucket_link);
    TAILQ_REMOVE(&index->lru, slot, link);
    TAILQ_REMOVE(&slot->owner->slots, slot, owner_link);
    lt_owners_remove(slot->owner);
    slot->is_void = true;
    index->used--;
}

static void free_if_unread(lt_tier_index *index, lt_tier_slot *slot) {
    if (slot->is_void && !slot->readers && !slot->is_writing)
        TAILQ_INSERT_HEAD(&index->free, slot, link);
}

static lt_tier_slot *find_victim(lt_tier_index *index, const lt_block_label *label, const lt_tier_slot *parent) {
    lt_tier_slot *slot = TAILQ_FIRST(&index->lru);
    if (!slot)
        return NULL;
    if (slot->readers || (uint64_t)slot->label.used_time + LT_TIER_STALE_SECONDS >= label->used_time) {
        slot = TAILQ_FIRST(&lt_owners_victim(&index->owners, label->uid, label->tenant)->slots);
        while (slot && slot != parent && slot->readers)
            slot = TAILQ_NEXT(slot, owner_link);
    }
    return slot && slot != parent && !slot->is_writing ? slot : NULL;
}

lt_tier_slot *lt_tier_index_insert(lt_tier_index *index, const lt_block_label *label) {
    if (TAILQ_EMPTY(&index->free) && index->untouched < index->count)
        extend_free_list(index);
    lt_tier_slot *parent = find_parent(index, label), *slot = TAILQ_FIRST(&index->free);
    lt_tier_slot *victim = !slot || index->inserts_while_full ? find_victim(index, label, parent) : NULL;
    index->inserts_while_full -= index->inserts_while_full > 0;
    if (victim) {
        make_void(index, victim);
        free_if_unread(index, slot = victim);
    }
    if (!slot || !enter(index, slot, label, parent))
        return NULL;
    slot->is_writing = true;
    index->writing++;
    return slot;
}

void lt_tier_index_end_write(lt_tier_index *index, lt_tier_slot *slot, int status) {
    slot->is_writing = false;
    index->writing--;
    if (status == -ENOSPC)
        index->inserts_while_full = INSERTS_WHILE_FULL;
    if (status < 0)
        make_void(index, slot);
    free_if_unread(index, slot);
}

void lt_tier_index_end_read(lt_tier_index *index, lt_tier_slot *slot, int status) {
    slot->readers--;
    if (status == -EBADMSG && !slot->is_void)
        make_void(index, slot);
    free_if_unread(index, slot);
}

void lt_tier_index_touch(lt_tier_index *index, lt_tier_slot *slot, uint32_t time) {
    slot->label.used_time = time;
    TAILQ_REMOVE(&index->lru, slot, link);
    TAILQ_INSERT_TAIL(&index->lru, slot, link);
    TAILQ_REMOVE(&slot->owner->slots, slot, owner_link);
    TAILQ_INSERT_TAIL(&slot->owner->slots, slot, owner_link);
}

/* ---- Restoring ---- */

static int compare_newest_first(const void *left, const void *right) {
    uint32_t a = (*(lt_tier_slot *const *)left)->label.used_time, b = (*(lt_tier_slot *const *)right)->label.used_time;
    return (a < b) - (a > b);
}

/* A stored label has the time at which its block was written, so a conversation's first pages look older than its last.
 * Each page takes the time of its newest descendant instead, and goes after its descendants. */
static void restore_order(lt_tier_index *index, lt_tier_slot **by_age, lt_tier_slot **order, bool *is_placed) {
    int32_t count = 0;
    lt_tier_slot *slot;
    TAILQ_FOREACH(slot, &index->lru, link) {
        by_age[count++] = slot;
    }
    qsort((void *)by_age, count, sizeof(lt_tier_slot *), compare_newest_first);
    for (int32_t i = 0, placed = 0; i < count; i++) {
        int32_t length = 0;
        for (slot = by_age[i]; slot && !is_placed[slot - index->slots]; slot = find_parent(index, &slot->label)) {
            is_placed[slot - index->slots] = true;
            slot->label.used_time = by_age[i]->label.used_time;
            order[length++] = slot;
        }
        placed += length;
        memmove((void *)&order[count - placed], (void *)order, length * sizeof(lt_tier_slot *));
    }
    for (int32_t i = 0; i < count; i++)
        lt_tier_index_touch(index, order[i], order[i]->label.used_time);
}

void lt_tier_index_restore(lt_tier_index *index, const lt_block_label *labels, int32_t count) {
    for (int32_t i = 0; i < LT_MIN(count, index->count); i++) {
        extend_free_list(index);
        if (lt_has_block(&labels[i]) && !lt_tier_index_find(index, &labels[i].key))
            enter(index, &index->slots[i], &labels[i], NULL);
    }
    lt_tier_slot **lists = (lt_tier_slot **)calloc(2 * (size_t)index->used + 1, sizeof(lt_tier_slot *));
    bool *is_placed = calloc(index->untouched + 1, sizeof *is_placed);
    if (lists && is_placed)
        restore_order(index, lists, lists + index->used, is_placed);
    free((void *)lists);
    free(is_placed);
}
