/* Numbers are compared as decimals, digit by digit. Beside a bound, an exponent may follow only one nonzero digit and
 * its fraction, since other mantissas would need unbounded memory. */
#include "model/grammar/numbers.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/json_text.h"
#include "model/checkpoint/files.h"
#include "model/grammar/regex.h"

#define WHOLE "-?(0|[1-9]\\d*)"
#define PLAIN WHOLE "(\\.\\d+)?"

enum { MAX_MODULUS = 4096 };

const lt_dfa *lt_any_number(lt_builder *builder) {
    return lt_regex_known(builder, "^" PLAIN "([eE][-+]?\\d\\d?)?$|^-?[1-9](\\.\\d+)?[eE][-+]?([0-2]\\d\\d|30[0-7])$");
}

const lt_dfa *lt_integers(lt_builder *builder) {
    return lt_regex_known(builder, "^" WHOLE "$");
}

const lt_dfa *lt_non_integers(lt_builder *builder) {
    return lt_regex_known(builder, "^(?=-?[\\d.]{0,16}$)" WHOLE "\\.\\d*[1-9]\\d*$");
}

/* The value is sign * 0.digits * 10^exponent. The digits have no zero at either end, so zero has none. */
typedef struct decimal {
    int32_t sign, exponent, count;
    const char *digits;
} decimal;

/* Exact for an integer, and otherwise with the fewest digits that give the double back. */
static const char *text_of(lt_builder *builder, const json_t *number) {
    double value = json_number_value(number);
    if (json_is_integer(number))
        return lt_builder_print(builder, "%" JSON_INTEGER_FORMAT, json_integer_value(number));
    if (value == floor(value))
        return lt_builder_print(builder, "%.0f", value + 0.0); /* the sum drops the sign of a zero */
    for (int decimals = 1;; decimals++) {
        const char *text = lt_builder_print(builder, "%.*f", decimals, value);
        if (strtod(text, NULL) == value)
            return text;
    }
}

static decimal decimal_of(lt_builder *builder, const json_t *number) {
    const char *text = text_of(builder, number);
    char *digits = lt_builder_scratch(builder, strlen(text), 1);
    decimal result = {.sign = *text == '-' ? -1 : 1, .digits = digits};
    text += *text == '-';
    result.exponent = (int32_t)strcspn(text, ".");
    for (; *text; text++) {
        if (*text == '0' && result.count == 0)
            result.exponent--;
        else if (*text != '.')
            digits[result.count++] = *text;
    }
    while (result.count > 0 && digits[result.count - 1] == '0')
        result.count--;
    return result.count > 0 ? result : (decimal){0};
}

void lt_spell_number(lt_builder *builder, const json_t *number, lt_strings *spellings) {
    LT_APPEND(builder, *spellings, lt_string_of(text_of(builder, number)));
    char *text = json_is_real(number) ? lt_json_as_python(number) : NULL;
    json_t *as_python = text ? json_string(text) : NULL;
    free(text);
    if (json_is_real(number))
        LT_APPEND(builder, *spellings, lt_json_text(lt_builder_own(builder, as_python)));
}

/* Starts a step of lt_dfa_explore. Returns the copy of the state to change, or NULL for a character that no number has.
 */
static int32_t *copy_state(lt_builder *builder, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                           lt_ints *next) {
    if (!lt_characters_have(&LT_CHARACTERS('+', ',', '-', '/', '0', ':', 'E', 'F', 'e', 'f'), character, last))
        return NULL;
    *last = character;
    for (int32_t i = 0; i < size; i++)
        LT_APPEND(builder, *next, state[i]);
    return next->items;
}

static int32_t sign_of(int32_t difference) {
    return (difference > 0) - (difference < 0);
}

/* ---- Bounds ---- */

typedef struct comparison {
    lt_builder *builder;
    decimal bound;
    int32_t direction;
    bool includes_bound;
} comparison;

/* The fields of a state. ORDER compares the significant digits so far with the bound's first MATCHED. */
enum { PART, SIGN, IS_NONZERO, MATCHED, ORDER, EXPONENT, POWER_SIGN, POWER, COMPARISON_FIELDS };
enum { IN_INTEGER, IN_FRACTION, IN_POWER };

/* Once no significant digit can follow, unmatched digits of the bound make it the larger. */
static void settle_order(const comparison *c, int32_t *s) {
    s[ORDER] = s[ORDER] ? s[ORDER] : -(s[MATCHED] < c->bound.count);
    s[MATCHED] = s[ORDER] ? 0 : s[MATCHED];
}

static bool comparison_step(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                            lt_ints *next) {
    const comparison *c = context;
    int32_t *s = copy_state(c->builder, state, size, character, last, next);
    if (!s)
        return false;
    /* Exponents saturate where they can no longer equal the bound's. */
    int32_t lowest = LT_MIN(c->bound.exponent, 0) - 1, highest = LT_MAX(c->bound.exponent, 1) + 1;
    if (character == '-' || character == '+') {
        s[s[PART] == IN_POWER ? POWER_SIGN : SIGN] = character == '-' ? -1 : 1;
    } else if (character == '.') {
        s[PART] = LT_MAX(s[PART], IN_FRACTION);
        if (s[EXPONENT] > 1 && s[EXPONENT] != c->bound.exponent)
            settle_order(c, s); /* it will not matter, and this saves states */
    } else if (!isdigit(character)) {
        s[PART] = IN_POWER;
        settle_order(c, s);
        return s[EXPONENT] == 1;
    } else if (s[PART] == IN_POWER) {
        s[POWER] = LT_MIN(10 * s[POWER] + character - '0', abs(c->bound.exponent) + 2);
    } else if (character == '0' && !s[IS_NONZERO]) {
        s[EXPONENT] = LT_MAX(s[EXPONENT] - (s[PART] == IN_FRACTION), lowest);
    } else {
        s[IS_NONZERO] = true;
        s[EXPONENT] = LT_MIN(s[EXPONENT] + (s[PART] == IN_INTEGER), highest);
        if (s[ORDER] == 0)
            s[ORDER] = sign_of(character - (s[MATCHED] < c->bound.count ? c->bound.digits[s[MATCHED]++] : '0'));
        if (s[ORDER] != 0)
            s[MATCHED] = 0;
    }
    return true;
}

