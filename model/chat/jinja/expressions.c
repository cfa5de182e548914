/* Recursive descent over Jinja's expressions, from the tightest binding to the loosest. */
#include "base/integer.h"
#include "model/chat/jinja/interpreter.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

/* ---- Tokens ---- */

static bool is_name_byte(char byte) {
    return isalnum((unsigned char)byte) || byte == '_';
}

static void skip_space(lt_jinja *j) {
    j->at += strspn(j->at, LT_WHITE_SPACE);
}

static json_t *syntax_error(lt_jinja *j) {
    return lt_jinja_fail(j, -ENOTSUP, *j->at ? "it cannot be read at:" : "it ends too early", lt_string_of(j->at));
}

/* An operator does not match the start of a tag's end, as in -%}, nor a word the start of a longer one. */
bool lt_jinja_accept(lt_jinja *j, const char *token) {
    size_t size = strlen(token);
    skip_space(j);
    if (j->status < 0 || strncmp(j->at, token, size) != 0)
        return false;
    const char *after = j->at + size;
    if (is_name_byte(*token) ? is_name_byte(*after)
                             : size == 1 && lt_is_among(*token, "+-%") && lt_is_among(*after, "%}"))
        return false;
    j->at = after;
    return lt_jinja_spend(j, 1);
}

void lt_jinja_expect(lt_jinja *j, const char *token) {
    if (!lt_jinja_accept(j, token))
        syntax_error(j);
}

lt_string lt_jinja_name(lt_jinja *j) {
    skip_space(j);
    lt_string name = {j->at, 0};
    while (is_name_byte(name.data[name.size]))
        name.size++;
    if (name.size == 0)
        syntax_error(j);
    j->at += name.size;
    return name;
}

json_t *lt_jinja_parse(lt_jinja *j, lt_jinja_rule *rule, bool runs) {
    j->skipping += !runs;
    json_t *value = lt_jinja_descend(j) ? rule(j) : NULL;
    j->depth--;
    j->skipping -= !runs;
    return value;
}

/* ---- Literals and names ---- */

/* With the cursor after a backslash. */
static void read_escape(lt_jinja *j, lt_buffer *text) {
    static const char letters[] = "ntr\\'\"", meanings[] = "\n\t\r\\'\"";
    size_t digits = *j->at == 'u' ? 4 : *j->at == 'x' ? 2 : 0;
    if (lt_is_among(*j->at, letters)) {
        lt_buffer_add(text, &meanings[strchr(letters, *j->at++) - letters], 1);
    } else if (digits > 0 && strspn(j->at + 1, "0123456789abcdefABCDEF") >= digits) {
        char hex[5] = "";
        uint8_t bytes[4];
        memcpy(hex, j->at + 1, digits);
        lt_buffer_add(text, (char *)bytes, (size_t)utf8proc_encode_char((int32_t)strtol(hex, NULL, 16), bytes));
        j->at += 1 + digits;
    } else if (*j->at == '\n') {
        j->at++;
    } else {
        lt_buffer_put(text, "\\");
    }
}

/* Adjacent literals are one. */
static json_t *read_string(lt_jinja *j) {
    lt_buffer text = {0};
    for (char quote; j->status == 0 && lt_is_among(quote = *j->at, "'\""); skip_space(j)) {
        for (j->at++; *j->at && *j->at != quote;) {
            size_t plain = strcspn(j->at, (char[]){quote, '\\', 0});
            lt_buffer_add(&text, j->at, plain);
            j->at += LT_MAX(plain, 1);
            if (plain == 0)
                read_escape(j, &text);
        }
        lt_jinja_expect(j, (char[]){quote, 0});
    }
    if (lt_jinja_spend(j, text.size / 16) && lt_jinja_runs(j))
        return lt_jinja_buffer(j, &text);
    lt_buffer_release(&text);
    return NULL;
}

/* Whether another item follows in a list that ends with `close`. A comma may trail. */
static bool has_next(lt_jinja *j, bool is_first, const char *close) {
    if (is_first || lt_jinja_accept(j, ","))
        return j->status == 0 && !lt_jinja_accept(j, close);
    lt_jinja_expect(j, close);
    return false;
}

/* A list or a tuple. In parentheses, one item without a comma is itself. */
static json_t *read_list(lt_jinja *j, const char *close) {
    json_t *list = lt_jinja_keep(j, json_array());
    for (bool is_first = true; has_next(j, is_first, close); is_first = false) {
        json_t *item = lt_jinja_expression(j);
        if (is_first && *close == ')' && lt_jinja_accept(j, close))
            return item;
        lt_jinja_append(j, list, item);
    }
    return list;
}

