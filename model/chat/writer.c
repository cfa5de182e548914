#include "model/chat/writer.h"

#include "base/json_text.h"

#include <errno.h>
#include <stdlib.h>

bool lt_write_sampled_thought(const lt_writer *w, const lt_message *message) {
    if (message->sampled.thought > 0)
        lt_encoder_tokens(w->encoder, message->sampled.ids, message->sampled.thought);
    return message->sampled.thought > 0;
}

bool lt_write_sampled_answer(const lt_writer *w, const lt_message *message) {
    const lt_sampled_reply *sampled = &message->sampled;
    if (sampled->ids)
        lt_encoder_tokens(w->encoder, sampled->ids + sampled->thought, sampled->count - sampled->thought);
    return sampled->ids != NULL;
}

lt_string lt_after_first_thought(lt_string content) {
    lt_string thought, answer;
    return lt_string_split(content, LT_THINK_CLOSE, &thought, &answer) ? answer : content;
}

lt_string lt_after_last_thought(lt_string content) {
    for (lt_string rest; (rest = lt_after_first_thought(content)).size != content.size;)
        content = rest;
    return content;
}

/* R1 and ChatML put the think tags on lines of their own; V3.1 and later formats do not. */
void lt_write_thought(const lt_writer *w, lt_string reasoning) {
    bool own_lines = !w->format->spec->has_think_switch;
    lt_write_markup(w, own_lines ? LT_THINK_OPEN "\n" : LT_THINK_OPEN);
    lt_write_text(w, own_lines ? lt_string_trim(reasoning, "\n") : reasoning);
    lt_write_markup(w, own_lines ? "\n" LT_THINK_CLOSE "\n\n" : LT_THINK_CLOSE);
}

lt_reply_start lt_open_reply(const lt_writer *w, const char *no_thought) {
    const lt_message *partial = &w->partial;
    if (w->thinking && !w->thought_closed) {
        lt_write_markup(w, w->format->spec->has_think_switch ? LT_THINK_OPEN : LT_THINK_OPEN "\n");
        lt_write_text(w, partial->reasoning);
        return LT_REPLY_THINKING;
    }
    /* With neither reasoning nor an answer, the message closed an empty thought. R1 has no other way to write that. */
    bool closes_empty = partial->content.size == 0 && !*no_thought;
    if (w->thinking && (partial->reasoning.size > 0 || closes_empty))
        lt_write_thought(w, partial->reasoning);
    else
        lt_write_markup(w, no_thought);
    lt_write_text(w, partial->content);
    return LT_REPLY_PLAIN;
}

static void note_no_memory(const lt_writer *w) {
    if (w->encoder->status == 0)
        w->encoder->status = -ENOMEM;
}

static void write_value(const lt_writer *w, const json_t *value) {
    if (json_is_string(value)) {
        lt_write_markup(w, "\" string=\"true\">");
        lt_write_text(w, lt_json_text(value));
        return;
    }
    char *text = lt_json_as_python(value);
    if (!text)
        note_no_memory(w);
    lt_write_markup(w, "\" string=\"false\">");
    lt_write_text(w, lt_string_of(text ? text : ""));
    free(text);
}

/* A past call's arguments as an object. Any others become one string, as in DeepSeek's V4.1 template. */
static json_t *read_arguments(lt_string text) {
    json_t *value = lt_json_parse(text);
    if (json_is_object(value))
        return value;
    bool is_empty = json_is_null(value) || lt_string_trim(text, LT_WHITE_SPACE).size == 0;
    json_decref(value);
    return is_empty ? json_object() : json_pack("{s s%}", "arguments", text.data, text.size);
}

static void write_dsml_parameters(const lt_writer *w, lt_string json) {
    const lt_call_syntax *syntax = w->format->spec->calls;
    json_t *arguments = read_arguments(json), *value;
    if (!arguments)
        note_no_memory(w);
    const char *separator = "", *key;
    json_object_foreach(arguments, key, value) {
        lt_write_markup(w, separator);
        lt_write_markup(w, syntax->parameter_open);
        lt_write_text(w, lt_string_of(key));
        write_value(w, value);
        lt_write_markup(w, syntax->parameter_close);
        separator = "\n";
    }
    lt_write_markup(w, "\n");
    json_decref(arguments);
}

void lt_write_calls(const lt_writer *w, const lt_message *message) {
    const lt_call_syntax *syntax = w->format->spec->calls;
    for (size_t i = 0; i < message->call_count; i++) {
        const lt_tool_call *call = &message->calls[i];
        lt_write_markup(w, i == 0 ? syntax->open : syntax->separator);
        lt_write_markup(w, syntax->before_name);
        lt_write_text(w, call->name);
        lt_write_markup(w, syntax->after_name);
        if (syntax->style == LT_CALL_STYLE_DSML)
            write_dsml_parameters(w, lt_call_arguments(call));
        else
            lt_write_text(w, lt_call_arguments(call));
        lt_write_markup(w, syntax->after_arguments);
    }
    if (message->call_count > 0)
        lt_write_markup(w, syntax->close);
}
