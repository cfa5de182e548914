#include "client/lib/request_json.h"

#include "base/integer.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A key's reader. The value is never null: null means that the key is absent. */
typedef int key_reader(latent_request *request, const char *key, json_t *value, lt_error *error);

static const char any_object[] = "{\"type\":\"object\"}";

static int wrong_type(const char *key, const char *wanted, lt_error *error) {
    return lt_fail(error, -EINVAL, "%s must be %s", key, wanted);
}

static int to_int32(const char *key, const json_t *value, int32_t *result, lt_error *error) {
    double number = json_number_value(value);
    if (!json_is_number(value) || number != floor(number))
        return wrong_type(key, "an integer", error);
    if (number < INT32_MIN || number > INT32_MAX)
        return lt_fail(error, -EINVAL, "%s is out of range: %.16g", key, number);
    *result = (int32_t)number;
    return 0;
}

static int to_float(const char *key, const json_t *value, float *result, lt_error *error) {
    if (!json_is_number(value))
        return wrong_type(key, "a number", error);
    if (fabs(json_number_value(value)) > FLT_MAX)
        return lt_fail(error, -EINVAL, "%s is out of range: %g", key, json_number_value(value));
    *result = (float)json_number_value(value);
    return 0;
}

int lt_json_read_ids(const char *key, const json_t *value, int32_t **ids, size_t *count, lt_error *error) {
    if (!json_is_array(value))
        return wrong_type(key, "a list of token ids", error);
    if (!(*ids = calloc(json_array_size(value) + 1, sizeof **ids)))
        return lt_fail(error, -ENOMEM, "out of memory");
    *count = json_array_size(value);
    for (size_t i = 0; i < *count; i++)
        if (to_int32("", json_array_get(value, i), *ids + i, error) < 0)
            return lt_fail(error, -EINVAL, "%s[%zu]%s", key, i, error->message);
    return 0;
}

static int read_ids(latent_request *request, const char *key, json_t *value, bool is_input, lt_error *error) {
    int32_t *ids = NULL;
    size_t count = 0;
    int result = lt_json_read_ids(key, value, &ids, &count, error);
    if (is_input && result == 0)
        latent_request_set_tokens(request, ids, count);
    for (size_t i = 0; !is_input && i < count; i++)
        latent_request_add_stop_token(request, ids[i]);
    free(ids);
    return result;
}

static int read_tokens(latent_request *request, const char *key, json_t *value, lt_error *error) {
    return read_ids(request, key, value, true, error);
}

static int read_stop_tokens(latent_request *request, const char *key, json_t *value, lt_error *error) {
    return read_ids(request, key, value, false, error);
}

static int read_texts(latent_request *request, const char *key, json_t *value,
                      void (*add)(latent_request *, const char *, size_t), lt_error *error) {
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    for (size_t i = 0; i < count; i++) {
        const json_t *text = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_string(text))
            return wrong_type(key, "a string or a list of strings", error);
        add(request, json_string_value(text), json_string_length(text));
    }
    return 0;
}

static int read_stop(latent_request *request, const char *key, json_t *value, lt_error *error) {
    return read_texts(request, key, value, latent_request_add_stop, error);
}

static int read_one_of(latent_request *request, const char *key, json_t *value, lt_error *error) {
    return read_texts(request, key, value, latent_request_add_one_of, error);
}

static int read_logit_bias(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (!json_is_object(value))
        return wrong_type(key, "an object from token ids to numbers", error);
    const char *name;
    json_t *entry;
    json_object_foreach(value, name, entry) {
        char *end;
        long long token = strtoll(name, &end, 10);
        float bias;
        if (end == name || *end || token < INT32_MIN || token > INT32_MAX)
            return lt_fail(error, -EINVAL, "%s: \"%.100s\" is not a token id", key, name);
        if (to_float(name, entry, &bias, error) < 0)
            return lt_fail(error, -EINVAL, "%s: the bias of %s", key, error->message);
        latent_request_add_logit_bias(request, (int32_t)token, bias);
    }
    return 0;
}

static int read_seed(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (!json_is_integer(value))
        return wrong_type(key, "an integer that fits 64 signed bits", error);
    latent_request_set_seed(request, (uint64_t)json_integer_value(value));
    return 0;
}

static int read_priority(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (!lt_json_is_word(value, "interactive") && !lt_json_is_word(value, "background"))
        return wrong_type(key, "\"interactive\" or \"background\"", error);
    latent_request_set_priority(request, lt_json_is_word(value, "background") ? LATENT_BACKGROUND : LATENT_INTERACTIVE);
    return 0;
}

static int read_schema(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (json_is_string(value)) { /* as SGLang takes it */
        latent_request_set_json_schema(request, json_string_value(value), json_string_length(value));
        return 0;
    }
    if (!json_is_object(value) && !json_is_true(value))
        return wrong_type(key, "a JSON schema", error);
    char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    if (!text)
        return lt_fail(error, -ENOMEM, "out of memory");
    latent_request_set_json_schema(request, text, LATENT_STRLEN);
    free(text);
    return 0;
}

