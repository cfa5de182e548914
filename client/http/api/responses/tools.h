/* The tools of OpenAI's Responses. The model knows only functions with plain names, so a tool in a namespace is
 * declared as NAMESPACE.NAME, and a custom tool as a function whose one argument, `input`, is its text. */
#pragma once

#include "client/http/api/chat_builder.h"

/* What a call is to the caller. The strings last as long as the table and the name that was looked up. */
typedef struct lt_responses_tool {
    const char *name, *space; /* the second is NULL outside a namespace */
    bool is_custom;
} lt_responses_tool;

/* Declares a list of tools, and notes them in `table`, an object. */
int lt_responses_add_tools(lt_chat_builder *builder, const json_t *tools, json_t *table, lt_error *error);

/* Reads tool_choice and parallel_tool_calls. */
int lt_responses_read_tool_choice(lt_chat_builder *builder, const json_t *body, lt_error *error);

/* The name that the model knows a call or a choice by, from its `name` and `namespace`. */
lt_string lt_responses_declared_name(lt_chat_builder *builder, const json_t *call);

/* A name that was not declared is taken as a function's. */
lt_responses_tool lt_responses_find_tool(const json_t *table, const char *declared_name);

/* The arguments of a custom tool's call, for its text. */
lt_string lt_custom_arguments(lt_chat_builder *builder, lt_string input);

/* The reverse, while the arguments arrive: adds to `input` the text from `*read` on, as far as it is whole. `*read`
 * starts at 0. With `are_whole`, arguments of any other shape are taken as the text itself. */
void lt_custom_input(lt_string arguments, bool are_whole, size_t *read, lt_buffer *input);
