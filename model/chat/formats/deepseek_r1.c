/* DeepSeek-R1 and its distills, which always reason. */
#include "model/chat/formats/formats.h"
#include "model/chat/formats/v3_family.h"

static bool detect(const lt_model_metadata *metadata) {
    return strstr(metadata->chat_template, LT_THINK_CLOSE) != NULL;
}

static int adapt(lt_format *format, const lt_model_metadata *metadata) {
    format->results_on_own_lines = strstr(metadata->chat_template, "'\\n" LT_V3_RESULT_OPEN) ||
                                   strstr(metadata->chat_template, "'\n" LT_V3_RESULT_OPEN) ||
                                   strstr(metadata->chat_template, "'\r\n" LT_V3_RESULT_OPEN);
    return 0;
}

static lt_reply_start render(const lt_writer *w) {
    const lt_v3_dialect dialect = {
        .answer_of = lt_after_last_thought,
        LT_V3_RESULTS,
        .result_separator = w->format->results_on_own_lines ? "\n" : "",
        .parallel_calls_rule = LT_V3_PARALLEL_CALLS_RULE,
    };
    return lt_render_v3_family(w, &dialect);
}

const lt_chat_format lt_format_r1 = {
    .name = "r1",
    .detect = detect,
    LT_DEEPSEEK_MARKERS,
    .adapt = adapt,
    .render = render,
    .late_system = LT_SYSTEM_MOVES_FIRST,
    .cuts_typed_reasoning = true,
    .calls = &lt_v3_fenced_calls,
    .thinks = LT_THINKS_ALWAYS,
};
