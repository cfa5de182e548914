/* Each conjunction of subschemas gets one rule, with an alternative for each type of each of its terms. Rules are made
 * from a queue, so a recursive schema becomes a recursive grammar. */
#include "model/grammar/value_rules.h"

#include <errno.h>

#include "model/grammar/numbers.h"
#include "model/grammar/regex.h"

/* Enough to indent, and an end for a model that would write nothing else. */
enum { MAX_WHITESPACE = 32 };

typedef struct pending {
    lt_rule rule;
    lt_conjunction all;
} pending;

typedef struct writer {
    lt_ebnf *grammar;
    lt_builder *builder;
    lt_schema *schema;
    lt_spelling quoted; /* of JSON's strings, after the opening quote */
    lt_rule space;
    LT_VECTOR(pending) queue;
} writer;

/* Identifies rules in the memo. Subschemas of different documents differ, but for true and false. */
static lt_rule *known_rule(const writer *w, const char *kind, const void *key, size_t bytes) {
    kind = lt_builder_print(w->builder, "%s %d %d", kind, w->quoted.avoids_markup, w->schema->is_loose);
    return lt_builder_memo(w->builder, kind, key, bytes);
}

static lt_rule value_rule(writer *w, lt_conjunction all) {
    lt_rule *known = known_rule(w, "value", all.items, all.count * sizeof *all.items);
    if (!*known) {
        *known = lt_rule_new(w->grammar);
        LT_APPEND(w->builder, w->queue, (pending){*known, all});
    }
    return *known;
}

static int32_t less(int32_t count, int32_t taken) {
    return count == LT_UNBOUNDED ? count : count - taken;
}

static lt_rule string_rule(const writer *w, const lt_term *term, lt_spelling spelling) {
    if (term->lark && !term->strings && term->length.min == 0 && term->length.max == LT_UNBOUNDED)
        return lt_lark_rule(w->grammar, term->lark, spelling);
    if (term->lark)
        lt_schema_refuse(w->schema, "a recursive or large x-lark beside another limit on the string");
    return lt_string_rule(w->grammar, term->strings, term->length, spelling);
}

/* ---- Arrays ---- */

static void add_arrays(writer *w, lt_rule rule, const lt_term *term) {
    lt_ebnf *grammar = w->grammar;
    lt_range count = term->item_count;
    if (count.min == 0)
        lt_rule_add(grammar, rule, "\"[\" _%d \"]\"", w->space);
    if (count.max == 0)
        return;
    /* From this index on, all items are alike. */
    int32_t alike = 1;
    for (const lt_demand *demand = term->items; demand; demand = demand->previous)
        alike = LT_MAX(alike, demand->indices.min + (demand->indices.max != LT_UNBOUNDED));
    alike = LT_MIN(alike, count.max);

    lt_rule item = alike < count.max ? value_rule(w, lt_item_schemas(w->builder, term, alike)) : LT_NO_RULE;
    lt_rule more = lt_rule_of(grammar, "\",\" _%d _%d", w->space, item);
    more = lt_rule_repeated(grammar, more, LT_MAX(count.min - alike, 0), less(count.max, alike));
    lt_rule rest = lt_rule_of(grammar, "_%d _%d \"]\"", more, w->space);
    for (int32_t i = alike - 1; i > 0; i--) {
        lt_rule longer = lt_rule_new(grammar);
        item = value_rule(w, lt_item_schemas(w->builder, term, i));
        lt_rule_add(grammar, longer, "\",\" _%d _%d _%d", w->space, item, rest);
        if (i >= count.min)
            lt_rule_add(grammar, longer, "_%d \"]\"", w->space);
        rest = longer;
    }
    lt_rule_add(grammar, rule, "\"[\" _%d _%d _%d", w->space, value_rule(w, lt_item_schemas(w->builder, term, 0)),
                rest);
}

/* ---- Members ---- */

/* How an object is written: as JSON, or as DSML's parameters. The strings are EBNF. */
typedef struct notation {
    const lt_call_syntax *dsml; /* or NULL */
    const char *open, *separator, *close, *empty;
} notation;

static const char *literal(const writer *w, const char *text) {
    return lt_ebnf_literal(w->grammar, lt_string_of(text));
}

/* DSML has no escapes, so these are the keys that its parser reads back. */
static const lt_dfa *dsml_keys(lt_builder *builder) {
    return lt_regex_known(builder, "^[^\\x00-\\x1f\"<>]+$");
}

