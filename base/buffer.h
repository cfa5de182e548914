/* Bytes that grow. Running out of memory is remembered, so that a writer need check only once, at the end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* All zeroes is empty. */
typedef struct lt_buffer {
    char *bytes;
    size_t size, capacity;
    bool failed;
} lt_buffer;

void lt_buffer_add(lt_buffer *buffer, const char *bytes, size_t size);
void lt_buffer_put(lt_buffer *buffer, const char *text);
void lt_buffer_print(lt_buffer *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* As a JSON string, with U+FFFD for each byte that is not UTF-8. */
void lt_buffer_quote(lt_buffer *buffer, const char *text, size_t size);

/* Adds what `from` holds, and empties it. */
void lt_buffer_move(lt_buffer *buffer, lt_buffer *from);

void lt_buffer_release(lt_buffer *buffer);
