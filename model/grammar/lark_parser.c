/* Recursive descent. What only shapes Lark's trees or chooses among parses is read and has no effect: aliases,
 * priorities, and the marks ? and ! before a rule. */
#include "model/grammar/lark_parser.h"

#include <ctype.h>
#include <errno.h>

#include "model/grammar/cursor.h"

enum { MAX_GROUP_DEPTH = 64, MAX_COUNT = 1000000, LONGEST_QUOTED_NAME = 64 };

typedef struct symbol {
    lt_string name;
    lt_regex *node; /* a sequence, whose one child is the definition once that is read */
    size_t first_use;
} symbol;

typedef struct parser {
    lt_builder *builder;
    lt_cursor in;
    lt_interned names;
    LT_VECTOR(symbol) symbols;
    lt_regex *ignorable; /* the alternatives of all %ignore lines */
    lt_regex *gap;       /* what may stand before each terminal of a rule */
    bool is_in_terminal;
    int depth;
} parser;

__attribute__((format(printf, 3, 4))) static _Noreturn void fail(const parser *p, int status, const char *format, ...) {
    int line = 1;
    for (size_t i = 0; i < p->in.at; i++)
        line += p->in.text.data[i] == '\n';
    va_list arguments;
    va_start(arguments, format);
    const char *fault = lt_builder_vprint(p->builder, format, arguments);
    va_end(arguments);
    lt_builder_fail(p->builder, status, "line %d of the Lark grammar: %s%s", line, fault,
                    status == -ENOTSUP ? " is not supported" : "");
}

/* The arguments for %.*s. */
#define QUOTED(name) (int)LT_MIN((name).size, LONGEST_QUOTED_NAME), (name).data

/* ---- Tokens ---- */

static char peek(const parser *p) {
    return lt_cursor_peek(&p->in);
}

/* Passes spaces and comments, and with `crosses_lines` line breaks too. */
static void skip_space(parser *p, bool crosses_lines) {
    for (bool is_comment = false; !lt_cursor_is_at_end(&p->in); p->in.at++) {
        is_comment = peek(p) != '\n' && (is_comment || peek(p) == '#' || lt_cursor_is_at(&p->in, "//"));
        if (!is_comment && (peek(p) == '\n' ? !crosses_lines : !isspace((unsigned char)peek(p))))
            return;
    }
}

/* Within brackets, a line break ends nothing. */
static bool take(parser *p, const char *token) {
    skip_space(p, p->depth > 0);
    return lt_cursor_take(&p->in, token);
}

static void expect(parser *p, const char *token) {
    if (!take(p, token))
        fail(p, -EINVAL, "%s is missing", token);
}

static bool is_name_start(char c) {
    return isalpha((unsigned char)c) || c == '_';
}

static lt_string take_name(parser *p) {
    skip_space(p, p->depth > 0);
    size_t start = p->in.at;
    if (!is_name_start(peek(p)))
        fail(p, -EINVAL, "a name is missing");
    while (is_name_start(peek(p)) || isdigit((unsigned char)peek(p)))
        p->in.at++;
    return lt_string_slice(p->in.text, start, p->in.at);
}

/* A count that is missing is `otherwise`, or with -1 an error. */
static int32_t take_count(parser *p, int32_t otherwise) {
    skip_space(p, false);
    int32_t count = lt_cursor_take_count(&p->in, MAX_COUNT, otherwise);
    if (count < 0)
        fail(p, -EINVAL, "a count is missing or too large");
    return count;
}

/* ---- Names ---- */

static bool names_terminal(lt_string name) {
    size_t at = 0;
    while (at < name.size && name.data[at] == '_')
        at++;
    return at < name.size && isupper((unsigned char)name.data[at]);
}

static lt_regex *node_of(parser *p, lt_string name) {
    int32_t number = lt_intern(p->builder, &p->names, name.data, name.size);
    if (number == p->symbols.count)
        LT_APPEND(p->builder, p->symbols, (symbol){name, lt_regex_new(p->builder, LT_REGEX_SEQUENCE, NULL), p->in.at});
    return p->symbols.items[number].node;
}

static void define(parser *p, lt_string name, const lt_regex *definition) {
    lt_regex *node = node_of(p, name);
    if (node->children.count > 0)
        fail(p, -EINVAL, "%.*s is defined twice", QUOTED(name));
    LT_APPEND(p->builder, node->children, definition);
}