static int read_response_format(latent_request *request, const char *key, json_t *value, lt_error *error) {
    const json_t *type = lt_json_member(value, "type");
    if (lt_json_is_word(type, "json_schema"))
        return read_schema(request, "response_format.json_schema.schema",
                           lt_json_member(lt_json_member(value, "json_schema"), "schema"), error);
    if (lt_json_is_word(type, "json_object") && lt_json_member(value, "schema")) /* as llama.cpp takes it */
        return read_schema(request, "response_format.schema", lt_json_member(value, "schema"), error);
    if (lt_json_is_word(type, "json_object"))
        latent_request_set_json_schema(request, any_object, LATENT_STRLEN);
    else if (!lt_json_is_word(type, "text"))
        return wrong_type(key, "an object whose type is \"text\", \"json_object\" or \"json_schema\"", error);
    return 0;
}

/* Ollama's format, which is "json" or a schema, and vLLM's json_object, which is true. */
static int read_format(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (json_is_object(value))
        return read_schema(request, key, value, error);
    if (!lt_json_is_word(value, "json") && !json_is_true(value))
        return wrong_type(key, "\"json\" or a JSON schema", error);
    latent_request_set_json_schema(request, any_object, LATENT_STRLEN);
    return 0;
}

/* A key that concerns the daemon has either the setter for its type or a reader of its own. */
static const struct key_handler {
    key_reader *read;
    void (*set_bool)(latent_request *, bool);
    void (*set_int)(latent_request *, int32_t);
    void (*set_float)(latent_request *, float);
    void (*set_text)(latent_request *, const char *, size_t);
} handlers[LT_KEYS] = {
    [LT_KEY_TOKENS] = {.read = read_tokens},
    [LT_KEY_PROMPT] = {.set_text = latent_request_set_prompt},
    [LT_KEY_TEXT] = {.set_text = latent_request_set_text},
    [LT_KEY_MAX_TOKENS] = {.set_int = latent_request_set_max_tokens},
    [LT_KEY_MIN_TOKENS] = {.set_int = latent_request_set_min_tokens},
    [LT_KEY_THINKING_BUDGET] = {.set_int = latent_request_set_thinking_budget},
    [LT_KEY_TEMPERATURE] = {.set_float = latent_request_set_temperature},
    [LT_KEY_TOP_P] = {.set_float = latent_request_set_top_p},
    [LT_KEY_TOP_K] = {.set_int = latent_request_set_top_k},
    [LT_KEY_MIN_P] = {.set_float = latent_request_set_min_p},
    [LT_KEY_REPETITION_PENALTY] = {.set_float = latent_request_set_repetition_penalty},
    [LT_KEY_FREQUENCY_PENALTY] = {.set_float = latent_request_set_frequency_penalty},
    [LT_KEY_PRESENCE_PENALTY] = {.set_float = latent_request_set_presence_penalty},
    [LT_KEY_SEED] = {.read = read_seed},
    [LT_KEY_LOGIT_BIAS] = {.read = read_logit_bias},
    [LT_KEY_STOP] = {.read = read_stop},
    [LT_KEY_STOP_TOKENS] = {.read = read_stop_tokens},
    [LT_KEY_IGNORE_EOS] = {.set_bool = latent_request_set_ignore_eos},
    [LT_KEY_LOGPROBS] = {.set_bool = latent_request_set_logprobs},
    [LT_KEY_TOP_LOGPROBS] = {.set_int = latent_request_set_top_logprobs},
    [LT_KEY_SUFFIX] = {.set_text = latent_request_set_suffix},
    [LT_KEY_PROMPT_LOGPROBS] = {.set_bool = latent_request_set_prompt_logprobs},
    [LT_KEY_PRIORITY] = {.read = read_priority},
    [LT_KEY_TENANT] = {.set_text = latent_request_set_tenant},
    [LT_KEY_CACHE_SALT] = {.set_text = latent_request_set_cache_salt},
    [LT_KEY_JSON_SCHEMA] = {.read = read_schema},
    [LT_KEY_RESPONSE_FORMAT] = {.read = read_response_format},
    [LT_KEY_FORMAT] = {.read = read_format},
    [LT_KEY_REGEX] = {.set_text = latent_request_set_regex},
    [LT_KEY_ONE_OF] = {.read = read_one_of},
};

static int apply(latent_request *request, const struct key_handler *key, lt_setting setting, lt_error *error) {
    json_t *value = setting.value;
    if (key->read)
        return key->read(request, setting.name, value, error);
    int result = 0;
    if (key->set_int) {
        int32_t integer;
        if ((result = to_int32(setting.name, value, &integer, error)) == 0)
            key->set_int(request, integer);
    } else if (key->set_float) {
        float number;
        if ((result = to_float(setting.name, value, &number, error)) == 0)
            key->set_float(request, number);
    } else if (key->set_bool && json_is_boolean(value)) {
        key->set_bool(request, json_is_true(value));
    } else if (key->set_text && json_is_string(value)) {
        key->set_text(request, json_string_value(value), json_string_length(value));
    } else if (key->set_bool || key->set_text) {
        result = wrong_type(setting.name, key->set_bool ? "true or false" : "a string", error);
    }
    return result;
}

