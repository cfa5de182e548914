/* Recursive descent. Python's spellings of named groups, anchors and flags are read too, since Pydantic passes patterns
 * on as they are. */
#include "model/grammar/regex_parser.h"

#include <ctype.h>
#include <errno.h>
#include <utf8proc.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/integer.h"
#include "model/grammar/cursor.h"

enum { MAX_PATTERN_BYTES = 16384, MAX_GROUP_DEPTH = 256, MAX_REPEAT = 1000000, NO_CHARACTER = -1 };

typedef struct parser {
    lt_builder *builder;
    lt_cursor in;
    unsigned flags;
    int depth;
    const char *unsupported;
} parser;

static _Noreturn void malformed(const parser *p, const char *fault) {
    lt_builder_fail(p->builder, -EINVAL, "a pattern has %s, near byte %zu", fault, p->in.at);
}

static char peek(const parser *p) {
    return lt_cursor_peek(&p->in);
}

static bool take(parser *p, const char *text) {
    return lt_cursor_take(&p->in, text);
}

static int32_t take_character(parser *p) {
    if (p->in.at == p->in.text.size)
        malformed(p, "an unexpected end");
    return lt_next_character(p->in.text, &p->in.at);
}

/* The text before `end`, which is passed too. */
static lt_string take_until(parser *p, const char *end) {
    size_t start = p->in.at;
    while (!take(p, end))
        take_character(p);
    return lt_string_slice(p->in.text, start, p->in.at - strlen(end));
}

/* ---- Sets of characters ---- */

/* Adds to `set` the characters of `more`, or all but those. */
static void add_set(parser *p, lt_characters *set, lt_characters more, bool is_negated) {
    if (is_negated)
        more = lt_characters_combine(p->builder, LT_CHARACTERS(0), LT_DIFFERENCE, more);
    *set = lt_characters_combine(p->builder, *set, LT_UNION, more);
}

/* PCRE2 has the tables, but knows general categories only by their short names. NULL for an unknown property. */
static pcre2_code *compile_property(lt_string name) {
    static const char *const long_names[][2] = {{"Letter", "L"},
                                                {"Lowercase_Letter", "Ll"},
                                                {"Uppercase_Letter", "Lu"},
                                                {"Mark", "M"},
                                                {"Number", "N"},
                                                {"Decimal_Number", "Nd"},
                                                {"digit", "Nd"},
                                                {"Punctuation", "P"},
                                                {"Currency_Symbol", "Sc"},
                                                {"Symbol", "S"},
                                                {"Separator", "Z"},
                                                {"Control", "Cc"}};
    for (size_t i = 0; i < LT_COUNT(long_names); i++)
        if (lt_string_equal(name, lt_string_of(long_names[i][0])))
            name = lt_string_of(long_names[i][1]);
    char pattern[80];
    snprintf(pattern, sizeof pattern, "\\p{%.*s}++", (int)LT_MIN(name.size, 64), name.data);
    return pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &(int){0}, &(PCRE2_SIZE){0}, NULL);
}

/* Finds the runs of a property's characters in a text of all characters. */
static const lt_characters *scan_property(parser *p, lt_string name) {
    enum { MOST_RUNS = 2048, SCAN_WORK = 2000000 };
    lt_builder_spend(p->builder, SCAN_WORK);
    lt_characters *set = lt_builder_scratch(p->builder, 1, sizeof *set);
    set->items = lt_builder_scratch(p->builder, 2 * MOST_RUNS, sizeof *set->items);
    uint8_t *bytes = lt_builder_scratch(p->builder, LT_LAST_CODE_POINT + 1, 4);
    lt_string all = {(const char *)bytes, 0};
    for (int32_t character = 0; character <= LT_LAST_CODE_POINT; character++)
        all.size += utf8proc_codepoint_valid(character) ? utf8proc_encode_char(character, bytes + all.size) : 0;

    pcre2_code *code = compile_property(name);
    pcre2_match_data *match = code ? pcre2_match_data_create(1, NULL) : NULL;
    int found = 0;
    for (size_t start = 0; match && set->count < 2 * MOST_RUNS &&
                           (found = pcre2_match(code, bytes, all.size, start, PCRE2_NO_UTF_CHECK, match, NULL)) > 0;) {
        const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(match);
        for (int i = 0; i < 2; i++)
            if (ends[i] < all.size)
                set->items[set->count++] = lt_next_character(all, &(size_t){ends[i]});
        start = ends[1];
    }
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return found == PCRE2_ERROR_NOMATCH ? set : NULL;
}

