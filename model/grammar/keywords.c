/* The table of keywords, and those of them that combine subschemas. A subschema holds if all of its keywords do, so its
 * negation is the union of its keywords' negations. */
// NOLINTBEGIN(misc-no-recursion)
#include "model/grammar/keywords.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

enum { MAX_TERMS = 4096, MAX_DEPTH = 600, OVERLAP_LEVELS = 3 };

void lt_keep_term(lt_schema *schema, lt_term term, lt_terms *result) {
    if (term.numbers && lt_dfa_is_empty(term.numbers))
        term.types &= ~LT_NUMBER;
    if (term.length.min > term.length.max ||
        (term.strings && (lt_dfa_is_empty(term.strings) || term.strings->states[0].shortest > term.length.max)))
        term.types &= ~LT_STRING;
    if (term.item_count.min > term.item_count.max)
        term.types &= ~LT_ARRAY;
    if (term.member_count.min > term.member_count.max)
        term.types &= ~LT_OBJECT;
    if (result->count == MAX_TERMS)
        lt_builder_fail(schema->builder, -EINVAL, "it combines into more than %d alternatives", MAX_TERMS);
    if (term.types)
        LT_APPEND(schema->builder, *result, term);
}

void lt_pass_over(const lt_keyword *k, lt_term term, const char *what) {
    const char *context = k->is_negated ? " within not, if, or a oneOf whose alternatives overlap" : "";
    lt_schema_refuse(k->schema, what ? what : lt_builder_print(k->builder, "%s%s", k->name, context));
    lt_keep_term(k->schema, term, k->result);
}

void lt_malformed_keyword(const lt_keyword *k, const char *wanted) {
    lt_builder_fail(k->builder, -EINVAL, "%s must be %s", k->name, wanted);
}

static lt_terms only(lt_builder *builder, lt_term term) {
    lt_terms terms = {0};
    LT_APPEND(builder, terms, term);
    return terms;
}

static lt_terms narrowed(lt_schema *schema, lt_terms terms, json_t *subschema, bool is_negated) {
    lt_terms result = {0};
    for (int32_t i = 0; i < terms.count; i++)
        lt_apply_subschema(schema, terms.items[i], (lt_subschema){subschema, is_negated}, &result);
    return result;
}

static void keep_all(lt_schema *schema, lt_terms terms, lt_terms *result) {
    for (int32_t i = 0; i < terms.count; i++)
        lt_keep_term(schema, terms.items[i], result);
}

/* ---- References ---- */

/* Takes the next token of a JSON pointer in a URI fragment, and undoes the escapes of both. */
static lt_string take_pointer_token(lt_builder *builder, const char **at) {
    char *token = lt_builder_scratch(builder, strcspn(++*at, "/") + 1, 1), *to = token;
    for (const char *from = *at; *from && *from != '/'; *at = ++from) {
        if (*from == '%' && isxdigit((unsigned char)from[1]) && isxdigit((unsigned char)from[2])) {
            *to++ = (char)strtol((char[]){from[1], from[2], '\0'}, NULL, 16);
            from += 2;
        } else if (*from == '~' && (from[1] == '0' || from[1] == '1')) {
            *to++ = *++from == '0' ? '~' : '/';
        } else {
            *to++ = *from;
        }
    }
    return (lt_string){token, (size_t)(to - token)};
}

static void apply_reference(const lt_keyword *k, lt_term term) {
    const char *reference = json_string_value(k->value);
    if (reference[0] != '#' || (reference[1] && reference[1] != '/')) {
        lt_pass_over(k, term, "a $ref that does not start with #/");
        return;
    }
    if (k->schema->has_inner_id) {
        lt_pass_over(k, term, "a $ref in a schema whose parts have an $id");
        return;
    }
    json_t *target = k->schema->root;
    for (const char *at = reference + 1; *at && target;) {
        lt_string token = take_pointer_token(k->builder, &at);
        bool is_index = json_is_array(target) && token.size > 0 && strspn(token.data, "0123456789") == token.size;
        target = is_index ? json_array_get(target, strtoul(token.data, NULL, 10))
                          : json_object_getn(target, token.data, token.size);
    }
    if (!target)
        lt_builder_fail(k->builder, -EINVAL, "the $ref %.200s leads nowhere", reference);
    lt_apply_subschema(k->schema, term, (lt_subschema){target, k->is_negated}, k->result);
}

