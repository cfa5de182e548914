#include "model/chat/calls/tags.h"

#include "base/integer.h"

/* A tag is read again from its start as it grows, so its size is bounded. */
enum { MAX_TAG_BYTES = 2 * LT_MAX_TOOL_NAME_BYTES };

#define WORD_BYTES "abcdefghijklmnopqrstuvwxyz_"

lt_match lt_match_prefix(lt_string text, const char *prefix) {
    size_t size = strlen(prefix);
    if (text.size > 0 && memcmp(text.data, prefix, LT_MIN(size, text.size)) != 0)
        return LT_NO;
    return text.size < size ? LT_MAYBE : LT_YES;
}

typedef struct lexer {
    lt_string rest;
    bool ran_out; /* more text could change what was read */
} lexer;

static bool accept(lexer *in, const char *word) {
    in->ran_out |= lt_match_prefix(in->rest, word) == LT_MAYBE;
    return lt_string_skip(&in->rest, word);
}

static lt_string accept_run(lexer *in, const char *bytes) {
    lt_string all = in->rest;
    in->rest = lt_string_trim_start(all, bytes);
    in->ran_out |= in->rest.size == 0;
    return lt_string_slice(all, 0, all.size - in->rest.size);
}

static bool accept_bars(lexer *in) {
    size_t count = 0;
    while (accept(in, "｜") || accept(in, "|"))
        count++;
    return count > 0;
}

/* A value ends at a quote that the tag's syntax can follow, so it may hold other quotes. */
static bool accept_value(lexer *in, lt_string *value) {
    const char *quote = accept(in, "\"") ? "\"" : accept(in, "'") ? "'" : "";
    lt_string text = in->rest;
    for (size_t at = 0, end = strlen(quote); end < text.size && text.data[at] != '\n'; at++, end++) {
        if ((!*quote || text.data[at] == *quote) && lt_is_among(text.data[end], " />\n")) {
            *value = lt_string_slice(text, 0, at);
            in->rest = lt_string_slice(text, end, text.size);
            return true;
        }
    }
    in->ran_out |= !memchr(text.data, '\n', text.size);
    return false;
}

static bool accept_attributes(lexer *in, lt_tag *tag) {
    for (;;) {
        accept_run(in, " ");
        lt_string key = accept_run(in, WORD_BYTES), value;
        if (key.size == 0)
            return true;
        if (!accept(in, "=") || !accept_value(in, &value))
            return false;
        if (lt_string_equal(key, lt_string_of("name")))
            tag->name = value;
        else if (lt_string_equal(key, lt_string_of("string")))
            tag->string = value;
    }
}

/* Wrappers have been seen as tool_calls, toolcalls, function_calls, calls, tool_call and tool. */
static lt_tag_kind kind_of(lt_string word) {
    if (lt_string_equal(word, lt_string_of("invoke")))
        return LT_TAG_CALL;
    if (lt_string_equal(word, lt_string_of("parameter")))
        return LT_TAG_PARAMETER;
    bool is_wrapper = lt_string_ends_with(word, "calls") || lt_string_starts_with(word, "tool");
    return is_wrapper ? LT_TAG_WRAPPER : LT_TAG_UNKNOWN;
}

/* A marked tag may lack its bracket where a line or another tag starts, unless a value follows it. */
static bool accept_end(lexer *in, bool is_last, lt_tag *tag) {
    tag->is_self_closing = accept(in, "/");
    if (accept(in, ">"))
        return true;
    bool is_delimited = in->rest.size > 0 ? lt_is_among(in->rest.data[0], "\n<") : is_last;
    return is_delimited && tag->marker != LT_MARKER_MISSING && (tag->is_closing || tag->kind != LT_TAG_PARAMETER);
}

static bool accept_dsml(lexer *in, lt_marker_spelling loosest, bool is_last, lt_tag *tag) {
    if (!accept(in, "<"))
        return false;
    tag->is_closing = accept(in, "/");
    const char *marker = in->rest.data;
    tag->marker = LT_MARKER_MISSING;
    if (accept_bars(in)) {
        if (!accept(in, "DSML"))
            return false;
        accept_bars(in);
        bool is_exact = lt_string_equal((lt_string){marker, (size_t)(in->rest.data - marker)}, lt_string_of(LT_DSML));
        tag->marker = is_exact ? LT_MARKER_EXACT : LT_MARKER_MISSPELT;
    }
    if (tag->marker > loosest)
        return false;
    accept_run(in, " ");
    tag->kind = kind_of(accept_run(in, WORD_BYTES));
    if (!accept_attributes(in, tag) || !accept_end(in, is_last, tag))
        tag->kind = LT_TAG_MALFORMED;
    return tag->marker != LT_MARKER_MISSING || tag->kind < LT_TAG_UNKNOWN;
}

/* The format's own spelling of a tag, or NULL. DSML's opening tags are given up to their names. */
static const char *spelling_of(const lt_call_syntax *syntax, lt_tag_kind kind, bool is_closing) {
    if (kind == LT_TAG_WRAPPER)
        return is_closing ? syntax->block_close : syntax->block_open;
    if (kind == LT_TAG_CALL)
        return is_closing ? syntax->call_close : syntax->call_open;
    return kind != LT_TAG_PARAMETER ? NULL : is_closing ? syntax->parameter_close : syntax->parameter_open;
}

static bool accept_literal(lexer *in, const lt_call_syntax *syntax, lt_tag *tag) {
    for (tag->kind = LT_TAG_WRAPPER; tag->kind <= LT_TAG_CALL; tag->kind++) {
        for (int is_closing = 0; is_closing < 2; is_closing++) {
            const char *spelling = spelling_of(syntax, tag->kind, is_closing);
            tag->is_closing = is_closing;
            if (spelling && accept(in, spelling))
                return true;
        }
    }
    return false;
}

lt_match lt_tag_read(const lt_call_syntax *syntax, lt_string text, lt_marker_spelling loosest, bool is_last,
                     lt_tag *tag) {
    if (text.size > 0 && text.data[0] != '<')
        return LT_NO;
    lt_string window = lt_string_slice(text, 0, LT_MIN(text.size, MAX_TAG_BYTES));
    lexer in = {.rest = window};
    *tag = (lt_tag){.name = {"", 0}, .string = {"", 0}};
    bool found = syntax->style == LT_CALL_STYLE_DSML ? accept_dsml(&in, loosest, is_last, tag)
                                                     : accept_literal(&in, syntax, tag);
    if (in.ran_out && !is_last && window.size < MAX_TAG_BYTES)
        return LT_MAYBE;
    if (!found)
        return LT_NO;
    const char *spelling = spelling_of(syntax, tag->kind, tag->is_closing);
    tag->size = window.size - in.rest.size;
    tag->is_exact = spelling && lt_string_starts_with(window, spelling) && !tag->is_self_closing;
    return LT_YES;
}
