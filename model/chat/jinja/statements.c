/* A template's text, tags and scopes. */
#include "base/integer.h"
#include "model/chat/jinja/interpreter.h"

enum { BUDGET = 1 << 21, MAX_TARGETS = 4 };

/* Runs, or only parses, up to a tag that is no statement of its own, such as endif. Returns that tag's word, with the
 * cursor after it, or "" at the end. */
static lt_string run_body(lt_jinja *j, bool runs);

/* ---- Scopes ---- */

json_t *lt_jinja_look_up(const lt_jinja *j, lt_string name) {
    json_t *value = NULL;
    for (size_t i = json_array_size(j->scopes); i-- > 0 && !value;)
        value = json_object_getn(json_array_get(j->scopes, i), name.data, name.size);
    return value;
}

static void push_scope(lt_jinja *j) {
    if (json_array_append_new(j->scopes, json_object()) < 0)
        lt_jinja_keep(j, NULL);
}

static void pop_scope(lt_jinja *j) {
    json_array_remove(j->scopes, json_array_size(j->scopes) - 1);
}

/* The old value goes to the pool, since an expression may still hold it. */
static void set_member(lt_jinja *j, json_t *object, lt_string name, json_t *value) {
    json_array_append(j->pool, json_object_getn(object, name.data, name.size));
    if (value)
        json_object_setn_nocheck(object, name.data, name.size, value);
    else
        json_object_deln(object, name.data, name.size);
}

static void assign(lt_jinja *j, lt_string name, json_t *value) {
    set_member(j, json_array_get(j->scopes, json_array_size(j->scopes) - 1), name, value);
}

/* The names that a loop or a set assigns. Several unpack the value. */
typedef struct targets {
    lt_string names[MAX_TARGETS];
    size_t count;
} targets;

static targets read_targets(lt_jinja *j) {
    targets found = {0};
    do
        found.names[found.count++] = lt_jinja_name(j);
    while (found.count < MAX_TARGETS && lt_jinja_accept(j, ","));
    return found;
}

static void assign_all(lt_jinja *j, const targets *to, json_t *value) {
    for (size_t i = 0; i < to->count; i++)
        assign(j, to->names[i], to->count == 1 ? value : json_array_get(value, i));
}

/* ---- Tags ---- */

/* With the cursor after a tag. `control` is the byte before its closing delimiter. */
static void trim_after_tag(lt_jinja *j, char control, bool is_block) {
    if (control == '-')
        j->at += strspn(j->at, LT_WHITE_SPACE);
    else if (is_block && control != '+')
        j->at += *j->at == '\n';
}

static void close_tag(lt_jinja *j, const char *delimiter) {
    j->at += strspn(j->at, LT_WHITE_SPACE);
    char control = *j->at;
    j->at += lt_is_among(control, "+-");
    lt_jinja_expect(j, delimiter);
    trim_after_tag(j, control, *delimiter == '%');
}

static void close_block(lt_jinja *j, lt_string found, const char *wanted) {
    if (!lt_jinja_is(found, wanted))
        lt_jinja_fail(j, -ENOTSUP, found.size > 0 ? "it has the unexpected tag" : "it lacks",
                      found.size > 0 ? found : lt_string_of(wanted));
    close_tag(j, "%}");
}

/* Runs the rest of a block, and returns what it writes. */
static json_t *capture(lt_jinja *j, const char *end) {
    lt_buffer text = {0}, *outer = j->output;
    close_tag(j, "%}");
    j->output = &text;
    close_block(j, run_body(j, true), end);
    j->output = outer;
    return lt_jinja_buffer(j, &text);
}

/* ---- Statements. Each starts with the cursor after its word. ---- */

static void run_if(lt_jinja *j) {
    lt_string word = lt_string_of("elif");
    for (bool is_done = false; j->status == 0 && (lt_jinja_is(word, "elif") || lt_jinja_is(word, "else"));) {
        bool holds = lt_jinja_is(word, "else") || lt_jinja_is_true(lt_jinja_parse(j, lt_jinja_expression, !is_done));
        close_tag(j, "%}");
        word = run_body(j, holds && !is_done);
        is_done |= holds;
    }
    close_block(j, word, "endif");
}

