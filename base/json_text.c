#include "base/json_text.h"

#include "base/buffer.h"
#include "base/integer.h"

#include <ctype.h>
#include <stdlib.h>

enum { UNIT_BYTES = sizeof "\\u0000" - 1 };

/* The end of the string or number that starts at `at`, or else of that one byte. */
static size_t token_end(lt_string text, size_t at) {
    size_t end = at + 1;
    if (text.data[at] == '"') {
        while (end < text.size && text.data[end] != '"')
            end += text.data[end] == '\\' ? 2 : 1;
        return LT_MIN(end + 1, text.size);
    }
    bool is_number = text.data[at] == '-' || isdigit((unsigned char)text.data[at]);
    while (is_number && end < text.size && text.data[end] && strchr("0123456789+-.eE", text.data[end]))
        end++;
    return end;
}

static bool is_huge_integer(lt_string token) {
    const char *limit = token.data[0] == '-' ? "-9223372036854775808" : "9223372036854775807";
    for (size_t i = token.data[0] == '-'; i < token.size; i++)
        if (!isdigit((unsigned char)token.data[i]))
            return false;
    return token.size > strlen(limit) || (token.size == strlen(limit) && memcmp(token.data, limit, token.size) > 0);
}

json_t *lt_json_load(lt_string text, size_t flags, json_error_t *syntax) {
    json_t *value = json_loadb(text.data, text.size, flags, syntax);
    if (value || json_error_code(syntax) != json_error_numeric_overflow)
        return value;
    /* Jansson could only make reals of all integers, and a prompt would then show 1.0 for 1. */
    char *copy = malloc(text.size + text.size / 8 + 1), *to = copy;
    for (size_t at = 0; copy && at < text.size;) {
        lt_string token = lt_string_slice(text, at, token_end(text, at));
        to = mempcpy(to, token.data, token.size);
        to = is_huge_integer(token) ? mempcpy(to, ".0", 2) : to;
        at += token.size;
    }
    value = copy ? json_loadb(copy, (size_t)(to - copy), flags, syntax) : NULL;
    free(copy);
    return value;
}

/* The UTF-16 code unit of the \u escape at `at`, or 0. */
static unsigned escaped_unit(lt_string text, size_t at) {
    if (at + UNIT_BYTES > text.size || memcmp(text.data + at, "\\u", 2) != 0)
        return 0;
    char digits[5] = "";
    memcpy(digits, text.data + at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (unsigned)strtoul(digits, NULL, 16) : 0;
}

/* A copy of the same size with U+FFFD for each lone surrogate, or NULL if there is none. JavaScript leaves them where
 * it cuts a string within an emoji, and one in a chat's history would get every later turn refused. */
static char *without_lone_surrogates(lt_string text) {
    char *copy = NULL;
    for (size_t at = 0; at < text.size; at++) {
        if (text.data[at] != '\\')
            continue;
        unsigned unit = escaped_unit(text, at);
        if ((unit & 0xfc00) == 0xd800 && (escaped_unit(text, at + UNIT_BYTES) & 0xfc00) == 0xdc00) {
            at += UNIT_BYTES;
        } else if ((unit & 0xf800) == 0xd800) {
            if (!copy && (copy = malloc(text.size)))
                memcpy(copy, text.data, text.size);
            if (copy)
                memcpy(copy + at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
        }
        at++;
    }
    return copy;
}

json_t *lt_json_read(lt_string text, lt_error *error) {
    const size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_REJECT_DUPLICATES;
    lt_string body = lt_without_byte_order_mark(text);
    json_error_t syntax;
    json_t *value = lt_json_load(body, flags, &syntax);
    char *mended = value ? NULL : without_lone_surrogates(body);
    if (mended)
        value = lt_json_load((lt_string){mended, body.size}, flags, &syntax);
    free(mended);
    if (value)
        return value;
    bool is_encoding = json_error_code(&syntax) == json_error_invalid_utf8 || memchr(body.data, 0, body.size);
    lt_error_set(error, "%s at byte %zu%s", syntax.text, (size_t)syntax.position + text.size - body.size,
                 is_encoding ? "; the text must be UTF-8" : "");
    return NULL;
}

json_t *lt_json_parse(lt_string text) {
    return lt_json_load(text, JSON_ALLOW_NUL | JSON_DECODE_ANY, &(json_error_t){0});
}

bool lt_json_is_object_text(lt_string text) {
    json_t *value = lt_json_parse(text);
    bool is_object = json_is_object(value);
    json_decref(value);
    return is_object;
}

/* The fewest digits that give the number back, with an exponent only outside Python's limits. */
static void write_real(lt_buffer *out, double value) {
    char text[48];
    int decimals = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++decimals, value);
    while (strtod(text, NULL) != value);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", LT_MAX(decimals - exponent, 1), value);
    lt_buffer_put(out, text);
}

/* Returns the end of the string that opens at `at`, whose \u escapes it puts in lower case. */
static char *pass_string(char *at) {
    for (at++; *at != '"'; at++) {
        if (*at == '\\' && *++at == 'u')
            for (int i = 1; i <= 4; i++)
                at[i] = (char)tolower((unsigned char)at[i]);
    }
    return at + 1;
}

/* Jansson's text differs from Python's only in reals and in the case of escapes. */
char *lt_json_as_python(const json_t *value) {
    char *text = json_dumps(value, JSON_ENCODE_ANY);
    lt_buffer out = {.failed = !text};
    for (char *at = text, *end; text && *at; at = end) {
        size_t number = *at == '-' || isdigit((unsigned char)*at) ? strspn(at, "0123456789+-.e") : 0;
        end = *at == '"' ? pass_string(at) : at + LT_MAX(number, 1);
        if (number > strspn(at, "0123456789-"))
            write_real(&out, strtod(at, NULL));
        else
            lt_buffer_add(&out, at, (size_t)(end - at));
    }
    free(text);
    return lt_buffer_take_text(&out);
}
