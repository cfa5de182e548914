#include "model/tokenizer/tokenizer.h"

#include "model/tokenizer/unicode.h"

#include <errno.h>
#include <stdlib.h>

/* Shorter text takes no longer to tokenize than to look up. */
enum { MIN_CACHED_BYTES = 16 };

static bool has_type(const json_t *component, const char *type) {
    return strcmp(lt_json_name(component, "type"), type) == 0;
}

static int read_normalizer(lt_tokenizer *tokenizer, const json_t *step, lt_error *error) {
    if (!has_type(step, "NFC"))
        return lt_fail(error, -ENOTSUP, "normalizer \"%s\" is not supported", lt_json_name(step, "type"));
    tokenizer->nfc = true;
    return 0;
}

static int read_post_processor(lt_tokenizer *tokenizer, const json_t *step, lt_error *error) {
    if (has_type(step, "ByteLevel"))
        return 0; /* it only moves offsets */
    if (!has_type(step, "TemplateProcessing"))
        return lt_fail(error, -ENOTSUP, "post_processor \"%s\" is not supported", lt_json_name(step, "type"));
    const json_t *single = json_object_get(step, "single");
    const json_t *first = json_object_get(json_array_get(single, 0), "SpecialToken");
    if (first)
        tokenizer->leading_token =
            lt_vocabulary_marker(&tokenizer->vocabulary, lt_json_text(json_object_get(first, "id")));
    if (json_array_size(single) != (tokenizer->leading_token < 0 ? 1 : 2))
        return lt_fail(error, -ENOTSUP, "a post_processor that adds more than a first token is not supported");
    return 0;
}

static int read_pre_tokenizer(lt_tokenizer *tokenizer, const json_t *step, lt_error *error) {
    return lt_pre_tokenizer_add(&tokenizer->pre_tokenizer, step, error);
}

static int read_decoder(lt_tokenizer *tokenizer, const json_t *step, lt_error *error) {
    (void)tokenizer;
    if (has_type(step, "ByteLevel"))
        return 0;
    return lt_fail(error, -ENOTSUP, "decoder \"%s\" is not supported", lt_json_name(step, "type"));
}

/* A component is null, one step, or a Sequence of components under `key`. */
static int read_steps(lt_tokenizer *tokenizer, const json_t *component, const char *key,
                      int (*read_step)(lt_tokenizer *, const json_t *, lt_error *), lt_error *error) {
    if (!has_type(component, "Sequence"))
        return json_is_object(component) ? read_step(tokenizer, component, error) : 0;
    const json_t *steps = json_object_get(component, key);
    int status = 0;
    for (size_t i = 0; i < json_array_size(steps) && status == 0; i++)
        status = read_steps(tokenizer, json_array_get(steps, i), key, read_step, error);
    return status;
}

/* transformers 5 saves DeepSeek's tokenizers with Llama's SentencePiece steps, which lose every space. */
static int check_not_rewritten(const json_t *file, lt_error *error) {
    const json_t *vocabulary = json_object_get(json_object_get(file, "model"), "vocab");
    if (!has_type(json_object_get(file, "pre_tokenizer"), "Metaspace") || !json_object_get(vocabulary, "Ġ"))
        return 0;
    return lt_fail(
        error, -ENOTSUP,
        "it has the pre_tokenizer \"Metaspace\" over a byte-level vocabulary, as transformers 5 wrongly saves "
        "it: take this file from the model that this one was made from");
}

/* Some tools list a new token only in tokenizer_config.json, from where transformers adds it. */
static int add_configured_tokens(json_t *file, const json_t *settings, lt_error *error) {
    json_t *known = json_object(), *added = json_object_get(file, "added_tokens"), *entry;
    int status = known && (json_is_array(added) || json_object_set_new(file, "added_tokens", added = json_array()) == 0)
                     ? 0
                     : -ENOMEM;
    for (size_t i = 0; i < json_array_size(added) && status == 0; i++)
        status = json_object_set_new(known, lt_json_name(json_array_get(added, i), "content"), json_true());
    const char *id;
    json_object_foreach(json_object_get(settings, "added_tokens_decoder"), id, entry) {
        if (status == 0 && json_is_object(entry) && !json_object_get(known, lt_json_name(entry, "content")))
            status = json_object_set_new(entry, "id", json_real((double)strtol(id, NULL, 10))) |
                     json_array_append(added, entry);
    }
    json_decref(known);
    return status < 0 ? lt_fail(error, -ENOMEM, "out of memory") : 0;
}

