/* Python's operations on values. */
#include "base/integer.h"
#include "base/json_text.h"
#include "model/chat/jinja/interpreter.h"
#include "model/tokenizer/unicode.h"

#include <stdlib.h>

enum { MAX_DEPTH = 100, QUOTED_BYTES = 60 };

json_t *lt_jinja_fail(lt_jinja *j, int status, const char *what, lt_string detail) {
    int size = (int)lt_utf8_valid_prefix(lt_string_slice(detail, 0, LT_MIN(detail.size, QUOTED_BYTES)));
    if (j->status == 0)
        j->status = lt_fail(j->error, status, "%s%s%.*s", what, size > 0 ? " " : "", size, detail.data);
    return NULL;
}

static json_t *type_error(lt_jinja *j, const char *what) {
    return lt_jinja_fail(j, -EINVAL, what, lt_string_of(""));
}

bool lt_jinja_spend(lt_jinja *j, size_t cost) {
    if ((j->budget -= (int64_t)cost) < 0)
        lt_jinja_fail(j, -ENOTSUP, "it takes too long", lt_string_of(""));
    return j->status == 0;
}

bool lt_jinja_descend(lt_jinja *j) {
    if (++j->depth > MAX_DEPTH)
        lt_jinja_fail(j, -ENOTSUP, "it is nested too deeply", lt_string_of(""));
    return lt_jinja_spend(j, 1);
}

/* Spends the value's whole size, which bounds any walk over it. */
static bool spend_on(lt_jinja *j, const json_t *value) {
    if (lt_jinja_descend(j) && lt_jinja_spend(j, json_string_length(value))) {
        for (size_t i = 0; i < json_array_size(value) && spend_on(j, json_array_get(value, i));)
            i++;
        for (void *at = json_object_iter((json_t *)value); at && spend_on(j, json_object_iter_value(at));)
            at = json_object_iter_next((json_t *)value, at);
    }
    j->depth--;
    return j->status == 0;
}

json_t *lt_jinja_keep(lt_jinja *j, json_t *value) {
    if (json_array_append_new(j->pool, value) < 0)
        return lt_jinja_fail(j, -ENOTSUP, "a value cannot be made", lt_string_of(""));
    return spend_on(j, value) ? value : NULL;
}

json_t *lt_jinja_string(lt_jinja *j, lt_string text) {
    return lt_jinja_keep(j, json_stringn_nocheck(text.data, text.size));
}

/* Integers stay within 32 bits, so that no operation on two overflows. */
json_t *lt_jinja_integer(lt_jinja *j, json_int_t number) {
    return lt_jinja_keep(j, llabs(number) <= INT32_MAX ? json_integer(number) : NULL);
}

json_t *lt_jinja_buffer(lt_jinja *j, lt_buffer *text) {
    json_t *string = text->failed ? lt_jinja_keep(j, NULL) : lt_jinja_string(j, lt_buffer_view(text));
    lt_buffer_release(text);
    return string;
}

void lt_jinja_append(lt_jinja *j, json_t *array, json_t *value) {
    if (spend_on(j, value) && json_array_append(array, value ? value : json_null()) < 0)
        lt_jinja_keep(j, NULL);
}

bool lt_jinja_is_true(const json_t *value) {
    return json_is_true(value) || json_number_value(value) != 0 ||
           json_string_length(value) + json_array_size(value) + json_object_size(value) > 0;
}

bool lt_jinja_equal(lt_jinja *j, const json_t *a, const json_t *b) {
    return a == b || (spend_on(j, a) && json_equal(a, b));
}

bool lt_jinja_contains(lt_jinja *j, json_t *container, const json_t *value) {
    if (json_is_string(container) && json_is_string(value)) {
        lt_string text = lt_json_text(container), part = lt_json_text(value);
        return lt_jinja_spend(j, text.size) && memmem(text.data, text.size, part.data, part.size);
    }
    const json_t *items = lt_jinja_items(j, container);
    for (size_t i = 0; i < json_array_size(items); i++)
        if (lt_jinja_equal(j, json_array_get(items, i), value))
            return true;
    return false;
}

int lt_jinja_compare(lt_jinja *j, const json_t *a, const json_t *b) {
    if (json_is_string(a) && json_is_string(b))
        return spend_on(j, a) ? strcmp(json_string_value(a), json_string_value(b)) : 0;
    if (!json_is_integer(a) || !json_is_integer(b))
        type_error(j, "values of these types have no order");
    return (json_integer_value(a) > json_integer_value(b)) - (json_integer_value(a) < json_integer_value(b));
}

json_t *lt_jinja_json(lt_jinja *j, const json_t *value) {
    char *text = value && spend_on(j, value) ? lt_json_as_python(value) : NULL;
    json_t *string = text ? lt_jinja_string(j, lt_string_of(text)) : type_error(j, "a value is not JSON");
    free(text);
    return string;
}

