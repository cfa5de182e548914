#include "base/chat_json.h"

#include "base/buffer.h"
#include "base/integer.h"
#include "base/json_text.h"

#include <errno.h>
#include <stdlib.h>

static const char *const chat_keys[] = {"messages",
                                        "tools",
                                        "tool_choice",
                                        "parallel_tool_calls",
                                        "thinking",
                                        "reasoning_effort",
                                        "chat_template_kwargs",
                                        "add_generation_prompt",
                                        "continue_final_message"};

/* No prompt format has a place for a speaker's name, `mask` marks a turn for training, `annotations` repeat what is in
 * the text, `prefix` asks for what a last message gets anyway, and the prefix cache needs no `cache_control`. */
static const char *const message_keys[] = {
    "role", "content", "reasoning_content", "reasoning",   "tool_calls", "tool_call_id",  "tools",   "task",
    "name", "mask",    "refusal",           "annotations", "prefix",     "cache_control", "thinking"};

static bool is_among(const char *key, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(key, keys[i]) == 0)
            return true;
    return false;
}

bool lt_is_chat_key(const char *key) {
    return is_among(key, chat_keys, LT_COUNT(chat_keys));
}

json_t *lt_json_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static int wrong_type(const char *key, const char *wanted, lt_error *error) {
    return lt_fail(error, -EINVAL, "%s must be %s", key, wanted);
}

static int no_memory(lt_error *error) {
    return lt_fail(error, -ENOMEM, "out of memory");
}

/* Empty for anything but a string. */
static lt_string text_of(const json_t *value) {
    return json_is_string(value) ? (lt_string){json_string_value(value), json_string_length(value)} : lt_string_of("");
}

static bool is_word(const json_t *value, const char *word) {
    return lt_string_equal(text_of(value), lt_string_of(word));
}

static int read_text(const json_t *object, const char *key, lt_string *text, lt_error *error) {
    const json_t *value = lt_json_member(object, key);
    *text = text_of(value);
    return value && !json_is_string(value) ? wrong_type(key, "a string", error) : 0;
}

static bool read_name(const json_t *function, lt_string *name) {
    *name = text_of(lt_json_member(function, "name"));
    return name->size > 0 && name->size <= LT_MAX_TOOL_NAME_BYTES && strlen(name->data) == name->size;
}

static bool write_json(const json_t *value, lt_arena *arena, lt_string *text) {
    char *written = lt_json_as_python(value);
    *text = lt_string_of(written ? written : "");
    bool kept = written && lt_arena_keep(arena, text);
    free(written);
    return kept;
}

static bool read_properties(json_t *object, lt_arena *arena, lt_tool *tool) {
    lt_property *properties = lt_arena_new(arena, json_object_size(object), sizeof *properties);
    if (!properties)
        return false;
    tool->properties = properties;
    tool->property_count = 0;
    const char *key;
    json_t *schema;
    json_object_foreach(object, key, schema) {
        lt_property *property = &properties[tool->property_count++];
        *property = (lt_property){lt_string_of(key), is_word(lt_json_member(schema, "type"), "string")};
        if (!lt_arena_keep(arena, &property->name))
            return false;
    }
    return true;
}

int lt_tool_from_json(const json_t *function, lt_arena *arena, lt_tool *tool, lt_error *error) {
    const json_t *parameters = lt_json_member(function, "parameters");
    if (!read_name(function, &tool->name))
        return lt_fail(error, -EINVAL, "needs a function with a name of 1 to %d bytes", LT_MAX_TOOL_NAME_BYTES);
    if (parameters && !json_is_object(parameters))
        return lt_fail(error, -EINVAL, "needs a JSON schema as its parameters");
    const json_t *strict = lt_json_member(function, "strict");
    if (strict && !json_is_boolean(strict))
        return lt_fail(error, -EINVAL, "needs true or false as strict");
    tool->strict = json_is_true(strict);
    tool->description = text_of(lt_json_member(function, "description"));
    tool->parameters = lt_string_of("{}");
    bool kept = lt_arena_keep(arena, &tool->name) && lt_arena_keep(arena, &tool->description) &&
                write_json(function, arena, &tool->function) &&
                read_properties(lt_json_member(parameters, "properties"), arena, tool) &&
                (!parameters || write_json(parameters, arena, &tool->parameters));
    return kept ? 0 : lt_fail(error, -ENOMEM, "needs more memory than is left");
}

