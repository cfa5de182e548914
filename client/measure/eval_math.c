/* Both answers' LaTeX is normalised. Expressions are then evaluated numerically, with an arbitrary value for each
 * variable, which tells (x+1)^2 from x^2+1 without symbolic algebra. */
#include "client/measure/eval_math.h"

#include "base/integer.h"

#include <complex.h>
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The length also bounds every recursion here. */
enum { MAX_BYTES = 512, MAX_ITEMS = 32, TRIALS = 2 };
static const double TOLERANCE = 1e-11;

typedef struct text {
    char chars[MAX_BYTES];
} text;

static bool take(const char **at, const char *word) {
    bool found = !strncmp(*at, word, strlen(word));
    *at += found ? strlen(word) : 0;
    return found;
}

/* Spelling */

/* LaTeX to normalise, and its replacement, which is never longer. The first match wins. */
static const char *const respellings[][2] = {
    {"\\\\", ";"},
    {"\\left", ""},
    {"\\right", ""},
    {",\\!", ""},
    {"{,}", ""},
    {"\\!", ""},
    {"\\,", ""},
    {"\\;", ""},
    {"\\ ", ""},
    {"~", ""},
    {"\\quad", ""},
    {"\\displaystyle", ""},
    {"\\$", ""},
    {"$", ""},
    {"\\(", ""},
    {"\\)", ""},
    {"\\%", ""},
    {"%", ""},
    {"^\\circ", ""},
    {"^{\\circ}", ""},
    {"°", ""},
    {"\\dfrac", "\\frac"},
    {"\\tfrac", "\\frac"},
    {"\\cdot", "*"},
    {"\\times", "*"},
    {"\\textbf{", "\\text{"},
    {"\\mathbf{", "\\text{"},
    {"\\mathrm{", "\\text{"},
    {"\\mbox{", "\\text{"},
    {"\\text{ and }", ","},
    {"\\text{ or }", ","},
    {"+\\infty", "\\infty"},
    {"\\begin{pmatrix}", "["},
    {"\\end{pmatrix}", "]"},
    {"\\begin{bmatrix}", "["},
    {"\\end{bmatrix}", "]"},
    {"\\{", "{"},
    {"\\}", "}"},
    {" ", ""},
    {"\n", ""},
};

static text respell(const char *at) {
    text plain = {0};
    for (char *end = plain.chars; *at;) {
        size_t i = 0;
        while (i < LT_COUNT(respellings) && !take(&at, respellings[i][0]))
            i++;
        if (i < LT_COUNT(respellings))
            end = stpcpy(end, respellings[i][1]);
        else
            *end++ = (char)tolower((unsigned char)*at++);
    }
    return plain;
}

static void cut(char *from, const char *to) {
    memmove(from, to, strlen(to) + 1);
}

/* \text{} after something else is a unit, which goes with its power. Otherwise it is the answer itself. */
static void drop_units(char *chars) {
    for (char *open; (open = strstr(chars, "\\text{")) && strchr(open, '}');) {
        char *close = strchr(open, '}');
        if (open > chars && (isdigit((unsigned char)open[-1]) || open[-1] == '}') && strlen(close) <= strlen("}^{2}")) {
            *open = '\0';
        } else {
            cut(close, close + 1);
            cut(open, open + strlen("\\text{"));
        }
    }
}

/* 1,000 is a number, where 1,2 is a list. */
static void drop_thousands_commas(char *chars) {
    const char *at = chars + (*chars == '-');
    size_t digits = strspn(at, "0123456789");
    for (at += digits; *at == ',' && strspn(at + 1, "0123456789") == 3;)
        at += 4;
    if (digits == 0 || digits > 3 || (*at && *at != '.'))
        return;
    for (char *comma; (comma = strchr(chars, ','));)
        cut(comma, comma + 1);
}

static text plain_spelling(const char *answer) {
    text plain = respell(answer);
    char *chars = plain.chars;
    size_t size = strlen(chars);
    if (size > 0 && chars[size - 1] == '.')
        chars[size - 1] = '\0';
    drop_units(chars);
    drop_thousands_commas(chars);
    char *base = strrchr(chars, '_'); /* as in 52_8 */
    if (base && base > chars && (size_t)(base - chars) == strspn(chars, "0123456789"))
        *base = '\0';
    return plain;
}

