#include "base/buffer.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

int lt_buffer_reserve(lt_buffer *buffer, size_t more) {
    if (!buffer->failed && (!buffer->bytes || buffer->capacity - buffer->size < more)) {
        size_t capacity = 2 * buffer->size + more + 256;
        char *bytes = realloc(buffer->bytes, capacity);
        if (bytes)
            *buffer = (lt_buffer){bytes, buffer->size, capacity, false};
        else
            buffer->failed = true;
    }
    return buffer->failed ? -ENOMEM : 0;
}

void lt_buffer_add(lt_buffer *buffer, const char *bytes, size_t size) {
    if (size == 0 || lt_buffer_reserve(buffer, size) < 0)
        return;
    memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
}

int lt_buffer_append(lt_buffer *buffer, lt_string text) {
    lt_buffer_add(buffer, text.data, text.size);
    return buffer->failed ? -ENOMEM : 0;
}

void lt_buffer_put(lt_buffer *buffer, const char *text) {
    lt_buffer_add(buffer, text, strlen(text));
}

void lt_buffer_print(lt_buffer *buffer, const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    int size = vasprintf(&text, format, args);
    va_end(args);
    if (size < 0) {
        buffer->failed = true;
        return;
    }
    lt_buffer_add(buffer, text, (size_t)size);
    free(text);
}

void lt_buffer_quote(lt_buffer *buffer, const char *text, size_t size) {
    lt_buffer_put(buffer, "\"");
    for (size_t at = 0; at < size;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length =
            utf8proc_iterate((const utf8proc_uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &character);
        /* Some readers of event streams also end a line at U+0085, U+2028 and U+2029. */
        if (length < 0)
            lt_buffer_put(buffer, "\\ufffd");
        else if (character == '\n')
            lt_buffer_put(buffer, "\\n");
        else if (character == '"' || character == '\\')
            lt_buffer_add(buffer, (char[]){'\\', text[at]}, 2);
        else if (character < ' ' || character == 0x85 || character == 0x2028 || character == 0x2029)
            lt_buffer_print(buffer, "\\u%04x", (unsigned)character);
        else
            lt_buffer_add(buffer, text + at, (size_t)length);
        at += length > 0 ? (size_t)length : 1;
    }
    lt_buffer_put(buffer, "\"");
}

void lt_buffer_member(lt_buffer *buffer, const char *before, lt_string text) {
    lt_buffer_put(buffer, before);
    lt_buffer_quote(buffer, text.data, text.size);
}

void lt_buffer_move(lt_buffer *buffer, lt_buffer *from) {
    lt_buffer_add(buffer, from->bytes, from->size);
    buffer->failed |= from->failed;
    from->size = 0;
}

char *lt_buffer_take_text(lt_buffer *buffer) {
    char *text = lt_buffer_append(buffer, (lt_string){"", 1}) == 0 ? buffer->bytes : NULL;
    if (!text)
        lt_buffer_release(buffer);
    *buffer = (lt_buffer){0};
    return text;
}

void lt_buffer_release(lt_buffer *buffer) {
    free(buffer->bytes);
    *buffer = (lt_buffer){0};
}
