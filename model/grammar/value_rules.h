/* Rules for the values that satisfy a JSON schema. An object's members come in the order in which the schema names
 * them, and any others last. */
#pragma once

#include "model/chat/format.h"
#include "model/grammar/schema.h"

/* Matches the values as JSON. With `avoids_markup`, their strings cannot be taken for the tags of a tool call. */
lt_rule lt_value_rule(lt_ebnf *grammar, lt_schema *schema, bool avoids_markup);

/* Matches the objects among them as the arguments of a call, in the syntax's style. */
lt_rule lt_arguments_rule(lt_ebnf *grammar, lt_schema *schema, const lt_call_syntax *syntax);
