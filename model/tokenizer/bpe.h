/* Byte-pair merging of one piece of text. The tables are read-only once loaded; each thread brings its own scratch. */
#pragma once

#include "model/tokenizer/vocabulary.h"

typedef struct lt_merge {
    int32_t left, right;
    int32_t merged;
    uint32_t rank; /* from 1, the lowest merging first; 0 is an empty slot */
} lt_merge;

typedef struct lt_bpe {
    const lt_vocabulary *vocabulary;
    int32_t byte_tokens[256];   /* -1 where the vocabulary has none */
    uint32_t longest_from[256]; /* the size of the longest token that starts with a byte */
    lt_merge *merges;           /* hashed by pair */
    size_t merge_mask;
    int32_t *token_ids; /* with ignore_merges: ids hashed by their bytes, -1 in an empty slot */
    size_t token_mask;
} lt_bpe;

/* Starts zeroed. */
typedef struct lt_bpe_scratch {
    struct lt_symbol *symbols;
    uint64_t *queue;
    size_t capacity, queued;
    lt_buffer encodable; /* the piece without the bytes that have no token */
} lt_bpe_scratch;

/* `model` is that object of tokenizer.json. `bpe` starts zeroed, and is to be released even after a failure. */
int lt_bpe_load(lt_bpe *bpe, const lt_vocabulary *vocabulary, const json_t *model, lt_error *error);
void lt_bpe_release(lt_bpe *bpe);
void lt_bpe_scratch_release(lt_bpe_scratch *scratch);

/* Appends the piece's ids: 0, -ENOMEM, or -E2BIG if `tokens` would outgrow `max_tokens`. */
int lt_bpe_encode(const lt_bpe *bpe, lt_bpe_scratch *scratch, lt_string piece, size_t max_tokens,
                  lt_token_list *tokens);
