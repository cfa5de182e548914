/* JSON schemas on their way to XGrammar. */
#pragma once

#include "base/error.h"
#include "base/json_text.h"

/* What the schemas of one request have used of the limits. Starts zeroed. */
typedef struct lt_schema_usage {
    size_t bytes, references;
} lt_schema_usage;

/* Fails with -EINVAL for a schema that is malformed or past a limit, and with -ENOTSUP for one that a mask cannot
 * enforce. The caller releases `*schema`. */
int lt_schema_read(lt_string text, lt_schema_usage *usage, json_t **schema, lt_error *error);
