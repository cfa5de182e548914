/* The filters, methods, tests and functions that chat templates use. */
#include "base/integer.h"
#include "model/chat/jinja/interpreter.h"

#include <ctype.h>

typedef struct call {
    lt_jinja *j;
    lt_string name;
    json_t *subject;
    const lt_jinja_arguments *arguments;
} call;

/* The argument at `index`, or else the one with that name. */
static json_t *argument(const call *c, size_t index, const char *name) {
    json_t *value = json_array_get(c->arguments->positional, index);
    return value ? value : json_object_get(c->arguments->named, name);
}

static bool is_named(const call *c, const char *name) {
    return lt_jinja_is(c->name, name);
}

/* ---- Strings ---- */

static lt_string text_of(const call *c) {
    return lt_jinja_text(c->j, c->subject);
}

static json_t *to_string(const call *c) {
    return lt_jinja_string(c->j, text_of(c));
}

/* A layout other than the default is not written. */
static json_t *to_json(const call *c) {
    if (json_is_integer(argument(c, 1, "indent")) || json_is_array(argument(c, 2, "separators")))
        return lt_jinja_fail(c->j, -ENOTSUP, "it gives a layout to", c->name);
    return lt_jinja_json(c->j, c->subject);
}

static json_t *strip(const call *c) {
    const char *bytes = json_string_value(argument(c, 0, "chars"));
    lt_string text = text_of(c);
    bytes = bytes ? bytes : LT_WHITE_SPACE;
    text = is_named(c, "rstrip") ? text : lt_string_trim_start(text, bytes);
    return lt_jinja_string(c->j, is_named(c, "lstrip") ? text : lt_string_trim_end(text, bytes));
}

static json_t *change_case(const call *c) {
    lt_string text = text_of(c);
    lt_buffer changed = {0};
    for (size_t i = 0; i < text.size; i++) {
        int byte = (unsigned char)text.data[i];
        bool is_upper = is_named(c, "upper") || (is_named(c, "capitalize") && i == 0);
        lt_buffer_add(&changed, &(char){(char)(is_upper ? toupper(byte) : tolower(byte))}, 1);
    }
    return lt_jinja_buffer(c->j, &changed);
}

static json_t *has_affix(const call *c) {
    const json_t *given = argument(c, 0, "");
    size_t count = json_is_array(given) ? json_array_size(given) : 1;
    for (size_t i = 0; i < count; i++) {
        const char *affix = lt_json_text(json_is_array(given) ? json_array_get(given, i) : given).data;
        if ((is_named(c, "startswith") ? lt_string_starts_with : lt_string_ends_with)(text_of(c), affix))
            return json_true();
    }
    return json_false();
}

/* `most` bounds the number of cuts, unless it is absent or negative. */
static json_t *split_at(const call *c, const json_t *separator, const json_t *most) {
    if (!*lt_json_text(separator).data)
        return lt_jinja_fail(c->j, -ENOTSUP, "it gives no separator to", c->name);
    json_t *parts = lt_jinja_keep(c->j, json_array());
    lt_string rest = text_of(c), part, after;
    for (json_int_t left = most ? json_integer_value(most) : -1;
         left != 0 && c->j->status == 0 && lt_string_split(rest, json_string_value(separator), &part, &after); left--) {
        lt_jinja_append(c->j, parts, lt_jinja_string(c->j, part));
        rest = after;
    }
    lt_jinja_append(c->j, parts, lt_jinja_string(c->j, rest));
    return parts;
}

static json_t *join_with(lt_jinja *j, const json_t *items, const json_t *separator) {
    lt_buffer text = {0};
    for (size_t i = 0; i < json_array_size(items); i++) {
        lt_buffer_append(&text, lt_jinja_text(j, i > 0 ? separator : NULL));
        lt_buffer_append(&text, lt_jinja_text(j, json_array_get(items, i)));
    }
    return lt_jinja_buffer(j, &text);
}

static json_t *split(const call *c) {
    return split_at(c, argument(c, 0, "sep"), argument(c, 1, "maxsplit"));
}

static json_t *replace(const call *c) {
    return join_with(c->j, split_at(c, argument(c, 0, "old"), argument(c, 2, "count")), argument(c, 1, "new"));
}

