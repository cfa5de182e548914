/* A byte-level BPE tokenizer as tokenizer.json describes it, and the encoder that builds one prompt with it.
 * A tokenizer is read-only once loaded; an encoder belongs to one thread. */
#pragma once

#include "model/tokenizer/bpe.h"
#include "model/tokenizer/cache.h"
#include "model/tokenizer/pre_tokenizer.h"

typedef struct lt_tokenizer {
    lt_vocabulary vocabulary;
    lt_pre_tokenizer pre_tokenizer;
    lt_bpe bpe;
    bool nfc;
    int32_t leading_token; /* what the post-processor puts before a text, or -1 */
} lt_tokenizer;

/* `tokenizer` starts zeroed, must not move, and is to be released even after a failure. `settings` is
 * tokenizer_config.json, or NULL. */
int lt_tokenizer_load(lt_tokenizer *tokenizer, const char *dir, const json_t *settings, lt_error *error);
void lt_tokenizer_release(lt_tokenizer *tokenizer);

/* Text is buffered up to the next marker (control token), so that BPE merges across a template and its messages.
 * The first failure sticks, and lt_encoder_finish reports it. */
typedef struct lt_encoder {
    const lt_tokenizer *tokenizer;
    size_t max_tokens;
    int status;
    lt_token_list tokens;
    lt_buffer pending, normalized;
    lt_bpe_scratch scratch;
    pcre2_match_data *match;
    const lt_cache_user *cache; /* may be set after the start */
    size_t tokenized_bytes;     /* of the text that was not cached */
} lt_encoder;

void lt_encoder_start(lt_encoder *encoder, const lt_tokenizer *tokenizer, size_t max_tokens);

/* Both take valid UTF-8. Markers are recognised in markup, and never in text. */
void lt_encoder_markup(lt_encoder *encoder, lt_string markup);
void lt_encoder_text(lt_encoder *encoder, lt_string text);
void lt_encoder_token(lt_encoder *encoder, int32_t token);
void lt_encoder_tokens(lt_encoder *encoder, const int32_t *ids, size_t count);

/* A part of a prompt that is costly to render, and ends with a marker. */
typedef struct lt_segment {
    lt_segment_key key;
    size_t start; /* of its ids; SIZE_MAX if it cannot be cached */
} lt_segment;

/* The first adds the segment's ids if they are cached. If it returns false, write the segment and call the second. */
bool lt_encoder_add_cached(lt_encoder *encoder, lt_segment *segment);
void lt_encoder_cache(lt_encoder *encoder, const lt_segment *segment);

void lt_encoder_release(lt_encoder *encoder);

/* Releases the encoder, whatever the result. */
int lt_encoder_finish(lt_encoder *encoder, lt_token_list *tokens, lt_error *error);
