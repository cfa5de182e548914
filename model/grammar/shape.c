/* Calls are spelled as the prompt formats write them. Jansson passes a NULL on, so memory is checked once, at the end.
 */
#include "model/grammar/shape.h"

#include <errno.h>

#include "model/grammar/schema.h"

/* Enough to indent, and an end for a model that would write nothing else. */
enum { MAX_WHITESPACE = 32 };

/* These take over the values that they are given. */

static json_t *literal(const char *text) {
    return json_pack("{ss ss}", "type", "const_string", "value", text);
}

static json_t *value_of(json_t *schema, const char *style) {
    return json_pack("{ss so ss si}", "type", "json_schema", "json_schema", schema, "style", style,
                     "max_whitespace_cnt", MAX_WHITESPACE);
}

static json_t *joined(const char *type, json_t *first, json_t *second) {
    return json_pack("{ss s[oo]}", "type", type, "elements", first, second);
}

static int add_call(json_t *calls, const lt_tool *tool, const lt_call_syntax *words, lt_schema_usage *usage,
                    lt_error *error) {
    lt_string text = tool->parameters;
    if (text.size == 0 || lt_string_equal(text, lt_string_of("{}")))
        text = lt_string_of("{\"type\": \"object\", \"properties\": {}}");
    json_t *schema = NULL;
    int status = lt_schema_read(text, usage, &schema, error);
    const json_t *type = json_object_get(schema, "type");
    if (status == 0 && type && !lt_string_equal(lt_json_text(type), lt_string_of("object"))) {
        json_decref(schema);
        status = lt_fail(error, -EINVAL, "their type must be \"object\"");
    }
    if (status < 0)
        return lt_fail(error, status, "the parameters of tool %.*s: %s", (int)tool->name.size, tool->name.data,
                       error->message);
    if (json_object_set_new(schema, "type", json_string("object")) < 0) {
        json_decref(schema);
        schema = NULL;
    }
    json_t *call = json_pack("{ss ss+%+ so ss}", "type", "tag", "begin", words->before_name, tool->name.data,
                             tool->name.size, words->after_name, "content",
                             value_of(schema, words->style == LT_CALL_STYLE_DSML ? "deepseek_xml" : "json"), "end",
                             words->after_arguments);
    return json_array_append_new(calls, call) == 0 ? 0 : lt_fail(error, -ENOMEM, "out of memory");
}

static int write_calls(const lt_chat *chat, const lt_call_syntax *words, lt_schema_usage *usage, json_t **format,
                       lt_error *error) {
    bool is_named = chat->tool_name.size > 0;
    json_t *calls = json_array();
    int status = 0;
    for (size_t list = 0; list <= chat->message_count; list++) {
        lt_tools tools = lt_chat_tools(chat, list);
        for (size_t i = 0; i < tools.count && status == 0; i++)
            if (lt_chat_allows_tool(chat, tools.items[i].name))
                status = add_call(calls, &tools.items[i], words, usage, error);
    }
    *format = json_pack("{ss so ss sb sb}", "type", "tags_with_separator", "tags", calls, "separator", words->separator,
                        "at_least_one", true, "stop_after_first", is_named || chat->one_call);
    if (*words->open)
        *format = joined("sequence", literal(words->open), joined("sequence", *format, literal(words->close)));
    return status;
}

static json_t *after_newlines(json_t *format) {
    return joined("sequence", json_pack("{ss ss}", "type", "regex", "pattern", "\\n?\\n?"), format);
}

int lt_shape_write(const lt_reply_shape *shape, const lt_call_syntax *syntax, bool spells_think_close, char **tag,
                   lt_error *error) {
    const lt_chat *chat = shape->chat;
    lt_schema_usage usage = {0};
    json_t *format = NULL;
    bool has_value = chat->tool_choice != LT_TOOLS_REQUIRED, thinks = shape->start != LT_REPLY_PLAIN;
    int status = 0;
    if (has_value) {
        if ((status = lt_schema_read(*shape->schema, &usage, &format, error)) < 0)
            return lt_fail(error, status, "json_schema: %s", error->message);
        format = value_of(format, "json");
        format = thinks ? after_newlines(format) : format;
    }
    if (lt_chat_has_tools(chat)) {
        json_t *calls = NULL;
        status = write_calls(chat, syntax, &usage, &calls, error);
        format = has_value ? joined("or", format, after_newlines(calls)) : after_newlines(calls);
    }
    if (spells_think_close)
        format = joined("sequence",
                        json_pack("{ss ss s{ss} ss}", "type", "tag", "begin", "", "content", "type", "any_text", "end",
                                  LT_THINK_CLOSE),
                        format);
    json_t *whole = json_pack("{ss so}", "type", "structural_tag", "format", format);
    *tag = whole && status == 0 ? lt_json_as_python(whole) : NULL;
    json_decref(whole);
    return status || *tag ? status : lt_fail(error, -ENOMEM, "out of memory");
}