/* In DSML a string stands as it is, and any value may stand as JSON. */
static const char *dsml_value(writer *w, const lt_call_syntax *syntax, lt_conjunction all) {
    const char *close = literal(w, lt_builder_print(w->builder, "%s\n", syntax->parameter_close));
    /* The tag's first two characters could be the string's, so a milestone may fall after either. */
    const char *signal = lt_other_signals(w->builder, -1);
    const char *end = lt_builder_print(w->builder, "\"<\" (%s)? \"/\" (%s)? %s \"\\n\"", signal, signal,
                                       literal(w, syntax->parameter_close + strlen("</")));
    lt_rule rule = lt_rule_new(w->grammar);
    lt_rule_add(w->grammar, rule, "\"false\\\">\" _%d %s", value_rule(w, all), close);
    lt_terms terms = lt_schema_terms(w->schema, all);
    for (const lt_term *term = terms.items; terms.count-- > 0; term++)
        if (term->types & LT_STRING)
            lt_rule_add(w->grammar, rule, "\"true\\\">\" _%d",
                        string_rule(w, term, (lt_spelling){end, .avoids_markup = true}));
    return lt_builder_print(w->builder, "_%d", rule);
}

/* The EBNF of a member with one of these keys. */
static const char *member_text(writer *w, const notation *n, const lt_dfa *keys, lt_conjunction all) {
    if (!n->dsml) {
        lt_rule key = lt_string_rule(w->grammar, keys, LT_ANY_COUNT, w->quoted);
        return lt_builder_print(w->builder, "\"\\\"\" _%d \":\" _%d _%d", key, w->space, value_rule(w, all));
    }
    keys = lt_dfa_combine(w->builder, keys, LT_INTERSECTION, dsml_keys(w->builder));
    lt_rule key = lt_string_rule(w->grammar, keys, LT_ANY_COUNT, (lt_spelling){.end = w->quoted.end});
    return lt_builder_print(w->builder, "%s _%d \" string=\\\"\" %s", literal(w, n->dsml->parameter_open), key,
                            dsml_value(w, n->dsml, all));
}

typedef struct member {
    lt_string name;
    bool is_required;
} member;

typedef LT_VECTOR(member) members;

/* The members that the term names, in the schema's order. */
static members named_members(const writer *w, const lt_term *term) {
    LT_VECTOR(const lt_demand *) demands = {0};
    for (const lt_demand *demand = term->members; demand; demand = demand->previous)
        if (!demand->keys)
            LT_APPEND(w->builder, demands, demand);
    members named = {.items = lt_builder_scratch(w->builder, demands.count, sizeof *named.items)};
    lt_interned names = {0};
    for (int32_t i = demands.count - 1; i >= 0; i--) {
        const lt_demand *demand = demands.items[i];
        int32_t index = lt_intern(w->builder, &names, demand->name.data, demand->name.size);
        if (index == named.count)
            named.items[named.count++].name = demand->name;
        named.items[index].is_required |= demand->is_required;
    }
    return named;
}

/* Keys for which the same subschemas hold. */
typedef struct key_class {
    const lt_dfa *keys;
    lt_conjunction all;
} key_class;

typedef LT_VECTOR(key_class) key_classes;

static key_classes split_classes(lt_builder *builder, key_classes classes, const lt_demand *demand) {
    key_classes split = {0};
    for (const key_class *class = classes.items; classes.count-- > 0; class ++) {
        key_class outside = {lt_dfa_combine(builder, class->keys, LT_DIFFERENCE, demand->keys), class->all};
        key_class inside = {lt_dfa_combine(builder, class->keys, LT_INTERSECTION, demand->keys), class->all};
        inside.all.capacity = inside.all.count; /* so that it grows into a copy */
        lt_conjoin(builder, &inside.all, demand->schema);
        if (!lt_dfa_is_empty(outside.keys))
            LT_APPEND(builder, split, outside);
        if (!lt_dfa_is_empty(inside.keys) && !json_is_false(demand->schema.json))
            LT_APPEND(builder, split, inside);
    }
    return split;
}

