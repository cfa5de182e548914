#include "model/chat/generation.h"

#include "model/checkpoint/files.h"

#include <errno.h>

bool lt_generation_is_eos(const lt_generation *generation, int32_t token) {
    for (int32_t i = 0; i < generation->eos_count; i++)
        if (generation->eos[i] == token)
            return true;
    return false;
}

int lt_generation_add_eos(lt_generation *generation, int32_t token, lt_error *error) {
    if (lt_generation_is_eos(generation, token))
        return 0;
    if (generation->eos_count == LT_MAX_EOS_TOKENS)
        return lt_fail(error, -EINVAL, "the model has more than %d end-of-sequence ids", LT_MAX_EOS_TOKENS);
    generation->eos[generation->eos_count++] = token;
    return 0;
}

/* eos_token_id is one id or a list. */
static int read_eos(const json_t *file, const char *name, lt_generation *generation, lt_error *error) {
    const json_t *value = json_object_get(file, "eos_token_id");
    if (!value || json_is_null(value))
        return 0;
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    for (size_t i = 0; i < count; i++) {
        int32_t token = lt_json_index(json_is_array(value) ? json_array_get(value, i) : value, INT32_MAX);
        if (token < 0)
            return lt_fail(error, -EINVAL, "%s: eos_token_id must be a token id or a list of them", name);
        if (lt_generation_add_eos(generation, token, error) < 0)
            return -EINVAL;
    }
    return 0;
}

static int read_number(const json_t *file, const char *key, double low, double high, float *number, lt_error *error) {
    const json_t *value = json_object_get(file, key);
    if (!value || json_is_null(value))
        return 0;
    if (!json_is_number(value) || json_number_value(value) < low || json_number_value(value) > high)
        return lt_fail(error, -EINVAL, "generation_config.json: %s must be a number from %g to %g", key, low, high);
    *number = (float)json_number_value(value);
    return 0;
}

static int read_sampling(const json_t *file, lt_generation *generation, lt_error *error) {
    float top_k = 0;
    if (read_number(file, "temperature", 0, 100, &generation->temperature, error) < 0 ||
        read_number(file, "top_p", 1e-9, 1, &generation->top_p, error) < 0 ||
        read_number(file, "min_p", 0, 1, &generation->min_p, error) < 0 ||
        read_number(file, "top_k", -1, 1 << 24, &top_k, error) < 0 ||
        read_number(file, "repetition_penalty", 0.01, 100, &generation->repetition_penalty, error) < 0)
        return -EINVAL;
    generation->top_k = top_k > 0 ? (int32_t)top_k : 0;
    if (json_is_false(json_object_get(file, "do_sample")))
        generation->temperature = 0;
    return 0;
}

int lt_generation_load(const char *dir, lt_generation *generation, lt_error *error) {
    lt_generation fresh = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    json_t *defaults = NULL, *config = NULL;
    int status = lt_folder_read_optional_json(dir, "generation_config.json", &defaults, error);
    if (status == 0)
        status = lt_folder_read_optional_json(dir, "config.json", &config, error);
    if (status == 0)
        status = read_sampling(defaults, &fresh, error);
    if (status == 0)
        status = read_eos(defaults, "generation_config.json", &fresh, error);
    if (status == 0)
        status = read_eos(config, "config.json", &fresh, error);
    if (status == 0)
        *generation = fresh;
    json_decref(defaults);
    json_decref(config);
    return status;
}
