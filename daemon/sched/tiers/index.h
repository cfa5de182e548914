/* Which block is in each slot of a tier, for one kind of block, and which is evicted next. It holds no data. */
#pragma once

#include "daemon/sched/tiers/owners.h"
#include "daemon/sched/tiers/transfer.h"

/* A block that has gone unused for so long is evicted first, whatever its owner's share. */
enum { LT_TIER_STALE_SECONDS = 3600 };

typedef struct lt_tier_slot {
    lt_block_label label;
    bool is_writing; /* it has been given to a block whose save has not ended */
    bool is_void;    /* it cannot be found, and is free once nobody reads it */
    int32_t readers; /* transfers that have it as their source */

    /* The index's own. */
    lt_owner *owner;
    LIST_ENTRY(lt_tier_slot) bucket_link;
    TAILQ_ENTRY(lt_tier_slot) link, owner_link;
} lt_tier_slot;

TAILQ_HEAD(lt_tier_slot_queue, lt_tier_slot);

typedef struct lt_tier_index {
    lt_tier_slot *slots;
    int32_t count, used, writing;
    int32_t untouched; /* the slots from this one on have never been used, and are on no list */

    LIST_HEAD(lt_tier_bucket, lt_tier_slot) * buckets;
    struct lt_tier_slot_queue free, lru; /* both are taken from the front */
    lt_owner owners;
    uint64_t seed;
    int32_t inserts_while_full;
} lt_tier_index;

/* False when memory runs out; it must be released either way. An index of no slots finds and takes nothing. */
bool lt_tier_index_init(lt_tier_index *index, int32_t count, uint64_t seed);
void lt_tier_index_release(lt_tier_index *index);

/* Enters what an earlier process left, the labels of the first `count` slots, in an index that is still empty. */
void lt_tier_index_restore(lt_tier_index *index, const lt_block_label *labels, int32_t count);

lt_tier_slot *lt_tier_index_find(const lt_tier_index *index, const lt_block_key *key);

/* A slot to save a new block in, or NULL if none can be had. A page is evicted before its parent, and never evicts it.
 */
lt_tier_slot *lt_tier_index_insert(lt_tier_index *index, const lt_block_label *label);

/* Ends the save, with a status of lt_transfer. After a failure the slot is void. */
void lt_tier_index_end_write(lt_tier_index *index, lt_tier_slot *slot, int status);

/* Likewise for one of its readers. */
void lt_tier_index_end_read(lt_tier_index *index, lt_tier_slot *slot, int status);

/* Makes the block the most recently used. */
void lt_tier_index_touch(lt_tier_index *index, lt_tier_slot *slot, uint32_t time);
