/* Blocks of memory that are released together. */
#pragma once

#include "base/slice.h"

/* Starts zeroed. */
typedef struct lt_arena {
    struct lt_arena_block *blocks;
    size_t bytes; /* that it holds */
} lt_arena;

/* Zeroed items, or NULL if memory runs out. */
void *lt_arena_new(lt_arena *arena, size_t count, size_t item_bytes);

/* Points `text` at a copy of itself, followed by a NUL. False if memory runs out. */
bool lt_arena_keep(lt_arena *arena, lt_string *text);

void lt_arena_release(lt_arena *arena);
