/* The prefix cache's file, after its header. Whatever labels it has can be indexed and evicted, and no block passes its
 * checksum. */
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/sched/tiers/index.h"
#include "daemon/tiers/file.h"
#include "tests/fuzz/fuzz.h"

enum { SLOTS = 16 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int fd = memfd_create("tier", MFD_CLOEXEC);
    const lt_tier_file file = {{.block_bytes = {16}, .slots = {SLOTS}, .parts = 1}, 0, fd, fd, fd, false};
    REQUIRE(lt_tier_file_reset(&file, NULL) == 0 && lseek(fd, 0, SEEK_END) > 0);
    REQUIRE(write(fd, data, size) == (ssize_t)size && ftruncate(fd, (off_t)lt_tier_format_bytes(&file.format)) == 0);

    int32_t count = 0;
    lt_block_label *labels = lt_tier_file_read_labels(&file, LT_PAGE_BLOCK, &count);
    lt_tier_index index;
    REQUIRE(labels && count <= SLOTS && lt_tier_index_init(&index, SLOTS, 1));
    lt_tier_index_restore(&index, labels, count);
    char buffer[LT_TIER_ALIGNMENT];
    for (int32_t i = 0; i < count; i++) {
        REQUIRE(!lt_has_block(&labels[i]) || lt_tier_index_find(&index, &labels[i].key));
        REQUIRE(lt_tier_file_read(&file, &(lt_tier_io){.buffer = buffer}, LT_PAGE_BLOCK, i, &labels[i].key, NULL) < 0);
    }
    for (uint32_t i = 1; i <= 2 * SLOTS; i++) {
        lt_tier_slot *slot = lt_tier_index_insert(&index, &(lt_block_label){.key = {{i}}, .uid = i % 2});
        REQUIRE(slot && index.used <= SLOTS);
        lt_tier_index_end_write(&index, slot, 0);
    }
    lt_tier_index_release(&index);
    free(labels);
    close(fd);
    return 0;
}
