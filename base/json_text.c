#include "base/json_text.h"

#include "base/integer.h"

#include <ctype.h>
#include <stdlib.h>

json_t *lt_json_parse(lt_string text) {
    size_t flags = JSON_ALLOW_NUL | JSON_DECODE_ANY;
    json_t *value = json_loadb(text.data, text.size, flags, NULL);
    return value ? value : json_loadb(text.data, text.size, flags | JSON_DECODE_INT_AS_REAL, NULL);
}

bool lt_json_is_object_text(lt_string text) {
    json_t *value = lt_json_parse(text);
    bool is_object = json_is_object(value);
    json_decref(value);
    return is_object;
}

/* The fewest digits that give the number back, with an exponent only outside Python's limits. */
static void write_real(FILE *out, double value) {
    char text[48];
    int decimals = -1;
    do
        snprintf(text, sizeof text, "%.*e", ++decimals, value);
    while (strtod(text, NULL) != value);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", LT_MAX(decimals - exponent, 1), value);
    fputs(text, out);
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
    char *text = json_dumps(value, JSON_ENCODE_ANY), *result = NULL;
    size_t size;
    FILE *out = text ? open_memstream(&result, &size) : NULL;
    for (char *at = text, *end; out && *at; at = end) {
        size_t number = *at == '-' || isdigit((unsigned char)*at) ? strspn(at, "0123456789+-.e") : 0;
        end = *at == '"' ? pass_string(at) : at + LT_MAX(number, 1);
        if (number > strspn(at, "0123456789-"))
            write_real(out, strtod(at, NULL));
        else
            fwrite(at, 1, (size_t)(end - at), out);
    }
    free(text);
    if (out && (ferror(out) | fclose(out)) == 0)
        return result;
    free(result);
    return NULL;
}