static lt_characters parse_property(parser *p) {
    size_t start = p->in.at;
    if (!take(p, "{"))
        take_character(p);
    lt_string name = p->in.text.data[start] == '{' ? take_until(p, "}") : lt_string_slice(p->in.text, start, p->in.at);
    const lt_characters **known = lt_builder_memo(p->builder, "property", name.data, name.size);
    if (*known || (*known = scan_property(p, name)))
        return **known;
    p->unsupported = "an unknown Unicode property in a pattern";
    return (lt_characters){0};
}

/* ---- Escapes and classes ---- */

/* With 0 `digits`, those in braces. */
static int32_t parse_hex(parser *p, int digits) {
    int32_t value = lt_cursor_take_hex(&p->in, digits);
    if (value < 0)
        malformed(p, "a bad hexadecimal escape");
    return value;
}

static int32_t parse_unicode_escape(parser *p) {
    int32_t high = parse_hex(p, take(p, "{") ? 0 : 4);
    size_t after = p->in.at;
    int32_t low = high >> 10 == 0xD800 >> 10 && take(p, "\\u") && peek(p) != '{' ? parse_hex(p, 4) : 0;
    if (low >> 10 == 0xDC00 >> 10)
        return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
    p->in.at = after;
    return high;
}

/* After a backslash. Returns the character that it stands for, or adds a class to `set` and returns NO_CHARACTER. */
static int32_t parse_escape(parser *p, lt_characters *set) {
    static const char letters[] = "bfnrtv", controls[] = "\b\f\n\r\t\v";
    int32_t c = take_character(p);
    if (c == 'd' || c == 'D')
        add_set(p, set, LT_CHARACTERS('0', '9' + 1), c == 'D');
    else if (c == 'w' || c == 'W')
        add_set(p, set, LT_CHARACTERS('0', '9' + 1, 'A', 'Z' + 1, '_', '_' + 1, 'a', 'z' + 1), c == 'W');
    else if (c == 's' || c == 'S')
        add_set(p, set,
                LT_CHARACTERS('\t', '\r' + 1, ' ', ' ' + 1, 0xA0, 0xA1, 0x1680, 0x1681, 0x2000, 0x200B, 0x2028, 0x202A,
                              0x202F, 0x2030, 0x205F, 0x2060, 0x3000, 0x3001, 0xFEFF, 0xFF00),
                c == 'S');
    else if (c == 'p' || c == 'P')
        add_set(p, set, parse_property(p), c == 'P');
    else if (c == 'x')
        return parse_hex(p, take(p, "{") ? 0 : 2);
    else if (c == 'u')
        return parse_unicode_escape(p);
    else if (c == 'c' && isalpha((unsigned char)peek(p)))
        return take_character(p) % 32;
    else if (c == '0' && !isdigit((unsigned char)peek(p)))
        return 0;
    else if (c >= 0x80 || !isalnum(c))
        return c;
    else if (strchr(letters, c))
        return controls[strchr(letters, c) - letters];
    else
        p->unsupported = isdigit(c) || c == 'k' ? "a backreference in a pattern" : "an unknown escape in a pattern";
    return NO_CHARACTER;
}

static int32_t parse_character(parser *p, lt_characters *set) {
    return take(p, "\\") ? parse_escape(p, set) : take_character(p);
}

