/* Growing byte strings and id lists. Every call returns 0 or -ENOMEM. */
#pragma once

#include "model/tokenizer/types.h"

/* Starts zeroed; release with free(data). */
typedef struct lt_bytes {
    char *data;
    size_t size, capacity;
} lt_bytes;

/* Makes room for `more` bytes after the present ones. */
int lt_bytes_reserve(lt_bytes *bytes, size_t more);
int lt_bytes_append(lt_bytes *bytes, lt_string text);
int lt_token_list_append(lt_token_list *list, int32_t token);
int lt_token_list_extend(lt_token_list *list, const int32_t *ids, size_t count);

static inline lt_string lt_bytes_view(const lt_bytes *bytes) {
    return (lt_string){bytes->data, bytes->size};
}