static int read_file(lt_tokenizer *tokenizer, const json_t *file, lt_error *error) {
    const json_t *model = json_object_get(file, "model");
    /* Files from before the type was recorded are all BPE. */
    if (json_object_get(model, "type") && !has_type(model, "BPE"))
        return lt_fail(error, -ENOTSUP, "model \"%s\" is not supported", lt_json_name(model, "type"));
    int status = check_not_rewritten(file, error);
    if (status == 0)
        status = read_steps(tokenizer, json_object_get(file, "normalizer"), "normalizers", read_normalizer, error);
    if (status == 0)
        status =
            read_steps(tokenizer, json_object_get(file, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer, error);
    if (status == 0)
        status = lt_pre_tokenizer_finish(&tokenizer->pre_tokenizer, error);
    if (status == 0)
        status = read_steps(tokenizer, json_object_get(file, "decoder"), "decoders", read_decoder, error);
    if (status == 0)
        status = lt_vocabulary_load(&tokenizer->vocabulary, file, error);
    if (status == 0)
        status = lt_bpe_load(&tokenizer->bpe, &tokenizer->vocabulary, model, error);
    if (status == 0)
        status =
            read_steps(tokenizer, json_object_get(file, "post_processor"), "processors", read_post_processor, error);
    return status;
}

int lt_tokenizer_load(lt_tokenizer *tokenizer, const char *dir, const json_t *settings, lt_error *error) {
    json_t *file = NULL;
    int status = lt_folder_read_json(dir, "tokenizer.json", &file, error);
    if (status < 0)
        return status;
    lt_error cause;
    tokenizer->leading_token = -1;
    status = add_configured_tokens(file, settings, &cause);
    if (status == 0)
        status = read_file(tokenizer, file, &cause);
    json_decref(file);
    return status < 0 ? lt_fail(error, status, "%s/tokenizer.json: %s", dir, cause.message) : 0;
}

void lt_tokenizer_release(lt_tokenizer *tokenizer) {
    lt_bpe_release(&tokenizer->bpe);
    lt_pre_tokenizer_release(&tokenizer->pre_tokenizer);
    lt_vocabulary_release(&tokenizer->vocabulary);
}

void lt_encoder_start(lt_encoder *encoder, const lt_tokenizer *tokenizer, size_t max_tokens) {
    *encoder = (lt_encoder){.tokenizer = tokenizer, .max_tokens = max_tokens};
    encoder->match = pcre2_match_data_create(1, NULL);
    encoder->status = encoder->match ? 0 : -ENOMEM;
}

static int append_token(lt_encoder *encoder, int32_t token) {
    return encoder->tokens.count < encoder->max_tokens ? lt_token_list_append(&encoder->tokens, token) : -E2BIG;
}

static int take_piece(void *context, lt_string piece) {
    lt_encoder *encoder = context;
    return lt_bpe_encode(&encoder->tokenizer->bpe, &encoder->scratch, piece, encoder->max_tokens, &encoder->tokens);
}

static bool is_ascii(lt_string text) {
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] & 0x80)
            return false;
    return true;
}

/* `text` holds no added token. */
static int encode_plain(lt_encoder *encoder, lt_string text) {
    if (encoder->tokenizer->nfc && !is_ascii(text)) {
        if (lt_normalize_nfc(text, &encoder->normalized) < 0)
            return -ENOMEM;
        text = lt_buffer_view(&encoder->normalized);
    }
    lt_piece_sink sink = {take_piece, encoder, encoder->match};
    return lt_pre_tokenize(&encoder->tokenizer->pre_tokenizer, text, &sink);
}

static int encode_run(lt_encoder *encoder, lt_string text) {
    size_t offset;
    for (const lt_added_token *word; (word = lt_added_find(&encoder->tokenizer->vocabulary.words, text, &offset));) {
        int status = encode_plain(encoder, lt_string_slice(text, 0, offset));
        if (status < 0 || (status = append_token(encoder, word->id)) < 0)
            return status;
        text = lt_string_slice(text, offset + word->text.size, text.size);
    }
    return encode_plain(encoder, text);
}