/* ---- Terminals ---- */

typedef struct pattern {
    lt_string text;
    unsigned flags;
    const lt_regex *regex;
    const char *unsupported;
} pattern;

static void read_pattern(lt_builder *builder, void *context) {
    pattern *self = context;
    self->regex = lt_regex_parse(builder, self->text, self->flags | LT_REGEX_OF_TERMINAL, &self->unsupported);
}

static const lt_regex *regex_of(parser *p, lt_string text, unsigned flags) {
    pattern read = {text, .flags = flags};
    int status = lt_builder_try(p->builder, read_pattern, &read);
    if (status < 0)
        fail(p, status, "%s", p->builder->error->message);
    if (!read.regex)
        fail(p, -ENOTSUP, "%s", read.unsupported);
    return read.regex;
}

/* After the opening mark: the text up to the closing one, with its escapes as they are. */
static lt_string take_delimited(parser *p, char mark, const char *what) {
    size_t start = p->in.at;
    for (bool is_escaped = false; is_escaped || peek(p) != mark; p->in.at++) {
        if (lt_cursor_is_at_end(&p->in) || peek(p) == '\n')
            fail(p, -EINVAL, "%s is not closed", what);
        is_escaped = !is_escaped && peek(p) == '\\';
    }
    return lt_string_slice(p->in.text, start, p->in.at++);
}

/* After its opening slash. */
static const lt_regex *parse_pattern(parser *p) {
    lt_string text = take_delimited(p, '/', "a pattern");
    unsigned flags = 0;
    for (; peek(p) && strchr("imslux", peek(p)); p->in.at++) {
        if (strchr("mlx", peek(p)))
            fail(p, -ENOTSUP, "the flag %c", peek(p));
        flags |= lt_regex_flag(peek(p));
    }
    return regex_of(p, text, flags);
}

/* After a backslash. One that starts no escape stands for itself. */
static int32_t parse_escape(const parser *p, lt_cursor *in) {
    static const char letters[] = "\\\"nrtf", characters[] = "\\\"\n\r\t\f";
    char letter = lt_cursor_peek(in);
    const char *simple = letter ? strchr(letters, letter) : NULL;
    int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    in->at += simple || digits;
    int32_t character = simple ? characters[simple - letters] : digits ? lt_cursor_take_hex(in, digits) : '\\';
    if (character < 0)
        fail(p, -EINVAL, "a string has a bad hexadecimal escape");
    return character;
}

/* After its opening quote. */
static lt_ints parse_characters(parser *p) {
    lt_ints characters = {0};
    for (lt_cursor in = {take_delimited(p, '"', "a string"), 0}; !lt_cursor_is_at_end(&in);)
        LT_APPEND(p->builder, characters,
                  lt_cursor_take(&in, "\\") ? parse_escape(p, &in) : lt_next_character(in.text, &in.at));
    return characters;
}

static const lt_regex *range_of(parser *p, int32_t first, int32_t last, bool ignores_case) {
    lt_regex *range = lt_regex_new(p->builder, LT_REGEX_SET, NULL);
    range->set = lt_characters_combine(p->builder, range->set, LT_UNION, LT_CHARACTERS(first, last + 1));
    range->set = ignores_case ? lt_characters_in_any_case(p->builder, range->set) : range->set;
    return range;
}

/* After its opening quote: "text", "text"i or "a".."z". */
static const lt_regex *parse_string(parser *p) {
    lt_ints first = parse_characters(p);
    bool ignores_case = lt_cursor_take(&p->in, "i");
    if (take(p, "..")) {
        expect(p, "\"");
        lt_ints last = parse_characters(p);
        if (first.count != 1 || last.count != 1 || *first.items > *last.items)
            fail(p, -EINVAL, "a range needs two single characters in rising order");
        return range_of(p, *first.items, *last.items, ignores_case);
    }
    lt_regex *sequence = lt_regex_new(p->builder, LT_REGEX_SEQUENCE, NULL);
    for (int32_t i = 0; i < first.count; i++)
        LT_APPEND(p->builder, sequence->children, range_of(p, first.items[i], first.items[i], ignores_case));
    return sequence;
}

/* ---- Expressions ---- */

static const lt_regex *parse_alternatives(parser *p);

static lt_regex *pair(parser *p, const lt_regex *first, const lt_regex *second) {
    lt_regex *sequence = lt_regex_new(p->builder, LT_REGEX_SEQUENCE, first);
    LT_APPEND(p->builder, sequence->children, second);
    return sequence;
}

