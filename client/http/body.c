#include "client/http/body.h"

#include <malloc.h>

/* Jansson's nodes, with their first tables and malloc's overhead, on a 64-bit machine. */
enum { OBJECT_BYTES = 224, LIST_BYTES = 128, MEMBER_BYTES = 64, STRING_BYTES = 48, VALUE_BYTES = 56 };

enum { MAPPED_BLOCK_BYTES = 1 << 20, WORTH_RETURNING_BYTES = 8 << 20 };

/* The place of the quote that ends the string which opens at `at`, or the body's size. */
static size_t string_end(lt_string body, size_t at) {
    for (const char *quote; (quote = memchr(body.data + at + 1, '"', body.size - at - 1));) {
        at = (size_t)(quote - body.data);
        size_t backslashes = 0;
        while (body.data[at - 1 - backslashes] == '\\')
            backslashes++;
        if (backslashes % 2 == 0)
            return at;
    }
    return body.size;
}

size_t lt_body_tree_bytes(lt_string body) {
    static const unsigned short costs[256] = {['{'] = OBJECT_BYTES + VALUE_BYTES,
                                              ['['] = LIST_BYTES + VALUE_BYTES,
                                              [':'] = MEMBER_BYTES,
                                              ['"'] = STRING_BYTES,
                                              [','] = VALUE_BYTES};
    size_t bytes = 0;
    for (size_t at = 0; at < body.size; at++) {
        bytes += costs[(unsigned char)body.data[at]];
        if (body.data[at] == '"')
            at = string_end(body, at);
    }
    return bytes;
}

/* glibc would raise its thresholds after the first large body, and never merges the small blocks in its fast bins, so
 * each thread's arena would stay at its peak. */
void lt_body_tune_malloc(void) {
    mallopt(M_MMAP_THRESHOLD, MAPPED_BLOCK_BYTES);
    mallopt(M_TRIM_THRESHOLD, 2 * MAPPED_BLOCK_BYTES);
    mallopt(M_MXFAST, 0);
}

void lt_body_return_memory(size_t freed_bytes) {
    if (freed_bytes >= WORTH_RETURNING_BYTES)
        malloc_trim(0);
}