static json_t *read_dict(lt_jinja *j) {
    json_t *dict = lt_jinja_keep(j, json_object());
    for (bool is_first = true; has_next(j, is_first, "}"); is_first = false) {
        const char *key = lt_jinja_text(j, lt_jinja_expression(j)).data;
        lt_jinja_expect(j, ":");
        json_t *value = lt_jinja_expression(j);
        if (json_object_set(dict, key, value ? value : json_null()) < 0)
            lt_jinja_keep(j, NULL);
    }
    return lt_jinja_keep(j, json_incref(dict));
}

static bool is_keyword_argument(lt_jinja *j) {
    skip_space(j);
    const char *at = j->at;
    while (is_name_byte(*at))
        at++;
    at += strspn(at, LT_WHITE_SPACE);
    return at[0] == '=' && at[1] != '=';
}

/* With the cursor after the opening parenthesis. */
static lt_jinja_arguments read_arguments(lt_jinja *j) {
    lt_jinja_arguments arguments = {lt_jinja_keep(j, json_array()), lt_jinja_keep(j, json_object())};
    for (bool is_first = true; has_next(j, is_first, ")"); is_first = false) {
        if (lt_jinja_accept(j, "**")) {
            json_object_update(arguments.named, lt_jinja_expression(j));
        } else if (is_keyword_argument(j)) {
            lt_string name = lt_jinja_name(j);
            lt_jinja_expect(j, "=");
            json_t *value = lt_jinja_expression(j);
            json_object_setn_nocheck(arguments.named, name.data, name.size, value ? value : json_null());
        } else {
            lt_jinja_append(j, arguments.positional, lt_jinja_expression(j));
        }
    }
    return arguments;
}

static lt_jinja_arguments read_optional_arguments(lt_jinja *j) {
    return lt_jinja_accept(j, "(") ? read_arguments(j) : (lt_jinja_arguments){0};
}

static json_t *read_variable_or_call(lt_jinja *j) {
    lt_string name = lt_jinja_name(j);
    if (lt_jinja_accept(j, "(")) {
        lt_jinja_arguments arguments = read_arguments(j);
        return lt_jinja_runs(j) ? lt_jinja_function(j, name, &arguments) : NULL;
    }
    return lt_jinja_look_up(j, name);
}

static json_t *read_primary(lt_jinja *j) {
    skip_space(j);
    if (lt_is_among(*j->at, "'\""))
        return read_string(j);
    if (isdigit((unsigned char)*j->at))
        return lt_jinja_integer(j, strtoll(j->at, (char **)&j->at, 10));
    if (lt_jinja_accept(j, "(") || lt_jinja_accept(j, "["))
        return read_list(j, j->at[-1] == '(' ? ")" : "]");
    if (lt_jinja_accept(j, "{"))
        return read_dict(j);
    if (lt_jinja_accept(j, "true") || lt_jinja_accept(j, "True"))
        return json_true();
    if (lt_jinja_accept(j, "false") || lt_jinja_accept(j, "False"))
        return json_false();
    return lt_jinja_accept(j, "none") || lt_jinja_accept(j, "None") ? json_null() : read_variable_or_call(j);
}

/* ---- Members, filters and tests ---- */

static json_t *read_subscript(lt_jinja *j, json_t *subject) {
    json_t *bounds[3] = {0};
    size_t count = 0;
    do {
        skip_space(j);
        bounds[count++] = lt_is_among(*j->at, ":]") ? NULL : lt_jinja_expression(j);
    } while (count < LT_COUNT(bounds) && lt_jinja_accept(j, ":"));
    lt_jinja_expect(j, "]");
    if (!lt_jinja_runs(j))
        return NULL;
    return count == 1 ? lt_jinja_index(j, subject, bounds[0]) : lt_jinja_slice(j, subject, bounds);
}

static json_t *read_member(lt_jinja *j, json_t *subject) {
    skip_space(j);
    json_t *index = isdigit((unsigned char)*j->at) ? read_primary(j) : NULL;
    lt_string name = index ? lt_string_of("") : lt_jinja_name(j);
    lt_jinja_arguments arguments = read_optional_arguments(j);
    if (!lt_jinja_runs(j))
        return NULL;
    if (!arguments.positional)
        return lt_jinja_index(j, subject, index ? index : lt_jinja_string(j, name));
    return subject && !json_is_null(subject) ? lt_jinja_filter(j, name, subject, &arguments)
                                             : lt_jinja_fail(j, -EINVAL, "a missing value has no method", name);
}

static json_t *read_postfix(lt_jinja *j) {
    json_t *value = read_primary(j);
    while (lt_jinja_accept(j, ".") || lt_jinja_accept(j, "["))
        value = j->at[-1] == '.' ? read_member(j, value) : read_subscript(j, value);
    return value;
}

