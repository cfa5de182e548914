/* A place in the text of a pattern or a grammar, for their parsers. */
#pragma once

#include <ctype.h>
#include <stdlib.h>

#include "model/grammar/characters.h"

typedef struct lt_cursor {
    lt_string text;
    size_t at;
} lt_cursor;

static inline bool lt_cursor_is_at_end(const lt_cursor *cursor) {
    return cursor->at == cursor->text.size;
}

/* 0 at the end. */
static inline char lt_cursor_peek(const lt_cursor *cursor) {
    return lt_cursor_is_at_end(cursor) ? '\0' : cursor->text.data[cursor->at];
}

static inline bool lt_cursor_is_at(const lt_cursor *cursor, const char *word) {
    size_t size = strlen(word);
    return size <= cursor->text.size - cursor->at && memcmp(cursor->text.data + cursor->at, word, size) == 0;
}

/* Moves past the word if it is next. */
static inline bool lt_cursor_take(lt_cursor *cursor, const char *word) {
    bool is_there = lt_cursor_is_at(cursor, word);
    cursor->at += is_there ? strlen(word) : 0;
    return is_there;
}

/* A decimal number, or `otherwise` if there are no digits. -1 if it is above `most`. */
static inline int32_t lt_cursor_take_count(lt_cursor *cursor, int32_t most, int32_t otherwise) {
    size_t start = cursor->at;
    int64_t count = 0;
    for (; isdigit((unsigned char)lt_cursor_peek(cursor)); cursor->at++)
        if ((count = 10 * count + lt_cursor_peek(cursor) - '0') > most)
            return -1;
    return cursor->at > start ? (int32_t)count : otherwise;
}

/* A code point of so many hexadecimal digits, or with 0, of those up to a closing brace. -1 if there is none. */
static inline int32_t lt_cursor_take_hex(lt_cursor *cursor, int digits) {
    int32_t value = 0;
    for (int i = 0; digits ? i < digits : i == 0 || !lt_cursor_take(cursor, "}"); i++, cursor->at++) {
        char digit[2] = {lt_cursor_peek(cursor)};
        if (!isxdigit((unsigned char)*digit) ||
            (value = 16 * value + (int32_t)strtol(digit, NULL, 16)) > LT_LAST_CODE_POINT)
            return -1;
    }
    return value;
}
