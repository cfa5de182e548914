/* The small files of a model folder. An absent file is -ENOENT, so that a caller can take it as optional. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

#include <jansson.h>
#include <stdint.h>

/* Fails, and says what to give instead, for the things that are commonly mistaken for a model's folder. */
int lt_folder_check(const char *dir, lt_error *error);

/* Appends the file and a NUL that contents->size leaves out. */
int lt_folder_read(const char *dir, const char *name, lt_buffer *contents, lt_error *error);

/* A JSON object, with every number as a real: some of these files hold integers beyond 64 bits. */
int lt_folder_read_json(const char *dir, const char *name, json_t **object, lt_error *error);

/* The same, but an absent file gives NULL, which Jansson's getters take as an empty object. */
int lt_folder_read_optional_json(const char *dir, const char *name, json_t **object, lt_error *error);

/* A whole number from 0 to `limit` - 1; otherwise -1. */
int32_t lt_json_index(const json_t *value, int32_t limit);

/* Empty for anything but a string. */
lt_string lt_json_text(const json_t *value);

/* The string under `key`, or "". */
const char *lt_json_name(const json_t *object, const char *key);
