/* Borrowed bytes. They may hold NUL and need not end with one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

typedef struct lt_string {
    const char *data;
    size_t size;
} lt_string;

static inline lt_string lt_string_of(const char *text) {
    return (lt_string){text, strlen(text)};
}

/* The bytes from `start` up to `end`. */
static inline lt_string lt_string_slice(lt_string text, size_t start, size_t end) {
    return start == end ? (lt_string){"", 0} : (lt_string){text.data + start, end - start};
}

static inline bool lt_string_equal(lt_string a, lt_string b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

static inline lt_string lt_without_byte_order_mark(lt_string text) {
    return lt_string_slice(text, text.size >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0, text.size);
}