static bool comparison_accepts(void *context, const int32_t *s, int32_t size) {
    (void)size;
    const comparison *c = context;
    int32_t sign = s[IS_NONZERO] ? s[SIGN] : 0, order = sign_of(sign - c->bound.sign);
    if (order == 0) {
        int32_t larger = sign_of(s[EXPONENT] + s[POWER_SIGN] * s[POWER] - c->bound.exponent);
        order = sign * (larger ? larger : s[ORDER] ? s[ORDER] : -(s[MATCHED] < c->bound.count));
    }
    bool is_minus_zero = sign == 0 && s[SIGN] < 0;
    return !is_minus_zero && (order == c->direction || (order == 0 && c->includes_bound));
}

const lt_dfa *lt_numbers_beyond(lt_builder *builder, const json_t *bound, int direction, bool includes_bound) {
    /* A decimal just beyond the bound would be read back as the bound, so the next double is the first one allowed. */
    double value = json_number_value(bound);
    if (!includes_bound && value != 0 && fabs(value) < 0x1p53) {
        bound = lt_builder_own(builder, json_real(nextafter(value, direction * HUGE_VAL)));
        includes_bound = true;
    }
    /* Jansson reads the largest unsigned 64-bit integer as 2^64. */
    includes_bound &= !(value == 0x1p64 && direction < 0);
    const char *key = lt_builder_print(builder, "%d %d %s", direction, includes_bound, text_of(builder, bound));
    const lt_dfa **known = lt_builder_memo(builder, "bound", key, strlen(key));
    if (*known)
        return *known;
    comparison c = {builder, decimal_of(builder, bound), direction, includes_bound};
    const int32_t start[COMPARISON_FIELDS] = {[SIGN] = 1, [POWER_SIGN] = 1};
    const lt_dfa *beyond =
        lt_dfa_explore(builder, &(lt_dfa_rules){comparison_accepts, comparison_step, &c}, start, COMPARISON_FIELDS);
    return *known = lt_dfa_minimize(builder, lt_dfa_combine(builder, beyond, LT_INTERSECTION, lt_any_number(builder)));
}

/* ---- Multiples ---- */

/* The divisor is modulus / 10^decimals. */
typedef struct division {
    lt_builder *builder;
    int32_t modulus, decimals;
} division;

/* The fields of a state. DECIMALS counts the digits after the point, and is -1 before it. */
enum { REMAINDER, DECIMALS, DIVISION_FIELDS };

static bool division_step(void *context, const int32_t *state, int32_t size, int32_t character, int32_t *last,
                          lt_ints *next) {
    const division *d = context;
    int32_t *s = copy_state(d->builder, state, size, character, last, next);
    if (!s)
        return false;
    if (character == '.')
        s[DECIMALS] = LT_MAX(s[DECIMALS], 0);
    if (!isdigit(character))
        return true;
    if (s[DECIMALS] == d->decimals)
        return character == '0';
    s[REMAINDER] = (10 * s[REMAINDER] + character - '0') % d->modulus;
    s[DECIMALS] += s[DECIMALS] >= 0;
    return true;
}

static bool division_accepts(void *context, const int32_t *state, int32_t size) {
    (void)size;
    const division *d = context;
    int32_t remainder = state[REMAINDER];
    for (int32_t i = LT_MAX(state[DECIMALS], 0); i < d->decimals; i++)
        remainder = 10 * remainder % d->modulus;
    return remainder == 0;
}

const lt_dfa *lt_multiples(lt_builder *builder, const json_t *divisor, bool is_negated) {
    decimal given = decimal_of(builder, divisor);
    division d = {builder, 0, LT_MAX(given.count - given.exponent, 0)};
    for (int32_t i = 0; i < LT_MAX(given.count, given.exponent); i++)
        if ((d.modulus = 10 * d.modulus + (i < given.count ? given.digits[i] - '0' : 0)) > MAX_MODULUS)
            return NULL;
    const int32_t start[DIVISION_FIELDS] = {[DECIMALS] = -1};
    const lt_dfa *multiples = lt_dfa_minimize(
        builder, lt_dfa_explore(builder, &(lt_dfa_rules){division_accepts, division_step, &d}, start, DIVISION_FIELDS));
    /* A longer fraction could round to a multiple. */
    const char *syntax = is_negated ? "^" WHOLE "(\\.\\d{1,9})?$" : "^" PLAIN "$";
    return lt_dfa_combine(builder, lt_regex_known(builder, syntax), is_negated ? LT_DIFFERENCE : LT_INTERSECTION,
                          multiples);
}
