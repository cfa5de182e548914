/* The tables follow the request schemas of OpenAI, DeepSeek, OpenRouter, vLLM, SGLang, llama.cpp and Ollama. */
#include "client/lib/request_keys.h"

#include "base/integer.h"
#include "base/json_text.h"

#include <errno.h>
#include <stdio.h>

/* Each list is of names with a space on either side. */
static const char *const spellings[LT_KEYS] = {
    [LT_KEY_TOKENS] = " tokens ",
    [LT_KEY_PROMPT] = " prompt ",
    [LT_KEY_TEXT] = " text ",
    [LT_KEY_SUFFIX] = " suffix ",
    [LT_KEY_MAX_TOKENS] = " max_tokens max_completion_tokens max_new_tokens max_output_tokens n_predict num_predict ",
    [LT_KEY_MIN_TOKENS] = " min_tokens min_new_tokens ",
    [LT_KEY_THINKING_BUDGET] = " thinking_budget thinking_token_budget reasoning_budget thinking.budget_tokens ",
    [LT_KEY_TEMPERATURE] = " temperature ",
    [LT_KEY_TOP_P] = " top_p ",
    [LT_KEY_TOP_K] = " top_k ",
    [LT_KEY_MIN_P] = " min_p ",
    [LT_KEY_REPETITION_PENALTY] = " repetition_penalty repeat_penalty ",
    [LT_KEY_FREQUENCY_PENALTY] = " frequency_penalty ",
    [LT_KEY_PRESENCE_PENALTY] = " presence_penalty ",
    [LT_KEY_SEED] = " seed sampling_seed ",
    [LT_KEY_LOGIT_BIAS] = " logit_bias ",
    [LT_KEY_STOP] = " stop stop_sequences ",
    [LT_KEY_STOP_TOKENS] = " stop_tokens stop_token_ids ",
    [LT_KEY_IGNORE_EOS] = " ignore_eos ",
    [LT_KEY_LOGPROBS] = " logprobs ",
    [LT_KEY_TOP_LOGPROBS] = " top_logprobs ",
    [LT_KEY_PROMPT_LOGPROBS] = " prompt_logprobs ",
    [LT_KEY_PRIORITY] = " priority ",
    [LT_KEY_TENANT] = " tenant ",
    [LT_KEY_CACHE_SALT] = " cache_salt extra_key ",
    [LT_KEY_JSON_SCHEMA] = " json_schema guided_json structured_outputs.json ",
    [LT_KEY_RESPONSE_FORMAT] = " response_format ",
    [LT_KEY_FORMAT] = " format structured_outputs.json_object ",
    [LT_KEY_REGEX] = " regex guided_regex structured_outputs.regex ",
    [LT_KEY_ONE_OF] = " one_of guided_choice structured_outputs.choice ",
    [LT_KEY_ADD_SPECIAL_TOKENS] = " add_special_tokens ",
    [LT_KEY_THINKING] = " thinking thinking.type enable_thinking think reasoning reasoning.enabled reasoning.enable ",
    [LT_KEY_REASONING_EFFORT] = " reasoning_effort reasoning.effort reasoning.reasoning_effort ",
    [LT_KEY_PENALTY_WINDOW] = " repeat_last_n ",
    [LT_KEY_MODEL] = " model ",
    [LT_KEY_N] = " n n_cmpl ",
    [LT_KEY_BEST_OF] = " best_of ",
    [LT_KEY_ECHO] = " echo ",
    [LT_KEY_STREAM] = " stream ",
    [LT_KEY_STREAM_OPTIONS] = " stream_options ",
    [LT_KEY_INCLUDE_REASONING] = " include_reasoning reasoning.exclude ",
};

/* Objects whose members count as the request's own keys, and those whose members are known as OBJECT.MEMBER. */
static const char flattened_objects[] = " options sampling_params extra_body ";
static const char dotted_objects[] = " thinking reasoning structured_outputs ";

/* The members of chat_template_kwargs that lt_chat_from_json reads. */
static const char template_arguments[] = " thinking enable_thinking thinking_mode drop_thinking reasoning_effort"
                                         " add_generation_prompt continue_final_message ";

/* Keys that would change the answer, by the value with which they change nothing. */
static const struct {
    const char *neutral; /* as JSON; NULL for any value that asks for nothing */
    const char *names;
} unsupported[] = {
    {NULL, /* other inputs, and changes to the prompt */
     " audio images documents input_ids prompt_token_ids prompt_embeds system template context task"
     " chat_template truncate_prompt_tokens lora lora_path session_params functions function_call plugins transforms "},
    {NULL, /* other constraints */
     " ebnf grammar structural_tag guided_grammar guided_whitespace_pattern structured_outputs"
     " structured_outputs.grammar structured_outputs.structural_tag structured_outputs.whitespace_pattern"
     " structured_outputs.disable_any_whitespace structured_outputs.disable_additional_properties"
     " bad_words allowed_token_ids "},
    {NULL, /* samplers */
     " use_beam_search top_a mirostat dry_multiplier xtc_probability dynatemp_range no_repeat_ngram_size"
     " logits_processors custom_logit_processor watermark watermarking "},
    {NULL, /* where the reply ends, and what it holds */
     " stop_regex include_stop_str_in_output no_stop_trim repetition_detection n_indent"
     " n_probs post_sampling_probs logprob_token_ids return_token_ids return_tokens_as_token_ids"
     " return_hidden_states "},
    {"1", " typical_p tfs_z length_penalty "},
    {"-1", " top_n_sigma adaptive_target t_max_predict_ms "},
    {"true", " do_sample skip_special_tokens separate_reasoning "},
    {"[\"text\"]", " modalities "},
    {"null", " web_search_options reasoning.max_tokens "},
};

