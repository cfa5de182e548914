#include "model/tokenizer/unicode.h"

#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { NFC_OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE, LONGEST_DECOMPOSITION = 4, CODE_POINT_BITS = 21 };

size_t lt_utf8_next(lt_string text, lt_utf8_kind *kind) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t lead = bytes[0];
    *kind = lead < 0x80 ? LT_UTF8_WHOLE : LT_UTF8_BROKEN;
    if (lead < 0xC2 || lead > 0xF4)
        return 1;
    size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xBF) {
        if (i == text.size)
            *kind = LT_UTF8_UNFINISHED;
        if (i == text.size || bytes[i] < low || bytes[i] > high)
            return i;
    }
    *kind = LT_UTF8_WHOLE;
    return length;
}

size_t lt_utf8_valid_prefix(lt_string text) {
    size_t at = 0;
    while (at < text.size) {
        lt_utf8_kind kind;
        size_t length = lt_utf8_next(lt_string_slice(text, at, text.size), &kind);
        if (kind != LT_UTF8_WHOLE)
            break;
        at += length;
    }
    return at;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static uint64_t combining_class(int32_t code_point) {
    return (uint64_t)utf8proc_get_property(code_point)->combining_class;
}

/* A stable sort by combining class. */
static int sort_marks(int32_t *marks, size_t count) {
    uint64_t *keys = calloc(count, sizeof *keys);
    if (!keys)
        return -ENOMEM;
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | (uint64_t)i << CODE_POINT_BITS | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1 << CODE_POINT_BITS) - 1));
    free(keys);
    return 0;
}

/* utf8proc_map does all this in one call, but orders marks in quadratic time, and a client chooses the text. */
int lt_normalize_nfc(lt_string text, lt_buffer *output) {
    output->size = 0;
    if (lt_buffer_reserve(output, sizeof(int32_t)) < 0)
        return -ENOMEM;
    for (size_t at = 0; at < text.size;) {
        /* The spare code point is for the NUL that utf8proc_reencode writes. */
        if (lt_buffer_reserve(output, (LONGEST_DECOMPOSITION + 1) * sizeof(int32_t)) < 0)
            return -ENOMEM;
        int32_t code_point, *end = (int32_t *)(output->bytes + output->size);
        at += utf8proc_iterate((const uint8_t *)text.data + at, (utf8proc_ssize_t)(text.size - at), &code_point);
        output->size +=
            sizeof(int32_t) * utf8proc_decompose_char(code_point, end, LONGEST_DECOMPOSITION, (int)NFC_OPTIONS, NULL);
    }
    int32_t *points = (int32_t *)output->bytes;
    size_t count = output->size / sizeof(int32_t);
    for (size_t start = 0, end = 0; end <= count; end++) {
        if (end < count && combining_class(points[end]) != 0)
            continue;
        if (end - start > 1 && sort_marks(points + start, end - start) < 0)
            return -ENOMEM;
        start = end + 1;
    }
    output->size = (size_t)utf8proc_reencode(points, (utf8proc_ssize_t)count, (int)NFC_OPTIONS);
    return 0;
}