/* ---- Boolean operations ---- */

static void apply_not(const lt_keyword *k, lt_term term) {
    lt_apply_subschema(k->schema, term, (lt_subschema){k->value, !k->is_negated}, k->result);
}

/* allOf and anyOf, which negation turns into each other. */
static void apply_list(const lt_keyword *k, lt_term term) {
    bool is_union = (strcmp(k->name, "allOf") == 0) == k->is_negated;
    lt_terms terms = is_union ? (lt_terms){0} : only(k->builder, term);
    for (size_t i = 0; i < json_array_size(k->value); i++) {
        json_t *part = json_array_get(k->value, i);
        if (is_union)
            lt_apply_subschema(k->schema, term, (lt_subschema){part, k->is_negated}, &terms);
        else
            terms = narrowed(k->schema, terms, part, k->is_negated);
    }
    keep_all(k->schema, terms, k->result);
}

static bool may_have_values(lt_schema *schema, lt_terms terms) {
    bool may = false;
    schema->is_probing = true;
    for (int32_t i = 0; i < terms.count && !may; i++)
        may = !lt_term_is_empty(schema, &terms.items[i], OVERLAP_LEVELS);
    schema->is_probing = false;
    return may;
}

/* Whether both objects require a member whose `const` differs, as the variants of a tagged union do. */
static bool has_other_tag(lt_builder *builder, const lt_term *a, const lt_term *b) {
    for (const lt_demand *tag = a->members; tag && a->types == LT_OBJECT; tag = tag->previous) {
        const json_t *value = tag->keys || tag->schema.is_negated ? NULL : json_object_get(tag->schema.json, "const");
        bool differs = false, is_required = false;
        for (const lt_demand *other = b->members; other && json_is_string(value); other = other->previous) {
            lt_builder_spend(builder, 1);
            if (other->keys || !lt_string_equal(other->name, tag->name))
                continue;
            const json_t *other_value = other->schema.is_negated ? NULL : json_object_get(other->schema.json, "const");
            differs |= other_value && !json_equal(value, other_value);
            is_required |= other->is_required;
        }
        if (differs && is_required)
            return true;
    }
    return false;
}

/* An alternative is negated only where it overlaps with another, since not every subschema can be. */
static void apply_one_of(const lt_keyword *k, lt_term term) {
    /* A probe starts no other, which in a recursive schema would never end. */
    if (k->schema->is_probing) {
        if (k->is_negated)
            lt_keep_term(k->schema, term, k->result);
        else
            apply_list(k, term);
        return;
    }
    size_t count = json_array_size(k->value);
    lt_terms *parts = lt_builder_scratch(k->builder, count, sizeof *parts), none = only(k->builder, term);
    for (size_t i = 0; i < count; i++)
        parts[i] = narrowed(k->schema, none, json_array_get(k->value, i), false);
    for (size_t i = 0; i < count; i++) {
        lt_terms alone = parts[i];
        for (size_t j = 0; j < (k->is_negated ? i : count); j++) {
            if (i == j || (parts[i].count == 1 && parts[j].count == 1 &&
                           has_other_tag(k->builder, parts[i].items, parts[j].items)))
                continue;
            lt_terms both = narrowed(k->schema, alone, json_array_get(k->value, j), false);
            if (k->is_negated)
                keep_all(k->schema, both, k->result);
            else if (may_have_values(k->schema, both))
                alone = narrowed(k->schema, alone, json_array_get(k->value, j), true);
        }
        if (k->is_negated)
            none = narrowed(k->schema, none, json_array_get(k->value, i), true);
        else
            keep_all(k->schema, alone, k->result);
    }
    if (k->is_negated)
        keep_all(k->schema, none, k->result);
}

