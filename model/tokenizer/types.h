/* Strings and id lists, as the text code passes them around. */
#pragma once

#include "base/slice.h"

#include <stdint.h>

/* Starts zeroed; release with free(ids). */
typedef struct lt_token_list {
    int32_t *ids;
    size_t count, capacity;
} lt_token_list;