/* A copy of the `function` of a tool or a call. V4.1's `namespace`, a name or {"name", "description"} in either object,
 * goes into the function's name and description, as in its template. */
static json_t *qualified_function(const json_t *entry) {
    json_t *function = json_copy(lt_json_member(entry, "function"));
    const json_t *space = lt_json_member(entry, "namespace");
    space = space ? space : lt_json_member(lt_json_member(entry, "function"), "namespace");
    lt_string prefix = text_of(json_is_object(space) ? lt_json_member(space, "name") : space);
    lt_string name = text_of(lt_json_member(function, "name")), about = text_of(lt_json_member(space, "description"));
    int status = 0;
    json_object_del(function, "namespace");
    if (prefix.size > 0 && name.size > 0 && !strstr(name.data, "::"))
        status = json_object_set_new(function, "name", json_sprintf("%s::%s", prefix.data, name.data));
    if (about.size > 0 && status == 0)
        status = json_object_set_new(
            function, "description",
            json_sprintf("%s\n%s", about.data, text_of(lt_json_member(function, "description")).data));
    if (status == 0)
        return function;
    json_decref(function);
    return NULL;
}

static int read_tools(const json_t *list, lt_arena *arena, lt_tools *tools, lt_error *error) {
    if (!list)
        return 0;
    if (!json_is_array(list))
        return wrong_type("tools", "a list", error);
    lt_tool *items = lt_arena_new(arena, json_array_size(list), sizeof *items);
    if (!items)
        return no_memory(error);
    *tools = (lt_tools){items, json_array_size(list)};
    for (size_t i = 0; i < tools->count; i++) {
        json_t *function = qualified_function(json_array_get(list, i));
        int status = lt_tool_from_json(function, arena, &items[i], error);
        json_decref(function);
        if (status < 0)
            return lt_fail(error, status, "tools[%zu] %s", i, error->message);
    }
    return 0;
}

/* Arguments come as an object or as its JSON text. */
static int read_calls(const json_t *list, lt_arena *arena, lt_message *message, lt_error *error) {
    if (!list)
        return 0;
    if (!json_is_array(list))
        return wrong_type("tool_calls", "a list", error);
    lt_tool_call *calls = lt_arena_new(arena, json_array_size(list), sizeof *calls);
    if (!calls)
        return no_memory(error);
    message->calls = calls;
    message->call_count = json_array_size(list);
    for (size_t i = 0; i < message->call_count; i++) {
        const json_t *entry = json_array_get(list, i), *function = lt_json_member(entry, "function");
        const json_t *arguments = lt_json_member(function, "arguments");
        json_t *qualified = qualified_function(entry);
        bool is_named = read_name(qualified, &calls[i].name), kept = lt_arena_keep(arena, &calls[i].name);
        json_decref(qualified);
        if (!kept)
            return no_memory(error);
        if (!is_named)
            return lt_fail(error, -EINVAL, "tool_calls[%zu] needs a function with a name", i);
        calls[i].id = text_of(lt_json_member(entry, "id"));
        calls[i].arguments = text_of(arguments);
        if (arguments && !json_is_string(arguments) && !write_json(arguments, arena, &calls[i].arguments))
            return no_memory(error);
    }
    return 0;
}

/* Adds a part of a message's content to its text or to its reasoning. A blank line separates parts, as in DeepSeek's
 * encoders. Returns false for a part that is not text. */
