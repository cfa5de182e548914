#include "client/http/api/settings.h"

#include "base/integer.h"

#include <errno.h>
#include <stdio.h>

int lt_api_must_be(const char *key, const char *wanted, lt_error *error) {
    return lt_fail(error, -EINVAL, "%s must be %s", key, wanted);
}

lt_string lt_api_text(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return (lt_string){json_is_string(value) ? json_string_value(value) : "", json_string_length(value)};
}

bool lt_api_has_type(const json_t *object, const char *type) {
    return lt_json_is_word(json_object_get(object, "type"), type);
}

int lt_api_read_flag(lt_setting setting, bool *flag, lt_error *error) {
    *flag = json_is_true(setting.value);
    return !setting.value || json_is_boolean(setting.value) ? 0 : lt_api_must_be(setting.name, "true or false", error);
}

int lt_api_refuse_members(const json_t *object, const char *const *names, const char *why, lt_error *error) {
    for (; *names; names++)
        if (!lt_json_asks_for_nothing(json_object_get(object, *names)))
            return lt_fail(error, -ENOTSUP, "%s is not supported: %s", *names, why);
    return 0;
}

lt_setting lt_api_take(lt_request_keys *keys, lt_key key) {
    lt_setting setting = keys->settings[key];
    keys->settings[key] = (lt_setting){0};
    return setting;
}

/* `latent batch` has these keys, but they are not the caller's to set. */
static int drop_private_keys(lt_request_keys *keys, lt_error *error) {
    lt_api_take(keys, LT_KEY_TENANT);
    static const lt_key refused[] = {LT_KEY_TOKENS, LT_KEY_TEXT, LT_KEY_PROMPT_LOGPROBS};
    for (size_t i = 0; i < LT_COUNT(refused); i++) {
        if (lt_request_keys_refuse(keys, refused[i], error) < 0)
            return -ENOTSUP;
        lt_api_take(keys, refused[i]);
    }
    return 0;
}

int lt_api_read_keys(json_t *body, const char *own_keys, lt_request_keys *keys, lt_api_request *request,
                     lt_error *error) {
    int status = lt_request_keys_read(body, (lt_key_options){own_keys, lt_log_unknown_key}, keys, error);
    if (status < 0)
        return status;
    const lt_setting *settings = keys->settings;
    /* Clients spell out defaults: vLLM's priority is 0, and an empty field of a form gives an empty stop string. */
    if (lt_json_asks_for_nothing(settings[LT_KEY_PRIORITY].value))
        lt_api_take(keys, LT_KEY_PRIORITY);
    if (lt_json_asks_for_nothing(settings[LT_KEY_STOP].value))
        lt_api_take(keys, LT_KEY_STOP);

    const json_t *model = settings[LT_KEY_MODEL].value;
    if (model && !json_is_string(model))
        return lt_api_must_be("model", "a string", error);
    snprintf(request->model, sizeof request->model, "%s", model ? json_string_value(model) : "");

    const json_t *n = settings[LT_KEY_N].value, *best_of = settings[LT_KEY_BEST_OF].value;
    json_int_t choices = n ? json_integer_value(n) : 1;
    if (choices < 1 || choices > LT_API_MAX_CHOICES)
        return lt_api_must_be(settings[LT_KEY_N].name, "a whole number from 1 to 256", error);
    if (best_of && json_integer_value(best_of) != choices)
        return lt_api_must_be("best_of", "equal to n", error);
    request->choices = (size_t)choices;

    status = lt_api_read_flag(settings[LT_KEY_STREAM], &request->streams, error);
    return status < 0 ? status : drop_private_keys(keys, error);
}
