/* The values of JSON Schema's `format` keyword that are enforced. */
#pragma once

#include <stdint.h>

#include "base/slice.h"

typedef struct lt_string_format {
    const char *name, *pattern;
    const char *wider_pattern; /* for where the keywords beside it contradict `pattern`, or NULL */
    int32_t max_length;        /* or 0 */
} lt_string_format;

/* NULL for a format that is only an annotation. */
const lt_string_format *lt_string_format_named(lt_string name);
