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

static inline bool lt_string_starts_with(lt_string text, const char *prefix) {
    return text.size >= strlen(prefix) && lt_string_equal((lt_string){text.data, strlen(prefix)}, lt_string_of(prefix));
}

static inline bool lt_string_ends_with(lt_string text, const char *suffix) {
    return text.size >= strlen(suffix) &&
           lt_string_equal(lt_string_slice(text, text.size - strlen(suffix), text.size), lt_string_of(suffix));
}

/* Removes the prefix from `text`, if it is there. */
static inline bool lt_string_skip(lt_string *text, const char *prefix) {
    bool is_there = lt_string_starts_with(*text, prefix);
    if (is_there)
        *text = lt_string_slice(*text, strlen(prefix), text->size);
    return is_there;
}

/* Cuts at the first `separator`. Without one it returns false, and all of the text is `before`. */
static inline bool lt_string_split(lt_string text, const char *separator, lt_string *before, lt_string *after) {
    const char *found = text.size ? (const char *)memmem(text.data, text.size, separator, strlen(separator)) : NULL;
    size_t at = found ? (size_t)(found - text.data) : text.size;
    *before = lt_string_slice(text, 0, at);
    *after = lt_string_slice(text, found ? at + strlen(separator) : at, text.size);
    return found != NULL;
}

#define LT_WHITE_SPACE " \t\r\n"

static inline bool lt_is_among(char byte, const char *bytes) {
    return byte != '\0' && strchr(bytes, byte);
}

/* These remove any of `bytes` from one end, or from both. */
static inline lt_string lt_string_trim_start(lt_string text, const char *bytes) {
    size_t start = 0;
    while (start < text.size && lt_is_among(text.data[start], bytes))
        start++;
    return lt_string_slice(text, start, text.size);
}

static inline lt_string lt_string_trim_end(lt_string text, const char *bytes) {
    while (text.size > 0 && lt_is_among(text.data[text.size - 1], bytes))
        text.size--;
    return text;
}

static inline lt_string lt_string_trim(lt_string text, const char *bytes) {
    return lt_string_trim_end(lt_string_trim_start(text, bytes), bytes);
}

static inline lt_string lt_without_byte_order_mark(lt_string text) {
    return lt_string_slice(text, text.size >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0, text.size);
}
