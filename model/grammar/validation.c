/* The keywords that restrict a value by its type, its text, its size, its items or its members. */
// NOLINTBEGIN(misc-no-recursion)
#include <errno.h>
#include <math.h>

#include "model/checkpoint/files.h"
#include "model/grammar/cursor.h"
#include "model/grammar/formats.h"
#include "model/grammar/keywords.h"
#include "model/grammar/numbers.h"
#include "model/grammar/regex.h"

static void keep(const lt_keyword *k, lt_term term) {
    lt_keep_term(k->schema, term, k->result);
}

/* For a keyword that demands nothing. */
static void always_holds(const lt_keyword *k, lt_term term) {
    if (!k->is_negated)
        keep(k, term);
}

static bool is_trivial(const lt_keyword *k, json_t *subschema) {
    lt_conjunction all = {0};
    lt_conjoin(k->builder, &all, (lt_subschema){subschema, false});
    return all.count == 0;
}

/* Equal lists are the same list, so a definition that is used in many places gets its rules once. */
static void demand(const lt_keyword *k, const lt_demand **list, lt_demand more) {
    more.previous = *list;
    const intptr_t key[] = {
        (intptr_t)more.previous, (intptr_t)more.schema.json, more.schema.is_negated,   more.indices.min,
        more.indices.max,        (intptr_t)more.keys,        (intptr_t)more.name.data, more.is_required};
    lt_demand **known = lt_builder_memo(k->builder, "demand", key, sizeof key);
    if (!*known) {
        *known = lt_builder_scratch(k->builder, 1, sizeof **known);
        **known = more;
    }
    *list = *known;
}

static void narrow_numbers(const lt_keyword *k, lt_term *term, const lt_dfa *numbers) {
    term->numbers = lt_dfa_combine(k->builder, term->numbers, LT_INTERSECTION, numbers);
}

static void narrow_strings(const lt_keyword *k, lt_term *term, const lt_dfa *strings) {
    term->strings = lt_dfa_combine(k->builder, term->strings, k->is_negated ? LT_DIFFERENCE : LT_INTERSECTION, strings);
}

/* ---- Any type ---- */

void lt_apply_type(const lt_keyword *k, lt_term term) {
    enum { INTEGER = LT_ANY_TYPE + 1 };
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", LT_NULL},     {"boolean", LT_FALSE | LT_TRUE}, {"integer", INTEGER},
                 {"number", LT_NUMBER}, {"string", LT_STRING},           {"array", LT_ARRAY},
                 {"object", LT_OBJECT}};
    unsigned types = 0;
    for (size_t i = 0; i < (json_is_array(k->value) ? json_array_size(k->value) : 1); i++) {
        lt_string name = lt_json_text(json_is_array(k->value) ? json_array_get(k->value, i) : k->value);
        size_t found = 0;
        while (found < LT_COUNT(names) && !lt_string_equal(name, lt_string_of(names[found].name)))
            found++;
        if (found == LT_COUNT(names))
            lt_builder_fail(k->builder, -EINVAL, "\"%.*s\" is no type", (int)LT_MIN(name.size, 64), name.data);
        types |= names[found].types;
    }
    bool splits_numbers = (types & INTEGER) && !(types & LT_NUMBER);
    if (splits_numbers && (term.types & LT_NUMBER))
        narrow_numbers(k, &term, k->is_negated ? lt_non_integers(k->builder) : lt_integers(k->builder));
    term.types &= (k->is_negated ? ~types : types) | (splits_numbers ? LT_NUMBER : 0);
    keep(k, term);
}

