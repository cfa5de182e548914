/* JSON as it stands in prompts and replies. */
#pragma once

#include "base/slice.h"

#include <jansson.h>

/* Like json_loadb, but an integer beyond 64 signed bits, which schemas have as bounds, becomes a real. */
json_t *lt_json_load(lt_string text, size_t flags, json_error_t *syntax);

/* Any value, or NULL if `text` is not JSON. */
json_t *lt_json_parse(lt_string text);

bool lt_json_is_object_text(lt_string text);

/* The text that Python's json.dumps gives with ensure_ascii off, for the caller to free; NULL if memory runs out. */
char *lt_json_as_python(const json_t *value);
