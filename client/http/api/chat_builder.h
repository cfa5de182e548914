/* Builds an lt_chat piece by piece, for the APIs whose conversations are lists of blocks or items. Running out of
 * memory is remembered until lt_chat_builder_finish. */
#pragma once

#include "client/http/api/settings.h"

/* Starts zeroed. Strings that it is given must end with a NUL and outlive it, except for text and reasoning. */
typedef struct lt_chat_builder {
    lt_chat chat; /* set its options here; the builder fills its lists */
    lt_arena arena;
    lt_buffer messages, tools, allowed_tools; /* arrays of lt_message, lt_tool and lt_string */
    bool is_open, failed;
    lt_message open;                     /* the message being built, and its parts: */
    lt_buffer content, reasoning, calls; /* the last is an array of lt_tool_call */
} lt_chat_builder;

/* Ends the message being built, and begins one. The second does so only if the role changes. */
void lt_chat_builder_begin(lt_chat_builder *builder, lt_chat_role role);
void lt_chat_builder_continue(lt_chat_builder *builder, lt_chat_role role);

/* These add to the message being built. A blank line separates one text from the next. */
void lt_chat_builder_add_text(lt_chat_builder *builder, lt_string text);
void lt_chat_builder_add_reasoning(lt_chat_builder *builder, lt_string text);
void lt_chat_builder_add_call(lt_chat_builder *builder, lt_tool_call call);

/* Adds the reasoning in a field that lt_write_opaque_reasoning wrote. Returns whether there was any. */
bool lt_chat_builder_add_opaque_reasoning(lt_chat_builder *builder, lt_string field);

/* A value as the arguments of a call. */
lt_string lt_chat_builder_write_json(lt_chat_builder *builder, const json_t *value);

/* `description` may be empty and `parameters` NULL. */
int lt_chat_builder_add_tool(lt_chat_builder *builder, lt_string name, lt_string description, json_t *parameters,
                             bool strict, lt_error *error);
void lt_chat_builder_allow_tool(lt_chat_builder *builder, lt_string name);

/* Makes the request's one prompt from the chat and the settings in `keys`. It refuses those that only Chat Completions
 * can answer, such as `n` and `logprobs`. */
int lt_chat_builder_finish(lt_chat_builder *builder, lt_request_keys *keys, lt_api_request *request, lt_error *error);

void lt_chat_builder_release(lt_chat_builder *builder);
