/* The formats of V3, R1 and V3.1. Their templates take no tools, so those follow the system text in the words of V3.1's
 * model card, with each format's own markup as the example. */
#include "model/chat/writer.h"

static void declare_tools(const lt_writer *w) {
    bool v31 = w->format->kind == LT_FORMAT_V31;
    if (w->tools.count == 0)
        return;
    lt_write_markup(w, "\n\n## Tools\nYou have access to the following tools:\n");
    for (const lt_tool *tool = w->tools.items; tool < w->tools.items + w->tools.count; tool++) {
        lt_write_markup(w, "\n### ");
        lt_write_text(w, tool->name);
        lt_write_markup(w, "\nDescription: ");
        lt_write_text(w, tool->description);
        lt_write_markup(w, "\n\nParameters: ");
        lt_write_text(w, tool->parameters);
        lt_write_markup(w, "\n");
    }
    lt_write_markup(w, "\nIMPORTANT: ALWAYS adhere to this exact format for tool use:\n" LT_CALLS_BEGIN LT_CALL_BEGIN);
    lt_write_markup(w, v31 ? "tool_call_name" LT_CALL_SEPARATOR "tool_call_arguments"
                           : "function" LT_CALL_SEPARATOR "tool_call_name\n```json\ntool_call_arguments\n```");
    lt_write_markup(w, LT_CALL_END
                    "{additional_tool_calls}" LT_CALLS_END "\n\nWhere:\n"
                    "- `tool_call_name` must be an exact match to one of the available tools\n"
                    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n");
    lt_write_markup(w, v31 ? "- For multiple tool calls, chain them directly without separators or spaces"
                           : "- For multiple tool calls, start each on a new line");
}

static void gather_system_messages(const lt_writer *w) {
    const char *separator = "";
    for (const lt_message *message = w->messages; message < w->messages + w->finished; message++) {
        if (!lt_is_system(message))
            continue;
        lt_write_markup(w, separator);
        lt_write_text(w, message->content);
        separator = "\n\n";
    }
}

static void write_answer(const lt_writer *w, const lt_message *message) {
    lt_format_kind kind = w->format->kind;
    bool v31 = kind == LT_FORMAT_V31;
    lt_write_text(w, v31                    ? lt_after_first_thought(message->content)
                     : kind == LT_FORMAT_R1 ? lt_after_last_thought(message->content)
                                            : message->content);
    for (size_t i = 0; i < message->call_count; i++) {
        lt_write_markup(w, i == 0 ? LT_CALLS_BEGIN : v31 ? "" : "\n");
        lt_write_markup(w, v31 ? LT_CALL_BEGIN : LT_CALL_BEGIN "function" LT_CALL_SEPARATOR);
        lt_write_text(w, message->calls[i].name);
        lt_write_markup(w, v31 ? LT_CALL_SEPARATOR : "\n```json\n");
        lt_write_text(w, lt_call_arguments(&message->calls[i]));
        lt_write_markup(w, v31 ? LT_CALL_END : "\n```" LT_CALL_END);
    }
    lt_write_markup(w, message->call_count > 0 ? LT_CALLS_END : "");
}

static void write_result(const lt_writer *w, const lt_message *message) {
    lt_format_kind kind = w->format->kind;
    bool first = message[-1].role != LT_ROLE_TOOL;
    bool last = message + 1 == w->messages + w->finished || message[1].role != LT_ROLE_TOOL;
    if (kind != LT_FORMAT_V31)
        lt_write_markup(w, first ? "<｜tool▁outputs▁begin｜>" : kind == LT_FORMAT_V3 ? "\n" : "");
    lt_write_markup(w, "<｜tool▁output▁begin｜>");
    lt_write_text(w, message->content);
    lt_write_markup(w, "<｜tool▁output▁end｜>");
    if (kind != LT_FORMAT_V31 && last)
        lt_write_markup(w, "<｜tool▁outputs▁end｜>");
}

/* A reply to results has no marker of its own. V3.1 writes one only after a user's message. */
static bool opens_turn(const lt_writer *w, lt_chat_role before) {
    return w->format->kind == LT_FORMAT_V31 ? before == LT_ROLE_USER : before != LT_ROLE_TOOL;
}

lt_reply_start lt_render_v3(const lt_writer *w) {
    const char *no_thought = w->format->kind == LT_FORMAT_V31 ? LT_THINK_CLOSE : "";
    lt_chat_role before = LT_ROLE_SYSTEM;
    gather_system_messages(w);
    declare_tools(w);
    for (const lt_message *message = w->messages; message < w->messages + w->finished; message++) {
        if (lt_is_system(message))
            continue;
        if (message->role == LT_ROLE_USER) {
            lt_write_markup(w, LT_DEEPSEEK_USER);
            lt_write_text(w, message->content);
        } else if (message->role == LT_ROLE_TOOL) {
            write_result(w, message);
        } else {
            if (opens_turn(w, before)) {
                lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
                lt_write_markup(w, no_thought);
            }
            if (!lt_write_sampled_answer(w, message))
                write_answer(w, message);
            lt_encoder_token(w->encoder, w->format->end_of_turn);
        }
        before = message->role;
    }
    if (opens_turn(w, before)) {
        lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
        return lt_open_reply(w, no_thought);
    }
    lt_write_text(w, w->partial.content);
    bool may_think = before == LT_ROLE_TOOL && w->thinking && w->partial.content.size == 0;
    return may_think ? LT_REPLY_MAY_THINK : LT_REPLY_PLAIN;
}
