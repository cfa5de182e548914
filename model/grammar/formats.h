/* The values of JSON Schema's `format` keyword that are enforced. */
#pragma once

#include "model/grammar/dfa.h"

/* The strings of that format, or NULL for a format that is only an annotation. */
const lt_dfa *lt_strings_of_format(lt_builder *builder, lt_string name);
