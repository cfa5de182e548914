/* XGrammar passes over keywords that it cannot enforce, so those are refused here. The limits bound its recursion. */
#include "model/grammar/schema.h"

#include <errno.h>
#include <math.h>

#include "base/integer.h"
#include "model/checkpoint/files.h"

enum { MAX_BYTES = 128 << 10, MAX_DEPTH = 64, MAX_REFERENCES = 500, MAX_PATTERN_BYTES = 512, MAX_COUNT = 100000 };

/* Lists of keywords, each between spaces. */
static const char unsupported[] =
    " not if dependencies dependentRequired dependentSchemas contains multipleOf $dynamicRef ";
static const char combining[] = " $ref anyOf oneOf allOf ";
static const char narrowing[] = " properties required items prefixItems pattern minLength maxLength minItems maxItems "
                                "minimum maximum exclusiveMinimum exclusiveMaximum ";
static const char counts[] = " minLength maxLength minItems maxItems minProperties maxProperties ";
static const char holding_one[] = " items additionalProperties unevaluatedItems unevaluatedProperties propertyNames ";
static const char holding_many[] = " properties patternProperties $defs definitions prefixItems anyOf oneOf allOf ";

static const char enforced_formats[] = " email date time date-time duration ipv4 ipv6 hostname uuid uri uri-reference "
                                       "uri-template json-pointer relative-json-pointer ";

static bool is_in(const char *list, const char *key) {
    size_t size = strlen(key);
    for (const char *at = list; size > 0 && (at = strstr(at, key)); at++)
        if (at > list && at[-1] == ' ' && at[size] == ' ')
            return true;
    return false;
}

static int check_pattern(const char *pattern, lt_error *error) {
    if (strlen(pattern) <= MAX_PATTERN_BYTES)
        return 0;
    return lt_fail(error, -EINVAL, "a pattern has more than %d bytes", MAX_PATTERN_BYTES);
}

/* Over all of the JSON, since a reference may lead anywhere. */
static int check_limits(json_t *value, int depth, lt_schema_usage *usage,
                        lt_error *error) { // NOLINT(misc-no-recursion)
    if (depth > MAX_DEPTH)
        return lt_fail(error, -EINVAL, "it is nested more than %d deep", MAX_DEPTH);
    int status = 0;
    for (size_t i = 0; i < json_array_size(value) && status == 0; i++)
        status = check_limits(json_array_get(value, i), depth + 1, usage, error);
    const char *key;
    json_t *member;
    json_object_foreach(json_object_get(value, "patternProperties"), key, member) {
        status = status ? status : check_pattern(key, error);
    }
    json_object_foreach(value, key, member) {
        if (strcmp(key, "$ref") == 0 && ++usage->references > MAX_REFERENCES)
            return lt_fail(error, -EINVAL, "a request's schemas may have %d references", MAX_REFERENCES);
        if (is_in(counts, key) && json_number_value(member) > MAX_COUNT)
            return lt_fail(error, -EINVAL, "%s is above %d", key, MAX_COUNT);
        if (status == 0 && strcmp(key, "pattern") == 0 && json_is_string(member))
            status = check_pattern(json_string_value(member), error);
        status = status ? status : check_limits(member, depth + 1, usage, error);
    }
    return status;
}

static int check_keywords(json_t *schema, lt_error *error) {
    const char *key, *combiner = NULL, *other = NULL;
    json_t *value;
    json_object_foreach(schema, key, value) {
        if (is_in(unsupported, key) || (strcmp(key, "uniqueItems") == 0 && json_is_true(value)))
            return lt_fail(error, -ENOTSUP, "%s is not supported", key);
        if (is_in(combining, key) && !combiner)
            combiner = key;
        else if (is_in(combining, key) || is_in(narrowing, key))
            other = key;
    }
    if (combiner && other)
        return lt_fail(error, -ENOTSUP, "%s beside %s is not supported", other, combiner);
    if (json_array_size(json_object_get(schema, "allOf")) > 1)
        return lt_fail(error, -ENOTSUP, "allOf with several schemas is not supported");
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    if (reference && strcmp(reference, "#") != 0 && strncmp(reference, "#/", 2) != 0)
        return lt_fail(error, -ENOTSUP, "a $ref that does not start with #/ is not supported");
    return 0;
}

/* What in the pattern XGrammar would get wrong, or NULL. It skips lookaheads. It also never escapes a character of the
 * string, so it avoids those that need it where the pattern has a choice, and otherwise writes broken JSON. */
static const char *find_flaw(const char *pattern) {
    int depth = 0;
    bool is_in_class = false;
    for (const char *at = pattern; *at; at++) {
        bool is_escape = *at == '\\' && at[1];
        at += is_escape;
        bool is_demanded = !is_in_class && depth == 0 && at[1] != '?' && at[1] != '*';
        if (is_demanded && strchr(is_escape ? "\"\\nrt" : "\"\n\r\t", *at))
            return "a quote, backslash, tab or line break that a pattern demands";
        if (is_escape)
            continue;
        if (!is_in_class && (strncmp(at, "(?=", 3) == 0 || strncmp(at, "(?!", 3) == 0))
            return "a lookahead in a pattern";
        depth += is_in_class ? 0 : (*at == '(') - (*at == ')');
        is_in_class = is_in_class ? *at != ']' : *at == '[';
    }
    return NULL;
}

