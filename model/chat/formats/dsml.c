/* The formats of V3.2 and V4, whose tools are written in DSML. Nothing is escaped in it. */
#include "base/json_text.h"
#include "model/chat/writer.h"

#include <errno.h>
#include <stdlib.h>

/* clang-format off */
static const char v32_instructions[] =
    "\n\n## Tools\n\n"
    "You have access to a set of tools you can use to answer the user's question.\n"
    "You can invoke functions by writing a \"" LT_DSML_OPEN "function_calls>\" block like the following as part of your "
    "reply to the user:\n"
    LT_DSML_OPEN "function_calls>\n"
    LT_DSML_OPEN "invoke name=\"$FUNCTION_NAME\">\n"
    LT_DSML_OPEN "parameter name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE" LT_DSML_CLOSE "parameter>\n"
    "...\n"
    LT_DSML_CLOSE "invoke>\n"
    LT_DSML_OPEN "invoke name=\"$FUNCTION_NAME2\">\n"
    "...\n"
    LT_DSML_CLOSE "invoke>\n"
    LT_DSML_CLOSE "function_calls>\n\n"
    "String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects "
    "should use JSON format. The \"string\" attribute should be set to \"true\" for string type parameters and "
    "\"false\" for other types (numbers, booleans, arrays, objects).\n\n"
    "If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking "
    "block. Here is an example:\n\n"
    LT_DSML_OPEN "function_calls>\n...\n" LT_DSML_CLOSE "function_calls>\n\n"
    "<function_results>\n...\n</function_results>\n\n"
    LT_THINK_OPEN "...thinking about results" LT_THINK_CLOSE "\n\n"
    "Here are the functions available in JSONSchema format:\n"
    "<functions>\n";

static const char v4_instructions[] =
    "\n\n## Tools\n\n"
    "You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \""
    LT_DSML_OPEN "tool_calls>\" block like the following:\n\n"
    LT_DSML_OPEN "tool_calls>\n"
    LT_DSML_OPEN "invoke name=\"$TOOL_NAME\">\n"
    LT_DSML_OPEN "parameter name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE"
    LT_DSML_CLOSE "parameter>\n"
    "...\n"
    LT_DSML_CLOSE "invoke>\n"
    LT_DSML_OPEN "invoke name=\"$TOOL_NAME2\">\n"
    "...\n"
    LT_DSML_CLOSE "invoke>\n"
    LT_DSML_CLOSE "tool_calls>\n\n"
    "String parameters should be specified as is and set `string=\"true\"`. For all other types (numbers, booleans, "
    "arrays, objects), pass the value in JSON format and set `string=\"false\"`.\n\n"
    "If thinking_mode is enabled (triggered by " LT_THINK_OPEN "), you MUST output your complete reasoning inside "
    LT_THINK_OPEN "..." LT_THINK_CLOSE " BEFORE any tool calls or final response.\n\n"
    "Otherwise, output directly after " LT_THINK_CLOSE " with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n";

static const char v4_after_tools[] =
    "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n";

static const char great_effort[] =
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, "
    "rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n";

static const char greater_effort[] =
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose "
    "the problem into its most fundamental components, trace every causal chain to its root, and resolve the "
    "underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are certain "
    "that no assumption remains unchecked and no error remains undiscovered.\n\n";
/* clang-format on */

/* ---- Both ---- */

