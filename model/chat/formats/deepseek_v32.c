/* DeepSeek-V3.2, as its encoding_dsv32.py writes it. */
#include "model/chat/formats/dsml.h"
#include "model/chat/formats/formats.h"
#include "model/chat/template.h"

/* clang-format off */
static const char instructions[] =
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
/* clang-format on */

static void declare_tools(const lt_writer *w, lt_tools tools) {
    lt_dsml_declare_tools(w, tools, instructions, "</functions>\n");
}

/* A message's text, and the tools that it declares. */
static void write_with_tools(const lt_writer *w, size_t index) {
    lt_write_text(w, w->messages[index].content);
    declare_tools(w, lt_chat_tools(w->chat, index));
}

static void write_result(const lt_writer *w, size_t index) {
    lt_write_markup(w, lt_has_role(w, index - 1, LT_ROLE_TOOL) ? "\n<result>" : "\n\n<function_results>\n<result>");
    lt_write_text(w, w->messages[index].content);
    lt_write_markup(w, "</result>");
    if (lt_has_role(w, index + 1, LT_ROLE_TOOL))
        return;
    lt_write_markup(w, "\n</function_results>\n\n");
    /* The encoder writes the think tag of a reply even if the user speaks instead. */
    if (index + 1 < w->finished && !lt_has_role(w, index + 1, LT_ROLE_ASSISTANT))
        lt_write_markup(w, LT_THINK_CLOSE);
}

/* A reply to results has no marker of its own. */
static void mark_reply(const lt_writer *w, size_t index) {
    if (!lt_has_role(w, index - 1, LT_ROLE_TOOL))
        lt_write_markup(w, LT_DEEPSEEK_ASSISTANT);
}

/* Tools follow the opening system message. Reasoning is kept only since the user last spoke. */
static lt_reply_start render(const lt_writer *w) {
    size_t last_user = 0, first = lt_has_role(w, 0, LT_ROLE_SYSTEM);
    for (size_t i = 0; i < w->finished; i++)
        last_user = w->messages[i].role == LT_ROLE_USER ? i : last_user;
    if (first)
        write_with_tools(w, 0);
    declare_tools(w, w->tools);

    for (size_t i = first; i < w->finished; i++) {
        if (w->messages[i].role == LT_ROLE_TOOL) {
            write_result(w, i);
        } else if (w->messages[i].role == LT_ROLE_ASSISTANT) {
            bool thinks = w->thinking && i >= last_user;
            mark_reply(w, i);
            lt_write_markup(w, thinks ? LT_THINK_OPEN : LT_THINK_CLOSE);
            lt_dsml_write_assistant(w, &w->messages[i], thinks);
        } else {
            lt_write_markup(w, LT_DEEPSEEK_USER);
            write_with_tools(w, i);
        }
    }
    mark_reply(w, w->finished);
    return lt_open_reply(w, LT_THINK_CLOSE);
}

/* V3.2 ships no template. V3.2-Exp has its model_type, but V3.1's template, known by its way of calling tools. */
static bool detect(const lt_model_metadata *metadata) {
    const char *template = metadata->chat_template;
    return strcmp(metadata->model_type, "deepseek_v32") == 0 && !strstr(template, LT_CALLS_BEGIN) &&
           (!*template || lt_template_mentions(template, "thinking"));
}

static const lt_call_syntax calls = LT_DSML_SYNTAX("function_calls", "invoke", "parameter");

const lt_chat_format lt_format_v32 = {
    .name = "v3.2",
    .detect = detect,
    LT_DEEPSEEK_MARKERS,
    .render = render,
    .late_system = LT_SYSTEM_JOINS_USER,
    .has_message_tools = true,
    .calls = &calls,
    .thinks = LT_THINKS_ON_REQUEST,
    .has_think_switch = true,
};
