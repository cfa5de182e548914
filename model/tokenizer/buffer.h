/* Growing byte strings. Every call returns 0 or -ENOMEM. */
#pragma once

#include "model/tokenizer/token_list.h"

/* Starts zeroed; release with free(data). */
typedef struct lt_bytes {
    char *data;
    size_t size, capacity;
} lt_bytes;

/* Makes room for `more` bytes after the present ones. */
int lt_bytes_reserve(lt_bytes *bytes, size_t more);
int lt_bytes_append(lt_bytes *bytes, lt_string text);

static inline lt_string lt_bytes_view(const lt_bytes *bytes) {
    return (lt_string){bytes->data, bytes->size};
}
