#include "client/http/api/responses/tools.h"

#include "base/json_text.h"

#include <errno.h>

/* ---- Declarations ---- */

static lt_string qualify(lt_chat_builder *builder, lt_string space, lt_string name) {
    if (space.size == 0)
        return name;
    char *joined = lt_arena_new(&builder->arena, space.size + name.size + 2, 1);
    builder->failed |= !joined;
    if (!joined)
        return name;
    memcpy(joined, space.data, space.size);
    joined[space.size] = '.';
    memcpy(joined + space.size + 1, name.data, name.size);
    return (lt_string){joined, space.size + 1 + name.size};
}

lt_string lt_responses_declared_name(lt_chat_builder *builder, const json_t *call) {
    return qualify(builder, lt_api_text(call, "namespace"), lt_api_text(call, "name"));
}

/* A tool with a grammar is strict, and its schema has the grammar as `pattern` or `x-lark`. */
static int add_custom_tool(lt_chat_builder *builder, lt_string name, const json_t *tool, lt_error *error) {
    const json_t *format = lt_json_member(tool, "format"), *syntax = lt_json_member(format, "syntax");
    const char *definition = lt_api_text(format, "definition").data;
    bool is_regex = lt_json_is_word(syntax, "regex"), is_lark = lt_json_is_word(syntax, "lark");
    if (format && !lt_api_has_type(format, "text") && !is_regex && !is_lark)
        return lt_fail(error, -EINVAL, "needs text, or a grammar in regex or lark, as its format");
    if ((is_regex || is_lark) && !json_is_string(lt_json_member(format, "definition")))
        return lt_fail(error, -EINVAL, "needs a string as its format's definition");
    json_t *input = json_pack("{s:s}", "type", "string");
    if (is_regex)
        builder->failed |= json_object_set_new(input, "pattern", json_sprintf("^(?:%s)$", definition)) < 0;
    if (is_lark) {
        builder->failed |=
            json_object_set_new(input, "description", json_string("Text that follows this Lark grammar:")) < 0;
        builder->failed |= json_object_set(input, "x-lark", lt_json_member(format, "definition")) < 0;
    }
    json_t *parameters = json_pack("{s:s, s:{s:o}, s:[s], s:b}", "type", "object", "properties", "input", input,
                                   "required", "input", "additionalProperties", false);
    builder->failed |= !parameters;
    int status = lt_chat_builder_add_tool(builder, name, lt_api_text(tool, "description"), parameters,
                                          is_regex || is_lark, error);
    json_decref(parameters);
    return status;
}

static int add_tool(lt_chat_builder *builder, json_t *space, const json_t *tool, json_t *table, lt_error *error) {
    bool is_custom = lt_api_has_type(tool, "custom");
    if (!is_custom && !lt_api_has_type(tool, "function"))
        return lt_fail(error, -ENOTSUP, "has the type \"%.50s\", but only function and custom tools are supported",
                       lt_api_text(tool, "type").data);
    lt_string name = qualify(builder, lt_api_text(space, "name"), lt_api_text(tool, "name"));
    int status = is_custom ? add_custom_tool(builder, name, tool, error)
                           : lt_chat_builder_add_tool(builder, name, lt_api_text(tool, "description"),
                                                      lt_json_member(tool, "parameters"),
                                                      json_is_true(lt_json_member(tool, "strict")), error);
    if (status < 0)
        return status;
    json_t *entry = json_pack("{s:s, s:O*, s:b}", "name", lt_api_text(tool, "name").data, "namespace",
                              lt_json_member(space, "name"), "custom", is_custom);
    builder->failed |= json_object_set_new(table, name.data, entry) < 0;
    return 0;
}

/* Codex offers web search to every server unasked. The model is free not to search, so it is left out and logged. */
static int add_entry(lt_chat_builder *builder, json_t *tool, json_t *table, lt_error *error) {
    if (lt_api_has_type(tool, "web_search")) {
        lt_log_unknown_key("tools.web_search");
        return 0;
    }
    if (!lt_api_has_type(tool, "namespace"))
        return add_tool(builder, NULL, tool, table, error);
    const json_t *members = lt_json_member(tool, "tools");
    int status = json_is_array(members) ? 0 : lt_fail(error, -EINVAL, "needs a list of tools");
    for (size_t i = 0; i < json_array_size(members) && status == 0; i++)
        status = add_tool(builder, tool, json_array_get(members, i), table, error);
    return status;
}

int lt_responses_add_tools(lt_chat_builder *builder, const json_t *tools, json_t *table, lt_error *error) {
    if (tools && !json_is_array(tools))
        return lt_api_must_be("tools", "a list", error);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        int status = add_entry(builder, json_array_get(tools, i), table, error);
        if (status < 0)
            return lt_fail(error, status, "tools[%zu] %s", i, error->message);
    }
    return 0;
}

