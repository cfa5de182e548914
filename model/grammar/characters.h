/* Sets of Unicode code points. */
#pragma once

#include "base/integer.h"
#include "model/grammar/builder.h"

enum { LT_LAST_CODE_POINT = 0x10FFFF, LT_FIRST_SURROGATE = 0xD800, LT_LAST_SURROGATE = 0xDFFF };

/* The rising code points at which membership flips, starting outside: {'a', 'z' + 1} is a-z, and {0} is everything. */
typedef lt_ints lt_characters;

#define LT_CHARACTERS(...)                                                                                             \
    ((lt_characters){.items = (int32_t[]){__VA_ARGS__}, .count = LT_COUNT(((int32_t[]){__VA_ARGS__}))})

/* Lowers `*last`, unless it is NULL, so that all characters up to it give the same answer. */
bool lt_characters_have(const lt_characters *set, int32_t character, int32_t *last);

/* The last character of the range that starts at `set->items[index]`. */
static inline int32_t lt_range_last(const lt_characters *set, int32_t index) {
    return index + 1 < set->count ? set->items[index + 1] - 1 : LT_LAST_CODE_POINT;
}

typedef enum lt_set_operation { LT_INTERSECTION, LT_UNION, LT_DIFFERENCE } lt_set_operation;

static inline bool lt_is_in_result(bool is_in_a, lt_set_operation operation, bool is_in_b) {
    return operation == LT_UNION ? is_in_a || is_in_b : is_in_a && is_in_b == (operation == LT_INTERSECTION);
}

lt_characters lt_characters_combine(lt_builder *builder, lt_characters a, lt_set_operation operation, lt_characters b);

/* The set with its letters in upper and lower case. */
lt_characters lt_characters_in_any_case(lt_builder *builder, lt_characters set);

/* Decodes the character at `*at` in valid UTF-8, and moves past it. */
int32_t lt_next_character(lt_string text, size_t *at);
