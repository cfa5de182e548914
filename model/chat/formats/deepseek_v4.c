/* DeepSeek-V4, as its encoding_dsv4.py writes it. The 0731 release differs only in its paragraphs for reasoning effort.
 */
#include "model/chat/formats/dsml.h"
#include "model/chat/formats/formats.h"

/* clang-format off */
static const char instructions[] =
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

static const char after_tools[] =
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

static void declare_tools(const lt_writer *w, lt_tools tools) {
    lt_dsml_declare_tools(w, tools, instructions, after_tools);
}

/* A message's text, and the tools that it declares. */
static void write_with_tools(const lt_writer *w, size_t index) {
    lt_write_text(w, w->messages[index].content);
    declare_tools(w, lt_chat_tools(w->chat, index));
}

static const char *effort_paragraph(const lt_writer *w) {
    lt_effort effort = w->thinking ? w->chat->effort : LT_EFFORT_NONE;
    if (w->format->spec == &lt_format_v4)
        return effort > LT_EFFORT_HIGH ? great_effort : "";
    return effort > LT_EFFORT_HIGH ? greater_effort : effort == LT_EFFORT_HIGH ? great_effort : "";
}

/* Results stand in a user's turn. */
static bool is_from_user(const lt_message *message) {
    return message->role == LT_ROLE_USER || message->role == LT_ROLE_TOOL;
}

/* Writes all the results of an assistant's message, in the order of its calls. An unknown id counts as the first. */
static void write_results(const lt_writer *w, const lt_message *caller) {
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

static void write_message(const lt_writer *w, size_t index, bool thinks) {
    const lt_message *message = &w->messages[index], *before = index > 0 ? message - 1 : NULL;
    switch (message->role) {
    case LT_ROLE_ASSISTANT:
        lt_dsml_write_assistant(w, message, thinks && !(before && before->task));
        return;
    case LT_ROLE_TOOL:
        if (before && before->role == LT_ROLE_ASSISTANT)
            write_results(w, before);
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

static lt_reply_start render(const lt_writer *w) {
    lt_write_markup(w, effort_paragraph(w));
    size_t first_whole = first_kept_whole(w), first = w->messages[0].role == LT_ROLE_SYSTEM;
    if (first)
        write_with_tools(w, 0);
    declare_tools(w, w->tools);

    bool in_thought = false;
    for (size_t i = skip_vanished(w, first, first_whole), next; i < w->finished; i = next) {
        const lt_message *message = &w->messages[i];
        bool thinks = w->thinking && i >= first_whole;
        write_message(w, i, thinks);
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
    return lt_dsml_continue_reply(w, in_thought);
}

/* SGLang's FP8 repacks have the second model_type. */
static bool detect(const lt_format_clues *clues) {
    return strcmp(clues->model_type, "deepseek_v4") == 0 || strcmp(clues->model_type, "deepseek_ref") == 0;
}

static bool detect_0731(const lt_format_clues *clues) {
    return detect(clues) && clues->has_dspark;
}

static const lt_call_syntax calls = LT_DSML_SYNTAX("tool_calls", "invoke", "parameter");

#define V4_RECORD                                                                                                      \
    LT_DEEPSEEK_MARKERS, .render = render, .has_message_tools = true, .has_tasks = true, .calls = &calls,              \
                         .thinks = LT_THINKS_ON_REQUEST, .has_think_switch = true

const lt_chat_format lt_format_v4 = {.name = "v4", .detect = detect, V4_RECORD};
const lt_chat_format lt_format_v4_0731 = {.name = "v4-0731", .detect = detect_0731, V4_RECORD};