/* A subschema whose only value is this array or object. */
static json_t *schema_for(const lt_keyword *k, json_t *value) {
    json_t **known = lt_builder_memo(k->builder, "literal", &value, sizeof(void *));
    if (*known)
        return *known;
    bool is_array = json_is_array(value), has_memory = true;
    json_t *parts = lt_builder_own(k->builder, is_array ? json_array() : json_object()), *part;
    json_t *names = lt_builder_own(k->builder, json_array());
    for (size_t i = 0; i < json_array_size(value); i++)
        has_memory &= json_array_append_new(parts, json_pack("{sO}", "const", json_array_get(value, i))) == 0;
    const char *name;
    json_object_foreach(value, name, part) {
        has_memory &= json_object_set_new(parts, name, json_pack("{sO}", "const", part)) == 0 &&
                      json_array_append_new(names, json_string(name)) == 0;
    }
    json_int_t size = (json_int_t)json_array_size(value) + (json_int_t)json_object_size(value);
    json_t *schema = !has_memory ? NULL
                     : is_array  ? json_pack("{ss sO sI sI}", "type", "array", "prefixItems", parts, "minItems", size,
                                             "maxItems", size)
                                 : json_pack("{ss sO sO sI}", "type", "object", "properties", parts, "required", names,
                                             "maxProperties", size);
    return *known = lt_builder_own(k->builder, schema);
}

/* The scalars among an enum's values. */
typedef struct scalars {
    unsigned constants; /* null, false and true */
    const lt_dfa *numbers, *strings;
} scalars;

static const scalars *scalars_of(const lt_keyword *k) {
    scalars **known = lt_builder_memo(k->builder, "scalars", &k->value, sizeof(void *));
    if (*known)
        return *known;
    lt_strings numbers = {0}, strings = {0};
    unsigned constants = 0;
    for (size_t i = 0; i < json_array_size(k->value); i++) {
        const json_t *value = json_array_get(k->value, i);
        constants |= json_is_null(value)    ? LT_NULL
                     : json_is_false(value) ? LT_FALSE
                     : json_is_true(value)  ? LT_TRUE
                                            : 0;
        if (json_is_string(value))
            LT_APPEND(k->builder, strings, lt_json_text(value));
        else if (json_is_number(value))
            lt_spell_number(k->builder, value, &numbers);
    }
    scalars *fresh = lt_builder_scratch(k->builder, 1, sizeof *fresh);
    *fresh = (scalars){constants, lt_dfa_of_strings(k->builder, numbers.items, numbers.count),
                       lt_dfa_of_strings(k->builder, strings.items, strings.count)};
    return *known = fresh;
}

static void exclude_values(const lt_keyword *k, lt_term term) {
    term.types &= ~scalars_of(k)->constants;
    narrow_strings(k, &term, scalars_of(k)->strings);
    for (size_t i = 0; i < json_array_size(k->value) && (term.types & LT_NUMBER); i++) {
        const json_t *value = json_array_get(k->value, i);
        if (json_is_number(value))
            narrow_numbers(k, &term,
                           lt_dfa_combine(k->builder, lt_numbers_beyond(k->builder, value, -1, false), LT_UNION,
                                          lt_numbers_beyond(k->builder, value, 1, false)));
    }
    lt_terms terms = {0};
    lt_keep_term(k->schema, term, &terms);
    for (size_t i = 0; i < json_array_size(k->value); i++) {
        json_t *value = json_array_get(k->value, i);
        if (!json_is_array(value) && !json_is_object(value))
            continue;
        lt_terms others = {0};
        for (int32_t j = 0; j < terms.count; j++)
            lt_apply_subschema(k->schema, terms.items[j], (lt_subschema){schema_for(k, value), true}, &others);
        terms = others;
    }
    for (int32_t i = 0; i < terms.count; i++)
        keep(k, terms.items[i]);
}

void lt_apply_enum(const lt_keyword *k, lt_term term) {
    if (k->is_negated) {
        exclude_values(k, term);
        return;
    }
    for (size_t i = 0; i < json_array_size(k->value); i++) {
        json_t *value = json_array_get(k->value, i);
        if (json_is_array(value) || json_is_object(value))
            lt_apply_subschema(k->schema, term, (lt_subschema){schema_for(k, value), false}, k->result);
    }
    term.types &= scalars_of(k)->constants | LT_NUMBER | LT_STRING;
    narrow_numbers(k, &term, scalars_of(k)->numbers);
    narrow_strings(k, &term, scalars_of(k)->strings);
    keep(k, term);
}