/* The items for which the condition at the cursor holds. */
static json_t *filter_items(lt_jinja *j, const targets *names, const json_t *items) {
    json_t *kept = lt_jinja_keep(j, json_array());
    const char *condition = j->at;
    for (size_t i = 0; i < json_array_size(items) && j->status == 0; i++, j->at = condition) {
        push_scope(j);
        assign_all(j, names, json_array_get(items, i));
        if (lt_jinja_is_true(lt_jinja_expression(j)))
            lt_jinja_append(j, kept, json_array_get(items, i));
        pop_scope(j);
    }
    lt_jinja_parse(j, lt_jinja_expression, false);
    return kept;
}

static json_t *describe_loop(lt_jinja *j, const json_t *items, size_t at) {
    int index = (int)at, count = (int)json_array_size(items);
    return lt_jinja_keep(j, json_pack("{si si si si si sb sb sO* sO*}", "index0", index, "index", index + 1,
                                      "revindex0", count - index - 1, "revindex", count - index, "length", count,
                                      "first", index == 0, "last", index + 1 == count, "previtem",
                                      json_array_get(items, at - 1), "nextitem", json_array_get(items, at + 1)));
}

static void run_for(lt_jinja *j) {
    targets names = read_targets(j);
    lt_jinja_expect(j, "in");
    json_t *items = lt_jinja_disjunction(j);
    items = lt_jinja_runs(j) ? lt_jinja_items(j, items) : NULL;
    if (lt_jinja_accept(j, "if"))
        items = filter_items(j, &names, items);
    close_tag(j, "%}");
    const char *body = j->at;
    bool is_left = false;
    for (size_t i = 0; i < json_array_size(items) && j->status == 0 && !is_left; i++, j->at = body) {
        push_scope(j);
        assign_all(j, &names, json_array_get(items, i));
        assign(j, lt_string_of("loop"), describe_loop(j, items, i));
        run_body(j, true);
        pop_scope(j);
        is_left = j->jump == LT_JINJA_BREAK;
        j->jump = LT_JINJA_NO_JUMP;
    }
    lt_string word = run_body(j, false);
    if (lt_jinja_is(word, "else")) {
        close_tag(j, "%}");
        word = run_body(j, json_array_size(items) == 0);
    }
    close_block(j, word, "endfor");
}

/* A namespace's member gets a copy, so that no value comes to contain itself. */
static void run_set(lt_jinja *j) {
    targets names = read_targets(j);
    lt_string member = lt_jinja_accept(j, ".") ? lt_jinja_name(j) : lt_string_of("");
    bool is_inline = lt_jinja_accept(j, "=");
    json_t *value = is_inline ? lt_jinja_expression(j) : capture(j, "endset");
    if (is_inline)
        close_tag(j, "%}");
    if (!lt_jinja_runs(j))
        return;
    if (member.size == 0) {
        assign_all(j, &names, value);
    } else {
        value = value ? lt_jinja_keep(j, json_incref(value)) : NULL; /* which bounds the copy */
        set_member(j, lt_jinja_look_up(j, names.names[0]), member,
                   value ? lt_jinja_keep(j, json_deep_copy(value)) : NULL);
    }
}

/* With the cursor at a macro's parameters. */
static json_t *read_macro(lt_jinja *j, const lt_jinja_arguments *arguments) {
    push_scope(j);
    lt_jinja_expect(j, "(");
    for (size_t i = 0; j->status == 0 && !lt_jinja_accept(j, ")"); i++) {
        lt_string name = lt_jinja_name(j);
        json_t *value = json_array_get(arguments->positional, i);
        value = value ? value : json_object_getn(arguments->named, name.data, name.size);
        json_t *initial = lt_jinja_accept(j, "=") ? lt_jinja_parse(j, lt_jinja_expression, !value) : NULL;
        assign(j, name, value ? value : initial);
        lt_jinja_accept(j, ",");
    }
    json_t *text = capture(j, "endmacro");
    pop_scope(j);
    return text;
}

/* A macro sees the globals, and not its caller's variables. */
json_t *lt_jinja_call_macro(lt_jinja *j, size_t offset, const lt_jinja_arguments *arguments) {
    const char *caller = j->at;
    json_t *scopes = j->scopes;
    j->at = j->source + offset;
    j->scopes = json_pack("[O]", json_array_get(scopes, 0));
    json_t *text = read_macro(j, arguments);
    json_decref(j->scopes);
    j->scopes = scopes;
    j->at = caller;
    return text;
}

static void define_macro(lt_jinja *j) {
    lt_string name = lt_jinja_name(j);
    if (lt_jinja_runs(j))
        set_member(j, j->macros, name, lt_jinja_integer(j, j->at - j->source));
    j->skipping++;
    read_macro(j, &(lt_jinja_arguments){0});
    j->skipping--;
}

