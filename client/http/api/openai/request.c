#include "client/http/api/openai/request.h"

#include "base/integer.h"
#include "base/json_text.h"
#include "client/common/request_json.h"

#include <errno.h>

enum { MAX_CHOICES = 256, USUAL_COMPLETION_TOKENS = 16 };

/* Each of a prompt's choices gets a copy of it. */
enum { MAX_COPIED_BYTES = 256 << 20 };

/* Unknown keys are ignored, but ignoring these would give another answer than the one asked for. */
static const char *const unsupported_keys[] = {
    "suffix",
    "functions",
    "function_call",
    "audio",
    "min_tokens",
    "use_beam_search",
    "prompt_logprobs",
    "cache_salt",
    "chat_template",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "regex",
    "ebnf",
    "grammar",
    "bad_words",
    "allowed_token_ids",
    "truncate_prompt_tokens",
    "include_stop_str_in_output",
    "no_stop_trim",
    "stop_regex",
    "lora_path",
};

/* Keys of `latent batch` that are not for the caller to set. */
static const char *const private_keys[] = {"tenant", "text", "tokens", "prompt_logprobs"};

bool lt_order_blame(const lt_order *order, lt_problem *problem) {
    size_t size = strspn(problem->message, "abcdefghijklmnopqrstuvwxyz_");
    if (json_object_getn(order->body, problem->message, size))
        snprintf(problem->param, sizeof problem->param, "%.*s", (int)size, problem->message);
    return false;
}

static bool refuse(lt_problem *problem, const char *key, const char *wanted) {
    lt_problem_set(problem, 400, "invalid_request", "%s must be %s", key, wanted);
    snprintf(problem->param, sizeof problem->param, "%s", key);
    return false;
}

static bool asks_for_nothing(const json_t *value) {
    return !value || json_is_false(value) || (json_is_number(value) && json_number_value(value) == 0) ||
           (json_is_string(value) && json_string_length(value) == 0) ||
           (json_is_array(value) && json_array_size(value) == 0);
}

static bool read_flag(const json_t *object, const char *key, bool *flag, lt_problem *problem) {
    const json_t *value = lt_json_member(object, key);
    *flag = json_is_true(value);
    return !value || json_is_boolean(value) || refuse(problem, key, "true or false");
}

static bool read_common(lt_order *order, lt_problem *problem) {
    json_t *body = order->body;
    for (size_t i = 0; i < LT_COUNT(unsupported_keys); i++) {
        if (!asks_for_nothing(lt_json_member(body, unsupported_keys[i]))) {
            lt_problem_set(problem, 400, "unsupported", "%s is not supported", unsupported_keys[i]);
            return lt_order_blame(order, problem);
        }
    }
    for (size_t i = 0; i < LT_COUNT(private_keys); i++)
        json_object_del(body, private_keys[i]);
    json_object_set(body, "stop_tokens", lt_json_member(body, "stop_token_ids"));
    /* Clients spell out defaults: vLLM's priority is 0, and an empty field of a form gives an empty stop string. */
    if (asks_for_nothing(lt_json_member(body, "priority")))
        json_object_del(body, "priority");
    if (asks_for_nothing(lt_json_member(body, "stop")))
        json_object_del(body, "stop");

    const json_t *n = lt_json_member(body, "n"), *best_of = lt_json_member(body, "best_of");
    json_int_t choices = n ? json_integer_value(n) : 1;
    if (choices < 1 || choices > MAX_CHOICES)
        return refuse(problem, "n", "a whole number from 1 to 256");
    if (best_of && json_integer_value(best_of) != choices)
        return refuse(problem, "best_of", "equal to n");
    order->choices_per_prompt = (size_t)choices;
    return read_flag(body, "stream", &order->streams, problem) &&
           read_flag(lt_json_member(body, "stream_options"), "include_usage", &order->streams_usage, problem);
}

/* DeepSeek's API has {"type": "enabled"} for thinking. */
static bool read_thinking(json_t *body, lt_problem *problem) {
    const json_t *thinking = lt_json_member(body, "thinking");
    if (json_is_object(thinking)) {
        const char *type = json_string_value(lt_json_member(thinking, "type"));
        if (!type || (strcmp(type, "enabled") != 0 && strcmp(type, "disabled") != 0))
            return refuse(problem, "thinking", "true, false, or an object whose type is \"enabled\" or \"disabled\"");
        json_object_set_new(body, "thinking", json_boolean(!strcmp(type, "enabled")));
    }
    return true;
}

