/* Sorts the keys of a request in JSON. Other servers' spellings of a setting are taken as ours, keys that ask for what
 * latentd cannot do are refused, and so are unknown keys, unless the caller takes them. Any thread may call these. */
#pragma once

#include "base/chat_json.h"

typedef enum lt_key {
    /* The input, if it is not messages. */
    LT_KEY_TOKENS,
    LT_KEY_PROMPT,
    LT_KEY_TEXT,

    LT_KEY_SUFFIX,
    LT_KEY_MAX_TOKENS,
    LT_KEY_MIN_TOKENS,
    LT_KEY_THINKING_BUDGET,
    LT_KEY_TEMPERATURE,
    LT_KEY_TOP_P,
    LT_KEY_TOP_K,
    LT_KEY_MIN_P,
    LT_KEY_REPETITION_PENALTY,
    LT_KEY_FREQUENCY_PENALTY,
    LT_KEY_PRESENCE_PENALTY,
    LT_KEY_SEED,
    LT_KEY_LOGIT_BIAS,
    LT_KEY_STOP,
    LT_KEY_STOP_TOKENS,
    LT_KEY_IGNORE_EOS,
    LT_KEY_LOGPROBS,
    LT_KEY_TOP_LOGPROBS,
    LT_KEY_PROMPT_LOGPROBS,
    LT_KEY_PRIORITY,
    LT_KEY_TENANT,
    LT_KEY_CACHE_SALT,
    LT_KEY_RESPONSE_FORMAT, /* before the next two, whose schema narrows its "json_object" */
    LT_KEY_JSON_SCHEMA,
    LT_KEY_FORMAT,
    LT_KEY_REGEX,
    LT_KEY_ONE_OF,
    LT_KEY_ADD_SPECIAL_TOKENS,
    LT_KEY_THINKING,
    LT_KEY_REASONING_EFFORT,
    LT_KEY_PENALTY_WINDOW,

    /* These concern the program that writes the reply, and not the daemon. */
    LT_KEY_MODEL,
    LT_KEY_N,
    LT_KEY_BEST_OF,
    LT_KEY_ECHO,
    LT_KEY_STREAM,
    LT_KEY_STREAM_OPTIONS,
    LT_KEY_INCLUDE_REASONING,
    LT_KEYS
} lt_key;

typedef struct lt_setting {
    const char *name; /* as the caller spelled it; NULL if absent */
    json_t *value;    /* NULL if absent, or null, or a spelling of "no limit" or "no seed" */
} lt_setting;

/* Zero is each field's default. */
typedef struct lt_key_options {
    const char *own_keys;                 /* those that the caller reads itself, as a list for lt_is_listed */
    void (*on_unknown)(const char *name); /* is told of each unknown key, which is then ignored and not refused */
} lt_key_options;

/* It borrows from the request's JSON, which it leaves unchanged. */
typedef struct lt_request_keys {
    lt_setting settings[LT_KEYS];
    json_t *chat; /* an object of the keys for lt_chat_from_json */
    lt_key_options options;
} lt_request_keys;

/* Fails with -EINVAL, -ENOTSUP or -ENOMEM, and a message that starts with the key at fault. Release `keys` whatever the
 * result. */
int lt_request_keys_read(json_t *object, lt_key_options options, lt_request_keys *keys, lt_error *error);
void lt_request_keys_release(lt_request_keys *keys);

/* Adds a setting. Of two limits on tokens the lower holds, and any other setting that is given twice must be equal. */
int lt_request_keys_set(lt_request_keys *keys, lt_key key, const char *name, json_t *value, lt_error *error);

/* Fails with -ENOTSUP unless the setting is absent or asks for nothing. */
int lt_request_keys_refuse(const lt_request_keys *keys, lt_key key, lt_error *error);

/* Whether it is a key that is read or refused. */
bool lt_is_request_key(const char *name);

/* `list` has names with a space on either side, such as " one two ". */
bool lt_is_listed(const char *list, const char *name);

/* NULL, false, 0, or an empty string, list or object: how clients spell out a default. */
bool lt_json_asks_for_nothing(const json_t *value);

bool lt_json_is_word(const json_t *value, const char *word);