/* Values. Whatever cannot be read is NaN. */

typedef struct reader {
    const char *at;
    int trial;
} reader;

static double complex sum(reader *self);
static double complex atom(reader *self);
static double complex power(reader *self);

static double complex enclosed(reader *self, const char *closing) {
    double complex value = sum(self);
    return take(&self->at, closing) ? value : NAN;
}

/* Without braces, LaTeX takes one digit: \frac12. */
static double complex argument(reader *self) {
    return isdigit((unsigned char)*self->at) ? *self->at++ - '0' : atom(self);
}

/* A whole number before a fraction of whole numbers is a mixed number. */
static double complex number(reader *self) {
    char digits[MAX_BYTES], *end;
    size_t size = strspn(self->at, "0123456789.");
    snprintf(digits, sizeof digits, "%.*s", (int)size, self->at);
    self->at += size;
    double value = strtod(digits, &end);
    int fraction_size = 0;
    sscanf(self->at, "\\frac{%*[0-9]}{%*[0-9]}%n", &fraction_size);
    if (*end)
        return NAN;
    return fraction_size ? value + atom(self) : value;
}

static double complex atom(reader *self) {
    static const struct {
        const char *name;
        double complex (*apply)(double complex);
        bool is_inverted;
    } functions[] = {{"\\sin", csin, false}, {"\\cos", ccos, false}, {"\\tan", ctan, false}, {"\\csc", csin, true},
                     {"\\sec", ccos, true},  {"\\cot", ctan, true},  {"\\ln", clog, false}};
    if (isdigit((unsigned char)*self->at) || *self->at == '.')
        return number(self);
    if (take(&self->at, "i"))
        return I;
    if (take(&self->at, "\\pi"))
        return M_PI;
    if (islower((unsigned char)*self->at))
        return 1.5 + sin(*self->at++ * (1.1 + self->trial));
    if (take(&self->at, "("))
        return enclosed(self, ")");
    if (take(&self->at, "{"))
        return enclosed(self, "}");
    if (take(&self->at, "\\frac")) {
        double complex numerator = argument(self);
        return numerator / argument(self);
    }
    if (take(&self->at, "\\sqrt")) {
        double complex degree = take(&self->at, "[") ? enclosed(self, "]") : 2;
        return cpow(argument(self), 1 / degree);
    }
    for (size_t i = 0; i < LT_COUNT(functions); i++) {
        if (take(&self->at, functions[i].name)) {
            double complex value = functions[i].apply(power(self));
            return functions[i].is_inverted ? 1 / value : value;
        }
    }
    return NAN;
}

static double complex power(reader *self) {
    double complex base = atom(self);
    if (isnan(creal(base)) || !take(&self->at, "^"))
        return base;
    double complex exponent = isdigit((unsigned char)*self->at) ? number(self) : atom(self);
    return isnan(creal(exponent)) ? NAN : cpow(base, exponent);
}

static double complex product(reader *self) {
    double complex value = power(self);
    while (!isnan(creal(value)) && *self->at && !strchr("+-)}]", *self->at)) {
        if (take(&self->at, "/")) {
            value /= power(self);
        } else {
            take(&self->at, "*");
            value *= power(self);
        }
    }
    return value;
}

static double complex sum(reader *self) {
    double complex value = 0;
    do {
        bool is_negative = take(&self->at, "-");
        take(&self->at, "+");
        value += is_negative ? -product(self) : product(self);
    } while (!isnan(creal(value)) && (*self->at == '+' || *self->at == '-'));
    return value;
}

static double complex value_of(const char *chars, int trial) {
    /* A word is not evaluated as a product of variables, which would make its anagrams equal to it. */
    if (strlen(chars) > 2 && !chars[strspn(chars, "abcdefghijklmnopqrstuvwxyz")])
        return NAN;
    reader self = {chars, trial};
    double complex value = sum(&self);
    return *self.at || !isfinite(cabs(value)) ? NAN : value;
}