static bool add_part(const json_t *part, lt_buffer *content, lt_buffer *reasoning) {
    static const struct {
        const char *type, *key;
        bool is_reasoning;
    } kinds[] = {{"text", "text", false},       {"input_text", "text", false},  {"output_text", "text", false},
                 {"refusal", "refusal", false}, {"thinking", "thinking", true}, {"reasoning", "text", true}};
    const json_t *text = part;
    lt_buffer *joined = content;
    for (size_t i = 0; i < LT_COUNT(kinds); i++) {
        if (is_word(lt_json_member(part, "type"), kinds[i].type)) {
            text = lt_json_member(part, kinds[i].key);
            joined = kinds[i].is_reasoning ? reasoning : content;
        }
    }
    if (joined->size > 0 && json_string_length(text) > 0)
        lt_buffer_put(joined, "\n\n");
    lt_buffer_append(joined, text_of(text));
    return json_is_string(text);
}

static int refuse_part(const json_t *part, size_t index, lt_error *error) {
    static const char *const media[] = {"image", "audio", "video", "file", "document"};
    for (size_t i = 0; i < LT_COUNT(media); i++)
        if (strstr(text_of(lt_json_member(part, "type")).data, media[i]))
            return lt_fail(error, -ENOTSUP, "content[%zu]: %s input is not supported, only text", index, media[i]);
    return lt_fail(error, -EINVAL, "content[%zu] must be {\"type\": \"text\", \"text\": ...}", index);
}

static int read_parts(const json_t *parts, lt_arena *arena, lt_message *message, lt_error *error) {
    lt_buffer content = {0}, reasoning = {0};
    int status = 0;
    for (size_t i = 0; i < json_array_size(parts) && status == 0; i++)
        if (!add_part(json_array_get(parts, i), &content, message->role == LT_ROLE_ASSISTANT ? &reasoning : &content))
            status = refuse_part(json_array_get(parts, i), i, error);
    message->content = lt_buffer_view(&content);
    bool kept = !content.failed && !reasoning.failed && lt_arena_keep(arena, &message->content);
    if (kept && message->reasoning.size == 0) {
        message->reasoning = lt_buffer_view(&reasoning);
        kept = lt_arena_keep(arena, &message->reasoning);
    }
    lt_buffer_release(&content);
    lt_buffer_release(&reasoning);
    return status < 0 || kept ? status : no_memory(error);
}

/* A string, or a list of text parts. An assistant may have a refusal instead, and it and a tool may have nothing. */
static int read_content(const json_t *object, lt_arena *arena, lt_message *message, lt_error *error) {
    const json_t *content = lt_json_member(object, "content");
    message->content = text_of(content ? content : lt_json_member(object, "refusal"));
    if (json_is_string(content) || (!content && (message->role == LT_ROLE_ASSISTANT || message->role == LT_ROLE_TOOL)))
        return 0;
    return json_is_array(content) ? read_parts(content, arena, message, error)
                                  : wrong_type("content", "a string or a list of text parts", error);
}

static int read_message(json_t *object, lt_unknown_keys unknown, lt_arena *arena, lt_message *message,
                        lt_error *error) {
    if (!json_is_object(object))
        return wrong_type("a message", "an object", error);
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        if (unknown == LT_REFUSE_UNKNOWN_KEYS && !json_is_null(value) &&
            !is_among(key, message_keys, LT_COUNT(message_keys)))
            return lt_fail(error, -EINVAL, "unknown key \"%.100s\"", key);
    }
    const json_t *task = lt_json_member(object, "task");
    const char *reasoning_key = json_string_length(lt_json_member(object, "reasoning_content")) > 0
                                    ? "reasoning_content"
                                : json_string_length(lt_json_member(object, "reasoning")) > 0 ? "reasoning"
                                : json_string_length(lt_json_member(object, "thinking")) > 0  ? "thinking"
                                                                                              : "reasoning_content";
    if (json_array_size(lt_json_member(object, "images")) > 0)
        return lt_fail(error, -ENOTSUP, "image input is not supported, only text");
    if (lt_json_member(object, "function_call"))
        return lt_fail(error, -EINVAL, "function_call is not supported: send tool_calls");
    int status = lt_role_parse(text_of(lt_json_member(object, "role")), &message->role, error);
    if (status == 0)
        status = read_text(object, reasoning_key, &message->reasoning, error);
    if (status == 0)
        status = read_content(object, arena, message, error);
    if (status == 0)
        status = read_text(object, "tool_call_id", &message->tool_call_id, error);
    if (status == 0 && task)
        status = lt_task_parse(text_of(task), &message->task, error);
    if (status == 0)
        status = read_tools(lt_json_member(object, "tools"), arena, &message->tools, error);
    return status < 0 ? status : read_calls(lt_json_member(object, "tool_calls"), arena, message, error);
}

