/* The chat formats, each defined in the file of its name. */
#pragma once

#include "model/chat/format.h"

extern const lt_chat_format lt_format_v2, lt_format_v3, lt_format_r1, lt_format_v31, lt_format_v32, lt_format_v4,
    lt_format_v4_0731, lt_format_v41, lt_format_v41_1017, lt_format_chatml;

/* The part of a record that DeepSeek's formats share from V3 on. */
#define LT_DEEPSEEK_MARKERS                                                                                            \
    .role_markers = {LT_DEEPSEEK_USER, LT_DEEPSEEK_ASSISTANT}, .bos = LT_DEEPSEEK_BOS, .end_of_turn = LT_DEEPSEEK_EOS