static bool same_value(const char *left, const char *right) {
    for (int trial = 0; trial < TRIALS; trial++) {
        double complex a = value_of(left, trial), b = value_of(right, trial);
        if (!(cabs(a - b) <= TOLERANCE * cabs(b)))
            return false;
    }
    return true;
}

/* Structure */

/* Cuts at each separator that is outside all brackets. Returns the number of items, or 0 if there are too many. */
static size_t split(char *chars, const char *separator, char *items[MAX_ITEMS]) {
    size_t count = 1, size = strlen(separator);
    items[0] = chars;
    for (int depth = 0; *chars; chars++) {
        depth += (strchr("([{", *chars) != NULL) - (strchr(")]}", *chars) != NULL);
        if (depth != 0 || strncmp(chars, separator, size) != 0)
            continue;
        if (count == MAX_ITEMS)
            return 0;
        *chars = '\0';
        chars += size - 1;
        items[count++] = chars + 1;
    }
    return count;
}

/* Whether the first character is a bracket that the last one closes. */
static bool is_enclosed(const char *chars) {
    int depth = 0;
    size_t size = 0;
    for (; chars[size] && (size == 0 || depth > 0); size++)
        depth += (strchr("([{", chars[size]) != NULL) - (strchr(")]}", chars[size]) != NULL);
    return size > 1 && !chars[size] && depth == 0;
}

static text inside(const char *chars) {
    text inner;
    snprintf(inner.chars, sizeof inner.chars, "%.*s", (int)strlen(chars) - 2, chars + 1);
    return inner;
}

static bool same(const char *left, const char *right, bool is_ordered);

static bool same_items(char **left, char **right, size_t count, bool is_ordered) {
    for (size_t i = 0; i < count; i++) {
        size_t match = i, end = is_ordered ? i + 1 : count;
        while (match < end && !same(left[i], right[match], false))
            match++;
        if (match == end)
            return false;
        right[match] = right[i];
    }
    return true;
}

/* Skips a leading "x=" or "x\in". */
static const char *without_name(const char *chars) {
    if (!islower((unsigned char)*chars) || !strncmp(chars + 1, "\\infty", strlen("\\infty")))
        return chars;
    const char *rest = chars + 1;
    return take(&rest, "=") || take(&rest, "\\in") ? rest : chars;
}

/* Expands an expression with one \pm into a list of its two values. */
static text both_signs(const char *chars) {
    text list;
    const char *sign = strstr(chars, "\\pm");
    int before = sign ? (int)(sign - chars) : 0;
    if (!sign || strchr(chars, ',') || 2 * strlen(chars) >= MAX_BYTES)
        snprintf(list.chars, sizeof list.chars, "%s", chars);
    else
        snprintf(list.chars, sizeof list.chars, "%.*s+%s,%.*s-%s", before, chars, sign + 3, before, chars, sign + 3);
    return list;
}

static bool same(const char *left, const char *right, bool is_ordered) {
    static const char *const separators[] = {";", "&", ",", "\\cup", "="};
    left = without_name(left);
    right = without_name(right);
    if (!strcmp(left, right) || same_value(left, right))
        return true;
    if (*left == '{' && is_enclosed(left))
        return same(inside(left).chars, right, false);
    if (*right == '{' && is_enclosed(right))
        return same(left, inside(right).chars, false);
    if (is_enclosed(left) && is_enclosed(right))
        return *left == *right && left[strlen(left) - 1] == right[strlen(right) - 1] &&
               same(inside(left).chars, inside(right).chars, true);
    for (size_t i = 0; i < LT_COUNT(separators); i++) {
        text a = both_signs(left), b = both_signs(right);
        char *left_items[MAX_ITEMS], *right_items[MAX_ITEMS];
        size_t count = split(a.chars, separators[i], left_items);
        if (count > 1)
            return count == split(b.chars, separators[i], right_items) &&
                   same_items(left_items, right_items, count, is_ordered);
    }
    return false;
}

bool lt_math_equal(const char *given, const char *expected) {
    if (!*given || strlen(given) >= MAX_BYTES || strlen(expected) >= MAX_BYTES)
        return false;
    return same(plain_spelling(given).chars, plain_spelling(expected).chars, false);
}
