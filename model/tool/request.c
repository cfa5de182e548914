#include "model/tool/request.h"

#include "base/chat_json.h"
#include "model/checkpoint/files.h"

#include <errno.h>
#include <stdlib.h>

/* Words with a space on either side. */
#define OTHER_KEYS                                                                                                     \
    " id tokens prompt suffix text json_schema response_format max_completion_tokens"                                  \
    " max_tokens temperature top_p top_k min_p seed logit_bias repetition_penalty frequency_penalty presence_penalty"  \
    " stop stop_tokens ignore_eos logprobs top_logprobs prompt_logprobs priority tenant "

static bool is_listed(const char *key, const char *list) {
    char word[64];
    return !strchr(key, ' ') && snprintf(word, sizeof word, " %s ", key) < (int)sizeof word && strstr(list, word);
}

static int read_tokens(const lt_text *text, const json_t *list, lt_prompt *prompt, lt_error *error) {
    if (!json_is_array(list))
        return lt_fail(error, -EINVAL, "tokens must be a list of token ids");
    lt_token_list tokens = {0};
    int status = 0;
    for (size_t i = 0; i < json_array_size(list) && status == 0; i++) {
        int32_t id = lt_json_index(json_array_get(list, i), lt_text_vocab(text));
        if (id < 0)
            status = lt_fail(error, -EINVAL, "tokens[%zu] must be an id from 0 to %d", i, lt_text_vocab(text) - 1);
        else if (lt_token_list_append(&tokens, id) < 0)
            status = lt_fail(error, -ENOMEM, "out of memory");
    }
    if (status == 0)
        *prompt = (lt_prompt){.tokens = tokens};
    else
        free(tokens.ids);
    return status;
}

static int encode_input(const lt_text *text, const json_t *request, const lt_chat *chat, lt_prompt *prompt,
                        lt_error *error) {
    const json_t *tokens = lt_json_member(request, "tokens"), *raw = lt_json_member(request, "prompt");
    const json_t *plain = lt_json_member(request, "text");
    if (!!tokens + !!raw + !!plain + (chat->message_count > 0) != 1)
        return lt_fail(error, -EINVAL, "a request needs exactly one of tokens, prompt, text and messages");
    const json_t *suffix = lt_json_member(request, "suffix");
    if (suffix && !(json_is_string(suffix) && json_is_string(raw)))
        return lt_fail(error, -EINVAL, "suffix must be a string, and needs a prompt");
    if (suffix)
        return lt_text_encode_fim(text, lt_json_text(raw), lt_json_text(suffix), SIZE_MAX, prompt, error);
    if (chat->message_count > 0)
        return lt_text_encode_chat(text, chat, SIZE_MAX, prompt, error);
    if (tokens)
        return read_tokens(text, tokens, prompt, error);
    if (!json_is_string(raw ? raw : plain))
        return lt_fail(error, -EINVAL, "%s must be a string", raw ? "prompt" : "text");
    return raw ? lt_text_encode_raw(text, lt_json_text(raw), SIZE_MAX, prompt, error)
               : lt_text_encode(text, lt_json_text(plain), SIZE_MAX, prompt, error);
}

int lt_json_request_encode(const lt_text *text, json_t *request, lt_prompt *prompt, lt_error *error) {
    if (!json_is_object(request))
        return lt_fail(error, -EINVAL, "a request must be a JSON object");
    const char *key;
    json_t *value;
    json_object_foreach(request, key, value) {
        if (!lt_is_chat_key(key) && !is_listed(key, OTHER_KEYS))
            return lt_fail(error, -EINVAL, "unknown key \"%s\"", key);
    }
    lt_arena arena = {0};
    lt_chat chat;
    int status = lt_chat_from_json(request, LT_REFUSE_UNKNOWN_KEYS, &arena, &chat, error);
    if (status == 0)
        status = encode_input(text, request, &chat, prompt, error);
    lt_arena_release(&arena);
    return status;
}