/* XGrammar heeds only the first of format, pattern and lengths. Validators must check the others and need not check a
 * format, so that gives way, except to a pattern that cannot be used: Zod writes one beside the format "email". */
static int settle_string(json_t *schema, lt_error *error) {
    const char *pattern = json_string_value(json_object_get(schema, "pattern"));
    const char *format = json_string_value(json_object_get(schema, "format"));
    const char *flaw = pattern ? find_flaw(pattern) : NULL;
    bool has_length = json_object_get(schema, "minLength") || json_object_get(schema, "maxLength");
    if (pattern && has_length)
        return lt_fail(error, -ENOTSUP, "a length beside pattern is not supported");
    if (flaw && !(format && is_in(enforced_formats, format)))
        return lt_fail(error, -ENOTSUP, "%s is not supported", flaw);
    if (pattern || has_length)
        json_object_del(schema, flaw ? "pattern" : "format");
    return 0;
}

static bool has_type(const json_t *schema, const char *name) {
    const json_t *type = json_object_get(schema, "type");
    bool found = lt_string_equal(lt_json_text(type), lt_string_of(name));
    for (size_t i = 0; i < json_array_size(type); i++)
        found |= lt_string_equal(lt_json_text(json_array_get(type, i)), lt_string_of(name));
    return found;
}

/* False when memory runs out. */
static bool set_default(json_t *object, const char *key, json_t *(*make)(void)) {
    return json_object_get(object, key) || json_object_set_new(object, key, make()) == 0;
}

/* XGrammar writes only the members and items that a schema describes. */
static bool describe_the_implied(json_t *schema) {
    bool done = true;
    if (has_type(schema, "array") && !json_object_get(schema, "prefixItems"))
        done = set_default(schema, "items", json_object);
    if (has_type(schema, "object") && !json_object_get(schema, "properties") &&
        !json_object_get(schema, "patternProperties"))
        done &= set_default(schema, "additionalProperties", json_true);
    const json_t *required = json_object_get(schema, "required");
    json_t *others = json_object_get(schema, "additionalProperties");
    for (size_t i = 0; i < json_array_size(required) && done; i++) {
        const char *name = json_string_value(json_array_get(required, i));
        done = set_default(schema, "properties", json_object);
        json_t *properties = json_object_get(schema, "properties");
        if (name && json_is_object(properties) && !json_object_get(properties, name))
            done = json_object_set(properties, name, others ? others : json_true()) == 0;
    }
    return done;
}

/* XGrammar wants an integer's bounds whole and within 64 bits. */
static bool round_bounds(json_t *schema) {
    static const struct {
        const char *key;
        double (*round)(double);
    } bounds[] = {{"minimum", ceil}, {"exclusiveMinimum", floor}, {"maximum", floor}, {"exclusiveMaximum", ceil}};
    bool done = true;
    for (size_t i = 0; has_type(schema, "integer") && !has_type(schema, "number") && i < LT_COUNT(bounds); i++) {
        const json_t *bound = json_object_get(schema, bounds[i].key);
        double whole = bounds[i].round(json_real_value(bound));
        json_int_t nearest = whole >= 0x1p63 ? INT64_MAX : whole <= -0x1p63 ? INT64_MIN : (json_int_t)whole;
        if (json_is_real(bound))
            done &= json_object_set_new(schema, bounds[i].key, json_integer(nearest)) == 0;
    }
    return done;
}

/* Draft 7, which Zod and Pydantic 1 write, has a tuple as a list under `items`. */
static bool respell_tuple(json_t *schema) {
    json_t *items = json_object_get(schema, "items");
    return !json_is_array(items) ||
           (json_object_set(schema, "prefixItems", items) == 0 && json_object_del(schema, "items") == 0);
}

static int prepare(json_t *schema, lt_error *error) { // NOLINT(misc-no-recursion)
    if (!respell_tuple(schema) || !round_bounds(schema))
        return lt_fail(error, -ENOMEM, "out of memory");
    int status = check_keywords(schema, error);
    if (status == 0)
        status = settle_string(schema, error);
    const char *key, *name;
    json_t *value, *part;
    json_object_foreach(schema, key, value) {
        if (status == 0 && is_in(holding_one, key))
            status = prepare(value, error);
        if (!is_in(holding_many, key))
            continue;
        for (size_t i = 0; i < json_array_size(value) && status == 0; i++)
            status = prepare(json_array_get(value, i), error);
        json_object_foreach(value, name, part) {
            status = status ? status : prepare(part, error);
        }
    }
    return status || describe_the_implied(schema) ? status : lt_fail(error, -ENOMEM, "out of memory");
}

int lt_schema_read(lt_string text, lt_schema_usage *usage, json_t **schema, lt_error *error) {
    if ((usage->bytes += text.size) > MAX_BYTES)
        return lt_fail(error, -EINVAL, "a request's schemas may have %d bytes", MAX_BYTES);
    json_t *parsed = lt_json_parse(text);
    int status = json_is_object(parsed) || json_is_boolean(parsed) ? check_limits(parsed, 1, usage, error)
                                                                   : lt_fail(error, -EINVAL, "it is not a JSON object");
    if (status == 0)
        status = prepare(parsed, error);
    if (status < 0)
        json_decref(parsed);
    else
        *schema = parsed;
    return status;
}
