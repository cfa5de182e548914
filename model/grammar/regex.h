/* Regular expressions as automata. */
#pragma once

#include "model/grammar/regex_parser.h"

/* The strings in which the pattern finds a match, anywhere. Fails for a pattern that is malformed. For one with a
 * backreference, a lookbehind or another construct that is not supported, returns NULL and names that in
 * `*unsupported`. */
const lt_dfa *lt_regex_search(lt_builder *builder, lt_string pattern, const char **unsupported);

/* The same for a pattern of our own. */
const lt_dfa *lt_regex_known(lt_builder *builder, const char *pattern);

/* Like lt_regex_search, but the strings that the pattern matches from their start to their end. */
const lt_dfa *lt_regex_match(lt_builder *builder, lt_string pattern, const char **unsupported);

/* The same for an expression that is parsed already. */
const lt_dfa *lt_regex_whole(lt_builder *builder, const lt_regex *regex);
