/* JSON as it stands in requests, prompts and replies. */
#pragma once

#include "base/error.h"
#include "base/slice.h"

#include <jansson.h>

/* Like json_loadb, but an integer beyond 64 signed bits, which schemas have as bounds, becomes a real. */
json_t *lt_json_load(lt_string text, size_t flags, json_error_t *syntax);

/* Reads any value that a user sent: a request's body, or a line of JSON Lines. A byte-order mark is passed over,
 * \u0000 is kept, half of a surrogate pair becomes U+FFFD, and huge integers are as in lt_json_load. NULL, with the
 * cause and its place, for bad syntax, bad UTF-8 or a key that an object repeats. */
json_t *lt_json_read(lt_string text, lt_error *error);

/* Any value, or NULL if `text` is not JSON. */
json_t *lt_json_parse(lt_string text);

bool lt_json_is_object_text(lt_string text);

/* The text that Python's json.dumps gives with ensure_ascii off, for the caller to free; NULL if memory runs out. */
char *lt_json_as_python(const json_t *value);
