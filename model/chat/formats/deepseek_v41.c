/* DeepSeek-V4.1, as its chat template writes it. It adds a system marker and a numeric effort to V4, and puts a space
 * before DSML's names. The 1017 release differs in the effort for "medium", and keeps reasoning before results. */
#include "model/chat/formats/v4_family.h"
#include "model/chat/template.h"

#include <stdio.h>

#define SYSTEM_MARKER "<｜System｜>"

static int effort_number(const lt_writer *w) {
    lt_effort effort = w->chat->effort;
    if (effort.number > 0)
        return effort.number;
    if (effort.name == LT_EFFORT_MEDIUM && w->format->spec == &lt_format_v41)
        return 62;
    return effort.name == LT_EFFORT_MAX                                       ? 100
           : effort.name == LT_EFFORT_MINIMAL || effort.name == LT_EFFORT_LOW ? 50
                                                                              : 75;
}

static lt_reply_start render(const lt_writer *w) {
    if (w->thinking || lt_has_role(w, 0, LT_ROLE_SYSTEM) || w->tools.count > 0)
        lt_write_markup(w, SYSTEM_MARKER);
    if (w->thinking) {
        char line[128];
        snprintf(line, sizeof line,
                 "Reasoning Effort: %d (range 1-100, the higher the value, the more thorough the reasoning)\n\n",
                 effort_number(w));
        lt_write_markup(w, line);
    }
    const lt_v4_dialect dialect = {
        .tool_instructions = LT_V4_TOOL_INSTRUCTIONS(" calls", " invoke", " parameter"),
        .system_marker = SYSTEM_MARKER,
        .results_keep_reasoning = w->format->spec == &lt_format_v41_1017,
    };
    return lt_render_v4_family(w, &dialect);
}

static bool detect(const lt_model_metadata *metadata) {
    return lt_string_starts_with(lt_string_of(metadata->model_type), "deepseek_v41");
}

/* The releases have the same config.json. Only the later template knows this effort. */
static bool detect_1017(const lt_model_metadata *metadata) {
    return detect(metadata) && lt_template_mentions(metadata->chat_template, "xhigh");
}

static const lt_call_syntax calls = LT_DSML_SYNTAX(" calls", " invoke", " parameter");

const lt_chat_format lt_format_v41 = {
    .name = "v4.1", .detect = detect, .render = render, .calls = &calls, LT_V4_RECORD};
const lt_chat_format lt_format_v41_1017 = {
    .name = "v4.1-1017", .detect = detect_1017, .render = render, .calls = &calls, LT_V4_RECORD};
