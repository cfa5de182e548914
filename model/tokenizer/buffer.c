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

static int reserve_tokens(lt_token_list *list, size_t more) {
    if (list->capacity - list->count >= more)
        return 0;
    size_t capacity = LT_MAX(list->count + more, 2 * list->capacity + 64);
    int32_t *ids = reallocarray(list->ids, capacity, sizeof *ids);
    if (!ids)
        return -ENOMEM;
    list->ids = ids;
    list->capacity = capacity;
    return 0;
}

int lt_token_list_append(lt_token_list *list, int32_t token) {
    if (reserve_tokens(list, 1) < 0)
        return -ENOMEM;
    list->ids[list->count++] = token;
    return 0;
}

int lt_token_list_extend(lt_token_list *list, const int32_t *ids, size_t count) {
    if (count == 0)
        return 0;
    if (reserve_tokens(list, count) < 0)
        return -ENOMEM;
    memcpy(list->ids + list->count, ids, count * sizeof *ids);
    list->count += count;
    return 0;
}
