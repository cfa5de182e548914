#include "base/arena.h"

#include <stdalign.h>
#include <stdint.h>
#include <stdlib.h>

struct lt_arena_block {
    struct lt_arena_block *next;
    alignas(max_align_t) char bytes[];
};

void *lt_arena_new(lt_arena *arena, size_t count, size_t item_bytes) {
    if (count > SIZE_MAX / 2 / item_bytes)
        return NULL;
    size_t size = sizeof(struct lt_arena_block) + count * item_bytes;
    struct lt_arena_block *block = calloc(1, size);
    if (!block)
        return NULL;
    block->next = arena->blocks;
    arena->blocks = block;
    arena->bytes += size + alignof(max_align_t); /* with the allocator's own share */
    return block->bytes;
}

bool lt_arena_keep(lt_arena *arena, lt_string *text) {
    if (text->size == 0) {
        text->data = "";
        return true;
    }
    char *copy = lt_arena_new(arena, text->size + 1, 1);
    if (copy)
        text->data = memcpy(copy, text->data, text->size);
    return copy != NULL;
}

void lt_arena_release(lt_arena *arena) {
    for (struct lt_arena_block *block; (block = arena->blocks); free(block))
        arena->blocks = block->next;
    arena->bytes = 0;
}
