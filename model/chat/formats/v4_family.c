#include "model/chat/formats/v4_family.h"

#include <stdio.h>

static const char after_tools[] =
    "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n";

static void declare_tools(const lt_writer *w, const lt_v4_dialect *dialect, lt_tools tools) {
    lt_dsml_declare_tools(w, tools, dialect->tool_instructions, after_tools);
}

/* A message's text, and the tools that it declares. */
static void write_with_tools(const lt_writer *w, const lt_v4_dialect *dialect, size_t index) {
    lt_write_text(w, w->messages[index].content);
    declare_tools(w, dialect, lt_chat_tools(w->chat, index));
}

/* Results and late system messages count as the user's: the assistant answers them. */
static bool is_from_user(const lt_writer *w, size_t index) {
    return lt_has_role(w, index, LT_ROLE_USER) || lt_has_role(w, index, LT_ROLE_TOOL) ||
           (index > 0 && lt_has_role(w, index, LT_ROLE_SYSTEM));
}

static void write_user_part(const lt_writer *w, const lt_v4_dialect *dialect, size_t index) {
    bool is_result = w->messages[index].role == LT_ROLE_TOOL;
    bool joins_previous = is_from_user(w, index - 1) && !w->messages[index - 1].task &&
                          !(dialect->system_marker && lt_has_role(w, index - 1, LT_ROLE_SYSTEM));
    if (dialect->system_marker && lt_has_role(w, index, LT_ROLE_SYSTEM))
        lt_write_markup(w, dialect->system_marker);
    else
        lt_write_markup(w, joins_previous ? "\n\n" : LT_DEEPSEEK_USER);
    lt_write_markup(w, is_result ? "<tool_result>" : "");
    write_with_tools(w, dialect, index);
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
static size_t first_with_reasoning(const lt_writer *w, const lt_v4_dialect *dialect) {
    size_t first = 0;
    if (w->thinking && !lt_chat_has_tools(w->chat))
        for (size_t i = 0; i < w->finished; i++)
            first =
                is_from_user(w, i) && !(dialect->results_keep_reasoning && lt_has_role(w, i, LT_ROLE_TOOL)) ? i : first;
    return first;
}

/* What has been written of the assistant's next turn. A reminder stands after its opening, and a task replaces it. */
typedef enum opening { NOT_OPENED, OPENED_PLAIN, OPENED_THINKING } opening;

static opening write_message(const lt_writer *w, const lt_v4_dialect *dialect, size_t index, bool thinks,
                             opening opened) {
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
        write_user_part(w, dialect, index);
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

lt_reply_start lt_render_v4_family(const lt_writer *w, const lt_v4_dialect *dialect) {
    size_t first_reasoning = first_with_reasoning(w, dialect), first = lt_has_role(w, 0, LT_ROLE_SYSTEM);
    if (first)
        write_with_tools(w, dialect, 0);
    declare_tools(w, dialect, w->tools);

    opening opened = NOT_OPENED;
    for (size_t i = first; i < w->finished; i++)
        opened = write_message(w, dialect, i, w->thinking && i >= first_reasoning, opened);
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
