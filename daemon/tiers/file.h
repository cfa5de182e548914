/* The file in which one host keeps a tier of the prefix cache: a memfd for host memory, or a file on disk. It has a
 * fixed number of slots, each with a block, its label and a checksum. Nothing read from a disk is trusted, so it needs
 * no order among writes and no syncing. Any thread may use it. */
#pragma once

#include <liburing.h>

#include "daemon/sched/tiers/transfer.h"

/* Buffers are aligned to this, and blocks are padded to it, for O_DIRECT. */
enum { LT_TIER_ALIGNMENT = 4096 };

/* Everything that decides what the file's bytes mean. */
typedef struct lt_tier_format {
    uint64_t model_id;
    uint64_t block_bytes[LT_BLOCK_KINDS];
    int32_t slots[LT_BLOCK_KINDS];
    int32_t parts; /* one for each of the host's ranks, or 1 if their caches are equal */
    int32_t first_rank;
} lt_tier_format;

/* Sets `slots` to as many as a file of at most `bytes` holds; 0 if it is too small to be of use. */
void lt_tier_format_fit(lt_tier_format *format, uint64_t bytes);
uint64_t lt_tier_format_bytes(const lt_tier_format *format);

/* One rank's view of the file. */
typedef struct lt_tier_file {
    lt_tier_format format;
    int32_t part;
    int fd;
    int read_fd, write_fd; /* for the blocks: `fd`, or the same file with O_DIRECT */
    bool is_in_memory;
} lt_tier_file;

/* Whether the file has this version and format. */
bool lt_tier_file_matches(const lt_tier_file *file);

/* Empties the file and gives it this format. No other rank may be writing to it. */
int lt_tier_file_reset(const lt_tier_file *file, lt_error *error);

/* The labels of the first `*count` slots, for the caller to free; the later slots are empty. */
lt_block_label *lt_tier_file_read_labels(const lt_tier_file *file, lt_block_kind kind, int32_t *count);

/* A thread's memory for one block, and its io_uring. Without one it makes plain system calls. */
typedef struct lt_tier_io {
    char *buffer;
    struct io_uring *ring;
} lt_tier_io;

/* Fails with -EBADMSG, and empties the slot, unless that holds the block with this key whole. */
int lt_tier_file_read(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot,
                      const lt_block_key *key, lt_error *error);

/* Fails with -ENOSPC, whatever the cause. It leaves some of the disk or memory free for other programs. */
int lt_tier_file_write(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot,
                       const lt_block_label *label, lt_error *error);