static json_t *read_filtered(lt_jinja *j) {
    bool is_negated = lt_jinja_accept(j, "-");
    json_t *value = read_postfix(j);
    if (is_negated && lt_jinja_runs(j))
        value = lt_jinja_arithmetic(j, '-', lt_jinja_integer(j, 0), value);
    for (bool is_filter; (is_filter = lt_jinja_accept(j, "|")) || lt_jinja_accept(j, "is");) {
        is_negated = !is_filter && lt_jinja_accept(j, "not");
        lt_string name = lt_jinja_name(j);
        lt_jinja_arguments arguments = read_optional_arguments(j);
        if (lt_jinja_runs(j) && is_filter)
            value = lt_jinja_filter(j, name, value, &arguments);
        else if (lt_jinja_runs(j))
            value = json_boolean(lt_jinja_test(j, name, value, json_array_get(arguments.positional, 0)) != is_negated);
    }
    return value;
}

/* ---- Operators ---- */

static json_t *read_arithmetic(lt_jinja *j, size_t level) {
    static const char *const operators[][4] = {{"+", "-"}, {"~"}, {"*", "//", "%"}};
    if (level == LT_COUNT(operators))
        return read_filtered(j);
    json_t *value = read_arithmetic(j, level + 1);
    for (const char *const *symbol = operators[level]; *symbol;) {
        if (!lt_jinja_accept(j, *symbol)) {
            symbol++;
            continue;
        }
        json_t *right = read_arithmetic(j, level + 1);
        value = lt_jinja_runs(j) ? lt_jinja_arithmetic(j, **symbol, value, right) : NULL;
        symbol = operators[level];
    }
    return value;
}

static bool holds(lt_jinja *j, const char *relation, json_t *left, json_t *right) {
    if (*relation == '=' || *relation == '!')
        return lt_jinja_equal(j, left, right) == (*relation == '=');
    if (*relation == 'i' || *relation == 'n')
        return lt_jinja_contains(j, right, left) == (*relation == 'i');
    int order = lt_jinja_compare(j, left, right);
    return order == 0 ? relation[1] == '=' : (order < 0) == (*relation == '<');
}

/* Comparisons chain, as in 1 <= n <= 100. */
static json_t *read_comparison(lt_jinja *j) {
    static const char *const relations[] = {"==", "!=", "<=", ">=", "<", ">", "in", "not"};
    json_t *left = read_arithmetic(j, 0), *verdict = NULL;
    for (;;) {
        size_t i = 0;
        while (i < LT_COUNT(relations) && !lt_jinja_accept(j, relations[i]))
            i++;
        if (i == LT_COUNT(relations))
            return verdict ? verdict : left;
        if (*relations[i] == 'n')
            lt_jinja_expect(j, "in");
        json_t *right = read_arithmetic(j, 0);
        verdict = json_boolean(!json_is_false(verdict) && lt_jinja_runs(j) && holds(j, relations[i], left, right));
        left = right;
    }
}

static json_t *read_negation(lt_jinja *j) {
    if (!lt_jinja_accept(j, "not"))
        return read_comparison(j);
    return json_boolean(!lt_jinja_is_true(lt_jinja_parse(j, read_negation, true)));
}

/* `and` evaluates its right side if the left is true, and `or` if it is false. */
static json_t *read_logic(lt_jinja *j, const char *word, lt_jinja_rule *operand) {
    json_t *value = operand(j);
    while (lt_jinja_accept(j, word)) {
        bool goes_on = lt_jinja_is_true(value) == (*word == 'a');
        json_t *right = lt_jinja_parse(j, operand, goes_on);
        value = goes_on ? right : value;
    }
    return value;
}

static json_t *read_conjunction(lt_jinja *j) {
    return read_logic(j, "and", read_negation);
}

json_t *lt_jinja_disjunction(lt_jinja *j) {
    return read_logic(j, "or", read_conjunction);
}

/* In `A if B else C`, A is passed over first, and read again once B is known to hold. */
static json_t *read_conditional(lt_jinja *j) {
    const char *start = j->at;
    lt_jinja_parse(j, lt_jinja_disjunction, false);
    bool takes_first = true;
    json_t *value = NULL;
    if (lt_jinja_accept(j, "if")) {
        takes_first = lt_jinja_is_true(lt_jinja_disjunction(j));
        if (lt_jinja_accept(j, "else"))
            value = lt_jinja_parse(j, read_conditional, !takes_first);
    }
    if (!takes_first || !lt_jinja_runs(j))
        return value;
    const char *end = j->at;
    j->at = start;
    value = lt_jinja_disjunction(j);
    j->at = end;
    return value;
}

json_t *lt_jinja_expression(lt_jinja *j) {
    return lt_jinja_parse(j, read_conditional, true);
}
