/* The tokens of tokenizer.json: each id's bytes, and the added tokens, which are cut out of text before anything else.
 * Read-only once loaded. */
#pragma once

#include "model/checkpoint/files.h"
#include "model/tokenizer/token_list.h"

typedef struct lt_token {
    uint32_t offset, size; /* in lt_vocabulary.bytes */
    bool is_added;
    bool special; /* left out of replies */
    bool marker;  /* a control token, which a message's text must never produce */
} lt_token;

typedef struct lt_added_token {
    lt_string text;
    int32_t id;
} lt_added_token;

/* Sorted by text, so that those with a common start are neighbours. */
typedef struct lt_added_set {
    lt_added_token *tokens;
    size_t count;
    bool first_bytes[256];
} lt_added_set;

typedef struct lt_vocabulary {
    lt_token *tokens;
    int32_t count;
    size_t longest_bytes;
    lt_buffer bytes;
    lt_added_set markers; /* the control tokens */
    lt_added_set words;   /* added tokens that are ordinary text, such as runs of spaces */
    json_t *added;        /* owns the sets' text */
} lt_vocabulary;

/* `vocabulary` starts zeroed, and is to be released even after a failure. */
int lt_vocabulary_load(lt_vocabulary *vocabulary, const json_t *file, lt_error *error);
void lt_vocabulary_release(lt_vocabulary *vocabulary);

/* Empty for an id without text. */
lt_string lt_vocabulary_text(const lt_vocabulary *vocabulary, int32_t id);

/* The id of the marker with exactly this text, or -1. */
int32_t lt_vocabulary_marker(const lt_vocabulary *vocabulary, lt_string text);

/* The leftmost, then longest, added token in `text`, with its offset; NULL if there is none. */
const lt_added_token *lt_added_find(const lt_added_set *set, lt_string text, size_t *offset);