/* The six keywords from minLength to maxProperties. */
void lt_apply_count(const lt_keyword *k, lt_term term) {
    double given = json_number_value(k->value);
    if (given < 0 || given != floor(given))
        lt_malformed_keyword(k, "a whole number that is not negative");
    const char *counted = k->name + strlen("min");
    lt_range *range = strcmp(counted, "Length") == 0  ? &term.length
                      : strcmp(counted, "Items") == 0 ? &term.item_count
                                                      : &term.member_count;
    /* No reply is long enough to reach a larger count. */
    if ((strncmp(k->name, "min", 3) == 0) != k->is_negated)
        range->min = LT_MAX(range->min, (int32_t)fmin(given + k->is_negated, LT_UNBOUNDED - 1));
    else
        range->max = LT_MIN(range->max, (int32_t)fmin(given - k->is_negated, LT_UNBOUNDED));
    keep(k, term);
}

/* ---- Numbers ---- */

/* In draft 4, exclusiveMinimum and exclusiveMaximum are flags beside the bounds. */
void lt_apply_bound(const lt_keyword *k, lt_term term) {
    if (json_is_boolean(k->value)) {
        always_holds(k, term);
        return;
    }
    bool is_minimum = strstr(k->name, "inimum") != NULL;
    const char *exclusive = is_minimum ? "exclusiveMinimum" : "exclusiveMaximum";
    bool is_exclusive = strcmp(k->name, exclusive) == 0 || json_is_true(json_object_get(k->siblings, exclusive));
    narrow_numbers(
        k, &term,
        lt_numbers_beyond(k->builder, k->value, is_minimum != k->is_negated ? 1 : -1, is_exclusive == k->is_negated));
    keep(k, term);
}

void lt_apply_multiple(const lt_keyword *k, lt_term term) {
    if (json_number_value(k->value) <= 0)
        lt_malformed_keyword(k, "positive");
    const lt_dfa *multiples = lt_multiples(k->builder, k->value, k->is_negated);
    if (!multiples) {
        lt_pass_over(k, term, "a multipleOf whose digits make a number above 4096");
        return;
    }
    narrow_numbers(k, &term, multiples);
    keep(k, term);
}

/* ---- Strings ---- */

/* Keeps the strings of this length that match `opening` followed by `rest`. */
static void keep_matching(const lt_keyword *k, lt_term term, lt_range length, const char *opening, lt_string rest) {
    const char *pattern = lt_builder_print(k->builder, "%s%.*s", opening, (int)rest.size, rest.data);
    narrow_strings(k, &term, lt_regex_known(k->builder, pattern));
    term.length = (lt_range){LT_MAX(term.length.min, length.min), LT_MIN(term.length.max, length.max)};
    keep(k, term);
}

/* Applies a pattern that opens with ^(?=.{m,n}$) as a length and a pattern, since counting would multiply its DFA's
 * states. That for host names lets a final dot go uncounted. False for any other pattern. */
static bool apply_counting_pattern(const lt_keyword *k, lt_term term) {
    lt_cursor in = {lt_json_text(k->value), 0};
    lt_range length;
    if (k->is_negated || memchr(in.text.data, '\0', in.text.size) || !lt_cursor_take(&in, "^(?=.{") ||
        (length.min = lt_cursor_take_count(&in, INT16_MAX, -1)) < 0 || !lt_cursor_take(&in, ",") ||
        (length.max = lt_cursor_take_count(&in, INT16_MAX, -1)) < 0)
        return false;
    bool spares_dot = lt_cursor_take(&in, "}\\.?$)");
    if (!spares_dot && !lt_cursor_take(&in, "}$)"))
        return false;
    const lt_regex *whole = lt_regex_parse(k->builder, in.text, 0, &(const char *){NULL});
    if (!whole || whole->children.count > 1 || whole->children.items[0]->children.items[1]->kind != LT_REGEX_LOOKAHEAD)
        return false;
    lt_string rest = lt_string_slice(in.text, in.at, in.text.size);
    keep_matching(k, term, length, "^(?=.*$)", rest);
    if (spares_dot)
        keep_matching(k, term, (lt_range){length.min + 1, length.max + 1}, "^(?=.*\\.$)", rest);
    return true;
}

