/* DeepSeek-V3.1 and V3.2-Exp, which reason on request. */
#include "model/chat/formats/formats.h"
#include "model/chat/formats/v3_family.h"
#include "model/chat/template.h"

static bool detect(const lt_model_metadata *metadata) {
    return lt_template_mentions(metadata->chat_template, "thinking");
}

static lt_reply_start render(const lt_writer *w) {
    static const lt_v3_dialect dialect = {
        .answer_of = lt_after_first_thought,
        .results_open = "",
        .result_separator = "",
        .results_close = "",
        .parallel_calls_rule = "- For multiple tool calls, chain them directly without separators or spaces",
    };
    return lt_render_v3_family(w, &dialect);
}

static const lt_call_syntax calls = {
    LT_V3_CALL_TAGS, .before_name = LT_CALL_BEGIN, .after_name = LT_CALL_SEPARATOR, .after_arguments = LT_CALL_END,
    .separator = "",
};

const lt_chat_format lt_format_v31 = {
    .name = "v3.1",
    .detect = detect,
    LT_DEEPSEEK_MARKERS,
    .render = render,
    .late_system = LT_SYSTEM_MOVES_FIRST,
    .cuts_typed_reasoning = true,
    .calls = &calls,
    .thinks = LT_THINKS_ON_REQUEST,
    .template_thinks_only_if_asked = true,
    .has_think_switch = true,
};
