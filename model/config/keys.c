/* See keys.h. */
#include "model/config/keys.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/integer.h"

enum { DIM_MULTIPLE = 16 };

json_t *lt_key(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

json_t *lt_key_object(lt_key_reader *r, const json_t *object, const char *key) {
    json_t *value = lt_key(object, key);
    if (value && !json_is_object(value))
        lt_refuse(r, -EINVAL, "%s must be an object", key);
    return value;
}

static int32_t whole_number(lt_key_reader *r, const json_t *value, const char *key, int32_t low, int32_t high) {
    double number = json_number_value(value);
    if (!value)
        lt_refuse(r, -EINVAL, "%s is missing", key);
    else if (!json_is_number(value) || number != floor(number) || number < low || number > high)
        lt_refuse(r, -EINVAL, "%s must be a whole number from %d to %d", key, low, high);
    else
        return (int32_t)number;
    return LT_MAX(low, 1);
}

int32_t lt_key_int(lt_key_reader *r, const json_t *object, const char *key, int32_t fallback, int32_t low,
                   int32_t high) {
    const json_t *value = lt_key(object, key);
    return !value && fallback != LT_REQUIRED ? fallback : whole_number(r, value, key, low, high);
}

int32_t lt_key_int_at(lt_key_reader *r, const json_t *list, const char *key, int32_t index, int32_t low, int32_t high) {
    char entry[96];
    snprintf(entry, sizeof entry, "entry %d of %s", index, key);
    return whole_number(r, json_array_get(list, (size_t)index), entry, low, high);
}

int32_t lt_key_dim(lt_key_reader *r, const json_t *object, const char *key, int32_t fallback, int32_t high) {
    int32_t value = lt_key_int(r, object, key, fallback, fallback == 0 ? 0 : 1, high);
    if (value % DIM_MULTIPLE || value > high)
        lt_refuse(r, -ENOTSUP, "%s %d is not supported: it must be a multiple of %d, at most %d", key, value,
                  DIM_MULTIPLE, high);
    return value;
}

static double real_from(lt_key_reader *r, const json_t *object, const char *key, double fallback, double least) {
    const json_t *value = lt_key(object, key);
    if (!value && fallback != LT_REQUIRED)
        return fallback;
    double number = json_number_value(value);
    if (!value)
        lt_refuse(r, -EINVAL, "%s is missing", key);
    else if (!json_is_number(value) || number < 0 || (number == 0 && fallback != 0))
        lt_refuse(r, -EINVAL, "%s must be a positive number", key);
    else if (number > 1e15 || (number > 0 && number < least)) /* values derived from it would overflow a float */
        lt_refuse(r, -EINVAL, "%s is %g, but must be from %g to 1e15", key, number, least);
    else
        return number;
    return 1;
}

double lt_key_real(lt_key_reader *r, const json_t *object, const char *key, double fallback) {
    return real_from(r, object, key, fallback, 1e-15);
}

float lt_key_epsilon(lt_key_reader *r, const json_t *object, const char *key, double fallback) {
    return (float)real_from(r, object, key, fallback, 1e-30);
}

bool lt_key_flag(lt_key_reader *r, const json_t *object, const char *key, bool fallback) {
    const json_t *value = lt_key(object, key);
    if (value && !json_is_boolean(value))
        lt_refuse(r, -EINVAL, "%s must be true or false", key);
    return value ? json_is_true(value) : fallback;
}

const char *lt_key_text(lt_key_reader *r, const json_t *object, const char *key, const char *fallback) {
    const json_t *value = lt_key(object, key);
    if (value && !json_is_string(value))
        lt_refuse(r, -EINVAL, "%s must be a string", key);
    return json_is_string(value) ? json_string_value(value) : fallback;
}

int32_t lt_index_in(const char *const *list, const char *text) {
    for (int32_t i = 0; list[i]; i++)
        if (strcmp(list[i], text) == 0)
            return i;
    return -1;
}

int32_t lt_key_layer_choice(lt_key_reader *r, const json_t *object, const char *key, int32_t layer,
                            const char *const *choices) {
    const char *text = json_string_value(json_array_get(lt_key(object, key), (size_t)layer));
    int32_t choice = text ? lt_index_in(choices, text) : -1;
    if (!text)
        lt_refuse(r, -EINVAL, "%s must list a string for each layer, and has none for layer %d", key, layer);
    else if (choice < 0)
        lt_refuse(r, -ENOTSUP, "%s \"%s\" is not supported (layer %d)", key, text, layer);
    return LT_MAX(choice, 0);
}

void lt_expect_text(lt_key_reader *r, const json_t *object, const char *key, const char *only) {
    const char *value = lt_key_text(r, object, key, only);
    if (strcmp(value, only) != 0)
        lt_refuse(r, -ENOTSUP, "%s \"%s\" is not supported (only \"%s\" is)", key, value, only);
}

void lt_expect_number(lt_key_reader *r, const json_t *object, const char *key, double only) {
    const json_t *value = lt_key(object, key);
    if (value && (!json_is_number(value) || fabs(json_number_value(value) - only) > 1e-6 * only))
        lt_refuse(r, -ENOTSUP, "this model is supported only with %s %g", key, only);
}

void lt_expect_flag(lt_key_reader *r, const json_t *object, const char *key, bool only) {
    if (lt_key_flag(r, object, key, only) != only)
        lt_refuse(r, -ENOTSUP, "%s%s is not supported", key, only ? ": false" : "");
}

void lt_expect_unset(lt_key_reader *r, const json_t *object, const char *key) {
    const json_t *value = lt_key(object, key);
    if (json_is_true(value) || json_is_string(value) || json_number_value(value) != 0 || json_array_size(value) ||
        json_object_size(value))
        lt_refuse(r, -ENOTSUP, "%s is not supported", key);
}

void lt_expect_layers(lt_key_reader *r, const json_t *object, const char *key, int32_t layers,
                      const char *const *choices) {
    for (int32_t layer = 0; lt_key(object, key) && layer < layers; layer++)
        lt_key_layer_choice(r, object, key, layer, choices);
}
