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
    lt_effort_name effort = w->thinking ? w->chat->effort.name : LT_EFFORT_NONE;
    if (w->format->spec == &lt_format_v4)
        return effort > LT_EFFORT_HIGH ? great_effort : "";
    return effort > LT_EFFORT_HIGH ? greater_effort : effort == LT_EFFORT_HIGH ? great_effort : "";
}

/* Results, and a system note after them, stand in a user's turn. */
static bool is_from_user(const lt_writer *w, size_t index) {
    return lt_has_role(w, index, LT_ROLE_USER) || lt_has_role(w, index, LT_ROLE_TOOL) ||
           (index > 0 && lt_has_role(w, index, LT_ROLE_SYSTEM));
}

static void write_user_part(const lt_writer *w, size_t index) {
    bool is_result = w->messages[index].role == LT_ROLE_TOOL;
    lt_write_markup(w, is_from_user(w, index - 1) && !w->messages[index - 1].task ? "\n\n" : LT_DEEPSEEK_USER);
    lt_write_markup(w, is_result ? "<tool_result>" : "");
    write_with_tools(w, index);
    lt_write_markup(w, is_result ? "</tool_result>" : "");
}

static void open_turn(const lt_writer *w, bool thinks) {
    lt_write_markup(w, thinks ? LT_DEEPSEEK_ASSISTANT LT_THINK_OPEN : LT_DEEPSEEK_ASSISTANT LT_THINK_CLOSE);
}

static void write_task(const lt_writer *w, lt_chat_task task) {
    if (task == LT_TASK_ACTION)
        open_turn(w, w->thinking);
    char token[32];
    snprintf(token, sizeof token, "<｜%s｜>", lt_chat_task_name(task));
    lt_write_markup(w, token);
}

/* The index from which replies keep their reasoning: that of the user's last message, or 0 if there are tools. */
static size_t first_with_reasoning(const lt_writer *w) {
    size_t first = 0;
    if (w->thinking && !lt_chat_has_tools(w->chat))
        for (size_t i = 0; i < w->finished; i++)
            first = is_from_user(w, i) ? i : first;
    return first;
}

/* What has been written of the assistant's next turn. A reminder stands after its opening, and a task replaces it. */
typedef enum opening { NOT_OPENED, OPENED_PLAIN, OPENED_THINKING } opening;

static opening write_message(const lt_writer *w, size_t index, bool thinks, opening opened) {
    const lt_message *message = &w->messages[index];
    if (message->role == LT_ROLE_ASSISTANT) {
        if (opened == NOT_OPENED)
            open_turn(w, thinks);
        lt_dsml_write_assistant(w, message, thinks && opened != OPENED_PLAIN);
        opened = NOT_OPENED;
    } else if (message->role == LT_ROLE_REMINDER) {
        lt_write_markup(w, "<｜latest_reminder｜>");
        lt_write_text(w, message->content);
    } else {
        write_user_part(w, index);
        opened = NOT_OPENED;
    }
    if (message->task && !is_from_user(w, index + 1)) {
        write_task(w, message->task);
        return OPENED_PLAIN;
    }
    if (is_from_user(w, index) && lt_has_role(w, index + 1, LT_ROLE_REMINDER)) {
        open_turn(w, thinks);
        return thinks ? OPENED_THINKING : OPENED_PLAIN;
    }
    return opened;
}

static lt_reply_start render(const lt_writer *w) {
    lt_write_markup(w, effort_paragraph(w));
    size_t first_reasoning = first_with_reasoning(w), first = lt_has_role(w, 0, LT_ROLE_SYSTEM);
    if (first)
        write_with_tools(w, 0);
    declare_tools(w, w->tools);

    opening opened = NOT_OPENED;
    for (size_t i = first; i < w->finished; i++)
        opened = write_message(w, i, w->thinking && i >= first_reasoning, opened);
    if (opened == NOT_OPENED) {
        lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
        return lt_open_reply(w, LT_THINK_CLOSE);
    }
    if (opened == OPENED_THINKING) {
        lt_write_text(w, w->partial.reasoning);
        if (!w->thought_closed)
            return LT_REPLY_THINKING;
        lt_write_markup(w, LT_THINK_CLOSE);
    }
    lt_write_text(w, w->partial.content);
    return LT_REPLY_PLAIN;
}

static bool detect(const lt_format_clues *clues) {
    return strcmp(clues->model_type, "deepseek_v4") == 0 || strcmp(clues->model_type, "deepseek_ref") == 0;
}

static bool detect_0731(const lt_format_clues *clues) {
    return detect(clues) && clues->has_dspark;
}

static const lt_call_syntax calls = LT_DSML_SYNTAX("tool_calls", "invoke", "parameter");

#define V4_RECORD                                                                                                      \
    LT_DEEPSEEK_MARKERS, .render = render, .late_system = LT_SYSTEM_JOINS_USER, .has_message_tools = true,             \
                         .has_tasks = true, .calls = &calls, .thinks = LT_THINKS_ON_REQUEST, .has_think_switch = true

const lt_chat_format lt_format_v4 = {.name = "v4", .detect = detect, V4_RECORD};
const lt_chat_format lt_format_v4_0731 = {.name = "v4-0731", .detect = detect_0731, V4_RECORD};
