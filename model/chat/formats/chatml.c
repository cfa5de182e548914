/* ChatML, as Qwen and SmolLM use it. The template decides the default system prompt and whether the model reasons. */
#include "base/integer.h"
#include "model/chat/formats/formats.h"
#include "model/chat/template.h"
#include "model/chat/writer.h"

#include <errno.h>

/* Qwen's wording, which most models of this format were trained on. */
static const char before_tools[] =
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>";
static const char after_tools[] =
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n<tool_call>\n";

#define EXAMPLE_CALL "{\"name\": <function-name>, \"arguments\": <args-json-object>}"
#define NO_THOUGHT LT_THINK_OPEN "\n\n" LT_THINK_CLOSE "\n\n"

/* Returns how many messages it has used. */
static size_t write_system(const lt_writer *w) {
    bool is_given = lt_has_role(w, 0, LT_ROLE_SYSTEM);
    lt_string fallback = lt_buffer_view(&w->format->default_system); /* with the newline after the role */
    if (!is_given && fallback.size == 0 && w->tools.count == 0)
        return 0;
    lt_write_markup(w, is_given || fallback.size == 0 ? LT_CHATML_START "system\n" : LT_CHATML_START "system");
    lt_write_text(w, is_given ? w->messages[0].content : fallback);
    if (w->tools.count > 0) {
        lt_write_markup(w, is_given || fallback.size > 0 ? "\n\n" : "");
        lt_write_markup(w, before_tools);
        for (size_t i = 0; i < w->tools.count; i++) {
            lt_write_markup(w, "\n{\"type\": \"function\", \"function\": ");
            lt_write_text(w, w->tools.items[i].function);
            lt_write_markup(w, "}");
        }
        lt_write_markup(w, after_tools);
        lt_write_markup(w, w->format->doubles_example_braces ? "{" EXAMPLE_CALL "}" : EXAMPLE_CALL);
        lt_write_markup(w, "\n" LT_CHATML_CALL_CLOSE);
    }
    lt_write_markup(w, LT_CHATML_END "\n");
    return is_given;
}

/* Reasoning is kept since the user last spoke. A sampled reply there opens as its own prompt did. */
static void write_thought(const lt_writer *w, const lt_message *message) {
    if (message->sampled.thought > 0) {
        lt_write_markup(w, w->format->thinks == LT_THINKS_ALWAYS ? LT_THINK_OPEN "\n" : "");
        lt_write_sampled_thought(w, message);
    } else if (w->format->template_reasons && message->reasoning.size > 0) {
        lt_write_thought(w, message->reasoning);
    } else if (message->sampled.ids && w->format->thinks == LT_THINKS_ON_REQUEST && !w->thinking) {
        lt_write_markup(w, NO_THOUGHT);
    }
}

static void write_answer(const lt_writer *w, const lt_message *message) {
    lt_string content = message->content;
    if (w->format->template_reasons && message->reasoning.size == 0) {
        lt_string answer = lt_after_last_thought(content);
        content = answer.size == content.size ? content : lt_string_trim_start(answer, "\n");
    }
    lt_write_text(w, content);
    if (message->call_count > 0 && content.size > 0)
        lt_write_markup(w, w->format->spec->calls->lead);
    lt_write_calls(w, message);
}

