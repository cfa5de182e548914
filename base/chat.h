/* A chat as a client gives it. Build these with designated initialisers: zero is the default of every field. */
#pragma once

#include "base/error.h"
#include "base/slice.h"

#include <stdint.h>

enum { LT_MAX_TOOL_NAME_BYTES = 256, LT_MAX_TOOL_CALLS = 1024 /* in one message */, LT_MAX_ALLOWED_TOOLS = 1024 };

typedef enum lt_chat_role {
    LT_ROLE_USER,
    LT_ROLE_ASSISTANT,
    LT_ROLE_SYSTEM,
    LT_ROLE_TOOL,
    LT_ROLE_DEVELOPER, /* a system message; in V4 also a question that may declare tools */
    LT_ROLE_REMINDER,
} lt_chat_role;

/* V4's short jobs beside the chat itself. */
typedef enum lt_chat_task {
    LT_TASK_NONE,
    LT_TASK_ACTION,
    LT_TASK_QUERY,
    LT_TASK_AUTHORITY,
    LT_TASK_DOMAIN,
    LT_TASK_TITLE,
    LT_TASK_READ_URL,
} lt_chat_task;

typedef enum lt_effort_name {
    LT_EFFORT_NONE,
    LT_EFFORT_MINIMAL,
    LT_EFFORT_LOW,
    LT_EFFORT_MEDIUM,
    LT_EFFORT_HIGH,
    LT_EFFORT_XHIGH,
    LT_EFFORT_MAX,
} lt_effort_name;

typedef struct lt_effort {
    lt_effort_name name; /* for a number, the nearest */
    int number;          /* 1 to 100 if it was given as one, and otherwise 0 */
} lt_effort;

typedef struct lt_effort_text {
    char text[12];
} lt_effort_text;

/* The parsers fail with -EINVAL, and list the names. */
int lt_role_parse(lt_string name, lt_chat_role *role, lt_error *error);
int lt_task_parse(lt_string name, lt_chat_task *task, lt_error *error);
int lt_effort_parse(lt_string name, lt_effort *effort, lt_error *error);
const char *lt_chat_role_name(lt_chat_role role);
const char *lt_chat_task_name(lt_chat_task task);
lt_effort_text lt_effort_spell(lt_effort effort);

/* A member that a tool's schema names. */
typedef struct lt_property {
    lt_string name;
    bool is_string;
} lt_property;

/* JSON is as Python writes it, since that is what the models were trained on. */
typedef struct lt_tool {
    lt_string name, description;
    lt_string parameters, function; /* JSON: the schema, and the whole declaration */
    bool strict;                    /* its arguments must satisfy the schema even where no call is forced */
    const lt_property *properties;
    size_t property_count;
} lt_tool;

typedef struct lt_tools {
    const lt_tool *items;
    size_t count;
} lt_tools;

typedef struct lt_tool_call {
    lt_string id, name;
    lt_string arguments; /* a JSON object, or in a past call any text; empty stands for {} */
} lt_tool_call;

/* The ids that a reply was sampled as, without the end of its turn. A prompt takes them in place of its text. */
typedef struct lt_sampled_reply {
    const int32_t *ids; /* NULL if they are not known */
    size_t count;
    size_t thought; /* how many of them are reasoning, with its tags */
} lt_sampled_reply;

typedef struct lt_message {
    lt_chat_role role;
    lt_chat_task task;
    lt_string content;
    lt_tools tools;         /* a system or developer message's own */
    lt_string tool_call_id; /* a tool's */

    /* An assistant's. Formats drop the reasoning from earlier turns as their templates do. */
    lt_string reasoning;
    const lt_tool_call *calls;
    size_t call_count;
    lt_sampled_reply sampled;
} lt_message;

/* By default a model that can answer without reasoning does, unless an effort is given or a thought is begun. */
typedef enum lt_thinking { LT_THINKING_DEFAULT, LT_THINKING_OFF, LT_THINKING_ON } lt_thinking;

/* The values are those of libclient and of the wire. */
typedef enum lt_tool_choice { LT_TOOLS_AUTO, LT_TOOLS_NONE, LT_TOOLS_REQUIRED } lt_tool_choice;

/* A last message from the assistant is continued, unless `new_turn` is set. */
typedef struct lt_chat {
    const lt_message *messages;
    size_t message_count;
    size_t checked; /* leading messages whose texts were found valid for an earlier turn */
    bool new_turn;  /* a last message from the assistant is finished */
    lt_thinking thinking;
    lt_effort effort;
    lt_tools tools;
    lt_tool_choice tool_choice;
    lt_string tool_name;            /* with LT_TOOLS_REQUIRED: the one to call, unless empty */
    const lt_string *allowed_tools; /* if there are any, only these may be called; the prompt declares all */
    size_t allowed_tool_count;
    bool one_call; /* the reply ends at its first */
} lt_chat;

/* Parses the effort. Unless thinking is set, "none" turns it off. */
int lt_chat_set_effort(lt_chat *chat, lt_string effort, lt_error *error);

/* The lists of tools that the model is told of: for `index` up to message_count, a message's own and then the chat's.
 */
lt_tools lt_chat_tools(const lt_chat *chat, size_t index);
bool lt_chat_has_tools(const lt_chat *chat);

/* Whether it turns thinking on, in so many words or by asking for effort. */
bool lt_chat_asks_to_think(const lt_chat *chat);

/* The first declared tool of that name, or NULL. */
const lt_tool *lt_chat_find_tool(const lt_chat *chat, lt_string name);

/* Whether tool_name and allowed_tools let the model call this tool. */
bool lt_chat_allows_tool(const lt_chat *chat, lt_string name);
