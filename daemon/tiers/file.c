/* The file is a header, a table of entries for each kind of block and each part, the snapshots, and the pages. It is
 * sparse, and grows as slots are written. */
#include "daemon/tiers/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/host_memory.h"

/* A snapshot is several times a page, and a conversation needs only its latest. */
enum { SNAPSHOT_SHARE_DIVISOR = 4, MOST_SLOTS = 1 << 21, ENTRIES_PER_READ = 1024 };

static const uint64_t SPARE_DISK_BYTES = 1 << 30, SPARE_MEMORY_BYTES = 2ULL << 30;

typedef struct header {
    char magic[24]; /* ends in the version of this layout, of lt_block_label and of its keys */
    lt_tier_format format;
} header;

typedef struct entry {
    lt_block_label label;
    uint64_t checksum;
} entry;

_Static_assert(sizeof(header) == 64 && sizeof(entry) == 64, "both are compared and hashed as bytes");

static header header_of(const lt_tier_file *file) {
    return (header){"latentd prefix cache 1", file->format};
}

/* ---- Layout ---- */

static uint64_t padded(uint64_t bytes) {
    return LT_ROUND_UP(bytes, LT_TIER_ALIGNMENT);
}

static uint64_t tables_end(const lt_tier_format *format) {
    uint64_t slots = (uint64_t)format->slots[LT_PAGE_BLOCK] + format->slots[LT_SNAPSHOT_BLOCK];
    return padded(sizeof(header) + slots * format->parts * sizeof(entry));
}

static uint64_t slot_bytes(const lt_tier_format *format, lt_block_kind kind) {
    return padded(format->block_bytes[kind]) * format->parts;
}

static uint64_t slot_offset(const lt_tier_format *format, lt_block_kind kind, int32_t slot) {
    int32_t snapshots_before = kind == LT_PAGE_BLOCK ? format->slots[LT_SNAPSHOT_BLOCK] : 0;
    return tables_end(format) + snapshots_before * slot_bytes(format, LT_SNAPSHOT_BLOCK) +
           slot * slot_bytes(format, kind);
}

static off_t block_offset(const lt_tier_file *file, lt_block_kind kind, int32_t slot) {
    return (off_t)(slot_offset(&file->format, kind, slot) + file->part * padded(file->format.block_bytes[kind]));
}

static off_t entry_offset(const lt_tier_file *file, lt_block_kind kind, int32_t slot) {
    const lt_tier_format *format = &file->format;
    uint64_t before = kind == LT_PAGE_BLOCK ? 0 : (uint64_t)format->parts * format->slots[LT_PAGE_BLOCK];
    return (off_t)(sizeof(header) + (before + (uint64_t)file->part * format->slots[kind] + slot) * sizeof(entry));
}

uint64_t lt_tier_format_bytes(const lt_tier_format *format) {
    return format->slots[LT_PAGE_BLOCK] ? slot_offset(format, LT_PAGE_BLOCK, format->slots[LT_PAGE_BLOCK]) : 0;
}

void lt_tier_format_fit(lt_tier_format *format, uint64_t bytes) {
    uint64_t entries = format->parts * sizeof(entry), left = bytes - LT_MIN(bytes, 2ULL * LT_TIER_ALIGNMENT);
    uint64_t page = slot_bytes(format, LT_PAGE_BLOCK) + entries;
    uint64_t snapshot = slot_bytes(format, LT_SNAPSHOT_BLOCK) + entries;
    uint64_t snapshots =
        format->block_bytes[LT_SNAPSHOT_BLOCK] ? LT_MAX(left / SNAPSHOT_SHARE_DIVISOR / snapshot, 1) : 0;
    uint64_t pages = left > snapshots * snapshot ? (left - snapshots * snapshot) / page : 0;
    format->slots[LT_PAGE_BLOCK] = (int32_t)LT_MIN(pages, MOST_SLOTS);
    format->slots[LT_SNAPSHOT_BLOCK] = pages ? (int32_t)LT_MIN(snapshots, MOST_SLOTS) : 0;
}

