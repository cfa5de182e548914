/* The pre-tokenizer: regular expressions that cut text into pieces for BPE. Each splits the pieces of the one before.
 */
#pragma once

#include "model/checkpoint/files.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { LT_MAX_SPLITS = 16 };

/* Read-only once loaded. */
typedef struct lt_pre_tokenizer {
    pcre2_code *patterns[LT_MAX_SPLITS];
    size_t count;
    pcre2_match_context *limits;
    bool byte_level;
} lt_pre_tokenizer;

/* `pre_tokenizer` starts zeroed, and is to be released even after a failure. Add each step of the pre_tokenizer, and
 * then finish. */
int lt_pre_tokenizer_add(lt_pre_tokenizer *pre_tokenizer, const json_t *step, lt_error *error);
int lt_pre_tokenizer_finish(lt_pre_tokenizer *pre_tokenizer, lt_error *error);
void lt_pre_tokenizer_release(lt_pre_tokenizer *pre_tokenizer);

typedef struct lt_piece_sink {
    int (*take)(void *context, lt_string piece); /* a negative result ends the split and is returned from it */
    void *context;
    pcre2_match_data *match; /* the calling thread's own, with room for one pair */
} lt_piece_sink;

/* `text` must be valid UTF-8. -ERANGE if a pattern ran out of resources. */
int lt_pre_tokenize(const lt_pre_tokenizer *pre_tokenizer, lt_string text, const lt_piece_sink *sink);