static void apply_if(const lt_keyword *k, lt_term term) {
    for (int fails = 0; fails <= 1; fails++) {
        json_t *branch = json_object_get(k->siblings, fails ? "else" : "then");
        lt_terms terms = narrowed(k->schema, only(k->builder, term), branch ? branch : json_true(), k->is_negated);
        keep_all(k->schema, narrowed(k->schema, terms, k->value, fails), k->result);
    }
}

/* ---- Keywords that stand for others ---- */

/* Applies the subschema that `rewrite` makes of the keyword's value, once for each value. */
static void apply_rewritten(const lt_keyword *k, lt_term term, json_t *(*rewrite)(json_t *value)) {
    json_t **known = lt_builder_memo(k->builder, k->name, &k->value, sizeof(void *));
    if (!*known)
        *known = lt_builder_own(k->builder, rewrite(k->value));
    lt_apply_subschema(k->schema, term, (lt_subschema){*known, k->is_negated}, k->result);
}

static json_t *const_as_enum(json_t *value) {
    return json_pack("{s[O]}", "enum", value);
}

static void apply_const(const lt_keyword *k, lt_term term) {
    apply_rewritten(k, term, const_as_enum);
}

/* Each member is either absent, or brings the names or the subschema that depend on it. */
static json_t *dependencies_as_all_of(json_t *dependencies) {
    json_t *all = json_array(), *value;
    const char *name;
    json_object_foreach(dependencies, name, value) {
        json_t *then = json_is_array(value) ? json_pack("{sO}", "required", value) : json_incref(value);
        if (json_array_append_new(
                all, json_pack("{s{ss s[s]} so}", "if", "type", "object", "required", name, "then", then)) < 0) {
            json_decref(all);
            return NULL;
        }
    }
    return json_pack("{so}", "allOf", all);
}

static void apply_dependencies(const lt_keyword *k, lt_term term) {
    apply_rewritten(k, term, dependencies_as_all_of);
}

static void apply_unsupported(const lt_keyword *k, lt_term term) {
    lt_pass_over(k, term, NULL);
}

/* ---- The table ---- */

#define KIND(json_type) (1U << (json_type))
enum {
    STRING = KIND(JSON_STRING),
    LIST = KIND(JSON_ARRAY),
    OBJECT = KIND(JSON_OBJECT),
    NUMBER = KIND(JSON_INTEGER) | KIND(JSON_REAL),
    BOOLEAN = KIND(JSON_TRUE) | KIND(JSON_FALSE),
    SCHEMA = OBJECT | BOOLEAN,
    ANY = 0xFF,
};

