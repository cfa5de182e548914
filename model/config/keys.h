/* Typed access to the keys of a JSON config. A null counts as an absent key. The first fault is kept and later reads
 * return harmless values, so that a run of keys needs only one check at its end. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

typedef struct lt_key_reader {
    lt_error *error;
    int status;
} lt_key_reader;

#define lt_refuse(r, code, ...) ((void)((r)->status || ((r)->status = lt_fail((r)->error, (code), __VA_ARGS__))))

/* As a fallback, it makes an absent key a fault. */
enum { LT_REQUIRED = -1 };

/* Upper bounds that keep every product of dimensions within its integer type. */
enum { LT_MAX_HEADS = 1024, LT_MAX_HEAD_DIM = 4096, LT_MAX_WIDTH = 1 << 18, LT_MAX_POSITIONS = 1 << 24 };

/* NULL if the key is absent. */
json_t *lt_key(const json_t *object, const char *key);
json_t *lt_key_object(lt_key_reader *r, const json_t *object, const char *key);

int32_t lt_key_int(lt_key_reader *r, const json_t *object, const char *key, int32_t fallback, int32_t low,
                   int32_t high);
/* A required entry of the `list` that `key` names. */
int32_t lt_key_int_at(lt_key_reader *r, const json_t *list, const char *key, int32_t index, int32_t low, int32_t high);
/* A matrix dimension, which the kernels need to be a multiple of 16. It may be 0 only if its fallback is. */
int32_t lt_key_dim(lt_key_reader *r, const json_t *object, const char *key, int32_t fallback, int32_t high);
/* A positive number. It may be 0 only if its fallback is. */
double lt_key_real(lt_key_reader *r, const json_t *object, const char *key, double fallback);
/* The same for a number that is only ever added, and so may be far smaller. */
float lt_key_epsilon(lt_key_reader *r, const json_t *object, const char *key, double fallback);
bool lt_key_flag(lt_key_reader *r, const json_t *object, const char *key, bool fallback);
const char *lt_key_text(lt_key_reader *r, const json_t *object, const char *key, const char *fallback);

/* A list with a string for each layer, of which this gives the index in the NULL-terminated `choices`. */
int32_t lt_key_layer_choice(lt_key_reader *r, const json_t *object, const char *key, int32_t layer,
                            const char *const *choices);

/* Each accepts a key that is absent or restates the only value that is implemented, and refuses any other by name. */
void lt_expect_text(lt_key_reader *r, const json_t *object, const char *key, const char *only);
void lt_expect_number(lt_key_reader *r, const json_t *object, const char *key, double only);
void lt_expect_flag(lt_key_reader *r, const json_t *object, const char *key, bool only);
/* Accepts false, 0 and an empty list or object too. */
void lt_expect_unset(lt_key_reader *r, const json_t *object, const char *key);
/* Accepts a list that has one of `choices` for each layer. */
void lt_expect_layers(lt_key_reader *r, const json_t *object, const char *key, int32_t layers,
                      const char *const *choices);

/* The index of `text` in a NULL-terminated list, or -1. */
int32_t lt_index_in(const char *const *list, const char *text);
