/* Brings JSON schemas into disjunctive normal form, one level of the value at a time. References, allOf, anyOf, oneOf,
 * not and if are resolved; what holds for a value's items and members is left as subschemas, to be normalized in turn.
 */
#pragma once

#include "model/grammar/lark.h"

typedef struct lt_subschema {
    json_t *json;
    intptr_t is_negated; /* wide enough to leave no padding in a memo key */
} lt_subschema;

/* All of them hold. With none, any value does. */
typedef LT_VECTOR(lt_subschema) lt_conjunction;

/* What is demanded of some of an array's items or an object's members. A list, latest first, whose tails are shared. */
typedef struct lt_demand {
    const struct lt_demand *previous;
    lt_subschema schema;
    lt_range indices;   /* items: these */
    const lt_dfa *keys; /* members: those whose keys it accepts, or with NULL, the one called `name` */
    lt_string name;
    bool is_required; /* the member of that name must be there */
} lt_demand;

enum {
    LT_NULL = 1 << 0,
    LT_FALSE = 1 << 1,
    LT_TRUE = 1 << 2,
    LT_NUMBER = 1 << 3,
    LT_STRING = 1 << 4,
    LT_ARRAY = 1 << 5,
    LT_OBJECT = 1 << 6,
    LT_ANY_TYPE = (1 << 7) - 1,
};

/* One term of the normal form: the values of these types that meet the conditions for their type. */
typedef struct lt_term {
    unsigned types;
    const lt_dfa *numbers, *strings; /* NULL for all */
    const lt_lark *lark;             /* a grammar without a DFA that strings follow too, or NULL */
    lt_range length, item_count, member_count;
    const lt_demand *items, *members;
} lt_term;

typedef LT_VECTOR(lt_term) lt_terms;

typedef struct lt_schema {
    lt_builder *builder;
    json_t *root;
    bool is_loose; /* what cannot be enforced is passed over, and not refused */
    bool has_inner_id;
    bool is_probing; /* for an overlap within a oneOf, where the terms may hold too many values */
    int32_t depth;   /* of the subschemas being applied to one value */
} lt_schema;

/* Parses a schema. This and the calls below fail with -EINVAL for a schema that is malformed or past a limit, and with
 * -ENOTSUP, naming the keyword, for one that a grammar cannot enforce. */
lt_schema *lt_schema_read(lt_builder *builder, lt_string text, bool is_loose);

/* A value satisfies the conjunction if and only if it meets one of the terms. */
lt_terms lt_schema_terms(lt_schema *schema, lt_conjunction all);

/* Gives up on `what`, unless the schema is loose. */
void lt_schema_refuse(const lt_schema *schema, const char *what);

/* Adds a subschema, unless it is there or demands nothing. */
void lt_conjoin(lt_builder *builder, lt_conjunction *all, lt_subschema more);

/* What a term demands of one item, and of one member. */
lt_conjunction lt_item_schemas(lt_builder *builder, const lt_term *term, int32_t index);
lt_conjunction lt_member_schemas(lt_builder *builder, const lt_term *term, lt_string name);

/* True only if no value meets the term. It looks `levels` deep into required members. */
bool lt_term_is_empty(lt_schema *schema, const lt_term *term, int levels);
