#include "model/tokenizer/token_list.h"

#include "base/integer.h"

#include <errno.h>
#include <stdlib.h>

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