lt_string lt_jinja_text(lt_jinja *j, const json_t *value) {
    if (json_is_null(value) || json_is_boolean(value))
        return lt_string_of(json_is_null(value) ? "None" : json_is_true(value) ? "True" : "False");
    lt_string text = lt_json_text(!value || json_is_string(value) ? value : lt_jinja_json(j, value));
    return lt_jinja_spend(j, text.size) ? text : lt_string_of("");
}

json_t *lt_jinja_items(lt_jinja *j, json_t *value) {
    if (json_is_array(value))
        return lt_jinja_keep(j, json_copy(value));
    if (value && !json_is_object(value) && !json_is_string(value))
        return type_error(j, "a value is not iterable");
    json_t *items = lt_jinja_keep(j, json_array());
    for (size_t i = 0; i < json_string_length(value) && j->status == 0; i++)
        lt_jinja_append(j, items, lt_jinja_string(j, lt_string_slice(lt_json_text(value), i, i + 1)));
    for (void *at = json_object_iter(value); at && j->status == 0; at = json_object_iter_next(value, at))
        lt_jinja_append(j, items, lt_jinja_string(j, lt_string_of(json_object_iter_key(at))));
    return items;
}

json_t *lt_jinja_index(lt_jinja *j, json_t *container, const json_t *key) {
    if (!container)
        return lt_jinja_fail(j, -EINVAL, "an undefined value has no member", lt_jinja_text(j, key));
    if (!json_is_integer(key))
        return json_object_get(container, lt_jinja_text(j, key).data);
    const json_t *items = json_is_string(container) ? lt_jinja_items(j, container) : container;
    json_int_t index = json_integer_value(key);
    return json_array_get(items, (size_t)(index < 0 ? index + (json_int_t)json_array_size(items) : index));
}

static json_int_t slice_bound(const json_t *bound, json_int_t size, json_int_t step, bool is_end) {
    json_int_t first = step > 0 ? 0 : -1, last = first + size, given = json_integer_value(bound);
    if (!json_is_integer(bound))
        return is_end == (step > 0) ? last : first;
    return LT_MIN(LT_MAX(given < 0 ? given + size : given, first), last);
}

json_t *lt_jinja_slice(lt_jinja *j, json_t *sequence, json_t *const bounds[3]) {
    json_int_t step = json_is_integer(bounds[2]) ? json_integer_value(bounds[2]) : 1;
    if (step == 0 || !(json_is_string(sequence) || json_is_array(sequence)))
        return type_error(j, "a value cannot be sliced so");
    json_int_t size = (json_int_t)json_string_length(sequence) + (json_int_t)json_array_size(sequence);
    json_int_t end = slice_bound(bounds[1], size, step, true);
    json_t *items = lt_jinja_keep(j, json_array());
    lt_buffer text = {0};
    for (json_int_t i = slice_bound(bounds[0], size, step, false); step > 0 ? i < end : i > end; i += step) {
        if (json_is_string(sequence))
            lt_buffer_add(&text, json_string_value(sequence) + i, 1);
        else
            lt_jinja_append(j, items, json_array_get(sequence, (size_t)i));
    }
    return json_is_string(sequence) ? lt_jinja_buffer(j, &text) : items;
}

static json_t *integer_arithmetic(lt_jinja *j, char symbol, json_int_t a, json_int_t b) {
    if (lt_is_among(symbol, "+-*"))
        return lt_jinja_integer(j, symbol == '+' ? a + b : symbol == '-' ? a - b : a * b);
    if (b == 0)
        return type_error(j, "division by zero");
    json_int_t remainder = (a % b + b) % b;
    return lt_jinja_integer(j, symbol == '%' ? remainder : (a - remainder) / b);
}

json_t *lt_jinja_arithmetic(lt_jinja *j, char symbol, json_t *a, json_t *b) {
    lt_buffer text = {0};
    if (symbol == '~' || (symbol == '+' && json_is_string(a) && json_is_string(b))) {
        lt_buffer_append(&text, lt_jinja_text(j, a));
        lt_buffer_append(&text, lt_jinja_text(j, b));
        return lt_jinja_buffer(j, &text);
    }
    if (symbol == '*' && json_is_string(a) && json_is_integer(b)) {
        for (json_int_t i = 0; i < json_integer_value(b) && lt_jinja_spend(j, 1); i++)
            lt_buffer_append(&text, lt_jinja_text(j, a));
        return lt_jinja_buffer(j, &text);
    }
    if (symbol == '+' && json_is_array(a) && json_is_array(b)) {
        json_t *items = lt_jinja_items(j, a);
        for (size_t i = 0; i < json_array_size(b); i++)
            lt_jinja_append(j, items, json_array_get(b, i));
        return items;
    }
    if (json_is_integer(a) && json_is_integer(b))
        return integer_arithmetic(j, symbol, json_integer_value(a), json_integer_value(b));
    return lt_jinja_fail(j, -EINVAL, "wrong types for the operator", (lt_string){&symbol, 1});
}