static int read_messages(const json_t *list, lt_unknown_keys unknown, lt_arena *arena, lt_chat *chat, lt_error *error) {
    if (json_array_size(list) == 0)
        return wrong_type("messages", "a list of at least one message", error);
    lt_message *messages = lt_arena_new(arena, json_array_size(list), sizeof *messages);
    if (!messages)
        return no_memory(error);
    chat->messages = messages;
    chat->message_count = json_array_size(list);
    for (size_t i = 0; i < chat->message_count; i++) {
        int status = read_message(json_array_get(list, i), unknown, arena, &messages[i], error);
        if (status < 0)
            return lt_fail(error, status, "messages[%zu]: %s", i, error->message);
    }
    return 0;
}

/* `subset` is {"mode": "auto" or "required", "tools": [{"type": "function", "function": {"name": ...}}, ...]}. */
static int read_allowed_tools(const json_t *subset, lt_arena *arena, lt_chat *chat, lt_error *error) {
    const json_t *mode = lt_json_member(subset, "mode"), *list = lt_json_member(subset, "tools");
    if (mode && !is_word(mode, "auto") && !is_word(mode, "required"))
        return wrong_type("tool_choice: the mode of allowed_tools", "\"auto\" or \"required\"", error);
    if (json_array_size(list) == 0)
        return wrong_type("tool_choice: the tools of allowed_tools", "a list of at least one function", error);
    lt_string *names = lt_arena_new(arena, json_array_size(list), sizeof *names);
    if (!names)
        return no_memory(error);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!read_name(lt_json_member(json_array_get(list, i), "function"), &names[i]))
            return lt_fail(error, -EINVAL, "tool_choice: allowed_tools[%zu] needs a function with a name", i);
    chat->tool_choice = is_word(mode, "required") ? LT_TOOLS_REQUIRED : LT_TOOLS_AUTO;
    chat->allowed_tools = names;
    chat->allowed_tool_count = json_array_size(list);
    return 0;
}

static int read_tool_choice(const json_t *request, lt_arena *arena, lt_chat *chat, lt_error *error) {
    const json_t *choice = lt_json_member(request, "tool_choice");
    const json_t *parallel = lt_json_member(request, "parallel_tool_calls");
    if (parallel && !json_is_boolean(parallel))
        return wrong_type("parallel_tool_calls", "true or false", error);
    chat->one_call = json_is_false(parallel);
    if (is_word(lt_json_member(choice, "type"), "allowed_tools"))
        return read_allowed_tools(lt_json_member(choice, "allowed_tools"), arena, chat, error);
    if (is_word(choice, "none"))
        chat->tool_choice = LT_TOOLS_NONE;
    else if (is_word(choice, "required") || read_name(lt_json_member(choice, "function"), &chat->tool_name))
        chat->tool_choice = LT_TOOLS_REQUIRED;
    else if (choice && !is_word(choice, "auto"))
        return wrong_type("tool_choice", "\"auto\", \"none\", \"required\", allowed_tools or a function with a name",
                          error);
    return 0;
}