static bool read_chat(lt_order *order, lt_problem *problem) {
    json_t *body = order->body;
    if (!lt_json_member(body, "messages"))
        return refuse(problem, "messages", "given");
    if (!read_flag(body, "logprobs", &order->wants_logprobs, problem))
        return false;
    if (!order->wants_logprobs && !asks_for_nothing(lt_json_member(body, "top_logprobs")))
        return refuse(problem, "logprobs", "true for top_logprobs");
    const json_t *messages = lt_json_member(body, "messages");
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const char *role = json_string_value(lt_json_member(last, "role"));
    if (json_is_false(lt_json_member(body, "add_generation_prompt")) && role && strcmp(role, "assistant") != 0)
        return refuse(problem, "add_generation_prompt", "true, unless the last message is the assistant's");
    json_object_del(body, "prompt");
    order->prompts = json_pack("[n]");
    return read_thinking(body, problem);
}

static bool read_completion(lt_order *order, lt_problem *problem) {
    json_t *body = order->body, *prompt = lt_json_member(body, "prompt"), *logprobs = lt_json_member(body, "logprobs");
    bool is_one = json_is_string(prompt) || json_is_number(json_array_get(prompt, 0));
    order->prompts = is_one ? json_pack("[O]", prompt) : json_incref(prompt);
    bool is_valid = json_array_size(order->prompts) > 0;
    for (size_t i = 0; i < json_array_size(order->prompts); i++)
        is_valid &=
            json_is_string(json_array_get(order->prompts, i)) || json_is_array(json_array_get(order->prompts, i));
    if (!is_valid)
        return refuse(problem, "prompt", "a text, a list of token ids, or a list of either");
    if (json_array_size(order->prompts) * order->choices_per_prompt > MAX_CHOICES)
        return refuse(problem, "prompt", "a shorter list: one request may have 256 choices");
    if (logprobs && !json_is_integer(logprobs))
        return refuse(problem, "logprobs", "a whole number");
    if (!read_flag(body, "echo", &order->echoes, problem))
        return false;

    order->wants_logprobs = logprobs;
    json_object_del(body, "messages");
    json_object_set(body, "top_logprobs", logprobs ? logprobs : json_null());
    json_object_set_new(body, "logprobs", json_boolean(order->wants_logprobs));
    json_object_set_new(body, "prompt_logprobs", json_boolean(order->wants_logprobs && order->echoes));
    if (!json_object_get(body, "max_tokens") && !lt_json_member(body, "max_completion_tokens"))
        json_object_set_new(body, "max_tokens", json_integer(USUAL_COMPLETION_TOKENS));
    return true;
}

bool lt_order_read(lt_order *order, bool is_chat, const lt_buffer *body, lt_problem *problem) {
    json_error_t syntax;
    lt_string text = lt_without_byte_order_mark((lt_string){body->size ? body->bytes : "", body->size});
    *order = (lt_order){.is_chat = is_chat, .body = lt_json_load(text, JSON_ALLOW_NUL, &syntax)};
    if (!order->body)
        return lt_problem_set(problem, 400, "invalid_request", "the body is not valid JSON: %s at byte %d", syntax.text,
                              syntax.position);
    if (!json_is_object(order->body))
        return lt_problem_set(problem, 400, "invalid_request", "the body must be a JSON object");
    if (!read_common(order, problem))
        return false;
    if (order->choices_per_prompt > 1 && order->choices_per_prompt * body->size > MAX_COPIED_BYTES)
        return lt_problem_set(problem, 413, "too_large", "n times the body's size may be %d MiB at most",
                              MAX_COPIED_BYTES >> 20);
    if (!(is_chat ? read_chat(order, problem) : read_completion(order, problem)))
        return false;
    return order->prompts || lt_problem_no_memory(problem);
}

latent_request *lt_order_request(lt_order *order, size_t prompt, lt_problem *problem) {
    json_t *input = json_array_get(order->prompts, prompt);
    bool adds_bos = !json_is_false(lt_json_member(order->body, "add_special_tokens"));
    json_object_set(order->body, adds_bos ? "prompt" : "text", json_is_string(input) ? input : json_null());
    json_object_set(order->body, adds_bos ? "text" : "prompt", json_null());
    json_object_set(order->body, "tokens", json_is_array(input) ? input : json_null());
    latent_request *request = latent_request_new();
    latent_request_set_echo_prompt(request, order->echoes);
    lt_error error;
    int result = lt_request_json_fill(request, order->body, LT_IGNORE_UNKNOWN_KEYS, &error);
    if (result == 0)
        return request;
    latent_request_free(request);
    if (result == -ENOMEM)
        lt_problem_no_memory(problem);
    else
        lt_problem_set(problem, 400, result == -ENOTSUP ? "unsupported" : "invalid_request", "%s", error.message);
    lt_order_blame(order, problem);
    return NULL;
}

void lt_order_release(lt_order *order) {
    json_decref(order->prompts);
    json_decref(order->body);
    order->prompts = order->body = NULL;
}
