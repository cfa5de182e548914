/* What the files of the tiers have in common. */
#pragma once

#include "daemon/sched/state.h"
#include "daemon/sched/tiers/index.h"

/* A transfer, from when it is wanted until all ranks have answered. */
typedef struct lt_copy {
    lt_transfer transfer;
    int32_t page;                    /* of the pool: the block, or the page that the snapshot belongs to */
    lt_tier_slot *source, *target;   /* NULL for the pool, and for the source of a save to disk until that is chosen */
    lt_sequence_state *loader;       /* of a load; NULL once that has lost its pages */
    int32_t position;                /* of a load: the index of the page in its sequence */
    uint64_t after_step;             /* it may start once so many steps are complete */
    int32_t snapshot;                /* of the pool, which it holds; or LT_NO_SNAPSHOT */
    int32_t answers;                 /* still to come; 0 until it starts */
    int status;                      /* the worst of those that came */
    bool is_cancelled, sends_cancel; /* the latter while it is in `cancels` */
    TAILQ_ENTRY(lt_copy) link;       /* in its queue until it starts, and later in `cancels` */
} lt_copy;

TAILQ_HEAD(lt_copy_queue, lt_copy);

typedef struct lt_pool_page {
    lt_block_label label;      /* of its content, if that is cached and known */
    int32_t copies;            /* that keep it from being written: saves to host memory, and any that have started */
    lt_sequence_state *waiter; /* has taken it, and waits for those */
    lt_copy *disk_save;        /* that has started */
    bool was_next_to_go;       /* since its last use, it has been saved for being close to eviction */
} lt_pool_page;

struct lt_tiers {
    lt_scheduler *scheduler;
    lt_tier_index index[LT_TIERS][LT_BLOCK_KINDS];
    lt_pool_page *pool;
    int32_t *next_to_go; /* scratch, [lookahead] */
    int32_t lookahead;
    bool has_evicted; /* since next_to_go was last looked at */
    uint32_t time;
    uint64_t hit_pages[LT_TIERS];

    struct lt_copy_queue queues[LT_TRANSFER_QUEUES], cancels;
    lt_copy *running[LT_MAX_TRANSFERS]; /* by id */
    int32_t running_count[LT_TRANSFER_QUEUES], pool_transfers, next_id;
    int32_t held_snapshots;
};

/* copies.c */

/* Saves a page of the pool, or its snapshot, in a tier that lacks it. False if the tier does not take it. */
bool lt_queue_save(lt_tiers *tiers, lt_tier tier, lt_block_kind kind, int32_t page);

/* Loads a block for the page at `position` of the sequence's pages. False when memory runs out. */
bool lt_queue_load(lt_tiers *tiers, lt_tier tier, lt_block_kind kind, lt_tier_slot *source, lt_sequence_state *sequence,
                   int32_t position);

/* Of a copy that has started. */
void lt_cancel_copy(lt_tiers *tiers, lt_copy *copy);

/* The sequence hears no more of them. */
void lt_abandon_loads(lt_tiers *tiers, lt_sequence_state *sequence);

void lt_release_snapshot(lt_tiers *tiers, int32_t *snapshot);
void lt_free_copies(lt_tiers *tiers);

/* tiers.c */

/* Tells the loader of a copy how it ended. */
void lt_note_load(lt_tiers *tiers, lt_copy *copy);

/* Saves the pages that the pool will evict next, so that whoever takes them need not wait. */
void lt_save_next_to_go(lt_tiers *tiers);
