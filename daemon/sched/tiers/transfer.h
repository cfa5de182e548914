/* A copy of one block of the prefix cache, a page or a snapshot, between the KV pool and the tiers in host memory and
 * on disk. The scheduler asks for transfers, and daemon/tiers/ runs them. */
#pragma once

#include <string.h>

#include "model/runner.h"

typedef enum lt_tier { LT_HOST_TIER, LT_DISK_TIER, LT_TIERS, LT_DEVICE_TIER = LT_TIERS } lt_tier;

/* SHA-256 of the key of the page before, or at a sequence's start of the digest of its lt_scope, and of the page's
 * tokens. A snapshot has the key of the page at whose end it was taken. */
typedef struct lt_block_key {
    uint64_t words[4];
} lt_block_key;

static inline bool lt_same_block(const lt_block_key *a, const lt_block_key *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* What a tier stores beside a block. It is part of the format in daemon/tiers/file.c. All zeros stand for no block. */
typedef struct lt_block_label {
    lt_block_key key;
    uint64_t parent; /* the first word of the key of the page before, or 0 */
    uint64_t tenant; /* a digest of its name; with `uid`, whose share the block takes */
    uint32_t uid;
    uint32_t used_time; /* in seconds since 1970 */
} lt_block_label;

static inline bool lt_has_block(const lt_block_label *label) {
    return !lt_same_block(&label->key, &(lt_block_key){0});
}

typedef struct lt_block_place {
    lt_tier tier;
    int32_t index; /* a page or snapshot of the pool, or a slot of a tier */
} lt_block_place;

/* Transfers of one queue share their threads, and never wait for those of another. */
typedef enum lt_transfer_queue {
    LT_HOST_LOADS,
    LT_DISK_LOADS,
    LT_HOST_SAVES,
    LT_DISK_SAVES,
    LT_TRANSFER_QUEUES
} lt_transfer_queue;

enum { LT_MAX_TRANSFERS = 4096 };

/* Every rank that has the pool answers a transfer once, with one of these:
 *   0           it is done
 *   -ECANCELED  it was given up, and the source is still good
 *   -EBADMSG    the source does not hold the block
 *   -ENOSPC     the destination could not be written */
typedef struct lt_transfer {
    int32_t id; /* below LT_MAX_TRANSFERS; not used again before the answers */
    lt_block_kind kind;
    lt_block_place from, to;
    lt_block_label label;
    float prefill_seconds; /* of a load: what computing the block again would take; 0 if that is not known */
    int32_t cancels;       /* 1 asks that the earlier transfer with this id be answered soon, done or not */
} lt_transfer;

static inline lt_transfer_queue lt_queue_of(const lt_transfer *transfer) {
    if (transfer->to.tier == LT_DEVICE_TIER)
        return transfer->from.tier == LT_HOST_TIER ? LT_HOST_LOADS : LT_DISK_LOADS;
    return transfer->to.tier == LT_HOST_TIER ? LT_HOST_SAVES : LT_DISK_SAVES;
}

typedef struct lt_tier_options {
    int32_t slots[LT_TIERS][LT_BLOCK_KINDS]; /* 0 pages for a tier that is off */
    int32_t ranks;                           /* that answer each transfer */
} lt_tier_options;

/* What earlier processes left for one pool: the labels of the first `count` slots of each tier and kind. */
typedef struct lt_kept_blocks {
    lt_block_label *labels[LT_TIERS][LT_BLOCK_KINDS];
    int32_t count[LT_TIERS][LT_BLOCK_KINDS];
} lt_kept_blocks;
