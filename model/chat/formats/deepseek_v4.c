/* DeepSeek-V4, as its encoding_dsv4.py writes it. The 0731 release differs only in its paragraphs for reasoning effort.
 */
#include "model/chat/formats/v4_family.h"

/* clang-format off */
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

static const char *effort_paragraph(const lt_writer *w) {
    lt_effort_name effort = w->thinking ? w->chat->effort.name : LT_EFFORT_NONE;
    if (w->format->spec == &lt_format_v4)
        return effort > LT_EFFORT_HIGH ? great_effort : "";
    return effort > LT_EFFORT_HIGH ? greater_effort : effort == LT_EFFORT_HIGH ? great_effort : "";
}

static lt_reply_start render(const lt_writer *w) {
    static const lt_v4_dialect dialect = {.tool_instructions =
                                              LT_V4_TOOL_INSTRUCTIONS("tool_calls", "invoke", "parameter")};
    lt_write_markup(w, effort_paragraph(w));
    return lt_render_v4_family(w, &dialect);
}

static bool detect(const lt_model_metadata *metadata) {
    return strcmp(metadata->model_type, "deepseek_v4") == 0 || strcmp(metadata->model_type, "deepseek_ref") == 0;
}

static bool detect_0731(const lt_model_metadata *metadata) {
    return detect(metadata) && metadata->has_dspark;
}

static const lt_call_syntax calls = LT_DSML_SYNTAX("tool_calls", "invoke", "parameter");

#define V4_RECORD                                                                                                      \
    LT_V4_RECORD, .render = render, .late_system = LT_SYSTEM_JOINS_USER, .developer_asks = true, .calls = &calls

const lt_chat_format lt_format_v4 = {.name = "v4", .detect = detect, V4_RECORD};
const lt_chat_format lt_format_v4_0731 = {.name = "v4-0731", .detect = detect_0731, V4_RECORD};
