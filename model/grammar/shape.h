/* What a request demands of its answer, and the grammar for it. */
#pragma once

#include "model/chat/format.h"
#include "model/grammar/xgrammar.h"

/* It has at most one of a schema, a regex and a list of texts. A required call takes their place; beside tools that are
 * optional, the answer is either calls or such a text. */
typedef struct lt_reply_shape {
    const lt_string *schema, *regex; /* or NULL */
    const lt_string *one_of;         /* the texts that it may be */
    size_t one_of_count;
    const lt_chat *chat; /* zeroed for a raw prompt */
    lt_reply_start start;
} lt_reply_shape;

/* The request's field that constrains the answer, for messages. NULL if the answer needs no grammar. */
const char *lt_shape_field(const lt_reply_shape *shape);

/* Whether the answer is free text, in which at most the calls are constrained. */
bool lt_shape_is_free_text(const lt_reply_shape *shape);

/* Appends bytes that are equal for two shapes only if their grammars are. */
void lt_shape_key(const lt_reply_shape *shape, lt_buffer *key);

/* Writes the grammar, whose `ebnf` the caller frees. The grammar begins after the reasoning, unless the model
 * `spells_think_close` in several tokens. Fails with -EINVAL or -ENOTSUP, naming the field and the cause. */
int lt_shape_write(const lt_reply_shape *shape, const lt_call_syntax *syntax, bool spells_think_close,
                   lt_grammar_source *source, lt_error *error);
