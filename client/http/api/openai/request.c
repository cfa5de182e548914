#include "client/http/api/openai/request.h"

#include "client/http/api/settings.h"
#include "client/lib/request_json.h"

#include <errno.h>

enum { DEFAULT_COMPLETION_TOKENS = 16 };

/* Each prompt of a list gets a copy of the settings. */
enum { MAX_COPIED_SETTINGS_BYTES = 4 << 20 };

static int add_prompt(lt_api_request *request, const lt_request_keys *keys, latent_request **prompt, lt_error *error) {
    *prompt = request->prompts[request->prompt_count++] = latent_request_new();
    return lt_request_json_fill(*prompt, keys, error);
}

static int read_chat(lt_openai_request *own, lt_request_keys *keys, lt_api_request *request, lt_error *error) {
    const lt_setting *settings = keys->settings;
    if (!lt_json_member(keys->chat, "messages"))
        return lt_api_must_be("messages", "given", error);
    if (lt_request_keys_refuse(keys, LT_KEY_PROMPT, error) < 0 || lt_request_keys_refuse(keys, LT_KEY_ECHO, error) < 0)
        return -ENOTSUP;
    lt_api_take(keys, LT_KEY_PROMPT);
    if (lt_api_read_flag(settings[LT_KEY_LOGPROBS], &own->wants_logprobs, error) < 0)
        return -EINVAL;
    if (!own->wants_logprobs && !lt_json_asks_for_nothing(settings[LT_KEY_TOP_LOGPROBS].value))
        return lt_api_must_be("logprobs", "true for top_logprobs", error);
    own->hides_reasoning = json_is_false(settings[LT_KEY_INCLUDE_REASONING].value);
    return add_prompt(request, keys, &(latent_request *){NULL}, error);
}

static size_t settings_bytes(const lt_request_keys *keys) {
    size_t bytes = 0;
    for (lt_key key = 0; key < LT_KEYS; key++)
        if (keys->settings[key].value)
            bytes += json_dumpb(keys->settings[key].value, NULL, 0, JSON_COMPACT | JSON_ENCODE_ANY);
    return bytes;
}

/* `input` is a text or a list of token ids. */
static int add_completion(lt_openai_request *own, lt_request_keys *keys, json_t *input, int32_t top_count,
                          lt_api_request *request, lt_error *error) {
    keys->settings[LT_KEY_PROMPT] = (lt_setting){"prompt", json_is_string(input) ? input : NULL};
    keys->settings[LT_KEY_TOKENS] = (lt_setting){"prompt", json_is_array(input) ? input : NULL};
    latent_request *prompt;
    int status = add_prompt(request, keys, &prompt, error);
    if (status < 0)
        return status;
    if (!keys->settings[LT_KEY_MAX_TOKENS].name)
        latent_request_set_max_tokens(prompt, DEFAULT_COMPLETION_TOKENS);
    latent_request_set_logprobs(prompt, own->wants_logprobs);
    latent_request_set_top_logprobs(prompt, top_count);
    if (!own->echoed_texts)
        return 0;
    latent_request_set_echo_prompt(prompt, true);
    latent_request_set_prompt_logprobs(prompt, own->wants_logprobs);
    latent_request_set_prompt_top_logprobs(prompt, top_count);
    bool is_kept = json_array_append(own->echoed_texts, json_is_string(input) ? input : json_null()) == 0;
    return is_kept ? 0 : lt_fail(error, -ENOMEM, "out of memory");
}

static int read_completion(lt_openai_request *own, lt_request_keys *keys, lt_api_request *request, lt_error *error) {
    json_t *prompt = lt_api_take(keys, LT_KEY_PROMPT).value, *logprobs = lt_api_take(keys, LT_KEY_LOGPROBS).value;
    bool is_one = json_is_string(prompt) || json_is_number(json_array_get(prompt, 0)), echoes;
    size_t count = is_one ? 1 : json_array_size(prompt);
    bool is_valid = count > 0;
    for (size_t i = 0; !is_one && i < count; i++)
        is_valid &= json_is_string(json_array_get(prompt, i)) || json_is_array(json_array_get(prompt, i));
    if (!is_valid)
        return lt_api_must_be("prompt", "a text, a list of token ids, or a list of either", error);
    if (count * request->choices > LT_API_MAX_CHOICES)
        return lt_api_must_be("prompt", "a shorter list: one request may have 256 choices", error);
    if (count > 1 && count * settings_bytes(keys) > MAX_COPIED_SETTINGS_BYTES)
        return lt_fail(error, -EMSGSIZE, "the number of prompts times the size of the other keys may be %d MiB at most",
                       MAX_COPIED_SETTINGS_BYTES >> 20);
    json_int_t top_count = json_integer_value(logprobs);
    if (logprobs && (!json_is_integer(logprobs) || top_count < 0 || top_count > INT32_MAX))
        return lt_api_must_be("logprobs", "a whole number", error);
    if (!lt_json_asks_for_nothing(keys->settings[LT_KEY_TOP_LOGPROBS].value))
        return lt_api_must_be("top_logprobs", "left out of a completion, whose logprobs is that number", error);
    if (lt_api_read_flag(keys->settings[LT_KEY_ECHO], &echoes, error) < 0)
        return -EINVAL;
    if (echoes && !(own->echoed_texts = json_array()))
        return lt_fail(error, -ENOMEM, "out of memory");
    own->wants_logprobs = logprobs != NULL;
    int status = 0;
    for (size_t i = 0; i < count && status == 0; i++)
        status =
            add_completion(own, keys, is_one ? prompt : json_array_get(prompt, i), (int32_t)top_count, request, error);
    return status;
}

bool lt_openai_request_parse(lt_openai_request *own, json_t *body, lt_api_request *request, lt_http_error *error) {
    lt_request_keys keys;
    lt_error cause;
    int status = lt_api_read_keys(body, NULL, &keys, request, &cause);
    own->streams = request->streams;
    lt_setting usage = {"stream_options.include_usage",
                        lt_json_member(keys.settings[LT_KEY_STREAM_OPTIONS].value, "include_usage")};
    if (status == 0)
        status = lt_api_read_flag(usage, &own->streams_usage, &cause);
    if (status == 0)
        status = (own->is_chat ? read_chat : read_completion)(own, &keys, request, &cause);
    lt_request_keys_release(&keys);
    request->needs_vocabulary = own->wants_logprobs || own->echoed_texts;
    return lt_http_check_parsed(error, status, &cause);
}

void lt_openai_request_release(lt_openai_request *own) {
    json_decref(own->echoed_texts);
    own->echoed_texts = NULL;
}