static void add_message(latent_request *request, const lt_message *message) {
    latent_request_add_message(request, lt_chat_role_name(message->role), message->content.data, message->content.size);
    if (message->reasoning.size)
        latent_request_set_reasoning(request, message->reasoning.data, message->reasoning.size);
    if (message->task)
        latent_request_set_task(request, lt_chat_task_name(message->task));
    if (message->tool_call_id.size)
        latent_request_set_tool_call_id(request, message->tool_call_id.data);
    for (size_t i = 0; i < message->tools.count; i++)
        latent_request_add_message_tool(request, message->tools.items[i].function.data, LATENT_STRLEN);
    for (size_t i = 0; i < message->call_count; i++) {
        const lt_tool_call *call = &message->calls[i];
        latent_request_add_tool_call(request, call->id.data, call->name.data, call->arguments.data,
                                     call->arguments.size);
    }
}

void lt_request_set_chat(latent_request *request, const lt_chat *chat) {
    for (size_t i = 0; i < chat->message_count; i++)
        add_message(request, &chat->messages[i]);
    for (size_t i = 0; i < chat->tools.count; i++)
        latent_request_add_tool(request, chat->tools.items[i].function.data, LATENT_STRLEN);
    if (chat->tool_choice)
        latent_request_set_tool_choice(request, (latent_tool_choice)chat->tool_choice,
                                       chat->tool_name.size ? chat->tool_name.data : NULL);
    for (size_t i = 0; i < chat->allowed_tool_count; i++)
        latent_request_allow_tool(request, chat->allowed_tools[i].data);
    if (chat->new_turn)
        latent_request_set_new_turn(request, true);
    if (chat->one_call)
        latent_request_set_parallel_tool_calls(request, false);
    if (chat->thinking)
        latent_request_set_thinking(request, chat->thinking == LT_THINKING_ON);
    if (chat->effort.name)
        latent_request_set_reasoning_effort(request, lt_effort_spell(chat->effort).text);
}

static int fill_chat(latent_request *request, const json_t *object, lt_unknown_keys unknown, lt_error *error) {
    lt_arena arena = {0};
    lt_chat chat;
    int result = lt_chat_from_json(object, unknown, &arena, &chat, error);
    if (result == 0 && chat.message_count > 0)
        lt_request_set_chat(request, &chat);
    lt_arena_release(&arena);
    return result;
}

static int check_one_input(const lt_request_keys *keys, lt_error *error) {
    const char *input = lt_json_member(keys->chat, "messages") ? "messages" : NULL;
    for (lt_key key = LT_KEY_TOKENS; key <= LT_KEY_TEXT; key++) {
        const lt_setting *setting = &keys->settings[key];
        if (setting->value && input)
            return lt_fail(error, -EINVAL, "a request has one input, not both %s and %s", input, setting->name);
        input = setting->value ? setting->name : input;
    }
    return input ? 0 : lt_fail(error, -EINVAL, "a request needs tokens, prompt or messages");
}

/* A second schema would replace the first. Clients add {"type": "json_object"} to one, which a schema narrows. */
static int check_one_schema(const lt_setting *settings, lt_error *error) {
    const json_t *format = settings[LT_KEY_RESPONSE_FORMAT].value;
    int schemas = (settings[LT_KEY_JSON_SCHEMA].value != NULL) +
                  !lt_json_asks_for_nothing(settings[LT_KEY_FORMAT].value) +
                  (lt_json_member(format, "json_schema") || lt_json_member(format, "schema"));
    return schemas <= 1
               ? 0
               : lt_fail(error, -EINVAL, "a request has one schema, in response_format, json_schema or format");
}

int lt_request_json_apply(latent_request *request, const lt_request_keys *keys, lt_error *error) {
    int result = check_one_schema(keys->settings, error);
    bool adds_bos = !json_is_false(keys->settings[LT_KEY_ADD_SPECIAL_TOKENS].value);
    for (lt_key key = 0; key < LT_KEYS && result == 0; key++)
        if (keys->settings[key].value)
            result = apply(request, &handlers[key == LT_KEY_PROMPT && !adds_bos ? LT_KEY_TEXT : key],
                           keys->settings[key], error);
    return result;
}

int lt_request_json_fill(latent_request *request, const lt_request_keys *keys, lt_error *error) {
    int result = check_one_input(keys, error);
    if (result == 0)
        result = lt_request_json_apply(request, keys, error);
    lt_unknown_keys unknown = keys->options.on_unknown ? LT_IGNORE_UNKNOWN_KEYS : LT_REFUSE_UNKNOWN_KEYS;
    return result < 0 ? result : fill_chat(request, keys->chat, unknown, error);
}

int lt_request_json_fill_one(latent_request *request, const lt_request_keys *keys, lt_error *error) {
    for (lt_key key = LT_KEY_N; key <= LT_KEY_ECHO; key++)
        if (json_number_value(keys->settings[key].value) != 1 && lt_request_keys_refuse(keys, key, error) < 0)
            return -ENOTSUP;
    return lt_request_json_fill(request, keys, error);
}
