/* Rules for the strings that a DFA accepts, with JSON's escapes or without. */
#pragma once

#include "model/grammar/dfa.h"
#include "model/grammar/ebnf.h"

/* Inclusive. `max` may be LT_UNBOUNDED. */
typedef struct lt_range {
    int32_t min, max;
} lt_range;

#define LT_ANY_COUNT ((lt_range){0, LT_UNBOUNDED})

typedef struct lt_spelling {
    const char *end;    /* the literal that follows the last character, or "" if more of the text may */
    bool has_escapes;   /* JSON's */
    bool avoids_markup; /* it never writes <｜ or </｜, which the parser of tool calls would take for a tag */
} lt_spelling;

/* Matches the strings of `dfa`, or with NULL all, whose length in characters is in the range; and then the end. */
lt_rule lt_string_rule(lt_ebnf *grammar, const lt_dfa *dfa, lt_range length, lt_spelling spelling);
