/* A context-free grammar in XGrammar's EBNF, under construction. It tracks which rules are productive, that is, match
 * some text, and writes only those. So a matcher can always complete what it has accepted. */
#pragma once

#include "model/grammar/characters.h"
#include "model/grammar/milestones.h"

/* A rule's number. In the text of an alternative, it is written as _%d. */
typedef int32_t lt_rule;

/* Matches nothing, so an alternative that refers to it is left out. A fresh memo slot holds it too. */
enum { LT_NO_RULE = 0 };

typedef struct lt_ebnf {
    lt_builder *builder;
    LT_VECTOR(struct lt_rule_state *) rules;
    int64_t bytes; /* of all alternatives */
    LT_VECTOR(lt_milestone) milestones;
} lt_ebnf;

lt_ebnf *lt_ebnf_new(lt_builder *builder);

/* A rule with no alternatives yet. It fails if the grammar has grown too large for XGrammar. */
lt_rule lt_rule_new(lt_ebnf *grammar);

/* Adds an alternative. Rules may stand in it only outside parentheses, and without a quantifier. */
void lt_rule_add(lt_ebnf *grammar, lt_rule rule, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* A rule of one alternative. The same text gives the same rule. */
lt_rule lt_rule_of(lt_ebnf *grammar, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* From `min` to `max` matches of `rule`; `max` may be INT32_MAX for no limit. */
lt_rule lt_rule_repeated(lt_ebnf *grammar, lt_rule rule, int32_t min, int32_t max);

/* Within this rule, masks do not try the tokens that run past its end, so another derivation must allow those. */
void lt_rule_drop_overruns(lt_ebnf *grammar, lt_rule rule);

/* By the alternatives added so far. */
bool lt_rule_is_productive(const lt_ebnf *grammar, lt_rule rule);

/* Terminals, for the text of an alternative. The text is valid UTF-8, and the set is not empty. */
const char *lt_ebnf_literal(lt_ebnf *grammar, lt_string text);
const char *lt_ebnf_class(lt_ebnf *grammar, lt_characters set);

/* The milestone's number in this grammar. */
int32_t lt_ebnf_milestone(lt_ebnf *grammar, lt_milestone milestone);

/* The rules that `root`, which is productive, can reach, with the milestones as notes. The caller frees `ebnf`, which
 * holds the notes too. */
lt_grammar_source lt_ebnf_write(lt_ebnf *grammar, lt_rule root);