/* The filter's subject is the list, and the method's the separator. */
static json_t *join(const call *c) {
    json_t *given = argument(c, 0, "d");
    return json_is_array(given) ? join_with(c->j, given, c->subject)
                                : join_with(c->j, lt_jinja_items(c->j, c->subject), given);
}

/* ---- Containers ---- */

static json_t *to_list(const call *c) {
    return lt_jinja_items(c->j, c->subject);
}

static json_t *length(const call *c) {
    return lt_jinja_integer(c->j, (json_int_t)json_array_size(to_list(c)));
}

static json_t *first_or_last(const call *c) {
    const json_t *items = to_list(c);
    return json_array_get(items, is_named(c, "first") ? 0 : json_array_size(items) - 1);
}

static json_t *reverse(const call *c) {
    return lt_jinja_slice(c->j, c->subject, (json_t *[]){NULL, NULL, lt_jinja_integer(c->j, -1)});
}

static json_t *get(const call *c) {
    json_t *value = lt_jinja_index(c->j, c->subject, argument(c, 0, ""));
    return value ? value : argument(c, 1, "") ? argument(c, 1, "") : json_null();
}

static json_t *members(const call *c) {
    if (c->subject && !json_is_object(c->subject))
        return lt_jinja_fail(c->j, -EINVAL, "only a mapping has", c->name);
    json_t *list = lt_jinja_keep(c->j, json_array()), *value;
    const char *key;
    json_object_foreach(c->subject, key, value) {
        lt_jinja_append(c->j, list, is_named(c, "values") ? value : lt_jinja_keep(c->j, json_pack("[sO]", key, value)));
    }
    return list;
}

static json_t *or_default(const call *c) {
    bool is_missing = !c->subject || (lt_jinja_is_true(argument(c, 1, "boolean")) && !lt_jinja_is_true(c->subject));
    return is_missing ? argument(c, 0, "default_value") : c->subject;
}

static json_t *attribute_of(const call *c, json_t *item, const json_t *attribute) {
    return attribute ? lt_jinja_index(c->j, item, attribute) : item;
}

/* select, reject, selectattr and rejectattr. */
static json_t *select_items(const call *c) {
    size_t by_attribute = lt_string_ends_with(c->name, "attr");
    const json_t *items = to_list(c), *test = argument(c, by_attribute, "");
    json_t *selected = lt_jinja_keep(c->j, json_array()), *operand = argument(c, by_attribute + 1, "");
    for (size_t i = 0; i < json_array_size(items); i++) {
        json_t *item = json_array_get(items, i),
               *value = attribute_of(c, item, by_attribute ? argument(c, 0, "") : NULL);
        bool passes = test ? lt_jinja_test(c->j, lt_json_text(test), value, operand) : lt_jinja_is_true(value);
        if (passes == lt_string_starts_with(c->name, "select"))
            lt_jinja_append(c->j, selected, item);
    }
    return selected;
}

static json_t *map(const call *c) {
    const json_t *items = to_list(c), *attribute = json_object_get(c->arguments->named, "attribute");
    json_t *mapped = attribute ? lt_jinja_keep(c->j, json_array())
                               : lt_jinja_fail(c->j, -ENOTSUP, "it gives no attribute to", c->name);
    for (size_t i = 0; i < json_array_size(items); i++)
        lt_jinja_append(c->j, mapped, attribute_of(c, json_array_get(items, i), attribute));
    return mapped;
}

/* A stable insertion sort. */
static json_t *sort(const call *c) {
    const json_t *items = to_list(c), *attribute = argument(c, 2, "attribute");
    json_t *sorted = lt_jinja_keep(c->j, json_array());
    for (size_t i = 0, at; i < json_array_size(items); i++) {
        json_t *item = json_array_get(items, i);
        for (at = i; at > 0 && lt_jinja_spend(c->j, 1); at--)
            if (lt_jinja_compare(c->j, attribute_of(c, json_array_get(sorted, at - 1), attribute),
                                 attribute_of(c, item, attribute)) <= 0)
                break;
        json_array_insert(sorted, at, item);
    }
    return sorted;
}

