/* Reads a chat from JSON in OpenAI's shapes, for every program that takes one. */
#pragma once

#include "base/arena.h"
#include "base/chat.h"

#include <jansson.h>

typedef enum lt_unknown_keys { LT_REFUSE_UNKNOWN_KEYS, LT_IGNORE_UNKNOWN_KEYS } lt_unknown_keys;

/* NULL for a key that is absent or null. */
json_t *lt_json_member(const json_t *object, const char *key);

/* Whether lt_chat_from_json reads this key. */
bool lt_is_chat_key(const char *key);

/* Reads messages, tools, tool_choice, parallel_tool_calls, thinking, reasoning_effort, chat_template_kwargs,
 * add_generation_prompt and continue_final_message. Without messages, the chat
 * has none and the other keys must ask for nothing. `chat` points into `request` and `arena`. */
int lt_chat_from_json(const json_t *request, lt_unknown_keys unknown, lt_arena *arena, lt_chat *chat, lt_error *error);

/* Reads only thinking, reasoning_effort and chat_template_kwargs, and leaves the rest of `chat`. */
int lt_thinking_from_json(const json_t *request, lt_chat *chat, lt_error *error);

/* Reads OpenAI's `function` object. `tool` points into `arena` alone. */
int lt_tool_from_json(const json_t *function, lt_arena *arena, lt_tool *tool, lt_error *error);