/* The rule for one member that the term does not name, or LT_NO_RULE. */
static lt_rule unnamed_member(writer *w, const notation *n, const lt_term *term, members named) {
    lt_string *names = lt_builder_scratch(w->builder, named.count, sizeof *names);
    for (int32_t i = 0; i < named.count; i++)
        names[i] = named.items[i].name;
    const lt_dfa *named_keys = lt_dfa_of_strings(w->builder, names, named.count);
    key_classes classes = {0};
    LT_APPEND(w->builder, classes, (key_class){.keys = lt_dfa_combine(w->builder, NULL, LT_DIFFERENCE, named_keys)});
    bool mentions_others = false;
    for (const lt_demand *demand = term->members; demand; demand = demand->previous) {
        classes = demand->keys ? split_classes(w->builder, classes, demand) : classes;
        mentions_others |= demand->keys != NULL;
    }
    /* A tool that is not strict gets only the parameters that it lists, which keeps the grammar of many tools small. */
    if (classes.count == 0 || (w->schema->is_loose && named.count > 0 && !mentions_others))
        return LT_NO_RULE;
    lt_rule rule = lt_rule_new(w->grammar);
    for (int32_t i = 0; i < classes.count; i++)
        lt_rule_add(w->grammar, rule, "%s", member_text(w, n, classes.items[i].keys, classes.items[i].all));
    return rule;
}

/* ---- Objects ---- */

/* The rest of an object, from some member of the schema on and after some number of members. */
typedef struct rest {
    lt_rule member_first; /* it starts with a member */
    bool may_close;       /* it may be empty */
} rest;

/* The EBNF for what follows a member. */
static const char *after_member(const writer *w, const notation *n, rest next) {
    if (!next.may_close)
        return lt_builder_print(w->builder, "%s _%d", n->separator, next.member_first);
    if (next.member_first == LT_NO_RULE)
        return n->close;
    lt_rule rule = lt_rule_new(w->grammar);
    lt_rule_add(w->grammar, rule, "%s _%d", n->separator, next.member_first);
    lt_rule_add(w->grammar, rule, "%s", n->close);
    return lt_builder_print(w->builder, "_%d", rule);
}

static rest unnamed_rest(const writer *w, const notation *n, lt_rule unnamed, lt_range count, int32_t written) {
    rest result = {LT_NO_RULE, written >= count.min};
    if (unnamed == LT_NO_RULE || written >= count.max)
        return result;
    lt_rule more = lt_rule_of(w->grammar, "%s _%d", n->separator, unnamed);
    more = lt_rule_repeated(w->grammar, more, LT_MAX(count.min - written - 1, 0), less(count.max, written + 1));
    result.member_first = lt_rule_of(w->grammar, "_%d _%d %s", unnamed, more, n->close);
    return result;
}

static const char *named_member_text(writer *w, const notation *n, const lt_term *term, member named) {
    if (n->dsml && (!lt_dfa_accepts(dsml_keys(w->builder), named.name) || named.name.size >= LT_MAX_TOOL_NAME_BYTES)) {
        if (named.is_required || !w->schema->is_loose)
            lt_builder_fail(w->builder, -EILSEQ, "this model's format cannot write the name %.*s",
                            (int)LT_MIN(named.name.size, 100), named.name.data);
        return "_0";
    }
    return member_text(w, n, lt_dfa_of_strings(w->builder, &named.name, 1),
                       lt_member_schemas(w->builder, term, named.name));
}

static void add_objects(writer *w, const notation *n, lt_rule rule, const lt_term *term) {
    members named = named_members(w, term);
    lt_range count = term->member_count;
    int32_t required = 0;
    for (int32_t i = 0; i < named.count; i++)
        required += named.items[i].is_required;
    lt_rule unnamed = count.max > required ? unnamed_member(w, n, term, named) : LT_NO_RULE;
    /* A grammar cannot keep two unnamed members from having the same key. */
    if (unnamed != LT_NO_RULE && count.min > required + 1)
        lt_schema_refuse(w->schema, "a minProperties that may need several members of any name");
    count.min = count.min > required ? count.min : 0;
    count.max = unnamed == LT_NO_RULE && count.max >= named.count ? LT_UNBOUNDED : count.max;

    /* Built from the last member back. rests[i] is for when i members are written; the last stands for more too. */
    int32_t most = LT_MIN(count.max == LT_UNBOUNDED ? count.min : count.max, named.count);
    rest *rests = lt_builder_scratch(w->builder, most + 1, sizeof *rests);
    for (int32_t written = 0; written <= most; written++)
        rests[written] = unnamed_rest(w, n, unnamed, count, written);
    for (int32_t i = named.count - 1; i >= 0; i--) {
        const char *text = named_member_text(w, n, term, named.items[i]);
        for (int32_t written = 0; written <= LT_MIN(i, most); written++) {
            lt_rule from_here = lt_rule_new(w->grammar);
            if (written < count.max)
                lt_rule_add(w->grammar, from_here, "%s %s", text, after_member(w, n, rests[LT_MIN(written + 1, most)]));
            if (!named.items[i].is_required)
                lt_rule_add(w->grammar, from_here, "_%d", rests[written].member_first);
            rests[written] = (rest){from_here, rests[written].may_close && !named.items[i].is_required};
        }
    }
    lt_rule_add(w->grammar, rule, "%s _%d", n->open, rests[0].member_first);
    if (rests[0].may_close)
        lt_rule_add(w->grammar, rule, "%s", n->empty);
}