lt_responses_tool lt_responses_find_tool(const json_t *table, const char *declared_name) {
    const json_t *entry = json_object_get(table, declared_name);
    return (lt_responses_tool){.name = entry ? lt_api_text(entry, "name").data : declared_name,
                               .space = json_string_value(json_object_get(entry, "namespace")),
                               .is_custom = json_is_true(json_object_get(entry, "custom"))};
}

/* ---- The choice ---- */

static bool names_a_tool(const json_t *choice) {
    return (lt_api_has_type(choice, "function") || lt_api_has_type(choice, "custom")) &&
           lt_api_text(choice, "name").size > 0;
}

static int read_allowed_tools(lt_chat_builder *builder, const json_t *choice, lt_error *error) {
    const json_t *list = lt_json_member(choice, "tools");
    bool is_valid = json_array_size(list) > 0;
    for (size_t i = 0; i < json_array_size(list) && (is_valid = names_a_tool(json_array_get(list, i))); i++)
        lt_chat_builder_allow_tool(builder, lt_responses_declared_name(builder, json_array_get(list, i)));
    return is_valid ? 0 : lt_api_must_be("tool_choice.tools", "a list of function or custom tools, by name", error);
}

int lt_responses_read_tool_choice(lt_chat_builder *builder, const json_t *body, lt_error *error) {
    const json_t *choice = lt_json_member(body, "tool_choice"), *parallel = lt_json_member(body, "parallel_tool_calls");
    lt_chat *chat = &builder->chat;
    if (parallel && !json_is_boolean(parallel))
        return lt_api_must_be("parallel_tool_calls", "true or false", error);
    chat->one_call = json_is_false(parallel);
    bool is_subset = lt_api_has_type(choice, "allowed_tools");
    const json_t *mode = is_subset ? lt_json_member(choice, "mode") : choice;
    if (names_a_tool(choice))
        chat->tool_name = lt_responses_declared_name(builder, choice);
    if (chat->tool_name.size > 0 || lt_json_is_word(mode, "required"))
        chat->tool_choice = LT_TOOLS_REQUIRED;
    else if (lt_json_is_word(mode, "none"))
        chat->tool_choice = LT_TOOLS_NONE;
    else if (mode && !lt_json_is_word(mode, "auto"))
        return lt_api_must_be("tool_choice",
                              "\"auto\", \"none\", \"required\", allowed_tools, or a function or custom tool", error);
    return is_subset ? read_allowed_tools(builder, choice, error) : 0;
}

/* ---- A custom tool's text ---- */

lt_string lt_custom_arguments(lt_chat_builder *builder, lt_string input) {
    json_t *arguments = json_pack("{s:s%}", "input", input.data, input.size);
    lt_string text = lt_chat_builder_write_json(builder, arguments);
    json_decref(arguments);
    return text;
}

/* The place after {"input": " with any spaces between its tokens, or 0 if the arguments do not begin so. */
static size_t input_start(lt_string arguments) {
    static const char *const tokens[] = {"{", "\"input\"", ":", "\""};
    size_t at = 0;
    for (size_t i = 0; i < sizeof tokens / sizeof *tokens; i++) {
        while (at < arguments.size && strchr(" \t\r\n", arguments.data[at]))
            at++;
        size_t size = strlen(tokens[i]);
        if (size > arguments.size - at || memcmp(arguments.data + at, tokens[i], size) != 0)
            return 0;
        at += size;
    }
    return at;
}

void lt_custom_input(lt_string arguments, bool are_whole, size_t *read, lt_buffer *input) {
    if (*read == 0 && (*read = input_start(arguments)) == 0) {
        if (are_whole)
            lt_buffer_append(input, arguments);
        return;
    }
    size_t end = *read;
    while (end < arguments.size && arguments.data[end] != '"')
        end += arguments.data[end] == '\\' ? 2 : 1;
    if (end > arguments.size)
        return;
    lt_buffer quoted = {0};
    lt_buffer_put(&quoted, "\"");
    lt_buffer_append(&quoted, lt_string_slice(arguments, *read, end));
    lt_buffer_put(&quoted, "\"");
    /* A piece that ends within an escape or a surrogate pair does not parse, and waits for more. */
    json_t *piece = lt_json_parse(lt_buffer_view(&quoted));
    lt_buffer_add(input, json_string_value(piece), json_string_length(piece));
    *read = piece ? end : *read;
    input->failed |= quoted.failed;
    json_decref(piece);
    lt_buffer_release(&quoted);
}
