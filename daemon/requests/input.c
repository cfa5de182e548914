#include "daemon/requests/input.h"

#include <errno.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "daemon/requests/validate.h"
#include "model/chat/markers.h"

/* These keep the answer to a tokenize request within one message. A byte of a token may decode to three. */
enum { MAX_TOKENIZED = 1 << 22, MAX_DETOKENIZED_BYTES = 8 << 20 };

/* Cached ids are private to a uid, tenant and cache_salt, even where a group shares the prefix cache. */
static lt_cache_user cache_user_of(const lt_request *request, lt_token_cache *cache) {
    const Lt__Request *message = request->message;
    lt_string salt = lt_wire_string(message->kind_case == LT__REQUEST__KIND_GENERATE ? message->generate->cache_salt
                                                                                     : message->tokenize->cache_salt);
    struct {
        uid_t uid;
        uint8_t tenant[SHA256_DIGEST_LENGTH], salt[SHA256_DIGEST_LENGTH];
    } identity = {.uid = request->uid};
    SHA256((const uint8_t *)(request->tenant.size ? request->tenant.data : ""), request->tenant.size, identity.tenant);
    SHA256((const uint8_t *)salt.data, salt.size, identity.salt);
    uint8_t digest[SHA256_DIGEST_LENGTH];
    lt_cache_user user = {.cache = cache, .tenant = (uint8_t)(request->uid + identity.tenant[0])};
    memcpy(user.owner, SHA256((const uint8_t *)&identity, sizeof identity, digest), sizeof user.owner);
    return user;
}

static void apply_default_thinking(const lt_served *served, lt_chat *chat) {
    if (chat->effort.name != LT_EFFORT_NONE || !lt_text_can_think(served->text))
        return;
    if (chat->thinking == LT_THINKING_DEFAULT && served->defaults.thinking)
        chat->thinking = LT_THINKING_ON;
    if (chat->thinking == LT_THINKING_ON)
        chat->effort = served->defaults.effort;
}

static int encode_chat(lt_request *request, const Lt__Chat *given, const lt_served *served, size_t max_tokens,
                       lt_transcript *transcript, lt_prompt *prompt) {
    lt_error *error = &request->error;
    int status = lt_transcript_read(transcript, given, lt_text_fingerprint(served->text), error);
    if (status < 0)
        return status;
    lt_chat *chat = &transcript->chat;
    if (request->turn && chat->message_count > 0 && chat->messages[chat->message_count - 1].role == LT_ROLE_ASSISTANT)
        return lt_fail(error, -EINVAL, "a conversation's turn cannot end with a message from the assistant");
    apply_default_thinking(served, chat);
    lt_cache_user user = cache_user_of(request, served->token_cache);
    return lt_text_encode_cached(served->text, chat, user.cache ? &user : NULL, max_tokens, prompt, error);
}

static int copy_ids(const Lt__TokenList *given, size_t max_tokens, lt_prompt *prompt, lt_error *error) {
    if (given->n_ids > max_tokens)
        return lt_fail(error, -E2BIG, "tokens has %zu ids, but at most %zu fit", given->n_ids, max_tokens);
    int32_t *ids = calloc(given->n_ids + 1, sizeof *ids);
    if (!ids)
        return lt_fail(error, -ENOMEM, "out of memory");
    if (given->n_ids)
        memcpy(ids, given->ids, given->n_ids * sizeof *ids);
    *prompt = (lt_prompt){.tokens = {ids, given->n_ids, given->n_ids}, .reply_start = LT_REPLY_PLAIN};
    return 0;
}

/* In raw text the marker would become V4.1's image token, which means nothing without the image. */
static int refuse_image(lt_string raw, lt_error *error) {
    if (!memmem(raw.data, raw.size, LT_DEEPSEEK_IMAGE, strlen(LT_DEEPSEEK_IMAGE)))
        return 0;
    return lt_fail(error, -ENOTSUP, "the prompt has " LT_DEEPSEEK_IMAGE ", but image input is not supported");
}

int lt_input_encode(lt_request *request, const lt_served *served, size_t max_tokens, lt_transcript *transcript,
                    lt_prompt *prompt) {
    const Lt__Request *message = request->message;
    const Lt__Input *input =
        message->kind_case == LT__REQUEST__KIND_GENERATE ? message->generate->input : message->tokenize->input;
    const lt_text *text = served->text;
    lt_error *error = &request->error;
    int status = lt_validate_known(&input->base, error);
    if (status < 0)
        return status;
    if (input->kind_case == LT__INPUT__KIND__NOT_SET)
        return lt_fail(error, -EINVAL, "the request has none of tokens, prompt and messages");
    if (input->suffix.len > 0 && input->kind_case != LT__INPUT__KIND_PROMPT)
        return lt_fail(error, -EINVAL, "suffix needs a prompt that is text");
    if (input->kind_case == LT__INPUT__KIND_TOKENS)
        return copy_ids(input->tokens, max_tokens, prompt, error);
    if (!text)
        return lt_fail(error, -ENOTSUP, "this model has no tokenizer, so the request must give tokens");
    if (input->kind_case == LT__INPUT__KIND_CHAT)
        return encode_chat(request, input->chat, served, max_tokens, transcript, prompt);
    if (input->kind_case == LT__INPUT__KIND_PROMPT && input->has_suffix)
        return lt_text_encode_fim(text, lt_wire_string(input->prompt), lt_wire_string(input->suffix), max_tokens,
                                  prompt, error);
    bool adds_bos = input->kind_case == LT__INPUT__KIND_PROMPT;
    lt_string raw = lt_wire_string(adds_bos ? input->prompt : input->text);
    if (message->kind_case == LT__REQUEST__KIND_GENERATE && (status = refuse_image(raw, error)) < 0)
        return status;
    lt_cache_user user = cache_user_of(request, served->token_cache);
    return lt_text_encode_raw_cached(text, raw, adds_bos, user.cache ? &user : NULL, max_tokens, prompt, error);
}

static int detokenize(lt_request *request, const lt_served *served) {
    const lt_token_list *tokens = &request->tokenized;
    lt_error *error = &request->error;
    if (!served->text)
        return lt_fail(error, -ENOTSUP, "this model has no tokenizer");
    if (lt_validate_ids("tokens", tokens->ids, tokens->count, served->info.vocab, error) < 0)
        return -EINVAL;
    size_t bytes = 0;
    for (size_t i = 0; i < tokens->count; i++)
        bytes += lt_text_token(served->text, tokens->ids[i]).size;
    if (bytes > MAX_DETOKENIZED_BYTES)
        return lt_fail(error, -EMSGSIZE, "the tokens' text is over the limit of %d MiB", MAX_DETOKENIZED_BYTES >> 20);
    return lt_text_decode(served->text, tokens->ids, tokens->count, &request->detokenized, &request->detokenized_size,
                          error);
}

int lt_input_tokenize(lt_request *request, const lt_served *served) {
    const Lt__Tokenize *given = request->message->tokenize;
    lt_prompt prompt = {0};
    lt_transcript transcript = {0};
    int status = lt_validate_known(&given->base, &request->error);
    if (status == 0)
        status = lt_validate_tenant(given->tenant, given->cache_salt, &request->error);
    if (status == 0)
        status = lt_input_encode(request, served, MAX_TOKENIZED, &transcript, &prompt);
    lt_transcript_release(&transcript);
    if (status == -E2BIG)
        return lt_fail(&request->error, -EMSGSIZE, "the input has more than %d tokens", MAX_TOKENIZED);
    request->tokenized = prompt.tokens;
    return status == 0 && given->decode ? detokenize(request, served) : status;
}
