/* Room in a shared record for a struct that only one architecture or drafter knows. It starts zeroed. */
#pragma once

#include <stddef.h>

typedef struct lt_own {
    _Alignas(max_align_t) unsigned char bytes[1024];
} lt_own;

/* The room as a `type *`. It does not compile if the type is too large. */
#define LT_OWN(type, room) ((type *)(room).bytes + 0 * sizeof(char[sizeof(type) <= sizeof(lt_own) ? 1 : -1]))