static const lt_regex *parse_group(parser *p, const char *close) { // NOLINT(misc-no-recursion)
    if (++p->depth > MAX_GROUP_DEPTH)
        fail(p, -EINVAL, "brackets are nested more than %d deep", MAX_GROUP_DEPTH);
    const lt_regex *inside = parse_alternatives(p);
    expect(p, close);
    p->depth--;
    return inside;
}

static void refuse_template(parser *p) {
    lt_cursor next = p->in;
    if (lt_cursor_take(&next, "{") && !isdigit((unsigned char)lt_cursor_peek(&next)) && lt_cursor_peek(&next) != ',')
        fail(p, -ENOTSUP, "a template");
}

/* NULL if none is next. */
static const lt_regex *parse_atom(parser *p) { // NOLINT(misc-no-recursion)
    if (take(p, "("))
        return parse_group(p, ")");
    if (take(p, "["))
        return lt_regex_repeat(p->builder, parse_group(p, "]"), 0, 1);
    if (take(p, "<"))
        fail(p, -ENOTSUP, "a special token");
    if (take(p, "%")) {
        lt_string name = take_name(p);
        fail(p, -ENOTSUP, "%%%.*s within a rule", QUOTED(name));
    }
    const lt_regex *terminal = take(p, "\"") ? parse_string(p) : take(p, "/") ? parse_pattern(p) : NULL;
    if (!terminal && is_name_start(peek(p))) {
        lt_string name = take_name(p);
        refuse_template(p);
        if (!names_terminal(name) && p->is_in_terminal)
            fail(p, -EINVAL, "a terminal cannot hold the rule %.*s", QUOTED(name));
        if (!names_terminal(name))
            return node_of(p, name);
        terminal = node_of(p, name);
    }
    return terminal && !p->is_in_terminal ? pair(p, p->gap, terminal) : terminal;
}

static const lt_regex *parse_quantifier(parser *p, const lt_regex *atom) {
    int32_t min = 0, max = LT_UNBOUNDED;
    if (take(p, "~")) {
        min = take_count(p, -1);
        max = take(p, "..") ? take_count(p, -1) : min;
    } else if (take(p, "{")) {
        min = take_count(p, 0);
        max = take(p, ",") ? take_count(p, LT_UNBOUNDED) : min;
        expect(p, "}");
    } else if (take(p, "?")) {
        max = 1;
    } else if (take(p, "+")) {
        min = 1;
    } else if (!take(p, "*")) {
        return atom;
    }
    if (min > max)
        fail(p, -EINVAL, "its counts run backwards");
    return lt_regex_repeat(p->builder, atom, min, max);
}

/* A bar may open the next line. */
static bool take_bar(parser *p) {
    size_t start = p->in.at;
    skip_space(p, true);
    bool is_there = lt_cursor_take(&p->in, "|");
    p->in.at = is_there ? p->in.at : start;
    return is_there;
}

static const lt_regex *parse_alternatives(parser *p) { // NOLINT(misc-no-recursion)
    lt_regex *alternatives = lt_regex_new(p->builder, LT_REGEX_ALTERNATIVES, NULL);
    do {
        lt_regex *sequence = lt_regex_new(p->builder, LT_REGEX_SEQUENCE, NULL);
        for (const lt_regex *atom; (atom = parse_atom(p));)
            LT_APPEND(p->builder, sequence->children, parse_quantifier(p, atom));
        if (take(p, "->"))
            take_name(p);
        LT_APPEND(p->builder, alternatives->children, sequence);
    } while (take_bar(p));
    return alternatives;
}

/* ---- Statements ---- */

#define EXPONENT "[eE][-+]?\\d+"
#define DECIMAL "(\\d+\\.\\d*|\\.\\d+)"
#define FLOAT "(\\d+" EXPONENT "|" DECIMAL "(" EXPONENT ")?)"

