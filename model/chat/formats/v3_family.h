/* The renderer that V3, R1 and V3.1 share. */
#pragma once

#include "model/chat/writer.h"

typedef struct lt_v3_dialect {
    lt_string (*answer_of)(lt_string content); /* cuts the reasoning from an earlier reply; NULL keeps it all */
    const char *results_open, *result_separator, *results_close;
    const char *parallel_calls_rule; /* the last line of the tool instructions */
} lt_v3_dialect;

#define LT_V3_RESULT_OPEN "<｜tool▁output▁begin｜>"
#define LT_V3_RESULTS .results_open = "<｜tool▁outputs▁begin｜>", .results_close = "<｜tool▁outputs▁end｜>"
#define LT_V3_PARALLEL_CALLS_RULE "- For multiple tool calls, start each on a new line"

/* The part of an lt_call_syntax that all three have. */
#define LT_V3_CALL_TAGS                                                                                                \
    .style = LT_CALL_STYLE_JSON, .lead = "", .open = LT_CALLS_BEGIN, .close = LT_CALLS_END,                            \
    .block_open = LT_CALLS_BEGIN, .block_close = LT_CALLS_END, .call_open = LT_CALL_BEGIN, .call_close = LT_CALL_END

/* V3's and R1's: the word "function", then the name, then fenced JSON. */
extern const lt_call_syntax lt_v3_fenced_calls;

lt_reply_start lt_render_v3_family(const lt_writer *w, const lt_v3_dialect *dialect);