static void add_range(parser *p, lt_characters *set, int32_t first, int32_t last) {
    if (first == NO_CHARACTER)
        return;
    lt_characters range = LT_CHARACTERS(first, last + 1);
    add_set(p, set, p->flags & LT_REGEX_IGNORES_CASE ? lt_characters_in_any_case(p->builder, range) : range, false);
}

/* After its opening bracket. */
static void parse_class(parser *p, lt_characters *set) {
    lt_characters listed = {0};
    bool is_negated = take(p, "^");
    while (!take(p, "]")) {
        size_t start = p->in.at;
        if (take(p, "[:") && memmem(p->in.text.data + p->in.at, LT_MIN(p->in.text.size - p->in.at, 9), ":]", 2))
            p->unsupported = "a POSIX class in a pattern";
        p->in.at = start;
        int32_t first = parse_character(p, &listed), last = first;
        if (first != NO_CHARACTER && take(p, "-")) {
            last = peek(p) == ']' ? NO_CHARACTER : parse_character(p, &listed);
            if (last == NO_CHARACTER) { /* no range after all */
                add_range(p, &listed, '-', '-');
                last = first;
            }
        }
        if (last < first)
            malformed(p, "a range that runs backwards");
        add_range(p, &listed, first, last);
    }
    add_set(p, set, listed, is_negated);
}

/* ---- Expressions ---- */

lt_regex *lt_regex_new(lt_builder *builder, lt_regex_kind kind, const lt_regex *child) {
    lt_regex *regex = lt_builder_scratch(builder, 1, sizeof *regex);
    regex->kind = kind;
    if (child)
        LT_APPEND(builder, regex->children, child);
    return regex;
}

const lt_regex *lt_regex_repeat(lt_builder *builder, const lt_regex *body, int32_t min, int32_t max) {
    lt_regex *repeat = lt_regex_new(builder, LT_REGEX_REPEAT, body);
    repeat->min = min;
    repeat->max = max;
    return repeat;
}

static const lt_regex *parse_alternatives(parser *p);

/* After (?. In (?i:x) the flags hold for the group, and in (?i)x for the rest of the group around it. Returns whether
 * it is the latter. */
static bool parse_flags(parser *p) {
    for (; lt_regex_flag(peek(p)); p->in.at++)
        p->flags |= lt_regex_flag(peek(p));
    if (!take(p, ":") && peek(p) != ')')
        p->unsupported = "a special group, or a flag other than i and s, in a pattern";
    return peek(p) == ')' && p->in.text.data[p->in.at - 1] != ':';
}

/* After its opening parenthesis. */
static const lt_regex *parse_group(parser *p) { // NOLINT(misc-no-recursion)
    if (++p->depth > MAX_GROUP_DEPTH)
        malformed(p, "groups nested too deep");
    const unsigned outer_flags = p->flags;
    bool keeps_flags = false, is_negated = take(p, "?!"), looks_ahead = is_negated || take(p, "?=");
    if (!looks_ahead && (take(p, "?<=") || take(p, "?<!")))
        p->unsupported = "a lookbehind in a pattern";
    else if (!looks_ahead && (take(p, "?<") || take(p, "?P<")))
        take_until(p, ">");
    else if (!looks_ahead && take(p, "?"))
        keeps_flags = parse_flags(p);
    const lt_regex *inside = parse_alternatives(p);
    if (!take(p, ")"))
        malformed(p, "a group that is not closed");
    p->depth--;
    p->flags = keeps_flags ? p->flags : outer_flags;
    if (!looks_ahead)
        return inside;
    lt_regex *lookahead = lt_regex_new(p->builder, LT_REGEX_LOOKAHEAD, inside);
    lookahead->is_negated = is_negated;
    return lookahead;
}

