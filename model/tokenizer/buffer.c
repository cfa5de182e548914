#include "model/tokenizer/buffer.h"

#include "base/integer.h"

#include <errno.h>
#include <stdlib.h>

int lt_bytes_reserve(lt_bytes *bytes, size_t more) {
    if (bytes->data && bytes->capacity - bytes->size >= more)
        return 0;
    size_t capacity = LT_MAX(bytes->size + more, 2 * bytes->capacity + 64);
    char *data = realloc(bytes->data, capacity);
    if (!data)
        return -ENOMEM;
    bytes->data = data;
    bytes->capacity = capacity;
    return 0;
}

int lt_bytes_append(lt_bytes *bytes, lt_string text) {
    if (text.size == 0)
        return 0;
    if (lt_bytes_reserve(bytes, text.size) < 0)
        return -ENOMEM;
    memcpy(bytes->data + bytes->size, text.data, text.size);
    bytes->size += text.size;
    return 0;
}
