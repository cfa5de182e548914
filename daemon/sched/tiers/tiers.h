/* The prefix cache's tiers in host memory and on disk, as one scheduler sees them. It decides which blocks are copied
 * where, and its caller runs those transfers beside the steps. It does no I/O, reads no clock and is not thread-safe.
 *
 * A page is saved as soon as it enters the prefix cache, and again before the pool reuses it if host memory has lost
 * it meanwhile. A sequence waits only for transfers that touch its own pages, and never for a write to disk. */
#pragma once

#include "daemon/sched/tiers/transfer.h"

typedef struct lt_tiers lt_tiers;

/* Before any sequence is added. */
void lt_tiers_restore(lt_tiers *tiers, const lt_kept_blocks *kept);

/* In seconds since 1970. Blocks that are used from now on count as used then. */
void lt_tiers_set_time(lt_tiers *tiers, uint32_t time);

/* Writes the transfers that can start and those to cancel, at most LT_MAX_TRANSFERS, and returns their number. There
 * may be more after a plan, a completed step, a cancelled sequence or an answer. It sets `*has_given_up` if it dropped
 * a transfer that had not started, which counts as an answer. */
int32_t lt_tiers_take_transfers(lt_tiers *tiers, lt_transfer *transfers, bool *has_given_up);

/* Takes one rank's answer. False if no such transfer is running. */
bool lt_tiers_answer(lt_tiers *tiers, int32_t id, int status);

/* For when the pool's memory is to be freed, and no sequence runs: gives up the saves that still need the pool. */
void lt_tiers_forget_pool(lt_tiers *tiers);

typedef struct lt_tier_stats {
    int64_t pages, held_pages;
    int64_t unwritten_blocks; /* whose saves have not ended */
    uint64_t hit_pages;       /* that sequences have taken from it */
} lt_tier_stats;

typedef struct lt_tiers_stats {
    lt_tier_stats tier[LT_TIERS];
    int32_t pool_transfers; /* running ones that read or write the pool */
} lt_tiers_stats;

/* Adds to `sum`. */
void lt_tiers_describe(const lt_tiers *tiers, lt_tiers_stats *sum);