static void write_text(lt_jinja *j, lt_string text) {
    if (lt_jinja_runs(j))
        lt_buffer_append(j->output, text);
}

/* False for a word that starts no statement. */
static bool run_statement(lt_jinja *j, lt_string word) {
    if (lt_jinja_is(word, "if")) {
        run_if(j);
    } else if (lt_jinja_is(word, "for")) {
        run_for(j);
    } else if (lt_jinja_is(word, "set")) {
        run_set(j);
    } else if (lt_jinja_is(word, "macro")) {
        define_macro(j);
    } else if (lt_jinja_is(word, "generation")) { /* transformers' mark of the assistant's text */
        write_text(j, lt_json_text(capture(j, "endgeneration")));
    } else if (lt_jinja_is(word, "break") || lt_jinja_is(word, "continue")) {
        if (lt_jinja_runs(j))
            j->jump = lt_jinja_is(word, "break") ? LT_JINJA_BREAK : LT_JINJA_CONTINUE;
        close_tag(j, "%}");
    } else {
        return false;
    }
    return true;
}

/* ---- Text ---- */

/* Writes the text up to the next tag. Returns that tag's second byte, with the cursor inside it, or 0 at the end. */
static char run_text(lt_jinja *j) {
    const char *tag = j->at;
    while (*(tag = strchrnul(tag, '{')) && !lt_is_among(tag[1], "{%#"))
        tag++;
    lt_string text = {j->at, (size_t)(tag - j->at)}, unindented = lt_string_trim_end(text, " \t");
    const char *kind = *tag ? tag + 1 : tag, *control = *tag ? tag + 2 : tag, *indent = text.data + unindented.size;
    lt_jinja_spend(j, 1 + text.size);
    if (*control == '-')
        text = lt_string_trim_end(text, LT_WHITE_SPACE);
    else if (lt_is_among(*kind, "%#") && *control != '+' && (indent == j->source || indent[-1] == '\n'))
        text = unindented;
    write_text(j, text);
    j->at = control + lt_is_among(*control, "+-");
    return *kind;
}

static void skip_comment(lt_jinja *j) {
    const char *end = strstr(j->at, "#}");
    if (!end) {
        lt_jinja_fail(j, -ENOTSUP, "it lacks", lt_string_of("#}"));
        return;
    }
    lt_jinja_spend(j, (size_t)(end - j->at) / 16);
    j->at = end + strlen("#}");
    trim_after_tag(j, end[-1], true);
}

static lt_string run_body(lt_jinja *j, bool runs) {
    lt_string word = lt_string_of("");
    j->skipping += !runs;
    lt_jinja_descend(j);
    for (char kind; j->status == 0 && word.size == 0 && (kind = run_text(j));) {
        if (kind == '#') {
            skip_comment(j);
        } else if (kind == '{') {
            write_text(j, lt_jinja_text(j, lt_jinja_expression(j)));
            close_tag(j, "}}");
        } else if (run_statement(j, word = lt_jinja_name(j))) {
            word.size = 0;
        }
    }
    j->depth--;
    j->skipping -= !runs;
    return word;
}

/* Jinja reads any line end as a newline, and drops the last. Editors also add a byte-order mark. */
static void normalize_source(lt_string template, lt_buffer *source) {
    lt_string rest = lt_without_byte_order_mark(template), line;
    while (lt_string_split(rest, "\r", &line, &rest)) {
        lt_buffer_append(source, line);
        lt_buffer_put(source, lt_string_starts_with(rest, "\n") ? "" : "\n");
    }
    lt_buffer_append(source, line);
    source->size -= lt_string_ends_with(lt_buffer_view(source), "\n");
    lt_buffer_add(source, "", 1);
}

int lt_jinja_render(const char *template, const json_t *variables, lt_buffer *output, lt_error *error) {
    lt_buffer source = {0};
    normalize_source(lt_string_of(template), &source);
    lt_jinja j = {.output = output, .pool = json_array(), .budget = BUDGET, .error = error};
    j.source = j.at = source.failed ? "" : source.bytes;
    j.scopes = lt_jinja_keep(&j, json_pack("[o]", json_deep_copy(variables)));
    j.macros = lt_jinja_keep(&j, json_object());
    lt_string stray = run_body(&j, true);
    if (stray.size > 0)
        lt_jinja_fail(&j, -ENOTSUP, "it has the unexpected tag", stray);
    if (source.failed || output->failed)
        lt_jinja_keep(&j, NULL);
    json_decref(j.pool);
    lt_buffer_release(&source);
    return j.status;
}
