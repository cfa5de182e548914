/* A growing list of token ids. */
#pragma once

#include "base/slice.h"

#include <stdint.h>

/* Starts zeroed; release with free(ids). */
typedef struct lt_token_list {
    int32_t *ids;
    size_t count, capacity;
} lt_token_list;

/* Both return 0 or -ENOMEM. */
int lt_token_list_append(lt_token_list *list, int32_t token);
int lt_token_list_extend(lt_token_list *list, const int32_t *ids, size_t count);