/* Keys that clients often send and that leave the answer as it is, so that they are not worth a line in the log. */
static const char harmless[] = " id user metadata store service_tier safety_identifier prediction prompt_cache_key"
                               " prompt_cache_retention request_id rid session_id cache_prompt keep_alive"
                               " prompt_cache_options client_metadata reasoning.summary ";

enum { MAX_NAME_BYTES = 48 };

bool lt_is_listed(const char *list, const char *name) {
    char spaced[MAX_NAME_BYTES + 3];
    if (strlen(name) > MAX_NAME_BYTES || strchr(name, ' '))
        return false;
    snprintf(spaced, sizeof spaced, " %s ", name);
    return strstr(list, spaced) != NULL;
}

static lt_key find_key(const char *name) {
    lt_key key = 0;
    while (key < LT_KEYS && !lt_is_listed(spellings[key], name))
        key++;
    return key;
}

static size_t find_unsupported(const char *name) {
    size_t i = 0;
    while (i < LT_COUNT(unsupported) && !lt_is_listed(unsupported[i].names, name))
        i++;
    return i;
}

bool lt_is_request_key(const char *name) {
    return lt_is_chat_key(name) || find_key(name) < LT_KEYS || find_unsupported(name) < LT_COUNT(unsupported);
}

bool lt_json_asks_for_nothing(const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == 0;
    return !json_is_true(value) && json_string_length(value) + json_array_size(value) + json_object_size(value) == 0;
}

bool lt_json_is_word(const json_t *value, const char *word) {
    return json_is_string(value) &&
           lt_string_equal((lt_string){json_string_value(value), json_string_length(value)}, lt_string_of(word));
}

/* 1 and 1.0 are the same. */
static bool is_same(const json_t *a, const json_t *b) {
    if (json_is_real(a) || json_is_real(b))
        return json_is_number(a) && json_is_number(b) && json_number_value(a) == json_number_value(b);
    return json_equal(a, b);
}

static int not_supported(const char *name, lt_error *error) {
    return lt_fail(error, -ENOTSUP, "%s is not supported", name);
}

int lt_request_keys_refuse(const lt_request_keys *keys, lt_key key, lt_error *error) {
    const lt_setting *setting = &keys->settings[key];
    return lt_json_asks_for_nothing(setting->value) ? 0 : not_supported(setting->name, error);
}

static bool is_neutral(const json_t *value, const char *neutral) {
    if (json_is_null(value) || !neutral)
        return lt_json_asks_for_nothing(value);
    json_t *wanted = lt_json_parse(lt_string_of(neutral));
    bool is_wanted = is_same(value, wanted);
    json_decref(wanted);
    return is_wanted;
}

/* Puts a value in the form that our own spelling has. It may move it to another key. */
static json_t *translate(const char *name, json_t *value, lt_key *key) {
    bool is_negative = json_is_integer(value) && json_integer_value(value) < 0;
    if (json_is_null(value) || (is_negative && lt_is_listed(" n_predict num_predict ", name)))
        return NULL;
    /* A random seed and no budget, in vLLM, llama.cpp and Ollama. */
    if ((*key == LT_KEY_SEED || *key == LT_KEY_THINKING_BUDGET) && json_integer_value(value) == -1)
        return NULL;
    if ((*key == LT_KEY_REGEX || *key == LT_KEY_ONE_OF || *key == LT_KEY_FORMAT) && lt_json_asks_for_nothing(value))
        return NULL;
    if (*key == LT_KEY_THINKING && (lt_json_is_word(value, "enabled") || lt_json_is_word(value, "disabled")))
        return json_boolean(lt_json_is_word(value, "enabled"));
    if (!strcmp(name, "think") && json_is_string(value))
        *key = LT_KEY_REASONING_EFFORT;
    if (!strcmp(name, "reasoning.exclude") && json_is_boolean(value))
        return json_boolean(json_is_false(value));
    return value;
}

int lt_request_keys_set(lt_request_keys *keys, lt_key key, const char *name, json_t *value, lt_error *error) {
    lt_setting *setting = &keys->settings[key];
    if (!setting->value) {
        *setting = (lt_setting){name, value};
    } else if (key == LT_KEY_MAX_TOKENS && json_is_number(value) && json_is_number(setting->value)) {
        if (json_number_value(value) < json_number_value(setting->value))
            *setting = (lt_setting){name, value};
    } else if (value && !is_same(value, setting->value)) {
        return lt_fail(error, -EINVAL, "%s contradicts %s", name, setting->name);
    }
    return 0;
}

