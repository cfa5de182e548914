/* Runs a Jinja chat template as transformers sets it up (trim_blocks, lstrip_blocks, loop controls). It only checks a
 * template against a built-in format when a model is opened, and never sees a request. It knows what chat templates
 * use, and counts strings in bytes. No C library for Jinja is packaged. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

#include <jansson.h>

/* Appends the output. `variables` is an object, which is left as it is. Time and memory are bounded.
 *
 * -EINVAL: the template would raise an exception for these variables.
 * -ENOTSUP: it has bad syntax or a feature that is missing here, or exceeds the bounds or the memory. */
int lt_jinja_render(const char *template, const json_t *variables, lt_buffer *output, lt_error *error);
