/* The pre-tokenizer: patterns that cut text into pieces, each within the pieces left by the one before. */
#pragma once

#include "model/checkpoint/files.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { LT_MAX_SPLITS = 16 };

/* Read-only once loaded. */
typedef struct lt_splitter {
    pcre2_code *patterns[LT_MAX_SPLITS];
    size_t count;
    pcre2_match_context *limits;
    bool byte_level;
} lt_splitter;

/* `splitter` starts zeroed, and is to be released even after a failure. Add each step of the pre_tokenizer, and then
 * finish. */
int lt_splitter_add(lt_splitter *splitter, const json_t *step, lt_error *error);
int lt_splitter_finish(lt_splitter *splitter, lt_error *error);
void lt_splitter_release(lt_splitter *splitter);

typedef struct lt_piece_sink {
    int (*take)(void *context, lt_string piece); /* a negative result ends the split and is returned from it */
    void *context;
    pcre2_match_data *match; /* the calling thread's own, with room for one pair */
} lt_piece_sink;

/* `text` must be valid UTF-8. -ERANGE if a pattern ran out of resources. */
int lt_splitter_run(const lt_splitter *splitter, lt_string text, const lt_piece_sink *sink);