static int append_tokens(lt_encoder *encoder, const int32_t *ids, size_t count) {
    bool fits = count <= encoder->max_tokens - encoder->tokens.count;
    return fits ? lt_token_list_extend(&encoder->tokens, ids, count) : -E2BIG;
}

bool lt_encoder_add_cached(lt_encoder *encoder, lt_segment *segment) {
    /* Text that is pending would merge with the segment's own. */
    bool stands_alone = encoder->cache && encoder->pending.size == 0 && encoder->status == 0;
    segment->start = stands_alone ? encoder->tokens.count : SIZE_MAX;
    int found = stands_alone ? lt_token_cache_find(encoder->cache, segment->key, &encoder->tokens) : 0;
    if (found != 0)
        encoder->status = found < 0 ? found : encoder->tokens.count > encoder->max_tokens ? -E2BIG : 0;
    return found != 0;
}

void lt_encoder_cache(lt_encoder *encoder, const lt_segment *segment) {
    if (encoder->status == 0 && segment->start < encoder->tokens.count)
        lt_token_cache_store(encoder->cache, segment->key, encoder->tokens.ids + segment->start,
                             encoder->tokens.count - segment->start);
}

static int encode_pending(lt_encoder *encoder) {
    lt_string text = lt_buffer_view(&encoder->pending);
    encoder->pending.size = 0;
    lt_segment segment = {.start = SIZE_MAX};
    if (encoder->cache && text.size >= MIN_CACHED_BYTES) {
        segment.key = lt_segment_key_of(text);
        if (lt_encoder_add_cached(encoder, &segment))
            return encoder->status;
    }
    encoder->status = encode_run(encoder, text);
    encoder->tokenized_bytes += text.size;
    lt_encoder_cache(encoder, &segment);
    return encoder->status;
}

void lt_encoder_text(lt_encoder *encoder, lt_string text) {
    if (encoder->status == 0)
        encoder->status = lt_buffer_append(&encoder->pending, text);
}

void lt_encoder_token(lt_encoder *encoder, int32_t token) {
    lt_encoder_tokens(encoder, &token, 1);
}

void lt_encoder_tokens(lt_encoder *encoder, const int32_t *ids, size_t count) {
    if (encoder->status == 0)
        encoder->status = encode_pending(encoder);
    if (encoder->status == 0)
        encoder->status = append_tokens(encoder, ids, count);
}

void lt_encoder_markup(lt_encoder *encoder, lt_string markup) {
    const lt_added_set *markers = &encoder->tokenizer->vocabulary.markers;
    size_t offset;
    for (const lt_added_token *marker; encoder->status == 0 && (marker = lt_added_find(markers, markup, &offset));) {
        lt_encoder_text(encoder, lt_string_slice(markup, 0, offset));
        lt_encoder_token(encoder, marker->id);
        markup = lt_string_slice(markup, offset + marker->text.size, markup.size);
    }
    lt_encoder_text(encoder, markup);
}

void lt_encoder_release(lt_encoder *encoder) {
    free(encoder->tokens.ids);
    free(encoder->pending.bytes);
    free(encoder->normalized.bytes);
    lt_bpe_scratch_release(&encoder->scratch);
    pcre2_match_data_free(encoder->match);
}

int lt_encoder_finish(lt_encoder *encoder, lt_token_list *tokens, lt_error *error) {
    int status = encoder->status < 0 ? encoder->status : encode_pending(encoder);
    if (status == 0) {
        *tokens = encoder->tokens;
        encoder->tokens.ids = NULL;
    }
    lt_encoder_release(encoder);
    if (status == 0)
        return 0;
    if (status == -E2BIG)
        return lt_fail(error, status, "the prompt is longer than the limit of %zu tokens", encoder->max_tokens);
    if (status == -ERANGE)
        return lt_fail(error, -EINVAL, "the tokenizer's pattern ran out of resources on this text");
    return lt_fail(error, status, "out of memory");
}