void lt_apply_pattern(const lt_keyword *k, lt_term term) {
    if (apply_counting_pattern(k, term))
        return;
    const char *unsupported = NULL;
    const lt_dfa *matching = lt_regex_search(k->builder, lt_json_text(k->value), &unsupported);
    if (!matching) {
        lt_pass_over(k, term, unsupported);
        return;
    }
    narrow_strings(k, &term, matching);
    keep(k, term);
}

/* Whether the keywords beside a format leave none of these strings, though they leave others. */
static bool siblings_exclude(const lt_keyword *k, const lt_dfa *strings) {
    static const char *const names[] = {"const", "enum", "minLength", "maxLength", "pattern"};
    json_t **limits = lt_builder_memo(k->builder, "limits on strings", &k->siblings, sizeof(void *));
    for (size_t i = 0; i < LT_COUNT(names); i++) {
        json_t *value = json_object_get(k->siblings, names[i]);
        if (value && !*limits)
            *limits = lt_builder_own(k->builder, json_object());
        if (value && json_object_set(*limits, names[i], value) < 0)
            lt_builder_fail(k->builder, -ENOMEM, "out of memory");
    }
    if (!*limits)
        return false;
    lt_conjunction all = {0};
    lt_conjoin(k->builder, &all, (lt_subschema){*limits, false});
    lt_terms terms = lt_schema_terms(k->schema, all);
    bool has_strings = false;
    for (const lt_term *term = terms.items; terms.count-- > 0; term++) {
        if (!(term->types & LT_STRING))
            continue;
        has_strings = true;
        const lt_dfa *both = lt_dfa_combine(k->builder, term->strings, LT_INTERSECTION, strings);
        if (!lt_dfa_is_empty(both) && both->states[0].shortest <= term->length.max &&
            lt_dfa_longest(k->builder, both) >= term->length.min)
            return false;
    }
    return has_strings;
}

void lt_apply_format(const lt_keyword *k, lt_term term) {
    const lt_string_format *format = lt_string_format_named(lt_json_text(k->value));
    if (!format) {
        always_holds(k, term);
        return;
    }
    const lt_dfa *strings = lt_regex_known(k->builder, format->pattern);
    if (format->wider_pattern && siblings_exclude(k, strings))
        strings = lt_regex_known(k->builder, format->wider_pattern);
    if (siblings_exclude(k, strings)) {
        lt_pass_over(k, term,
                     lt_builder_print(k->builder, "format %s beside a pattern, length or value that contradicts it",
                                      format->name));
        return;
    }
    lt_term too_long = term;
    too_long.length.min = LT_MAX(term.length.min, format->max_length + 1);
    if (format->max_length && k->is_negated)
        keep(k, too_long);
    else if (format->max_length)
        term.length.max = LT_MIN(term.length.max, format->max_length);
    narrow_strings(k, &term, strings);
    term.strings = lt_dfa_minimize(k->builder, term.strings);
    keep(k, term);
}

void lt_apply_lark(const lt_keyword *k, lt_term term) {
    const lt_lark *lark = lt_lark_read(k->builder, lt_json_text(k->value));
    if (!lark->dfa && (k->is_negated || (term.lark && term.lark != lark))) {
        lt_pass_over(k, term, k->is_negated ? NULL : "a second recursive or large x-lark for one string");
        return;
    }
    if (lark->dfa)
        narrow_strings(k, &term, lark->dfa);
    else
        term.lark = lark;
    keep(k, term);
}

