/* Parses the regular expressions of JSON Schema: ECMA-262's, read by code point. */
#pragma once

#include "model/grammar/dfa.h"

typedef enum lt_regex_kind {
    LT_REGEX_SET,
    LT_REGEX_SEQUENCE,
    LT_REGEX_ALTERNATIVES,
    LT_REGEX_REPEAT,
    LT_REGEX_START,
    LT_REGEX_END,
    LT_REGEX_WORD_BOUNDARY,
    LT_REGEX_LOOKAHEAD,
} lt_regex_kind;

typedef struct lt_regex {
    lt_regex_kind kind;
    bool is_negated;  /* a boundary or a lookahead */
    int32_t min, max; /* a repeat's; `max` may be LT_UNBOUNDED */
    lt_characters set;
    LT_VECTOR(const struct lt_regex *) children;
} lt_regex;

/* Fails for a pattern that is malformed. For one that no finite automaton is built for, returns NULL and names the
 * construct in `*unsupported`. */
const lt_regex *lt_regex_parse(lt_builder *builder, lt_string pattern, const char **unsupported);
