/* Parses grammars in Lark's syntax, as a custom tool of OpenAI's Responses has them. */
#pragma once

#include "model/grammar/regex_parser.h"

/* The expression of the rule `start`. A name stands as its definition's node, so nodes are shared, and those of a
 * recursive rule form a cycle. Fails with -EINVAL for a grammar that is malformed, and with -ENOTSUP for a construct
 * that is not supported, naming the line. `text` is valid UTF-8. */
const lt_regex *lt_lark_parse(lt_builder *builder, lt_string text);
