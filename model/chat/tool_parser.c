/* A state machine with a cursor into the bytes held. Each step moves the cursor or waits for more, and nothing is read
 * twice, so the time is linear in the stream. */
#include "model/chat/tool_parser.h"

#include "base/arena.h"
#include "base/integer.h"
#include "base/json_text.h"

#include <errno.h>
#include <stdlib.h>

typedef enum step {
    TEXT,
    BETWEEN, /* after a wrapper's tag or a call */
    BROKEN,  /* within a malformed call, up to its end */
    NAME,
    NAME_LINE, /* V3 and R1: the name follows the word "function" */
    ARGUMENTS, /* V3, R1 and V3.1 */
    PARAMETERS,
    KEY,
    KEY_END,
    VALUE,
    OBJECT_START, /* ChatML */
    OBJECT,
} step;

struct lt_call_parser {
    const lt_call_syntax *syntax;
    bool names_on_own_line;
    lt_buffer declared; /* the tools' names, each followed by a NUL */

    lt_buffer held;
    size_t start, mark, at; /* of what is unsettled, of the piece being read, and the cursor */
    step step;
    bool wrapped;    /* within a wrapper */
    bool committed;  /* so much of a wrapped call has come that it is no prose */
    bool after_call; /* nothing but markup and space has come since one */
    size_t backticks;
    bool fenced;

    /* The call in hand. */
    lt_buffer name, arguments;
    bool is_string, in_string, escaped;
    size_t depth;

    lt_buffer text, calls; /* the latter holds lt_tool_call */
    lt_arena arena;
    bool dropped, out_of_memory;
};

static void append(lt_call_parser *p, lt_buffer *bytes, lt_string text) {
    p->out_of_memory |= lt_buffer_append(bytes, text) < 0;
}

lt_call_parser *lt_call_parser_new(const lt_call_syntax *syntax, const lt_chat *chat) {
    lt_call_parser *p = calloc(1, sizeof *p);
    if (!p)
        return NULL;
    p->syntax = syntax;
    p->names_on_own_line = syntax->after_name[0] == '\n';
    for (size_t list = 0; list <= chat->message_count; list++) {
        lt_tools tools = lt_chat_tools(chat, list);
        for (size_t i = 0; i < tools.count; i++) {
            append(p, &p->declared, tools.items[i].name);
            append(p, &p->declared, (lt_string){"", 1});
        }
    }
    if (!p->out_of_memory)
        return p;
    lt_call_parser_free(p);
    return NULL;
}

void lt_call_parser_free(lt_call_parser *p) {
    if (!p)
        return;
    lt_buffer *buffers[] = {&p->declared, &p->held, &p->name, &p->arguments, &p->text, &p->calls};
    for (size_t i = 0; i < LT_COUNT(buffers); i++)
        free(buffers[i]->bytes);
    lt_arena_release(&p->arena);
    free(p);
}

/* ---- Reading ---- */

typedef enum match { NO, MAYBE, YES } match;

static match look(const lt_call_parser *p, size_t at, const char *word) {
    if (!word)
        return NO;
    size_t size = strlen(word), left = p->held.size - at;
    return memcmp(p->held.bytes + at, word, LT_MIN(size, left)) != 0 ? NO : left < size ? MAYBE : YES;
}

/* Moves past the word if it is at the cursor. `*undecided` is set if it may yet be. */
static bool take(lt_call_parser *p, const char *word, bool *undecided) {
    match found = look(p, p->at, word);
    *undecided |= found == MAYBE;
    if (found == YES)
        p->at += strlen(word);
    return found == YES;
}