static void add_json_objects(writer *w, lt_rule rule, const lt_term *term) {
    const intptr_t key[] = {(intptr_t)term->members, term->member_count.min, term->member_count.max};
    lt_rule *known = known_rule(w, "object", key, sizeof key);
    if (!*known) {
        const notation json = {.open = lt_builder_print(w->builder, "\"{\" _%d", w->space),
                               .separator = lt_builder_print(w->builder, "\",\" _%d", w->space),
                               .close = lt_builder_print(w->builder, "_%d \"}\"", w->space),
                               .empty = lt_builder_print(w->builder, "\"{\" _%d \"}\"", w->space)};
        *known = lt_rule_new(w->grammar);
        add_objects(w, &json, *known, term);
    }
    lt_rule_add(w->grammar, rule, "_%d", *known);
}

/* ---- Values ---- */

static void add_term(writer *w, lt_rule rule, const lt_term *term) {
    lt_ebnf *grammar = w->grammar;
    if (term->types & LT_NULL)
        lt_rule_add(grammar, rule, "\"null\"");
    if (term->types & LT_FALSE)
        lt_rule_add(grammar, rule, "\"false\"");
    if (term->types & LT_TRUE)
        lt_rule_add(grammar, rule, "\"true\"");
    if (term->types & LT_NUMBER) {
        const lt_dfa *numbers = term->numbers ? lt_dfa_minimize(w->builder, term->numbers) : lt_any_number(w->builder);
        lt_rule_add(grammar, rule, "_%d", lt_string_rule(grammar, numbers, LT_ANY_COUNT, (lt_spelling){.end = ""}));
    }
    if (term->types & LT_STRING)
        lt_rule_add(grammar, rule, "\"\\\"\" _%d", string_rule(w, term, w->quoted));
    if (term->types & LT_ARRAY)
        add_arrays(w, rule, term);
    if (term->types & LT_OBJECT)
        add_json_objects(w, rule, term);
}

static writer start(lt_ebnf *grammar, lt_schema *schema, bool avoids_markup) {
    return (writer){grammar,
                    grammar->builder,
                    schema,
                    {"\"\\\"\"", .has_escapes = true, .avoids_markup = avoids_markup},
                    .space = lt_rule_of(grammar, "[ \\n]{0,%d}", MAX_WHITESPACE)};
}

static void finish(writer *w) {
    for (int32_t i = 0; i < w->queue.count; i++) {
        lt_terms terms = lt_schema_terms(w->schema, w->queue.items[i].all);
        for (int32_t j = 0; j < terms.count; j++)
            add_term(w, w->queue.items[i].rule, &terms.items[j]);
    }
}

static lt_conjunction root_of(lt_schema *schema) {
    lt_conjunction all = {0};
    lt_conjoin(schema->builder, &all, (lt_subschema){schema->root, false});
    return all;
}

lt_rule lt_value_rule(lt_ebnf *grammar, lt_schema *schema, bool avoids_markup) {
    writer w = start(grammar, schema, avoids_markup);
    lt_rule rule = value_rule(&w, root_of(schema));
    finish(&w);
    return rule;
}

lt_rule lt_arguments_rule(lt_ebnf *grammar, lt_schema *schema, const lt_call_syntax *syntax) {
    writer w = start(grammar, schema, true);
    const notation dsml = {syntax, .open = "", .separator = "", .close = "\"\"", .empty = "\"\\n\"?"};
    lt_rule rule = lt_rule_new(grammar);
    lt_terms terms = lt_schema_terms(schema, root_of(schema));
    for (const lt_term *term = terms.items; terms.count-- > 0; term++) {
        if ((term->types & LT_OBJECT) && syntax->style == LT_CALL_STYLE_DSML)
            add_objects(&w, &dsml, rule, term);
        else if (term->types & LT_OBJECT)
            add_json_objects(&w, rule, term);
    }
    finish(&w);
    return rule;
}