json_t *lt_jinja_filter(lt_jinja *j, lt_string name, json_t *subject, const lt_jinja_arguments *arguments) {
    static const struct {
        const char *name;
        json_t *(*apply)(const call *c);
    } filters[] = {
        {"string", to_string},
        {"safe", to_string},
        {"tojson", to_json},
        {"trim", strip},
        {"strip", strip},
        {"lstrip", strip},
        {"rstrip", strip},
        {"lower", change_case},
        {"upper", change_case},
        {"capitalize", change_case},
        {"startswith", has_affix},
        {"endswith", has_affix},
        {"split", split},
        {"replace", replace},
        {"join", join},
        {"list", to_list},
        {"keys", to_list},
        {"length", length},
        {"first", first_or_last},
        {"last", first_or_last},
        {"reverse", reverse},
        {"get", get},
        {"items", members},
        {"values", members},
        {"default", or_default},
        {"d", or_default},
        {"select", select_items},
        {"reject", select_items},
        {"selectattr", select_items},
        {"rejectattr", select_items},
        {"map", map},
        {"sort", sort},
    };
    for (size_t i = 0; i < LT_COUNT(filters); i++)
        if (lt_jinja_is(name, filters[i].name))
            return filters[i].apply(&(call){j, name, subject, arguments});
    return lt_jinja_fail(j, -ENOTSUP, "it uses the unknown filter or method", name);
}

/* ---- Tests and functions ---- */

bool lt_jinja_test(lt_jinja *j, lt_string name, json_t *subject, json_t *argument) {
    if (lt_jinja_is(name, "equalto") || lt_jinja_is(name, "eq") || lt_jinja_is(name, "=="))
        return lt_jinja_equal(j, subject, argument);
    if (lt_jinja_is(name, "in"))
        return lt_jinja_contains(j, argument, subject);
    bool is_iterable = !subject || json_is_string(subject) || json_is_array(subject) || json_is_object(subject);
    const struct {
        const char *name;
        bool holds;
    } tests[] = {
        {"defined", subject != NULL},
        {"undefined", !subject},
        {"none", json_is_null(subject)},
        {"true", json_is_true(subject)},
        {"false", json_is_false(subject)},
        {"boolean", json_is_boolean(subject)},
        {"integer", json_is_integer(subject)},
        {"number", json_is_number(subject)},
        {"string", json_is_string(subject)},
        {"mapping", json_is_object(subject)},
        {"iterable", is_iterable},
        {"sequence", is_iterable},
    };
    for (size_t i = 0; i < LT_COUNT(tests); i++)
        if (lt_jinja_is(name, tests[i].name))
            return tests[i].holds;
    return lt_jinja_fail(j, -ENOTSUP, "it uses the unknown test", name) != NULL;
}

static json_t *range(lt_jinja *j, const json_t *bounds) {
    size_t count = json_array_size(bounds);
    json_int_t end = json_integer_value(json_array_get(bounds, count > 1));
    json_int_t step = count > 2 ? json_integer_value(json_array_get(bounds, 2)) : 1;
    json_t *numbers = lt_jinja_keep(j, json_array());
    for (json_int_t i = count > 1 ? json_integer_value(json_array_get(bounds, 0)) : 0;
         j->status == 0 && (step > 0 ? i < end : i > end); i += step)
        lt_jinja_append(j, numbers, lt_jinja_integer(j, i));
    return numbers;
}

json_t *lt_jinja_function(lt_jinja *j, lt_string name, const lt_jinja_arguments *arguments) {
    json_t *first = json_array_get(arguments->positional, 0);
    const json_t *macro = json_object_getn(j->macros, name.data, name.size);
    if (macro)
        return lt_jinja_call_macro(j, (size_t)json_integer_value(macro), arguments);
    if (lt_jinja_is(name, "raise_exception"))
        return lt_jinja_fail(j, -EINVAL, "it raises:", lt_jinja_text(j, first));
    if (lt_jinja_is(name, "range"))
        return range(j, arguments->positional);
    if (!lt_jinja_is(name, "namespace") && !lt_jinja_is(name, "dict"))
        return lt_jinja_fail(j, -ENOTSUP, "it calls the unknown function", name);
    json_t *object = json_is_object(first) ? json_copy(first) : json_object();
    json_object_update(object, arguments->named);
    return lt_jinja_keep(j, object);
}