static bool is_space(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

static lt_string trimmed(lt_string text) {
    while (text.size > 0 && is_space(text.data[text.size - 1]))
        text.size--;
    while (text.size > 0 && is_space(text.data[0]))
        text = lt_string_slice(text, 1, text.size);
    return text;
}

static lt_string piece(const lt_call_parser *p) {
    return lt_string_slice(lt_buffer_view(&p->held), p->mark, p->at);
}

/* ---- Settling. The steps return whether they made progress, so these return true. ---- */

static bool go(lt_call_parser *p, step next) {
    p->step = next;
    p->mark = p->at;
    return true;
}

static bool pass(lt_call_parser *p) {
    p->at++;
    return true;
}

/* All up to the cursor was text. */
static bool release(lt_call_parser *p) {
    append(p, &p->text, lt_string_slice(lt_buffer_view(&p->held), p->start, p->at));
    for (; p->start < p->at; p->start++) {
        bool is_backtick = p->held.bytes[p->start] == '`';
        p->backticks = is_backtick ? p->backticks + 1 : 0;
        p->fenced ^= p->backticks == 3;
    }
    p->wrapped = p->committed = p->after_call = false;
    return go(p, TEXT);
}

/* All up to the cursor was markup. */
static bool settle(lt_call_parser *p) {
    p->start = p->at;
    p->after_call = true;
    p->committed = p->wrapped;
    return go(p, BETWEEN);
}

static bool give_up(lt_call_parser *p) {
    p->dropped |= p->committed;
    return p->committed ? go(p, BROKEN) : release(p);
}

static bool open_call(lt_call_parser *p) {
    p->name.size = p->arguments.size = 0;
    return go(p, p->syntax->style == LT_CALL_STYLE_OBJECT ? OBJECT_START : NAME);
}

static bool is_name(lt_string name) {
    for (size_t i = 0; i < name.size; i++)
        if ((unsigned char)name.data[i] < ' ' || name.data[i] == '<' || name.data[i] == '"')
            return false;
    return name.size > 0 && name.size <= LT_MAX_TOOL_NAME_BYTES;
}

/* With the cursor after the call's last tag. */
static bool close_call(lt_call_parser *p, lt_string name, lt_string arguments) {
    lt_tool_call call = {.name = name, .arguments = arguments.size > 0 ? arguments : lt_string_of("{}")};
    if (!is_name(name) || !lt_json_is_object_text(call.arguments))
        p->dropped = true;
    else if (lt_arena_keep(&p->arena, &call.name) && lt_arena_keep(&p->arena, &call.arguments))
        append(p, &p->calls, (lt_string){(const char *)&call, sizeof call});
    else
        p->out_of_memory = true;
    return settle(p);
}

/* ---- Around calls ---- */

/* Up to two newlines before a call are its layout. */
static size_t after_layout(const lt_call_parser *p) {
    size_t at = p->at;
    while (at < p->held.size && at < p->at + 2 && p->held.bytes[at] == '\n')
        at++;
    return at;
}

static bool read_text(lt_call_parser *p) {
    size_t at = after_layout(p);
    bool quoted = p->fenced || (at == p->at && p->backticks > 0);
    match wrapper = look(p, at, p->syntax->block_open), call = quoted ? NO : look(p, at, p->syntax->call_open);
    if (wrapper == NO && call == NO)
        return pass(p) && release(p);
    if (wrapper != YES && call != YES)
        return false;
    p->at = at;
    return go(p, BETWEEN);
}

static bool read_between(lt_call_parser *p) {
    bool undecided = false;
    if (is_space(p->held.bytes[p->at]))
        return pass(p);
    if (take(p, p->syntax->call_open, &undecided))
        return open_call(p);
    if (!p->wrapped && take(p, p->syntax->block_open, &undecided))
        return p->wrapped = true;
    if (take(p, p->syntax->block_close, &undecided)) {
        p->wrapped = false;
        return settle(p);
    }
    return !undecided && release(p);
}

static bool read_broken(lt_call_parser *p) {
    bool undecided = false;
    if (take(p, p->syntax->call_close, &undecided))
        return settle(p);
    if (take(p, p->syntax->block_close, &undecided)) {
        p->wrapped = false;
        return settle(p);
    }
    return !undecided && pass(p);
}

/* ---- Names, and the markup of V3, R1 and V3.1 ---- */

/* Reads a short word on one line. With YES it is `*word`, and the cursor is past `end`. */
static match read_word(lt_call_parser *p, const char *end, lt_string *word) {
    for (bool undecided = false;; p->at++) {
        *word = piece(p);
        if (take(p, end, &undecided))
            return YES;
        if (undecided)
            return MAYBE;
        if (p->held.bytes[p->at] == '\n' || word->size >= LT_MAX_TOOL_NAME_BYTES)
            return NO;
    }
}

static bool is_declared(const lt_call_parser *p, lt_string name) {
    for (size_t at = 0; at < p->declared.size; at += strlen(p->declared.bytes + at) + 1)
        if (lt_string_equal(name, lt_string_of(p->declared.bytes + at)))
            return true;
    return false;
}

static bool read_name(lt_call_parser *p) {
    lt_string name;
    bool is_dsml = p->syntax->style == LT_CALL_STYLE_DSML;
    match found = read_word(p, p->step != NAME ? "\n" : is_dsml ? "\">" : LT_CALL_SEPARATOR, &name);
    if (found != YES)
        return found == NO && give_up(p);
    name = trimmed(name);
    if (p->step == NAME && p->names_on_own_line && lt_string_equal(name, lt_string_of("function")))
        return go(p, NAME_LINE);
    if (!is_name(name) || (!p->wrapped && !is_declared(p, name)))
        return give_up(p);
    append(p, &p->name, name);
    p->committed |= p->wrapped && !is_dsml;
    return go(p, is_dsml ? PARAMETERS : ARGUMENTS);
}

static lt_string without_fence(lt_string text) {
    static const char opening[] = "```json";
    size_t fence = strlen("```");
    if (text.size < 2 * fence || memcmp(text.data, opening, fence) != 0 ||
        memcmp(text.data + text.size - fence, opening, fence) != 0)
        return text;
    bool is_marked = text.size >= strlen(opening) + fence && memcmp(text.data, opening, strlen(opening)) == 0;
    return trimmed(lt_string_slice(text, is_marked ? strlen(opening) : fence, text.size - fence));
}

static bool read_arguments(lt_call_parser *p) {
    bool undecided = false;
    lt_string arguments = piece(p);
    if (take(p, LT_CALL_END, &undecided))
        return close_call(p, lt_buffer_view(&p->name), without_fence(trimmed(arguments)));
    return !undecided && pass(p);
}

/* ---- DSML ---- */

static void append_quoted(lt_call_parser *p, lt_string text) {
    json_t *string = json_stringn_nocheck(text.data, text.size);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    p->out_of_memory |= !quoted;
    append(p, &p->arguments, lt_string_of(quoted ? quoted : ""));
    free(quoted);
    json_decref(string);
}

static bool read_parameters(lt_call_parser *p) {
    bool undecided = false;
    if (is_space(p->held.bytes[p->at]))
        return pass(p);
    if (take(p, p->syntax->parameter_open, &undecided)) {
        p->committed = p->wrapped;
        return go(p, KEY);
    }
    if (!take(p, p->syntax->call_close, &undecided))
        return !undecided && give_up(p);
    append(p, &p->arguments, lt_string_of(p->arguments.size > 0 ? "}" : ""));
    return close_call(p, lt_buffer_view(&p->name), lt_buffer_view(&p->arguments));
}

static bool read_key(lt_call_parser *p) {
    lt_string key;
    match found = read_word(p, "\"", &key);
    if (found != YES)
        return found == NO && give_up(p);
    append(p, &p->arguments, lt_string_of(p->arguments.size > 0 ? ", " : "{"));
    append_quoted(p, key);
    append(p, &p->arguments, lt_string_of(": "));
    return go(p, KEY_END);
}

static bool read_key_end(lt_call_parser *p) {
    bool undecided = false;
    p->is_string = take(p, " string=\"true\">", &undecided);
    if (p->is_string || take(p, " string=\"false\">", &undecided) || take(p, ">", &undecided))
        return go(p, VALUE);
    return !undecided && give_up(p);
}

/* A value that should be JSON and is not stays a string. One that runs into the next tag has lost its end, and no part
 * of a tag may reach a tool. */
static bool read_value(lt_call_parser *p) {
    bool undecided = false;
    lt_string value = piece(p);
    if (take(p, p->syntax->parameter_close, &undecided)) {
        json_t *parsed = p->is_string ? NULL : lt_json_parse(value);
        if (parsed)
            append(p, &p->arguments, trimmed(value));
        else
            append_quoted(p, value);
        json_decref(parsed);
        return go(p, PARAMETERS);
    }
    match opening = look(p, p->at, LT_DSML_OPEN), closing = look(p, p->at, LT_DSML_CLOSE);
    if (undecided || opening == MAYBE || closing == MAYBE)
        return false;
    return opening == YES || closing == YES ? give_up(p) : pass(p);
}

/* ---- ChatML ---- */

static bool read_object_start(lt_call_parser *p) {
    if (is_space(p->held.bytes[p->at]))
        return pass(p);
    if (p->held.bytes[p->at] != '{')
        return release(p);
    go(p, OBJECT);
    p->depth = 1;
    p->in_string = p->escaped = false;
    return pass(p);
}

/* Some models give the arguments as a string of JSON. */
static bool close_object(lt_call_parser *p, lt_string text) {
    json_t *call = lt_json_parse(text);
    const json_t *arguments = json_object_get(call, "arguments");
    arguments = arguments ? arguments : json_object_get(call, "parameters");
    bool is_text = !arguments || json_is_null(arguments) || json_is_string(arguments);
    char *written = is_text ? NULL : lt_json_as_python(arguments);
    p->out_of_memory |= !is_text && !written;
    close_call(p, lt_json_text(json_object_get(call, "name")),
               written ? lt_string_of(written) : lt_json_text(arguments));
    free(written);
    json_decref(call);
    return true;
}

/* The closing tag is plain text here, so it counts only outside the object's strings. */
static bool read_object(lt_call_parser *p) {
    bool undecided = false;
    lt_string object = piece(p);
    if (!p->in_string && take(p, LT_CHATML_CALL_CLOSE, &undecided))
        return close_object(p, object);
    if (undecided)
        return false;
    char c = p->held.bytes[p->at];
    if (p->depth == 0 && !is_space(c) && c != '}')
        return release(p);
    if (p->in_string)
        p->in_string = p->escaped || c != '"';
    else if (c == '"')
        p->in_string = true;
    else if (c == '{')
        p->depth++;
    else if (c == '}' && p->depth > 0)
        p->depth--;
    p->escaped = p->in_string && !p->escaped && c == '\\';
    return pass(p);
}

/* ---- The stream ---- */

int lt_call_parser_feed(lt_call_parser *p, lt_string bytes) {
    static bool (*const steps[])(lt_call_parser *) = {
        [TEXT] = read_text,
        [BETWEEN] = read_between,
        [BROKEN] = read_broken,
        [NAME] = read_name,
        [NAME_LINE] = read_name,
        [ARGUMENTS] = read_arguments,
        [PARAMETERS] = read_parameters,
        [KEY] = read_key,
        [KEY_END] = read_key_end,
        [VALUE] = read_value,
        [OBJECT_START] = read_object_start,
        [OBJECT] = read_object,
    };
    if (p->start > 0) {
        p->held.size -= p->start;
        memmove(p->held.bytes, p->held.bytes + p->start, p->held.size);
        p->at -= p->start;
        p->mark -= p->start;
        p->start = 0;
    }
    append(p, &p->held, bytes);
    while (!p->out_of_memory && p->at < p->held.size && steps[p->step](p))
        continue;
    return p->out_of_memory ? -ENOMEM : 0;
}

int lt_call_parser_end(lt_call_parser *p, bool is_cut) {
    /* Two bytes of a tag are not yet a sign of markup. */
    bool in_markup = p->step != TEXT || p->held.size - after_layout(p) > 2;
    bool is_markup = p->committed || (p->step == BETWEEN && p->after_call) || (is_cut && in_markup);
    bool is_clean = p->step == BETWEEN && !p->wrapped && p->at == p->held.size;
    p->dropped |= is_markup && !is_clean;
    p->at = p->held.size;
    p->start = is_markup ? p->at : p->start;
    release(p);
    return p->out_of_memory ? -ENOMEM : 0;
}

lt_string lt_call_parser_take_text(lt_call_parser *p) {
    lt_string text = lt_buffer_view(&p->text);
    p->text.size = 0;
    return text;
}

const lt_tool_call *lt_call_parser_calls(const lt_call_parser *p, size_t *count) {
    *count = p->calls.size / sizeof(lt_tool_call);
    return (const lt_tool_call *)p->calls.bytes;
}

bool lt_call_parser_dropped_any(const lt_call_parser *p) {
    return p->dropped;
}
