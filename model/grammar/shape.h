/* What a request demands of its answer, written as one of XGrammar's structural tags. */
#pragma once

#include "model/chat/format.h"

/* It has a schema, or its chat requires a call. A required call goes before the schema; with tools that are optional,
 * the answer is either calls or a value. */
typedef struct lt_reply_shape {
    const lt_string *schema; /* or NULL */
    const lt_chat *chat;     /* zeroed for a raw prompt */
    lt_reply_start start;
} lt_reply_shape;

/* The tag begins after the reasoning, unless that `spells_think_close` and so does not end with a token of its own.
 * The caller frees `*tag`. */
int lt_shape_write(const lt_reply_shape *shape, const lt_call_syntax *syntax, bool spells_think_close, char **tag,
                   lt_error *error);
