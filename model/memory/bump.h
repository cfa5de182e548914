/* Divides one large allocation. Run a layout first with a NULL base to learn its size, and then again for real. */
#pragma once

#include <stddef.h>

#include "base/integer.h"

typedef struct lt_bump {
    char *base;
    size_t used;
} lt_bump;

static inline void *lt_bump_take(lt_bump *bump, size_t bytes) {
    size_t start = LT_ROUND_UP(bump->used, 256);
    bump->used = start + bytes;
    return bump->base && bytes ? bump->base + start : NULL;
}
