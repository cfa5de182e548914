#include "model/grammar/characters.h"

#include <utf8proc.h>

bool lt_characters_have(const lt_characters *set, int32_t character, int32_t *last) {
    int32_t low = 0, high = set->count;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (set->items[middle] <= character)
            low = middle + 1;
        else
            high = middle;
    }
    if (last && low < set->count)
        *last = LT_MIN(*last, set->items[low] - 1);
    return low % 2;
}

lt_characters lt_characters_combine(lt_builder *builder, lt_characters a, lt_set_operation operation, lt_characters b) {
    lt_builder_spend(builder, a.count + b.count);
    lt_characters result = {0};
    for (int32_t character = 0, last; character <= LT_LAST_CODE_POINT; character = last + 1) {
        last = LT_LAST_CODE_POINT;
        bool is_in_a = lt_characters_have(&a, character, &last), is_in_b = lt_characters_have(&b, character, &last);
        if (lt_is_in_result(is_in_a, operation, is_in_b) != result.count % 2)
            LT_APPEND(builder, result, character);
    }
    return result;
}

lt_characters lt_characters_in_any_case(lt_builder *builder, lt_characters set) {
    enum { LAST_WITH_CASE = 0x1FFFF };
    lt_characters result = set;
    for (int32_t i = 0; i < set.count; i += 2) {
        for (int32_t c = set.items[i]; c <= LT_MIN(lt_range_last(&set, i), LAST_WITH_CASE); c++) {
            lt_builder_spend(builder, 3);
            int32_t other = utf8proc_tolower(c) != c ? utf8proc_tolower(c) : utf8proc_toupper(c);
            /* Only pairs count: the dotless i has I as its capital, but is not its small letter. */
            bool is_pair = utf8proc_tolower(other) == c || utf8proc_toupper(other) == c;
            if (is_pair && !lt_characters_have(&result, other, NULL))
                result = lt_characters_combine(builder, result, LT_UNION, LT_CHARACTERS(other, other + 1));
        }
    }
    return result;
}

int32_t lt_next_character(lt_string text, size_t *at) {
    int32_t character = 0;
    ssize_t size = utf8proc_iterate((const uint8_t *)text.data + *at, (ssize_t)(text.size - *at), &character);
    *at += LT_MAX(size, 1);
    return character;
}
