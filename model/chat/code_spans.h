/* Follows Markdown's backticks through a text, to tell markup that the model quotes from markup that it means. */
#pragma once

#include "base/slice.h"

/* Starts zeroed. */
typedef struct lt_code_spans {
    size_t backticks; /* that end the text so far */
    bool in_fence;
} lt_code_spans;

static inline void lt_code_spans_add(lt_code_spans *spans, lt_string text) {
    for (size_t i = 0; i < text.size; i++) {
        spans->backticks = text.data[i] == '`' ? spans->backticks + 1 : 0;
        spans->in_fence ^= spans->backticks == 3;
    }
}

/* Whether the next byte is in a code fence or follows a backtick. */
static inline bool lt_is_quoted(const lt_code_spans *spans) {
    return spans->in_fence || spans->backticks > 0;
}
