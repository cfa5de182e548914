#include "client/common/request_json.h"

#include "base/integer.h"
#include "client/common/arguments.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A key's reader. The value is never null: null means that the key is absent. */
typedef int key_reader(latent_request *request, const char *key, json_t *value, lt_error *error);

static int wrong_type(const char *key, const char *wanted, lt_error *error) {
    return lt_fail(error, -EINVAL, "%s must be %s", key, wanted);
}

static bool is_word(const json_t *value, const char *word) {
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           !strcmp(json_string_value(value), word);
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

static int read_ids(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (!json_is_array(value))
        return wrong_type(key, "a list of token ids", error);
    size_t count = json_array_size(value);
    int32_t *ids = calloc(count + 1, sizeof *ids);
    if (!ids)
        return lt_fail(error, -ENOMEM, "out of memory");
    int result = 0;
    for (size_t i = 0; i < count && result == 0; i++)
        if ((result = to_int32("", json_array_get(value, i), &ids[i], error)) < 0)
            lt_error_set(error, "%s[%zu]%s", key, i, error->message);
    if (!strcmp(key, "tokens"))
        latent_request_set_tokens(request, ids, count);
    else
        for (size_t i = 0; i < count; i++)
            latent_request_add_stop_token(request, ids[i]);
    free(ids);
    return result;
}

static int read_stop(latent_request *request, const char *key, json_t *value, lt_error *error) {
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_string(stop))
            return wrong_type(key, "a string or a list of strings", error);
        latent_request_add_stop(request, json_string_value(stop), json_string_length(stop));
    }
    return 0;
}

static int read_logit_bias(latent_request *request, const char *key, json_t *value, lt_error *error) {
    if (!json_is_object(value))
        return wrong_type(key, "an object from token ids to numbers", error);
    const char *name;
    json_t *entry;
    json_object_foreach(value, name, entry) {
        int64_t token;
        float bias;
        if (!lt_cli_read_integer(name, INT32_MIN, INT32_MAX, &token))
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
    if (!is_word(value, "interactive") && !is_word(value, "background"))
        return wrong_type(key, "\"interactive\" or \"background\"", error);
    latent_request_set_priority(request, is_word(value, "background") ? LATENT_BACKGROUND : LATENT_INTERACTIVE);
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
    if (is_word(type, "json_schema"))
        return read_schema(request, "response_format.json_schema.schema",
                           lt_json_member(lt_json_member(value, "json_schema"), "schema"), error);
    if (is_word(type, "json_object") && lt_json_member(value, "schema")) /* as llama.cpp takes it */
        return read_schema(request, "response_format.schema", lt_json_member(value, "schema"), error);
    if (is_word(type, "json_object"))
        latent_request_set_json_schema(request, "{\"type\":\"object\"}", LATENT_STRLEN);
    else if (!is_word(type, "text"))
        return wrong_type(key, "an object whose type is \"text\", \"json_object\" or \"json_schema\"", error);
    return 0;
}

/* A key has either the setter for its type or a reader of its own. */
static const struct request_key {
    const char *name;
    bool is_input;
    key_reader *read;
    void (*set_bool)(latent_request *, bool);
    void (*set_int)(latent_request *, int32_t);
    void (*set_float)(latent_request *, float);
    void (*set_text)(latent_request *, const char *, size_t);
} keys[] = {
    {"tokens", .is_input = true, .read = read_ids},
    {"prompt", .is_input = true, .set_text = latent_request_set_prompt},
    {"text", .is_input = true, .set_text = latent_request_set_text},
    {"max_tokens", .set_int = latent_request_set_max_tokens},
    {"max_completion_tokens", .set_int = latent_request_set_max_tokens},
    {"temperature", .set_float = latent_request_set_temperature},
    {"top_p", .set_float = latent_request_set_top_p},
    {"top_k", .set_int = latent_request_set_top_k},
    {"min_p", .set_float = latent_request_set_min_p},
    {"repetition_penalty", .set_float = latent_request_set_repetition_penalty},
    {"frequency_penalty", .set_float = latent_request_set_frequency_penalty},
    {"presence_penalty", .set_float = latent_request_set_presence_penalty},
    {"seed", .read = read_seed},
    {"logit_bias", .read = read_logit_bias},
    {"stop", .read = read_stop},
    {"stop_tokens", .read = read_ids},
    {"ignore_eos", .set_bool = latent_request_set_ignore_eos},
    {"logprobs", .set_bool = latent_request_set_logprobs},
    {"top_logprobs", .set_int = latent_request_set_top_logprobs},
    {"prompt_logprobs", .set_bool = latent_request_set_prompt_logprobs},
    {"priority", .read = read_priority},
    {"tenant", .set_text = latent_request_set_tenant},
    {"json_schema", .read = read_schema},
    {"response_format", .read = read_response_format},
};

static int apply(latent_request *request, const struct request_key *key, json_t *value, lt_error *error) {
    if (key->read)
        return key->read(request, key->name, value, error);
    int result = 0;
    if (key->set_int) {
        int32_t integer;
        if ((result = to_int32(key->name, value, &integer, error)) == 0)
            key->set_int(request, integer);
    } else if (key->set_float) {
        float number;
        if ((result = to_float(key->name, value, &number, error)) == 0)
            key->set_float(request, number);
    } else if (key->set_bool && json_is_boolean(value)) {
        key->set_bool(request, json_is_true(value));
    } else if (key->set_text && json_is_string(value)) {
        key->set_text(request, json_string_value(value), json_string_length(value));
    } else {
        result = wrong_type(key->name, key->set_bool ? "true or false" : "a string", error);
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

static void add_chat(latent_request *request, const lt_chat *chat) {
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
    if (chat->effort)
        latent_request_set_reasoning_effort(request, lt_effort_name(chat->effort));
}

static int fill_chat(latent_request *request, const json_t *object, lt_unknown_keys unknown, lt_error *error) {
    lt_arena arena = {0};
    lt_chat chat;
    int result = lt_chat_from_json(object, unknown, &arena, &chat, error);
    if (result == 0 && chat.message_count > 0)
        add_chat(request, &chat);
    lt_arena_release(&arena);
    return result;
}

int lt_request_json_fill(latent_request *request, json_t *object, lt_unknown_keys unknown, lt_error *error) {
    if (!json_is_object(object))
        return wrong_type("a request", "a JSON object", error);
    const char *name, *input = lt_json_member(object, "messages") ? "messages" : NULL;
    json_t *value;
    json_object_foreach(object, name, value) {
        if (!strcmp(name, "id") || lt_is_chat_key(name))
            continue;
        size_t i = 0;
        while (i < LT_COUNT(keys) && strcmp(keys[i].name, name) != 0)
            i++;
        if (i == LT_COUNT(keys) && unknown == LT_REFUSE_UNKNOWN_KEYS)
            return lt_fail(error, -EINVAL, "unknown key \"%.100s\"", name);
        if (i == LT_COUNT(keys) || json_is_null(value))
            continue;
        if (keys[i].is_input && input)
            return lt_fail(error, -EINVAL, "a request has one input, not both %s and %s", input, name);
        input = keys[i].is_input ? name : input;
        int result = apply(request, &keys[i], value, error);
        if (result < 0)
            return result;
    }
    if (!input)
        return lt_fail(error, -EINVAL, "a request needs tokens, prompt or messages");
    return fill_chat(request, object, unknown, error);
}