/* In the order of their use. Members come in the order in which `properties` first names them. */
static const struct keyword_entry {
    const char *name;
    unsigned kinds; /* of JSON that its value may be */
    unsigned types; /* of the values that it can fail for */
    lt_keyword_function *apply;
} keywords[] = {
    {"type", STRING | LIST, LT_ANY_TYPE, lt_apply_type},
    {"const", ANY, LT_ANY_TYPE, apply_const},
    {"enum", LIST, LT_ANY_TYPE, lt_apply_enum},
    {"$ref", STRING, LT_ANY_TYPE, apply_reference},
    {"allOf", LIST, LT_ANY_TYPE, apply_list},
    {"minimum", NUMBER, LT_NUMBER, lt_apply_bound},
    {"maximum", NUMBER, LT_NUMBER, lt_apply_bound},
    {"exclusiveMinimum", NUMBER | BOOLEAN, LT_NUMBER, lt_apply_bound},
    {"exclusiveMaximum", NUMBER | BOOLEAN, LT_NUMBER, lt_apply_bound},
    {"multipleOf", NUMBER, LT_NUMBER, lt_apply_multiple},
    {"minLength", NUMBER, LT_STRING, lt_apply_count},
    {"maxLength", NUMBER, LT_STRING, lt_apply_count},
    {"pattern", STRING, LT_STRING, lt_apply_pattern},
    {"format", STRING, LT_STRING, lt_apply_format},
    {"x-lark", STRING, LT_STRING, lt_apply_lark},
    {"minItems", NUMBER, LT_ARRAY, lt_apply_count},
    {"maxItems", NUMBER, LT_ARRAY, lt_apply_count},
    {"prefixItems", LIST, LT_ARRAY, lt_apply_prefix_items},
    {"items", SCHEMA | LIST, LT_ARRAY, lt_apply_items},
    {"additionalItems", SCHEMA, LT_ARRAY, lt_apply_items},
    {"unevaluatedItems", SCHEMA, LT_ARRAY, lt_apply_items},
    {"uniqueItems", BOOLEAN, LT_ARRAY, lt_apply_unique_items},
    {"minProperties", NUMBER, LT_OBJECT, lt_apply_count},
    {"maxProperties", NUMBER, LT_OBJECT, lt_apply_count},
    {"properties", OBJECT, LT_OBJECT, lt_apply_properties},
    {"required", LIST, LT_OBJECT, lt_apply_required},
    {"patternProperties", OBJECT, LT_OBJECT, lt_apply_pattern_properties},
    {"additionalProperties", SCHEMA, LT_OBJECT, lt_apply_other_properties},
    {"unevaluatedProperties", SCHEMA, LT_OBJECT, lt_apply_other_properties},
    {"propertyNames", SCHEMA, LT_OBJECT, lt_apply_property_names},
    {"dependencies", OBJECT, LT_OBJECT, apply_dependencies},
    {"dependentRequired", OBJECT, LT_OBJECT, apply_dependencies},
    {"dependentSchemas", OBJECT, LT_OBJECT, apply_dependencies},
    {"anyOf", LIST, LT_ANY_TYPE, apply_list},
    {"oneOf", LIST, LT_ANY_TYPE, apply_one_of},
    {"if", SCHEMA, LT_ANY_TYPE, apply_if},
    {"not", SCHEMA, LT_ANY_TYPE, apply_not},
    {"contains", ANY, LT_ARRAY, apply_unsupported},
    {"$dynamicRef", ANY, LT_ANY_TYPE, apply_unsupported},
    {"$recursiveRef", ANY, LT_ANY_TYPE, apply_unsupported},
};

static void apply_keyword(const struct keyword_entry *entry, const lt_keyword *k, lt_term term) {
    if (!(entry->kinds & KIND(json_typeof(k->value))))
        lt_malformed_keyword(k, entry->kinds & OBJECT   ? "an object"
                                : entry->kinds & STRING ? "a string"
                                : entry->kinds & NUMBER ? "a number"
                                : entry->kinds & LIST   ? "a list"
                                                        : "true or false");
    lt_builder_spend(k->builder, 20);
    term.types &= k->is_negated ? entry->types : LT_ANY_TYPE;
    if (term.types & entry->types)
        entry->apply(k, term);
    else
        lt_keep_term(k->schema, term, k->result);
}

void lt_apply_subschema(lt_schema *schema, lt_term term, lt_subschema subschema, lt_terms *result) {
    lt_builder *builder = schema->builder;
    json_t *json = subschema.json;
    if (!json_is_object(json) && !json_is_boolean(json))
        lt_builder_fail(builder, -EINVAL, "a subschema must be an object, true or false");
    if (json_is_boolean(json)) {
        if (json_is_true(json) != subschema.is_negated)
            lt_keep_term(schema, term, result);
        return;
    }
    if (++schema->depth > MAX_DEPTH)
        lt_builder_fail(builder, -EINVAL, "a $ref leads back to itself, or through more than %d subschemas", MAX_DEPTH);
    lt_builder_spend(builder, 100);
    lt_terms terms = only(builder, term);
    for (const struct keyword_entry *entry = keywords; entry < keywords + LT_COUNT(keywords); entry++) {
        json_t *value = json_object_get(json, entry->name);
        /* Some generators write null for a keyword that is not set. */
        if (!value || (json_is_null(value) && entry->apply != apply_const))
            continue;
        lt_terms next = {0};
        lt_keyword k = {schema, builder, json, entry->name, value, subschema.is_negated, &next};
        for (int32_t i = 0; i < terms.count; i++)
            apply_keyword(entry, &k, terms.items[i]);
        if (subschema.is_negated)
            keep_all(schema, next, result);
        else
            terms = next;
    }
    if (!subschema.is_negated)
        keep_all(schema, terms, result);
    schema->depth--;
}
// NOLINTEND(misc-no-recursion)
