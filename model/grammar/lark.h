/* The texts that a Lark grammar derives, however they are split into terminals. */
#pragma once

#include "model/grammar/lark_parser.h"
#include "model/grammar/string_rules.h"

typedef struct lt_lark {
    const lt_regex *start;
    const lt_dfa *dfa; /* of its texts, or NULL if it is recursive or large */
} lt_lark;

/* Fails as lt_lark_parse does. */
const lt_lark *lt_lark_read(lt_builder *builder, lt_string text);

/* Matches the grammar's texts, and then the spelling's end. For a grammar that has no DFA. */
lt_rule lt_lark_rule(lt_ebnf *grammar, const lt_lark *lark, lt_spelling spelling);
