/* DeepSeek-V3 and V2.5, which do not reason. */
#include "model/chat/formats/formats.h"
#include "model/chat/formats/v3_family.h"

static bool detect(const lt_model_metadata *metadata) {
    return strstr(metadata->chat_template, LT_DEEPSEEK_USER) != NULL;
}

static lt_reply_start render(const lt_writer *w) {
    static const lt_v3_dialect dialect = {
        LT_V3_RESULTS,
        .result_separator = "\n",
        .parallel_calls_rule = LT_V3_PARALLEL_CALLS_RULE,
    };
    return lt_render_v3_family(w, &dialect);
}

const lt_chat_format lt_format_v3 = {
    .name = "v3",
    .detect = detect,
    LT_DEEPSEEK_MARKERS,
    .render = render,
    .late_system = LT_SYSTEM_MOVES_FIRST,
    .calls = &lt_v3_fenced_calls,
};