/* Clients of vLLM and SGLang give thinking and the effort among the template's arguments. */
int lt_thinking_from_json(const json_t *request, lt_chat *chat, lt_error *error) {
    const json_t *arguments = lt_json_member(request, "chat_template_kwargs");
    const json_t *thinking = lt_json_member(request, "thinking"), *effort = lt_json_member(request, "reasoning_effort");
    thinking = thinking ? thinking : lt_json_member(arguments, "thinking");
    thinking = thinking ? thinking : lt_json_member(arguments, "enable_thinking");
    const json_t *mode = lt_json_member(arguments, "thinking_mode"); /* the name in DeepSeek's encoders */
    if (mode && !is_word(mode, "thinking") && !is_word(mode, "chat"))
        return wrong_type("chat_template_kwargs: thinking_mode", "\"thinking\" or \"chat\"", error);
    thinking = thinking || !mode ? thinking : json_boolean(is_word(mode, "thinking"));
    if (json_is_false(lt_json_member(arguments, "drop_thinking")))
        return lt_fail(error, -ENOTSUP, "chat_template_kwargs: drop_thinking false is not supported");
    effort = effort ? effort : lt_json_member(arguments, "reasoning_effort");
    if (thinking && !json_is_boolean(thinking))
        return wrong_type("thinking", "true or false", error);
    if (thinking)
        chat->thinking = json_is_true(thinking) ? LT_THINKING_ON : LT_THINKING_OFF;
    char digits[24];
    snprintf(digits, sizeof digits, "%lld", json_integer_value(effort));
    return effort ? lt_chat_set_effort(chat, json_is_integer(effort) ? lt_string_of(digits) : text_of(effort), error)
                  : 0;
}

/* vLLM takes a template's switches both as keys of the request and among chat_template_kwargs. */
static int read_switch(const json_t *request, const char *key, const json_t **value, lt_error *error) {
    *value = lt_json_member(request, key);
    *value = *value ? *value : lt_json_member(lt_json_member(request, "chat_template_kwargs"), key);
    return *value && !json_is_boolean(*value) ? wrong_type(key, "true or false", error) : 0;
}

/* Whether a last message from the assistant is continued, as it is by default. */
static int read_ending(const json_t *request, lt_chat *chat, lt_error *error) {
    const json_t *opens, *continues;
    if (read_switch(request, "add_generation_prompt", &opens, error) < 0 ||
        read_switch(request, "continue_final_message", &continues, error) < 0)
        return -EINVAL;
    bool ends_with_assistant = chat->messages[chat->message_count - 1].role == LT_ROLE_ASSISTANT;
    if (opens && continues && json_is_true(opens) == json_is_true(continues))
        return wrong_type("add_generation_prompt", "the opposite of continue_final_message", error);
    if (!ends_with_assistant && json_is_false(opens))
        return wrong_type("add_generation_prompt", "true, unless the last message is the assistant's", error);
    if (!ends_with_assistant && json_is_true(continues))
        return wrong_type("continue_final_message", "false, unless the last message is the assistant's", error);
    chat->new_turn = ends_with_assistant && (json_is_true(opens) || json_is_false(continues));
    return 0;
}

int lt_chat_from_json(const json_t *request, lt_unknown_keys unknown, lt_arena *arena, lt_chat *chat, lt_error *error) {
    *chat = (lt_chat){0};
    const json_t *messages = lt_json_member(request, "messages"), *tools = lt_json_member(request, "tools");
    int status = lt_thinking_from_json(request, chat, error);
    if (status < 0 || (status = read_tool_choice(request, arena, chat, error)) < 0)
        return status;
    const char *asked = chat->thinking == LT_THINKING_ON                                ? "thinking"
                        : json_array_size(tools) > 0                                    ? "tools"
                        : chat->tool_choice == LT_TOOLS_REQUIRED || chat->allowed_tools ? "tool_choice"
                        : chat->effort.name                                             ? "reasoning_effort"
                                                                                        : NULL;
    if (!messages && asked)
        return lt_fail(error, -EINVAL, "%s needs messages", asked);
    status = read_tools(tools, arena, &chat->tools, error);
    if (status < 0 || !messages || (status = read_messages(messages, unknown, arena, chat, error)) < 0)
        return status;
    return read_ending(request, chat, error);
}
