/* The formats of V3, R1 and V3.1. Their templates take no tools, so those follow the system text in the words of V3.1's
 * model card, with each format's own markup as the example. */
#include "model/chat/formats/v3_family.h"

#include "base/integer.h"

const lt_call_syntax lt_v3_fenced_calls = {
    LT_V3_CALL_TAGS,
    .before_name = LT_CALL_BEGIN "function" LT_CALL_SEPARATOR,
    .after_name = "\n```json\n",
    .after_arguments = "\n```" LT_CALL_END,
    .separator = "\n",
};

static void declare_tools(const lt_writer *w, const lt_v3_dialect *dialect) {
    const lt_call_syntax *syntax = w->format->spec->calls;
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
    lt_write_markup(w, "\nIMPORTANT: ALWAYS adhere to this exact format for tool use:\n");
    const char *const example[] = {
        syntax->open,          syntax->before_name,     "tool_call_name",          syntax->after_name,
        "tool_call_arguments", syntax->after_arguments, "{additional_tool_calls}", syntax->close};
    for (size_t i = 0; i < LT_COUNT(example); i++)
        lt_write_markup(w, example[i]);
    lt_write_markup(w,
                    "\n\nWhere:\n"
                    "- `tool_call_name` must be an exact match to one of the available tools\n"
                    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n");
    lt_write_markup(w, dialect->parallel_calls_rule);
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

static void write_answer(const lt_writer *w, const lt_v3_dialect *dialect, const lt_message *message) {
    lt_write_text(w, dialect->answer_of ? dialect->answer_of(message->content) : message->content);
    lt_write_calls(w, message);
}

static void write_result(const lt_writer *w, const lt_v3_dialect *dialect, const lt_message *message) {
    bool first = message[-1].role != LT_ROLE_TOOL;
    bool last = message + 1 == w->messages + w->finished || message[1].role != LT_ROLE_TOOL;
    lt_write_markup(w, first ? dialect->results_open : dialect->result_separator);
    lt_write_markup(w, "<｜tool▁output▁begin｜>");
    lt_write_text(w, message->content);
    lt_write_markup(w, "<｜tool▁output▁end｜>");
    if (last)
        lt_write_markup(w, dialect->results_close);
}

/* A reply to results has no marker of its own. V3.1 writes one only after a user's message. */
static bool opens_turn(const lt_writer *w, lt_chat_role before) {
    return w->format->spec->has_think_switch ? before == LT_ROLE_USER : before != LT_ROLE_TOOL;
}

lt_reply_start lt_render_v3_family(const lt_writer *w, const lt_v3_dialect *dialect) {
    const char *no_thought = w->format->spec->has_think_switch ? LT_THINK_CLOSE : "";
    lt_chat_role before = LT_ROLE_SYSTEM;
    gather_system_messages(w);
    declare_tools(w, dialect);
    for (const lt_message *message = w->messages; message < w->messages + w->finished; message++) {
        if (lt_is_system(message))
            continue;
        if (message->role == LT_ROLE_USER) {
            lt_write_markup(w, LT_DEEPSEEK_USER);
            lt_write_text(w, message->content);
        } else if (message->role == LT_ROLE_TOOL) {
            write_result(w, dialect, message);
        } else {
            if (opens_turn(w, before)) {
                lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
                lt_write_markup(w, no_thought);
            }
            if (!lt_write_sampled_answer(w, message))
                write_answer(w, dialect, message);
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
