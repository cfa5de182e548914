#include "base/integer.h"
#include "model/chat/check.h"
#include "model/chat/parts.h"
#include "model/chat/render.h"
#include "model/chat/select.h"
#include "model/tokenizer/unicode.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

/* tokenizer_config.json names a token by its text, bare or as the content of an object. */
static int32_t named_token(const lt_text *text, const json_t *settings, const char *key) {
    const json_t *value = json_object_get(settings, key);
    lt_string name = lt_json_text(json_is_object(value) ? json_object_get(value, "content") : value);
    return lt_vocabulary_marker(&text->tokenizer.vocabulary, name);
}

/* chat_template is one template or a list of named ones. */
static const char *embedded_template(const json_t *settings) {
    const json_t *list = json_object_get(settings, "chat_template");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (strcmp(lt_json_name(json_array_get(list, i), "name"), "default") == 0)
            return lt_json_name(json_array_get(list, i), "template");
    return lt_json_text(list).data;
}

/* A format that the operator names is used whatever the template says. */
static int compare_template(lt_text *text, const lt_model_metadata *metadata, lt_error *error) {
    const lt_format *format = &text->format;
    const lt_chat_format *named;
    if (!format->spec || !*metadata->chat_template || lt_format_find(metadata->name, &named, error) < 0 || named)
        return 0;
    lt_template_differences differences = {0};
    if (lt_template_compare(text, metadata->chat_template, metadata->bos >= 0 ? metadata->bos : format->bos,
                            metadata->eos >= 0 ? metadata->eos : format->end_of_turn, &differences) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    text->template_differences = differences;
    return 0;
}

/* tokenizer_config.json, with the BOS and EOS that older tools keep in a file beside it. */
static int read_settings(const char *dir, json_t **settings, lt_error *error) {
    static const char *const names[] = {"tokenizer_config.json", "special_tokens_map.json"};
    int status = (*settings = json_object()) ? 0 : lt_fail(error, -ENOMEM, "out of memory");
    for (size_t i = 0; i < LT_COUNT(names) && status == 0; i++) {
        json_t *file = NULL;
        status = lt_folder_read_optional_json(dir, names[i], &file, error);
        if (file && json_object_update_missing(*settings, file) < 0)
            status = lt_fail(error, -ENOMEM, "out of memory");
        json_decref(file);
    }
    return status;
}

static int read_chat_format(lt_text *text, const char *dir, const json_t *settings, const char *chat_format,
                            lt_error *error) {
    json_t *config = NULL;
    lt_buffer template = {0};
    int status = lt_folder_read(dir, "chat_template.jinja", &template, error);
    if (status == 0 || status == -ENOENT)
        status = lt_folder_read_optional_json(dir, "config.json", &config, error);
    if (status == 0) {
        lt_model_metadata metadata = {
            .name = chat_format,
            .model_type = lt_json_name(config, "model_type"),
            .chat_template = template.bytes ? template.bytes : embedded_template(settings),
            .has_dspark = json_object_get(config, "dspark_block_size") != NULL,
            .bos = named_token(text, settings, "bos_token"),
            .eos = named_token(text, settings, "eos_token"),
            .vocabulary = &text->tokenizer.vocabulary,
        };
        const json_t *add_bos = json_object_get(settings, "add_bos_token");
        text->raw_bos = json_is_false(add_bos) ? -1 : text->tokenizer.leading_token;
        if (json_is_true(add_bos) && metadata.bos >= 0)
            text->raw_bos = metadata.bos;
        status = lt_format_select(&text->format, &metadata, error);
        if (status == 0)
            status = compare_template(text, &metadata, error);
    }
    free(template.bytes);
    json_decref(config);
    return status;
}

static uint64_t compute_fingerprint(const lt_text *text) {
    uint64_t hash = XXH3_64bits(lt_text_format_name(text), strlen(lt_text_format_name(text)));
    for (int32_t id = 0; id < lt_text_vocab(text); id++) {
        lt_string token = lt_text_token(text, id);
        hash = XXH3_64bits_withSeed(token.data, token.size, hash);
    }
    return hash;
}

int lt_text_open(const char *dir, const char *chat_format, lt_text **text, lt_error *error) {
    lt_text *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    int status = lt_folder_check(dir, error);
    json_t *settings = NULL;
    if (status == 0)
        status = read_settings(dir, &settings, error);
    if (status == 0)
        status = lt_tokenizer_load(&fresh->tokenizer, dir, settings, error);
    if (status == 0)
        status = read_chat_format(fresh, dir, settings, chat_format, error);
    json_decref(settings);
    if (status == 0)
        status = lt_generation_load(dir, &fresh->generation, error);
    if (status == 0 && fresh->format.spec)
        status = lt_generation_add_eos(&fresh->generation, fresh->format.end_of_turn, error);
    if (status < 0) {
        lt_text_close(fresh);
        return status;
    }
    fresh->fingerprint = compute_fingerprint(fresh);
    *text = fresh;
    return 0;
}

void lt_text_close(lt_text *text) {
    if (!text)
        return;
    lt_tokenizer_release(&text->tokenizer);
    free(text->format.default_system.bytes);
    free(text);
}

int lt_text_check_format(const char *chat_format, lt_error *error) {
    const lt_chat_format *spec;
    return lt_format_find(chat_format, &spec, error);
}

const char *lt_text_format_name(const lt_text *text) {
    return text->format.spec ? text->format.spec->name : "none";
}

bool lt_text_can_think(const lt_text *text) {
    return text->format.thinks != LT_THINKS_NEVER;
}

const char *lt_text_template_difference(const lt_text *text) {
    return text->template_differences.count > 0 ? text->template_differences.items[0].refusal.message : NULL;
}

const lt_generation *lt_text_generation(const lt_text *text) {
    return &text->generation;
}

uint64_t lt_text_fingerprint(const lt_text *text) {
    return text->fingerprint;
}

int32_t lt_text_vocab(const lt_text *text) {
    return text->tokenizer.vocabulary.count;
}

lt_string lt_text_token(const lt_text *text, int32_t token) {
    return lt_vocabulary_text(&text->tokenizer.vocabulary, token);
}

static int finish_prompt(lt_encoder *encoder, lt_reply_start start, lt_prompt *prompt, lt_error *error) {
    int status = lt_encoder_finish(encoder, &prompt->tokens, error);
    if (status == 0) {
        prompt->reply_start = start;
        prompt->tokenized_bytes = encoder->tokenized_bytes;
    }
    return status;
}

static int check_utf8(const char *what, lt_string input, lt_error *error) {
    size_t valid = lt_utf8_valid_prefix(input);
    return valid == input.size ? 0 : lt_fail(error, -EINVAL, "the %s is not valid UTF-8 at byte %zu", what, valid);
}

int lt_text_encode_raw_cached(const lt_text *text, lt_string input, bool adds_bos, const lt_cache_user *cache,
                              size_t max_tokens, lt_prompt *prompt, lt_error *error) {
    if (check_utf8("text", input, error) < 0)
        return -EINVAL;
    lt_string bos = lt_text_token(text, text->raw_bos);
    bool has_bos = input.size >= bos.size && lt_string_equal(lt_string_slice(input, 0, bos.size), bos);
    lt_encoder encoder;
    lt_encoder_start(&encoder, &text->tokenizer, max_tokens);
    encoder.cache = cache;
    if (adds_bos && !has_bos && text->raw_bos >= 0)
        lt_encoder_token(&encoder, text->raw_bos);
    lt_encoder_markup(&encoder, input);
    return finish_prompt(&encoder, LT_REPLY_PLAIN, prompt, error);
}

int lt_text_encode(const lt_text *text, lt_string input, size_t max_tokens, lt_prompt *prompt, lt_error *error) {
    return lt_text_encode_raw_cached(text, input, false, NULL, max_tokens, prompt, error);
}

int lt_text_encode_raw(const lt_text *text, lt_string input, size_t max_tokens, lt_prompt *prompt, lt_error *error) {
    return lt_text_encode_raw_cached(text, input, true, NULL, max_tokens, prompt, error);
}

/* The tokens before the prefix, before the suffix and before the middle; NULL if the model has no such three. */
static const char *const *find_fim_markers(const lt_text *text) {
    static const char *const spellings[][3] = {{"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},
                                               {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}};
    for (size_t i = 0; i < LT_COUNT(spellings); i++) {
        size_t found = 0;
        while (found < 3 && lt_vocabulary_marker(&text->tokenizer.vocabulary, lt_string_of(spellings[i][found])) >= 0)
            found++;
        if (found == 3)
            return spellings[i];
    }
    return NULL;
}

int lt_text_encode_fim(const lt_text *text, lt_string prefix, lt_string suffix, size_t max_tokens, lt_prompt *prompt,
                       lt_error *error) {
    const char *const *markers = find_fim_markers(text);
    if (!markers && suffix.size == 0)
        return lt_text_encode_raw(text, prefix, max_tokens, prompt, error);
    if (!markers)
        return lt_fail(error, -ENOTSUP, "suffix needs fill-in-the-middle tokens, and this model has none");
    if (check_utf8("prompt", prefix, error) < 0 || check_utf8("suffix", suffix, error) < 0)
        return -EINVAL;
    lt_encoder encoder;
    lt_encoder_start(&encoder, &text->tokenizer, max_tokens);
    /* V4's tokenizer adds no BOS, since its chat format writes it. */
    int32_t bos = text->format.spec && text->format.bos >= 0 ? text->format.bos : text->raw_bos;
    if (bos >= 0)
        lt_encoder_token(&encoder, bos);
    lt_encoder_markup(&encoder, lt_string_of(markers[0]));
    lt_encoder_text(&encoder, prefix);
    lt_encoder_markup(&encoder, lt_string_of(markers[1]));
    lt_encoder_text(&encoder, suffix);
    lt_encoder_markup(&encoder, lt_string_of(markers[2]));
    return finish_prompt(&encoder, LT_REPLY_PLAIN, prompt, error);
}

int lt_text_encode_chat(const lt_text *text, const lt_chat *chat, size_t max_tokens, lt_prompt *prompt,
                        lt_error *error) {
    return lt_text_encode_cached(text, chat, NULL, max_tokens, prompt, error);
}

int lt_text_encode_cached(const lt_text *text, const lt_chat *chat, const lt_cache_user *cache, size_t max_tokens,
                          lt_prompt *prompt, lt_error *error) {
    int status = lt_format_check(&text->format, chat, error);
    if (status < 0 || (status = lt_template_check(text, chat, error)) < 0)
        return status;
    lt_encoder encoder;
    lt_encoder_start(&encoder, &text->tokenizer, max_tokens);
    encoder.cache = cache;
    lt_reply_start start;
    if ((status = lt_format_render(&text->format, chat, &encoder, &start, error)) < 0) {
        lt_encoder_release(&encoder);
        return status;
    }
    return finish_prompt(&encoder, start, prompt, error);
}

int lt_text_decode(const lt_text *text, const int32_t *tokens, size_t count, char **output, size_t *size,
                   lt_error *error) {
    lt_buffer raw = {0}, whole = {0};
    int status = 0;
    for (size_t i = 0; i < count && status == 0; i++)
        status = lt_buffer_append(&raw, lt_text_token(text, tokens[i]));
    for (size_t at = 0; at < raw.size && status == 0;) {
        lt_utf8_kind kind;
        lt_string character = {raw.bytes + at, lt_utf8_next((lt_string){raw.bytes + at, raw.size - at}, &kind)};
        status = lt_buffer_append(&whole, kind == LT_UTF8_WHOLE ? character : lt_string_of(LT_REPLACEMENT_CHARACTER));
        at += character.size;
    }
    free(raw.bytes);
    if (status < 0 || lt_buffer_append(&whole, (lt_string){"", 1}) < 0) {
        free(whole.bytes);
        return lt_fail(error, -ENOMEM, "out of memory");
    }
    *output = whole.bytes;
    *size = whole.size - 1;
    return 0;
}