static int pass_over(const lt_request_keys *keys, const char *name, lt_error *error) {
    if (!keys->options.on_unknown)
        return lt_fail(error, -EINVAL, "unknown key \"%.100s\"", name);
    keys->options.on_unknown(name);
    return 0;
}

/* `full_name` has the name of a dotted object before `name`. */
static int read_key(lt_request_keys *keys, const char *full_name, const char *name, json_t *value, lt_error *error) {
    lt_key key = find_key(full_name);
    if (key < LT_KEYS) {
        value = translate(full_name, value, &key);
        return lt_request_keys_set(keys, key, name, value, error);
    }
    if (lt_is_chat_key(full_name)) {
        const json_t *earlier = lt_json_member(keys->chat, name);
        if (earlier && !json_is_null(value) && !is_same(earlier, value))
            return lt_fail(error, -EINVAL, "%s is given twice", name);
        return earlier || json_object_set(keys->chat, name, value) == 0 ? 0 : lt_fail(error, -ENOMEM, "out of memory");
    }
    size_t group = find_unsupported(full_name);
    if (group < LT_COUNT(unsupported))
        return is_neutral(value, unsupported[group].neutral) ? 0 : not_supported(full_name, error);
    return json_is_null(value) || lt_is_listed(harmless, full_name) ? 0 : pass_over(keys, full_name, error);
}

static int read_member(lt_request_keys *keys, const char *name, json_t *value, lt_error *error) {
    if (!json_is_object(value) || !lt_is_listed(dotted_objects, name))
        return read_key(keys, name, name, value, error);
    const char *inner_name;
    json_t *inner;
    json_object_foreach(value, inner_name, inner) {
        char full_name[2 * MAX_NAME_BYTES + 2];
        snprintf(full_name, sizeof full_name, "%s.%s", name, inner_name);
        int status = read_key(keys, full_name, name, inner, error);
        if (status < 0)
            return status;
    }
    return 0;
}

static int read_flattened(lt_request_keys *keys, json_t *object, lt_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value) {
        int status = read_member(keys, name, value, error);
        if (status < 0)
            return status;
    }
    return 0;
}

/* Penalties here look at the whole context. */
static int check_penalty_window(const lt_setting *settings, lt_error *error) {
    const json_t *window = settings[LT_KEY_PENALTY_WINDOW].value,
                 *repetition = settings[LT_KEY_REPETITION_PENALTY].value;
    bool penalises = (repetition && json_number_value(repetition) != 1) ||
                     !lt_json_asks_for_nothing(settings[LT_KEY_FREQUENCY_PENALTY].value) ||
                     !lt_json_asks_for_nothing(settings[LT_KEY_PRESENCE_PENALTY].value);
    if (penalises && window && json_number_value(window) != -1)
        return lt_fail(error, -ENOTSUP, "repeat_last_n is not supported: penalties apply to the whole context");
    return 0;
}

static int add_thinking_to_chat(lt_request_keys *keys, lt_error *error) {
    const lt_setting *thinking = &keys->settings[LT_KEY_THINKING], *effort = &keys->settings[LT_KEY_REASONING_EFFORT];
    if (thinking->value && !json_is_boolean(thinking->value))
        return lt_fail(error, -EINVAL,
                       "%s must be true or false, or an object whose type is \"enabled\" or \"disabled\"",
                       thinking->name);
    if ((thinking->value && json_object_set(keys->chat, "thinking", thinking->value) < 0) ||
        (effort->value && json_object_set(keys->chat, "reasoning_effort", effort->value) < 0))
        return lt_fail(error, -ENOMEM, "out of memory");
    return 0;
}

int lt_request_keys_read(json_t *object, lt_key_options options, lt_request_keys *keys, lt_error *error) {
    *keys = (lt_request_keys){.chat = json_object(), .options = options};
    if (!keys->chat)
        return lt_fail(error, -ENOMEM, "out of memory");
    if (!json_is_object(object))
        return lt_fail(error, -EINVAL, "a request must be a JSON object");
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value) {
        if (options.own_keys && lt_is_listed(options.own_keys, name))
            continue;
        bool is_flattened = json_is_object(value) && lt_is_listed(flattened_objects, name);
        int status = is_flattened ? read_flattened(keys, value, error) : read_member(keys, name, value, error);
        if (status < 0)
            return status;
    }
    json_object_foreach(lt_json_member(keys->chat, "chat_template_kwargs"), name, value) {
        if (!lt_is_listed(template_arguments, name) && pass_over(keys, name, error) < 0)
            return -EINVAL;
    }
    int status = check_penalty_window(keys->settings, error);
    return status < 0 ? status : add_thinking_to_chat(keys, error);
}

void lt_request_keys_release(lt_request_keys *keys) {
    json_decref(keys->chat);
    keys->chat = NULL;
}