/* ---- Items ---- */

void lt_apply_prefix_items(const lt_keyword *k, lt_term term) {
    for (int32_t i = 0; i < (int32_t)json_array_size(k->value); i++) {
        lt_term changed = term;
        demand(k, &changed.items,
               (lt_demand){.schema = {json_array_get(k->value, i), k->is_negated}, .indices = {i, i}});
        if (k->is_negated) {
            changed.item_count.min = LT_MAX(changed.item_count.min, i + 1);
            keep(k, changed);
        } else {
            term = changed;
        }
    }
    always_holds(k, term);
}

/* Whether unevaluatedItems or unevaluatedProperties would have to know what other subschemas have evaluated. */
static bool depends_on_applicators(const lt_keyword *k) {
    static const char *const applicators[] = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"};
    bool has_any = false;
    for (size_t i = 0; i < LT_COUNT(applicators); i++)
        has_any |= json_object_get(k->siblings, applicators[i]) != NULL;
    return has_any && strncmp(k->name, "unevaluated", strlen("unevaluated")) == 0;
}

/* items, additionalItems and unevaluatedItems. Draft 7 has a tuple as a list under `items`, and the rest of the array
 * under additionalItems. */
void lt_apply_items(const lt_keyword *k, lt_term term) {
    if (json_is_array(k->value)) {
        lt_apply_prefix_items(k, term);
        return;
    }
    const json_t *items = json_object_get(k->siblings, "items");
    const json_t *tuple = json_is_array(items) ? items : json_object_get(k->siblings, "prefixItems");
    const json_t *rest = json_is_array(items) ? json_object_get(k->siblings, "additionalItems") : items;
    bool is_in_force = strcmp(k->name, "unevaluatedItems") == 0  ? !rest
                       : strcmp(k->name, "additionalItems") == 0 ? json_is_array(items)
                                                                 : true;
    int32_t first = (int32_t)json_array_size(tuple);
    if (!is_in_force || is_trivial(k, k->value)) {
        always_holds(k, term);
    } else if (depends_on_applicators(k) || (k->is_negated && !json_is_false(k->value))) {
        lt_pass_over(k, term, NULL);
    } else {
        if (k->is_negated)
            term.item_count.min = LT_MAX(term.item_count.min, first + 1);
        else
            demand(k, &term.items, (lt_demand){.schema.json = k->value, .indices = {first, LT_UNBOUNDED}});
        keep(k, term);
    }
}

void lt_apply_unique_items(const lt_keyword *k, lt_term term) {
    if (json_is_true(k->value) && term.item_count.max > 1)
        lt_pass_over(k, term, NULL);
    else
        always_holds(k, term);
}

/* ---- Members ---- */

void lt_apply_properties(const lt_keyword *k, lt_term term) {
    const char *name;
    json_t *value;
    json_object_foreach(k->value, name, value) {
        lt_term changed = term;
        demand(k, &changed.members,
               (lt_demand){.schema = {value, k->is_negated}, .name = lt_string_of(name), .is_required = k->is_negated});
        if (k->is_negated)
            keep(k, changed);
        else
            term = changed;
    }
    always_holds(k, term);
}

void lt_apply_required(const lt_keyword *k, lt_term term) {
    for (size_t i = 0; i < json_array_size(k->value); i++) {
        const json_t *name = json_array_get(k->value, i);
        if (!json_is_string(name))
            lt_malformed_keyword(k, "a list of strings");
        lt_term changed = term;
        demand(k, &changed.members,
               (lt_demand){
                   .schema = {json_true(), k->is_negated}, .name = lt_json_text(name), .is_required = !k->is_negated});
        if (k->is_negated)
            keep(k, changed);
        else
            term = changed;
    }
    always_holds(k, term);
}

