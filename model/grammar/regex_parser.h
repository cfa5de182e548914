/* Parses the regular expressions of JSON Schema: ECMA-262's, read by code point. */
#pragma once

#include "model/grammar/dfa.h"

typedef enum lt_regex_kind {
    LT_REGEX_SET,
    LT_REGEX_SEQUENCE,
    LT_REGEX_ALTERNATIVES,
    LT_REGEX_REPEAT,
    LT_REGEX_START, /* this and the rest are assertions */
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

/* `child` may be NULL. */
lt_regex *lt_regex_new(lt_builder *builder, lt_regex_kind kind, const lt_regex *child);
const lt_regex *lt_regex_repeat(lt_builder *builder, const lt_regex *body, int32_t min, int32_t max);

enum {
    LT_REGEX_IGNORES_CASE = 1 << 0,
    LT_REGEX_DOT_ALL = 1 << 1,
    /* In a Lark grammar, a dot leaves out only \n, and a lazy quantifier would decide where the terminal ends. */
    LT_REGEX_OF_TERMINAL = 1 << 2,
};

/* The flag for the letter i or s, and otherwise 0. */
static inline unsigned lt_regex_flag(char letter) {
    return letter == 'i' ? LT_REGEX_IGNORES_CASE : letter == 's' ? LT_REGEX_DOT_ALL : 0;
}

/* Fails for a pattern that is malformed. For one that no finite automaton is built for, returns NULL and names the
 * construct in `*unsupported`. */
const lt_regex *lt_regex_parse(lt_builder *builder, lt_string pattern, unsigned flags, const char **unsupported);
