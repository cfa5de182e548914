/* Bytes that grow. Running out of memory is remembered, so that a writer need check only once, at the end. */
#pragma once

#include "base/slice.h"

/* All zeroes is empty. */
typedef struct lt_buffer {
    char *bytes;
    size_t size, capacity;
    bool failed;
} lt_buffer;

/* For callers that stop at once: these two return 0, or -ENOMEM if the buffer has failed. The first makes room for
 * `more` bytes after the present ones, and leaves `bytes` not NULL. */
int lt_buffer_reserve(lt_buffer *buffer, size_t more);
int lt_buffer_append(lt_buffer *buffer, lt_string text);

static inline lt_string lt_buffer_view(const lt_buffer *buffer) {
    return (lt_string){buffer->bytes ? buffer->bytes : "", buffer->size};
}

void lt_buffer_add(lt_buffer *buffer, const char *bytes, size_t size);
void lt_buffer_put(lt_buffer *buffer, const char *text);
void lt_buffer_print(lt_buffer *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* As a JSON string, with U+FFFD for each byte that is not UTF-8. */
void lt_buffer_quote(lt_buffer *buffer, const char *text, size_t size);

/* Adds `before`, such as a JSON member's name, and then the text quoted. */
void lt_buffer_member(lt_buffer *buffer, const char *before, lt_string text);

/* Adds what `from` holds, and empties it. */
void lt_buffer_move(lt_buffer *buffer, lt_buffer *from);

/* Empties the buffer into a C string for the caller to free; NULL if memory ran out. */
char *lt_buffer_take_text(lt_buffer *buffer);

void lt_buffer_release(lt_buffer *buffer);