/* ---- The header and the tables ---- */

bool lt_tier_file_matches(const lt_tier_file *file) {
    header wanted = header_of(file), found;
    return pread(file->fd, &found, sizeof found, 0) == sizeof found && memcmp(&found, &wanted, sizeof found) == 0;
}

int lt_tier_file_reset(const lt_tier_file *file, lt_error *error) {
    header wanted = header_of(file);
    errno = ENOSPC;
    if (ftruncate(file->fd, 0) < 0 || pwrite(file->fd, &wanted, sizeof wanted, 0) != sizeof wanted)
        return lt_fail(error, -EIO, "%m");
    return 0;
}

/* Free slots are used from the first on, so the table ends where a long stretch of it is empty. */
lt_block_label *lt_tier_file_read_labels(const lt_tier_file *file, lt_block_kind kind, int32_t *count) {
    int32_t slots = file->format.slots[kind];
    lt_block_label *labels = calloc(slots + 1, sizeof *labels);
    *count = 0;
    for (int32_t first = 0; labels && first < slots && first - *count < 16 * ENTRIES_PER_READ;
         first += ENTRIES_PER_READ) {
        entry entries[ENTRIES_PER_READ];
        ssize_t bytes = pread(file->fd, entries, LT_MIN(slots - first, ENTRIES_PER_READ) * sizeof(entry),
                              entry_offset(file, kind, first));
        for (int32_t i = 0; i < bytes / (ssize_t)sizeof(entry); i++) {
            if (lt_has_block(&entries[i].label)) {
                labels[first + i] = entries[i].label;
                *count = first + i + 1;
            }
        }
    }
    return labels;
}

/* ---- Blocks ---- */

typedef struct extent {
    int fd;
    void *memory;
    size_t bytes;
    off_t offset;
} extent;

/* A block and its entry. */
enum { EXTENTS = 2 };

/* In order, and only as far as they succeed. */
static void run_plainly(const extent *extents, bool writes, ssize_t *results) {
    for (int i = 0; i < EXTENTS && (i == 0 || results[i - 1] == (ssize_t)extents[i - 1].bytes); i++) {
        const extent *e = &extents[i];
        results[i] =
            writes ? pwrite(e->fd, e->memory, e->bytes, e->offset) : pread(e->fd, e->memory, e->bytes, e->offset);
        results[i] = results[i] < 0 ? -errno : results[i];
    }
}

static void run_in_ring(struct io_uring *ring, const extent *extents, bool writes, ssize_t *results) {
    for (int i = 0; i < EXTENTS; i++) {
        struct io_uring_sqe *sqe = io_uring_get_sqe(ring);
        io_uring_prep_rw(writes ? IORING_OP_WRITE : IORING_OP_READ, sqe, extents[i].fd, extents[i].memory,
                         extents[i].bytes, extents[i].offset);
        io_uring_sqe_set_data64(sqe, i);
    }
    /* The buffers belong to the kernel until both have ended, so a failed call can only be repeated. */
    while (io_uring_cq_ready(ring) < EXTENTS)
        if (io_uring_submit_and_wait(ring, EXTENTS) < 0)
            usleep(1000);
    for (struct io_uring_cqe *cqe; io_uring_peek_cqe(ring, &cqe) == 0; io_uring_cqe_seen(ring, cqe))
        results[io_uring_cqe_get_data64(cqe)] = cqe->res;
}