/* What the terminals of Lark's module `common` match. */
static const char *const common_terminals[][2] = {
    {"DIGIT", "\\d"},
    {"HEXDIGIT", "[\\da-fA-F]"},
    {"INT", "\\d+"},
    {"SIGNED_INT", "[-+]?\\d+"},
    {"DECIMAL", DECIMAL},
    {"FLOAT", FLOAT},
    {"SIGNED_FLOAT", "[-+]?" FLOAT},
    {"NUMBER", "\\d+|" FLOAT},
    {"SIGNED_NUMBER", "[-+]?(\\d+|" FLOAT ")"},
    {"ESCAPED_STRING", "\"([^\"\\\\\\n]|\\\\.)*\""},
    {"LCASE_LETTER", "[a-z]"},
    {"UCASE_LETTER", "[A-Z]"},
    {"LETTER", "[a-zA-Z]"},
    {"WORD", "[a-zA-Z]+"},
    {"CNAME", "[a-zA-Z_]\\w*"},
    {"WS_INLINE", "[ \\t]+"},
    {"WS", "[ \\t\\f\\r\\n]+"},
    {"CR", "\\r"},
    {"LF", "\\n"},
    {"NEWLINE", "(\\r?\\n)+"},
    {"SH_COMMENT", "#.*"},
    {"CPP_COMMENT", "//.*"},
    {"C_COMMENT", "/\\*[^*]*\\*+([^*/][^*]*\\*+)*/"},
    {"SQL_COMMENT", "--.*"},
};

static void import_terminal(parser *p, lt_string name, lt_string alias) {
    size_t i = 0;
    while (i < LT_COUNT(common_terminals) && !lt_string_equal(name, lt_string_of(common_terminals[i][0])))
        i++;
    if (i == LT_COUNT(common_terminals))
        fail(p, -EINVAL, "common has no terminal %.*s", QUOTED(name));
    define(p, alias, regex_of(p, lt_string_of(common_terminals[i][1]), 0));
}

/* After %import: common.NAME, common.NAME -> ALIAS or common (NAME, ...). */
static void parse_import(parser *p) {
    if (take(p, ".") || !lt_string_equal(take_name(p), lt_string_of("common")))
        fail(p, -ENOTSUP, "%%import from a module other than common");
    bool is_list = take(p, "(");
    if (!is_list)
        expect(p, ".");
    do {
        lt_string name = take_name(p);
        import_terminal(p, name, take(p, "->") ? take_name(p) : name);
    } while (is_list && take(p, ","));
    if (is_list)
        expect(p, ")");
}

static void parse_directive(parser *p) {
    lt_string name = take_name(p);
    p->is_in_terminal = true;
    if (lt_string_equal(name, lt_string_of("import")))
        parse_import(p);
    else if (lt_string_equal(name, lt_string_of("ignore")))
        LT_APPEND(p->builder, p->ignorable->children, parse_alternatives(p));
    else
        fail(p, -ENOTSUP, "%%%.*s", QUOTED(name));
}

static void parse_definition(parser *p) {
    take(p, "!");
    take(p, "?");
    lt_string name = take_name(p);
    refuse_template(p);
    if (take(p, "["))
        fail(p, -ENOTSUP, "an attribute of a rule");
    if (take(p, ".")) {
        take(p, "-");
        take_count(p, -1);
    }
    expect(p, ":");
    p->is_in_terminal = names_terminal(name);
    define(p, name, parse_alternatives(p));
}

const lt_regex *lt_lark_parse(lt_builder *builder, lt_string text) {
    parser p = {builder,
                {text, 0},
                .ignorable = lt_regex_new(builder, LT_REGEX_ALTERNATIVES, NULL),
                .gap = lt_regex_new(builder, LT_REGEX_SEQUENCE, NULL)};
    const lt_regex *start = node_of(&p, lt_string_of("start"));
    for (skip_space(&p, true); !lt_cursor_is_at_end(&p.in); skip_space(&p, true)) {
        if (take(&p, "%"))
            parse_directive(&p);
        else
            parse_definition(&p);
        if (!take(&p, "\n") && !lt_cursor_is_at_end(&p.in))
            fail(&p, -EINVAL, "the line should have ended before %c",
                 isgraph((unsigned char)peek(&p)) ? peek(&p) : '?');
    }
    for (const symbol *used = p.symbols.items; p.symbols.count-- > 0; used++) {
        p.in.at = used->first_use;
        if (used->node->children.count == 0)
            fail(&p, -EINVAL, "%.*s is not defined", QUOTED(used->name));
    }
    if (p.ignorable->children.count > 0)
        LT_APPEND(builder, p.gap->children, lt_regex_repeat(builder, p.ignorable, 0, LT_UNBOUNDED));
    return pair(&p, start, p.gap);
}
