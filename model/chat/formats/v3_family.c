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

static void write_answer(const lt_writer *w, const lt_v3_dialect *dialect, const lt_message *message) {
    lt_write_text(w, dialect->answer_of ? dialect->answer_of(message->content) : message->content);
    lt_write_calls(w, message);
}

static void write_result(const lt_writer *w, const lt_v3_dialect *dialect, size_t index) {
    const lt_message *message = &w->messages[index];
    bool first = !lt_has_role(w, index - 1, LT_ROLE_TOOL), last = !lt_has_role(w, index + 1, LT_ROLE_TOOL);
    lt_write_markup(w, first ? dialect->results_open : dialect->result_separator);
    lt_write_markup(w, LT_V3_RESULT_OPEN);
    lt_write_text(w, message->content);
    lt_write_markup(w, "<｜tool▁output▁end｜>");
    if (last)
        lt_write_markup(w, dialect->results_close);
}

/* A reply to results has no marker of its own, and no opening think tag. */
static lt_reply_start reply_to_results(const lt_writer *w) {
    if (w->thinking && w->partial.reasoning.size > 0)
        return lt_open_reply(w, "");
    lt_write_text(w, w->partial.content);
    return w->thinking && !w->thought_closed ? LT_REPLY_MAY_THINK : LT_REPLY_PLAIN;
}

lt_reply_start lt_render_v3_family(const lt_writer *w, const lt_v3_dialect *dialect) {
    const char *no_thought = w->format->spec->has_think_switch ? LT_THINK_CLOSE : "";
    size_t first = lt_has_role(w, 0, LT_ROLE_SYSTEM);
    if (first)
        lt_write_text(w, w->messages[0].content);
    declare_tools(w, dialect);
    for (size_t i = first; i < w->finished; i++) {
        const lt_message *message = &w->messages[i];
        if (message->role == LT_ROLE_USER) {
            lt_write_markup(w, LT_DEEPSEEK_USER);
            lt_write_text(w, message->content);
        } else if (message->role == LT_ROLE_TOOL) {
            write_result(w, dialect, i);
        } else {
            if (!lt_has_role(w, i - 1, LT_ROLE_TOOL)) {
                lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
                lt_write_markup(w, no_thought);
            }
            if (!lt_write_sampled_answer(w, message))
                write_answer(w, dialect, message);
            lt_encoder_token(w->encoder, w->format->end_of_turn);
        }
    }
    if (lt_has_role(w, w->finished - 1, LT_ROLE_TOOL))
        return reply_to_results(w);
    lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
    return lt_open_reply(w, no_thought);
}