/* Returns 0 or an errno. Some file systems, and some drivers' pinned memory, refuse O_DIRECT only when it is used. */
static int transfer(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot, entry *e,
                    bool writes) {
    extent extents[EXTENTS] = {
        {writes ? file->write_fd : file->read_fd, io->buffer, padded(file->format.block_bytes[kind]),
         block_offset(file, kind, slot)},
        {file->fd, e, sizeof *e, entry_offset(file, kind, slot)},
    };
    ssize_t results[EXTENTS] = {0};
    for (;; extents[0].fd = file->fd) {
        if (io->ring && !file->is_in_memory)
            run_in_ring(io->ring, extents, writes, results);
        else
            run_plainly(extents, writes, results);
        if (extents[0].fd == file->fd || (results[0] != -EINVAL && results[0] != -EFAULT))
            break;
    }
    for (int i = 0; i < EXTENTS; i++)
        if (results[i] != (ssize_t)extents[i].bytes)
            return results[i] < 0 ? (int)-results[i] : writes ? ENOSPC : ENODATA;
    return 0;
}

/* It covers the format and the block's place in it, so that no other model's or rank's block can pass. In memory it
 * leaves out the block, which would slow a load by a quarter; there an entry is written only after its block. */
static uint64_t checksum_of(const lt_tier_file *file, lt_block_kind kind, const lt_block_label *label,
                            const char *block) {
    uint64_t seed = XXH3_64bits_withSeed(&file->format, sizeof file->format, (uint64_t)file->part << 1 | kind);
    uint64_t hash = XXH3_64bits_withSeed(label, sizeof *label, seed);
    return file->is_in_memory ? hash : XXH3_64bits_withSeed(block, file->format.block_bytes[kind], hash);
}

static bool clear_entry(const lt_tier_file *file, lt_block_kind kind, int32_t slot) {
    return pwrite(file->fd, &(entry){0}, sizeof(entry), entry_offset(file, kind, slot)) == sizeof(entry);
}

static void empty_slot(const lt_tier_file *file, lt_block_kind kind, int32_t slot) {
    const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    if (clear_entry(file, kind, slot))
        fallocate(file->fd, mode, block_offset(file, kind, slot), (off_t)padded(file->format.block_bytes[kind]));
}

int lt_tier_file_read(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot,
                      const lt_block_key *key, lt_error *error) {
    entry found = {0};
    int cause = transfer(file, io, kind, slot, &found, false);
    if (!cause && lt_same_block(&found.label.key, key) &&
        found.checksum == checksum_of(file, kind, &found.label, io->buffer))
        return 0;
    empty_slot(file, kind, slot);
    return lt_fail(error, -EBADMSG, "%s", cause ? strerror(cause) : "a block is torn or damaged");
}

/* A slot that holds a block has its space already. */
static bool has_space(const lt_tier_file *file, lt_block_kind kind, int32_t slot) {
    entry old;
    if (pread(file->fd, &old, sizeof old, entry_offset(file, kind, slot)) == sizeof old && lt_has_block(&old.label))
        return true;
    if (file->is_in_memory)
        return lt_available_host_memory() >= SPARE_MEMORY_BYTES;
    struct statvfs disk;
    return fstatvfs(file->fd, &disk) < 0 ||
           disk.f_bavail * disk.f_frsize >= LT_MIN(SPARE_DISK_BYTES, disk.f_blocks * disk.f_frsize / 20);
}

int lt_tier_file_write(const lt_tier_file *file, const lt_tier_io *io, lt_block_kind kind, int32_t slot,
                       const lt_block_label *label, lt_error *error) {
    if (!has_space(file, kind, slot))
        return lt_fail(error, -ENOSPC, "little space is left for other programs");
    uint64_t bytes = file->format.block_bytes[kind];
    memset(io->buffer + bytes, 0, padded(bytes) - bytes);
    entry fresh = {*label, checksum_of(file, kind, label, io->buffer)};
    int cause =
        file->is_in_memory && !clear_entry(file, kind, slot) ? ENOSPC : transfer(file, io, kind, slot, &fresh, true);
    if (cause)
        empty_slot(file, kind, slot);
    return cause ? lt_fail(error, -ENOSPC, "%s", strerror(cause)) : 0;
}
