/* The keywords of JSON Schema, as operations on the terms of schema.h. */
#pragma once

#include "model/grammar/schema.h"

/* Appends terms for the values that meet `term` and satisfy `subschema`. */
void lt_apply_subschema(lt_schema *schema, lt_term term, lt_subschema subschema, lt_terms *result);

/* Appends the term, without the types that have no value left in it. */
void lt_keep_term(lt_schema *schema, lt_term term, lt_terms *result);

/* One keyword of a subschema, on its way to being applied. */
typedef struct lt_keyword {
    lt_schema *schema;
    lt_builder *builder;
    const json_t *siblings; /* the subschema that holds it */
    const char *name;
    json_t *value;
    bool is_negated;
    lt_terms *result;
} lt_keyword;

/* Appends to `keyword->result` terms for the values of `term` that satisfy the keyword, or if it is negated, that
 * violate it. A negated keyword gets a term with only the types that it can fail for. */
typedef void lt_keyword_function(const lt_keyword *keyword, lt_term term);

/* validation.c: the keywords that restrict a value of one type. */
lt_keyword_function lt_apply_type, lt_apply_enum, lt_apply_bound, lt_apply_multiple, lt_apply_count, lt_apply_pattern,
    lt_apply_format, lt_apply_lark, lt_apply_prefix_items, lt_apply_items, lt_apply_unique_items, lt_apply_properties,
    lt_apply_required, lt_apply_pattern_properties, lt_apply_other_properties, lt_apply_property_names;

/* Refuses the keyword, or in a loose schema keeps the term as it is. `what` may be NULL to name just the keyword. */
void lt_pass_over(const lt_keyword *keyword, lt_term term, const char *what);

_Noreturn void lt_malformed_keyword(const lt_keyword *keyword, const char *wanted);