static const lt_regex *parse_atom(parser *p) { // NOLINT(misc-no-recursion)
    if (take(p, "("))
        return parse_group(p);
    if (take(p, "*") || take(p, "+") || take(p, "?"))
        malformed(p, "nothing to repeat");
    lt_regex *atom = lt_regex_new(p->builder, LT_REGEX_SET, NULL);
    if (take(p, "^") || take(p, "\\A")) {
        atom->kind = LT_REGEX_START;
    } else if (take(p, "$") || take(p, "\\Z") || take(p, "\\z")) {
        atom->kind = LT_REGEX_END;
    } else if ((atom->is_negated = take(p, "\\B")) || take(p, "\\b")) {
        atom->kind = LT_REGEX_WORD_BOUNDARY;
    } else if (take(p, ".")) {
        lt_characters breaks = LT_CHARACTERS('\n', '\n' + 1, '\r', '\r' + 1, 0x2028, 0x202A);
        breaks.count = p->flags & LT_REGEX_DOT_ALL ? 0 : p->flags & LT_REGEX_OF_TERMINAL ? 2 : breaks.count;
        add_set(p, &atom->set, breaks, true);
    } else if (take(p, "[")) {
        parse_class(p, &atom->set);
    } else {
        int32_t character = parse_character(p, &atom->set);
        add_range(p, &atom->set, character, character);
    }
    return atom;
}

/* `otherwise` if there are no digits. */
static int32_t parse_count(parser *p, int32_t otherwise) {
    int32_t count = lt_cursor_take_count(&p->in, MAX_REPEAT, otherwise);
    if (count < 0)
        malformed(p, "too large a count");
    return count;
}

/* A brace that starts no quantifier is a character. */
static bool parse_quantifier(parser *p, int32_t *min, int32_t *max) {
    size_t start = p->in.at;
    *min = peek(p) == '+';
    *max = peek(p) == '?' ? 1 : LT_UNBOUNDED;
    if (take(p, "*") || take(p, "+") || take(p, "?"))
        return true;
    if (take(p, "{") && peek(p) != '}') {
        *min = parse_count(p, 0);
        *max = take(p, ",") ? parse_count(p, LT_UNBOUNDED) : *min;
        if (take(p, "}"))
            return true;
    }
    p->in.at = start;
    return false;
}

static const lt_regex *parse_repeat(parser *p) { // NOLINT(misc-no-recursion)
    const lt_regex *atom = parse_atom(p);
    int32_t min, max;
    if (!parse_quantifier(p, &min, &max))
        return atom;
    if (min > max)
        malformed(p, "counts that run backwards");
    /* A lazy quantifier matches the same strings as a greedy one. */
    bool is_lazy = take(p, "?");
    if (is_lazy && (p->flags & LT_REGEX_OF_TERMINAL))
        p->unsupported = "a lazy quantifier in a pattern";
    if (!is_lazy && take(p, "+"))
        p->unsupported = "a possessive quantifier in a pattern";
    return lt_regex_repeat(p->builder, atom, min, max);
}

static const lt_regex *parse_alternatives(parser *p) { // NOLINT(misc-no-recursion)
    lt_regex *alternatives = lt_regex_new(p->builder, LT_REGEX_ALTERNATIVES, NULL);
    do {
        lt_regex *sequence = lt_regex_new(p->builder, LT_REGEX_SEQUENCE, NULL);
        while (p->in.at < p->in.text.size && peek(p) != '|' && peek(p) != ')')
            LT_APPEND(p->builder, sequence->children, parse_repeat(p));
        LT_APPEND(p->builder, alternatives->children, sequence);
    } while (take(p, "|"));
    return alternatives;
}

const lt_regex *lt_regex_parse(lt_builder *builder, lt_string pattern, unsigned flags, const char **unsupported) {
    if (pattern.size > MAX_PATTERN_BYTES)
        lt_builder_fail(builder, -EINVAL, "a pattern has more than %d bytes", MAX_PATTERN_BYTES);
    parser p = {builder, {pattern, 0}, .flags = flags};
    const lt_regex *regex = parse_alternatives(&p);
    if (p.in.at < pattern.size)
        malformed(&p, "a parenthesis that closes nothing");
    if (!p.unsupported)
        return regex;
    *unsupported = p.unsupported;
    return NULL;
}