static lt_reply_start render(const lt_writer *w) {
    size_t last_user = 0;
    for (size_t i = 0; i < w->finished; i++)
        last_user = w->messages[i].role == LT_ROLE_USER ? i : last_user;
    for (size_t i = write_system(w); i < w->finished; i++) {
        const lt_message *message = &w->messages[i];
        if (message->role == LT_ROLE_TOOL) {
            lt_write_markup(w, lt_has_role(w, i - 1, LT_ROLE_TOOL) ? "" : LT_CHATML_START "user");
            lt_write_markup(w, "\n<tool_response>\n");
            lt_write_text(w, message->content);
            lt_write_markup(w, "\n</tool_response>");
            if (lt_has_role(w, i + 1, LT_ROLE_TOOL))
                continue;
        } else if (message->role == LT_ROLE_ASSISTANT) {
            lt_write_markup(w, LT_CHATML_START "assistant\n");
            if (i > last_user)
                write_thought(w, message);
            if (!lt_write_sampled_answer(w, message))
                write_answer(w, message);
        } else {
            lt_write_markup(w, message->role == LT_ROLE_SYSTEM ? LT_CHATML_START "system\n" : LT_CHATML_START "user\n");
            lt_write_text(w, message->content);
        }
        lt_write_markup(w, LT_CHATML_END "\n");
    }
    lt_write_markup(w, LT_CHATML_START "assistant\n");
    /* With its switch on, Qwen3 writes the opening tag itself. */
    if (w->format->thinks == LT_THINKS_ON_REQUEST && w->thinking && !w->thought_closed &&
        w->partial.reasoning.size == 0)
        return LT_REPLY_MAY_THINK;
    return lt_open_reply(w, w->format->thinks == LT_THINKS_NEVER ? "" : NO_THOUGHT);
}

/* Reads template source up to the end of the turn: 1 if all of it is literal text, 0 if not, or -ENOMEM. */
static int read_literal_turn(const char *at, char quote, lt_buffer *text) {
    text->size = 0;
    for (; strncmp(at, LT_CHATML_END, strlen(LT_CHATML_END)) != 0; at++) {
        char c = *at;
        if (c == '\0' || c == quote || (c == '{' && (at[1] == '{' || at[1] == '%')))
            return 0;
        if (c == '\\' && at[1] != '\0') {
            c = *++at;
            c = (char)(c == 'n' ? '\n' : c);
        }
        if (lt_buffer_append(text, (lt_string){&c, 1}) < 0)
            return -ENOMEM;
    }
    return 1;
}

/* A system turn that the template spells out in full is its default. The text keeps the newline after the role. */
static int find_default_system(const char *template, lt_buffer *text) {
    static const char opening[] = LT_CHATML_START "system";
    for (const char *at = template; (at = strstr(at, opening)); at++) {
        char quote = at > template && at[-1] == '"' ? '"' : '\'';
        int found = read_literal_turn(at + strlen(opening), quote, text);
        if (found != 0)
            return LT_MIN(found, 0);
    }
    text->size = 0;
    return 0;
}

static int adapt(lt_format *format, const lt_model_metadata *metadata) {
    const char *template = strstr(metadata->chat_template, LT_CHATML_START) ? metadata->chat_template : "";
    const char *ending = "";
    for (const char *at = template; (at = strstr(at, "add_generation_prompt")); at++)
        ending = at;
    format->bos = lt_template_mentions(template, "bos_token") ? metadata->bos : -1;
    format->doubles_example_braces = strstr(template, "<args-json-object>}}") != NULL;
    format->template_reasons = strstr(template, LT_THINK_CLOSE) != NULL;
    format->thinks = lt_template_mentions(template, "enable_thinking") ? LT_THINKS_ON_REQUEST
                     : strstr(ending, LT_THINK_OPEN)                   ? LT_THINKS_ALWAYS
                                                                       : LT_THINKS_NEVER;
    return find_default_system(template, &format->default_system);
}

static bool detect(const lt_model_metadata *metadata) {
    return strstr(metadata->chat_template, LT_CHATML_START) != NULL;
}

static const lt_call_syntax calls = {
    .style = LT_CALL_STYLE_OBJECT,
    .lead = "\n",
    .open = "",
    .before_name = LT_CHATML_CALL_OPEN "\n{\"name\": \"",
    .after_name = "\", \"arguments\": ",
    .after_arguments = "}\n" LT_CHATML_CALL_CLOSE,
    .separator = "\n",
    .close = "",
    .call_open = LT_CHATML_CALL_OPEN,
    .call_close = LT_CHATML_CALL_CLOSE,
};

const lt_chat_format lt_format_chatml = {
    .name = "chatml",
    .detect = detect,
    .role_markers = {LT_CHATML_START, LT_CHATML_END},
    .end_of_turn = LT_CHATML_END,
    .adapt = adapt,
    .render = render,
    .calls = &calls,
};
