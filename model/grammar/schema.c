#include "model/grammar/schema.h"

#include <errno.h>

#include "base/json_text.h"
#include "model/grammar/keywords.h"

enum { MAX_BYTES = 128 << 10, MAX_NESTING = 64 };

/* Looks at all of the JSON, since a reference may lead anywhere. */
static void inspect(lt_schema *schema, json_t *value, int depth) { // NOLINT(misc-no-recursion)
    if (depth > MAX_NESTING)
        lt_builder_fail(schema->builder, -EINVAL, "it is nested more than %d deep", MAX_NESTING);
    schema->has_inner_id |= depth > 1 && json_is_string(json_object_get(value, "$id"));
    for (size_t i = 0; i < json_array_size(value); i++)
        inspect(schema, json_array_get(value, i), depth + 1);
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) {
        inspect(schema, member, depth + 1);
    }
}

lt_schema *lt_schema_read(lt_builder *builder, lt_string text, bool is_loose) {
    if (text.size > MAX_BYTES)
        lt_builder_fail(builder, -EINVAL, "a schema may have %d bytes", MAX_BYTES);
    lt_builder_spend(builder, 10 * (int64_t)text.size);
    lt_schema *schema = lt_builder_scratch(builder, 1, sizeof *schema);
    json_t *root = lt_json_parse(text);
    *schema = (lt_schema){builder, root ? lt_builder_own(builder, root) : NULL, .is_loose = is_loose};
    if (!json_is_object(root) && !json_is_boolean(root))
        lt_builder_fail(builder, -EINVAL, "it is not a JSON object");
    inspect(schema, root, 1);
    return schema;
}

void lt_schema_refuse(const lt_schema *schema, const char *what) {
    if (!schema->is_loose)
        lt_builder_fail(schema->builder, -ENOTSUP, "%s is not supported", what);
}

void lt_conjoin(lt_builder *builder, lt_conjunction *all, lt_subschema more) {
    bool is_trivial = json_is_true(more.json) || (json_is_object(more.json) && json_object_size(more.json) == 0);
    if (more.is_negated ? json_is_false(more.json) : is_trivial)
        return;
    lt_builder_spend(builder, all->count);
    for (int32_t i = 0; i < all->count; i++)
        if (all->items[i].json == more.json && all->items[i].is_negated == more.is_negated)
            return;
    LT_APPEND(builder, *all, more);
}

lt_terms lt_schema_terms(lt_schema *schema, lt_conjunction all) {
    lt_terms terms = {0};
    LT_APPEND(schema->builder, terms,
              (lt_term){LT_ANY_TYPE, .length = LT_ANY_COUNT, .item_count = LT_ANY_COUNT, .member_count = LT_ANY_COUNT});
    /* Demands are listed latest first, and the earliest decides the order of members. */
    for (int32_t i = all.count - 1; i >= 0; i--) {
        lt_terms narrowed = {0};
        for (int32_t j = 0; j < terms.count; j++)
            lt_apply_subschema(schema, terms.items[j], all.items[i], &narrowed);
        terms = narrowed;
    }
    return terms;
}

lt_conjunction lt_item_schemas(lt_builder *builder, const lt_term *term, int32_t index) {
    lt_conjunction all = {0};
    for (const lt_demand *demand = term->items; demand; demand = demand->previous, builder->work++)
        if (index >= demand->indices.min && index <= demand->indices.max)
            lt_conjoin(builder, &all, demand->schema);
    return all;
}

lt_conjunction lt_member_schemas(lt_builder *builder, const lt_term *term, lt_string name) {
    lt_conjunction all = {0};
    for (const lt_demand *demand = term->members; demand; demand = demand->previous) {
        lt_builder_spend(builder, demand->keys ? (int64_t)name.size : 1);
        if (demand->keys ? lt_dfa_accepts(demand->keys, name) : lt_string_equal(demand->name, name))
            lt_conjoin(builder, &all, demand->schema);
    }
    return all;
}

static bool is_unsatisfiable(lt_schema *schema, lt_conjunction all, int levels) { // NOLINT(misc-no-recursion)
    lt_terms terms = lt_schema_terms(schema, all);
    for (int32_t i = 0; i < terms.count; i++)
        if (!lt_term_is_empty(schema, &terms.items[i], levels))
            return false;
    return true;
}

bool lt_term_is_empty(lt_schema *schema, const lt_term *term, int levels) { // NOLINT(misc-no-recursion)
    if (levels == 0 || (term->types & ~(unsigned)(LT_ARRAY | LT_OBJECT)))
        return term->types == 0;
    bool has_arrays = term->types & LT_ARRAY, has_objects = term->types & LT_OBJECT;
    if (has_arrays && term->item_count.min > 0)
        has_arrays = !is_unsatisfiable(schema, lt_item_schemas(schema->builder, term, 0), levels - 1);
    for (const lt_demand *demand = term->members; demand && has_objects; demand = demand->previous)
        if (demand->is_required)
            has_objects = !is_unsatisfiable(schema, lt_member_schemas(schema->builder, term, demand->name), levels - 1);
    return !has_arrays && !has_objects;
}