/* For a keyword that holds for all members of some kind. Its negation would need a member that may be anywhere. */
static bool refuses_negation(const lt_keyword *k, lt_term term, bool demands_anything) {
    if (k->is_negated && demands_anything)
        lt_pass_over(k, term, NULL);
    return k->is_negated;
}

/* NULL for a pattern that a loose schema passes over. */
static const lt_dfa *keys_matching(const lt_keyword *k, const char *pattern) {
    const char *unsupported = NULL;
    const lt_dfa *keys = lt_regex_search(k->builder, lt_string_of(pattern), &unsupported);
    if (!keys)
        lt_schema_refuse(k->schema, unsupported);
    return keys;
}

void lt_apply_pattern_properties(const lt_keyword *k, lt_term term) {
    if (refuses_negation(k, term, json_object_size(k->value) > 0))
        return;
    const char *pattern;
    json_t *value;
    json_object_foreach(k->value, pattern, value) {
        const lt_dfa *keys = keys_matching(k, pattern);
        if (keys)
            demand(k, &term.members, (lt_demand){.schema.json = value, .keys = keys});
    }
    keep(k, term);
}

/* The keys that neither properties nor patternProperties covers. */
static const lt_dfa *other_keys(const lt_keyword *k) {
    const lt_dfa **known = lt_builder_memo(k->builder, "other keys", &k->siblings, sizeof(void *));
    if (*known)
        return *known;
    lt_strings names = {0};
    const char *key;
    json_t *value;
    json_object_foreach(json_object_get(k->siblings, "properties"), key, value) {
        LT_APPEND(k->builder, names, lt_string_of(key));
    }
    const lt_dfa *covered = lt_dfa_of_strings(k->builder, names.items, names.count);
    json_object_foreach(json_object_get(k->siblings, "patternProperties"), key, value) {
        covered = lt_dfa_combine(k->builder, covered, LT_UNION, keys_matching(k, key));
    }
    return *known = lt_dfa_combine(k->builder, NULL, LT_DIFFERENCE, covered);
}

/* additionalProperties and unevaluatedProperties. */
void lt_apply_other_properties(const lt_keyword *k, lt_term term) {
    if (strcmp(k->name, "additionalProperties") != 0 && json_object_get(k->siblings, "additionalProperties")) {
        always_holds(k, term);
    } else if (depends_on_applicators(k) && !is_trivial(k, k->value)) {
        lt_pass_over(k, term, NULL);
    } else if (!refuses_negation(k, term, !is_trivial(k, k->value))) {
        demand(k, &term.members, (lt_demand){.schema.json = k->value, .keys = other_keys(k)});
        keep(k, term);
    }
}

void lt_apply_property_names(const lt_keyword *k, lt_term term) {
    if (refuses_negation(k, term, !is_trivial(k, k->value)))
        return;
    lt_terms names = {0};
    lt_apply_subschema(k->schema, (lt_term){LT_STRING, .length = LT_ANY_COUNT}, (lt_subschema){k->value, false},
                       &names);
    const lt_dfa *forbidden = NULL;
    for (const lt_term *name = names.items; names.count-- > 0; name++) {
        if (name->lark)
            lt_schema_refuse(k->schema, "a recursive or large x-lark within propertyNames");
        const lt_dfa *lengths = lt_dfa_of_length(k->builder, name->length.min, name->length.max);
        forbidden = lt_dfa_combine(k->builder, forbidden, LT_DIFFERENCE,
                                   lt_dfa_combine(k->builder, name->strings, LT_INTERSECTION, lengths));
    }
    forbidden = forbidden ? forbidden : lt_dfa_of_length(k->builder, 0, LT_UNBOUNDED);
    demand(k, &term.members, (lt_demand){.schema.json = json_false(), .keys = forbidden});
    keep(k, term);
}
// NOLINTEND(misc-no-recursion)