static void declare_tools(const lt_writer *w, lt_tools tools) {
    bool v4 = lt_format_is_v4(w->format->kind);
    if (tools.count == 0)
        return;
    lt_write_markup(w, v4 ? v4_instructions : v32_instructions);
    for (size_t i = 0; i < tools.count; i++) {
        lt_write_text(w, tools.items[i].function);
        lt_write_markup(w, "\n");
    }
    lt_write_markup(w, v4 ? v4_after_tools : "</functions>\n");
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

static void write_call(const lt_writer *w, const lt_tool_call *call) {
    json_t *arguments = lt_json_parse(lt_call_arguments(call)), *value;
    if (!arguments)
        note_no_memory(w);
    lt_write_markup(w, LT_DSML_OPEN "invoke name=\"");
    lt_write_text(w, call->name);
    lt_write_markup(w, "\">\n");
    const char *separator = "", *key;
    json_object_foreach(arguments, key, value) {
        lt_write_markup(w, separator);
        lt_write_markup(w, LT_DSML_OPEN "parameter name=\"");
        lt_write_text(w, lt_string_of(key));
        write_value(w, value);
        lt_write_markup(w, LT_DSML_CLOSE "parameter>");
        separator = "\n";
    }
    lt_write_markup(w, "\n" LT_DSML_CLOSE "invoke>\n");
    json_decref(arguments);
}

/* With the end of the turn. A conversation would otherwise parse the arguments of all its calls in every turn. */
static void write_text_and_calls(const lt_writer *w, const lt_message *message) {
    bool v4 = lt_format_is_v4(w->format->kind);
    lt_memo_run part = lt_memo_key(message->content);
    for (size_t i = 0; i < message->call_count; i++)
        part = lt_memo_key_with(lt_memo_key_with(part, message->calls[i].name), lt_call_arguments(&message->calls[i]));
    if (lt_encoder_recall(w->encoder, &part))
        return;
    lt_write_text(w, message->content);
    lt_write_markup(w, v4 ? "\n\n" LT_DSML_OPEN "tool_calls>\n" : "\n\n" LT_DSML_OPEN "function_calls>\n");
    for (size_t i = 0; i < message->call_count; i++)
        write_call(w, &message->calls[i]);
    lt_write_markup(w, v4 ? LT_DSML_CLOSE "tool_calls>" : LT_DSML_CLOSE "function_calls>");
    lt_encoder_token(w->encoder, w->format->end_of_turn);
    lt_encoder_remember(w->encoder, part);
}

static void write_assistant(const lt_writer *w, const lt_message *message, bool keeps_reasoning) {
    if (keeps_reasoning && !lt_write_sampled_thought(w, message)) {
        lt_write_text(w, message->reasoning);
        lt_write_markup(w, LT_THINK_CLOSE);
    }
    if (!message->sampled.ids && message->call_count > 0) {
        write_text_and_calls(w, message);
        return;
    }
    if (!lt_write_sampled_answer(w, message))
        lt_write_text(w, message->content);
    lt_encoder_token(w->encoder, w->format->end_of_turn);
}

/* A message's text, and the tools that it declares. */
static void write_with_tools(const lt_writer *w, size_t index) {
    lt_write_text(w, w->messages[index].content);
    declare_tools(w, lt_chat_tools(w->chat, index));
}

/* For a prompt whose last message did not hand the turn over, though an earlier one may have opened a thought. */
static lt_reply_start continue_reply(const lt_writer *w, bool in_thought) {
    if (in_thought) {
        lt_write_text(w, w->partial.reasoning);
        if (w->partial.content.size == 0)
            return LT_REPLY_THINKING;
        lt_write_markup(w, LT_THINK_CLOSE);
    }
    lt_write_text(w, w->partial.content);
    return LT_REPLY_PLAIN;
}

/* ---- V3.2 ---- */

/* Returns whether the message hands the turn to the assistant, as a user's and the last of a run of results do. */
static bool write_v32_message(const lt_writer *w, size_t index, bool keeps_reasoning) {
    const lt_message *message = &w->messages[index];
    if (message->role == LT_ROLE_USER) {
        lt_write_markup(w, LT_DEEPSEEK_USER);
        lt_write_text(w, message->content);
        lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
        return true;
    }
    if (message->role == LT_ROLE_TOOL) {
        bool last = index + 1 == w->finished || message[1].role != LT_ROLE_TOOL;
        lt_write_markup(w, message[-1].role == LT_ROLE_TOOL ? "\n<result>" : "\n\n<function_results>\n<result>");
        lt_write_text(w, message->content);
        lt_write_markup(w, last ? "</result>\n</function_results>\n\n" : "</result>");
        return last;
    }
    if (message->role == LT_ROLE_ASSISTANT)
        write_assistant(w, message, keeps_reasoning);
    else
        write_with_tools(w, index);
    return false;
}

/* System messages stay where they are, and tools follow an opening one. Reasoning is kept only since the user last
 * spoke. */
lt_reply_start lt_render_v32(const lt_writer *w) {
    size_t last_user = 0;
    for (size_t i = 0; i < w->finished; i++)
        last_user = w->messages[i].role == LT_ROLE_USER ? i : last_user;
    size_t first = lt_is_system(w->messages);
    if (first)
        write_with_tools(w, 0);
    declare_tools(w, w->tools);

    bool in_thought = false;
    for (size_t i = first; i < w->finished; i++) {
        bool thinks = w->thinking && i >= last_user;
        bool hands_over = write_v32_message(w, i, thinks);
        if (hands_over && i + 1 == w->finished)
            return lt_open_reply(w, LT_THINK_CLOSE);
        if (hands_over)
            lt_write_markup(w, thinks ? LT_THINK_OPEN : LT_THINK_CLOSE);
        if (!lt_is_system(&w->messages[i]))
            in_thought = hands_over && thinks;
    }
    return continue_reply(w, in_thought);
}

/* ---- V4 ---- */

static const char *effort_paragraph(const lt_writer *w) {
    lt_effort effort = w->thinking ? w->chat->effort : LT_EFFORT_NONE;
    if (w->format->kind == LT_FORMAT_V4)
        return effort > LT_EFFORT_HIGH ? great_effort : "";
    return effort > LT_EFFORT_HIGH ? greater_effort : effort == LT_EFFORT_HIGH ? great_effort : "";
}

/* Results stand in a user's turn. */
static bool is_from_user(const lt_message *message) {
    return message->role == LT_ROLE_USER || message->role == LT_ROLE_TOOL;
}

/* Writes all the results of an assistant's message, in the order of its calls. An unknown id counts as the first. */
static void write_v4_results(const lt_writer *w, const lt_message *caller) {
    const lt_message *results = caller + 1;
    uint16_t places[LT_MAX_TOOL_CALLS] = {0};
    for (size_t i = 0; i < caller->call_count; i++)
        for (size_t call = 0; call < caller->call_count && results[i].tool_call_id.size > 0; call++)
            if (lt_string_equal(caller->calls[call].id, results[i].tool_call_id))
                places[i] = (uint16_t)call;
    const char *opening = LT_DEEPSEEK_USER "<tool_result>";
    for (size_t place = 0; place < caller->call_count; place++) {
        for (size_t i = 0; i < caller->call_count; i++) {
            if (places[i] != place)
                continue;
            lt_write_markup(w, opening);
            lt_write_text(w, results[i].content);
            lt_write_markup(w, "</tool_result>");
            opening = "\n\n<tool_result>";
        }
    }
}

static void write_v4_message(const lt_writer *w, size_t index, bool thinks) {
    const lt_message *message = &w->messages[index], *before = index > 0 ? message - 1 : NULL;
    switch (message->role) {
    case LT_ROLE_ASSISTANT:
        write_assistant(w, message, thinks && !(before && before->task));
        return;
    case LT_ROLE_TOOL:
        if (before && before->role == LT_ROLE_ASSISTANT)
            write_v4_results(w, before);
        return;
    case LT_ROLE_USER:
        lt_write_markup(w, before && is_from_user(before) && !before->task ? "\n\n" : LT_DEEPSEEK_USER);
        break;
    case LT_ROLE_DEVELOPER:
        lt_write_markup(w, LT_DEEPSEEK_USER);
        break;
    case LT_ROLE_REMINDER:
        lt_write_markup(w, "<｜latest_reminder｜>");
        break;
    case LT_ROLE_SYSTEM:
        break;
    }
    write_with_tools(w, index);
}

static void write_task(const lt_writer *w, lt_chat_task task) {
    if (task == LT_TASK_ACTION)
        lt_write_markup(w, w->thinking ? LT_DEEPSEEK_ASSISTANT LT_THINK_OPEN : LT_DEEPSEEK_ASSISTANT LT_THINK_CLOSE);
    char token[32];
    snprintf(token, sizeof token, "<｜%s｜>", lt_chat_task_name(task));
    lt_write_markup(w, token);
}

/* Where the thinking starts: messages before it lose their reasoning, and a developer's vanish. With tools none does.
 */
static size_t first_kept_whole(const lt_writer *w) {
    size_t first = 0;
    if (w->thinking && !lt_chat_has_tools(w->chat))
        for (size_t i = 0; i < w->finished; i++)
            first = is_from_user(&w->messages[i]) || w->messages[i].role == LT_ROLE_DEVELOPER ? i : first;
    return first;
}

static size_t skip_vanished(const lt_writer *w, size_t index, size_t first_whole) {
    while (index < first_whole && w->messages[index].role == LT_ROLE_DEVELOPER)
        index++;
    return index;
}

lt_reply_start lt_render_v4(const lt_writer *w) {
    lt_write_markup(w, effort_paragraph(w));
    size_t first_whole = first_kept_whole(w), first = w->messages[0].role == LT_ROLE_SYSTEM;
    if (first)
        write_with_tools(w, 0);
    declare_tools(w, w->tools);

    bool in_thought = false;
    for (size_t i = skip_vanished(w, first, first_whole), next; i < w->finished; i = next) {
        const lt_message *message = &w->messages[i];
        bool thinks = w->thinking && i >= first_whole;
        write_v4_message(w, i, thinks);
        in_thought &= message->role == LT_ROLE_REMINDER || message->role == LT_ROLE_SYSTEM;
        next = skip_vanished(w, i + 1, first_whole);
        lt_chat_role follower = next < w->finished ? w->messages[next].role : LT_ROLE_ASSISTANT;
        if (follower != LT_ROLE_ASSISTANT && follower != LT_ROLE_REMINDER)
            continue;
        if (message->task) {
            write_task(w, message->task);
        } else if (is_from_user(message) || message->role == LT_ROLE_DEVELOPER) {
            lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
            if (next == w->finished)
                return lt_open_reply(w, LT_THINK_CLOSE);
            lt_write_markup(w, thinks ? LT_THINK_OPEN : LT_THINK_CLOSE);
            in_thought = thinks;
        }
    }
    return continue_reply(w, in_thought);
}
