/* The tool-call parser's state, for the files of this folder. It is a state machine with a cursor into the bytes held.
 * Each step returns true if it made progress, or false to wait for more bytes. Only a tag is ever read twice, so the
 * time is linear in the stream. */
#pragma once

#include "base/arena.h"
#include "model/chat/calls/json_repair.h"
#include "model/chat/calls/tags.h"
#include "model/chat/code_spans.h"
#include "model/chat/tool_parser.h"

typedef enum lt_call_step {
    LT_STEP_TEXT,
    LT_STEP_BETWEEN_CALLS,   /* after a wrapper's tag or a call */
    LT_STEP_AFTER_REASONING, /* which ended with calls */
    /* The rest are within a call. */
    LT_STEP_UNREADABLE, /* passing it on as text, up to its end */
    LT_STEP_PARAMETERS, /* DSML: between them */
    LT_STEP_VALUE,
    LT_STEP_NAME,      /* V3, R1 and V3.1 */
    LT_STEP_NAME_LINE, /* V3 and R1: the name follows the word "function" */
    LT_STEP_BEFORE_JSON,
    LT_STEP_JSON,
    LT_STEP_AFTER_JSON,
} lt_call_step;

typedef struct lt_callable {
    lt_tool tool; /* only its name and properties; `strict` is set for a forced call too */
    bool is_allowed;
} lt_callable;

/* The call being read. */
typedef struct lt_open_call {
    size_t start;        /* of its opening tag */
    const lt_tool *tool; /* NULL if it is not declared, or not named yet */
    bool is_named;
    bool is_certain; /* it cannot be prose, so it streams */
    bool has_delta;
    size_t streamed;   /* bytes of the arguments */
    bool has_nested;   /* ChatML: an object has opened within the call's own */
    bool started_over; /* DSML: once at most, since it streams all again */
    bool has_prose;    /* DSML: text has come since the last parameter */
} lt_open_call;

/* The DSML parameter being read. */
typedef struct lt_open_parameter {
    lt_marker_spelling marker;
    bool is_string, streams;
    bool may_be_envelope; /* it may hold all the arguments */
    bool may_stream_ahead;
    size_t start; /* of its key in the arguments */
    size_t ahead; /* bytes of a held value that have streamed */
} lt_open_parameter;

struct lt_call_parser {
    const lt_call_syntax *syntax;
    lt_arena tool_arena;
    lt_callable *tools;
    size_t tool_count, max_calls;
    bool allows_undeclared;

    lt_buffer held;
    size_t start, mark, at; /* of what is unsettled, of the piece being read, and the cursor */
    lt_call_step step;
    lt_code_spans spans;
    bool in_reasoning, is_last;
    bool in_wrapper;
    bool after_call;       /* nothing but markup and white space has come since one */
    bool holds_unreadable; /* among the calls held in the reasoning; if they end the reply, all become its text */
    bool markup_is_text;   /* an opening tag went out as text, so closing tags do too */

    lt_open_call call;
    lt_open_parameter parameter;
    lt_buffer name, key, arguments;
    lt_json_repair json;

    lt_buffer text, reasoning;
    lt_buffer deltas; /* lt_call_delta */
    lt_arena delta_arena;
    bool deltas_taken;
    size_t next_index, closed_calls;
    bool altered, out_of_memory;
};

static inline lt_string lt_parser_piece(const lt_call_parser *p) {
    return lt_string_slice(lt_buffer_view(&p->held), p->mark, p->at);
}

static inline lt_string lt_parser_rest(const lt_call_parser *p) {
    return lt_string_slice(lt_buffer_view(&p->held), p->at, p->held.size);
}

static inline char lt_parser_byte(const lt_call_parser *p) {
    return p->held.bytes[p->at];
}

/* Looks for a word at the cursor, or for a tag `ahead` bytes after it. */
static inline lt_match lt_parser_peek(const lt_call_parser *p, const char *word) {
    lt_match found = lt_match_prefix(lt_parser_rest(p), word);
    return found == LT_MAYBE && p->is_last ? LT_NO : found;
}

static inline lt_match lt_parser_peek_tag(const lt_call_parser *p, size_t ahead, lt_marker_spelling loosest,
                                          lt_tag *tag) {
    lt_string rest = lt_parser_rest(p);
    return lt_tag_read(p->syntax, lt_string_slice(rest, ahead, rest.size), loosest, p->is_last, tag);
}

static inline void lt_parser_take_tag(lt_call_parser *p, const lt_tag *tag) {
    p->at += tag->size;
    p->altered |= !tag->is_exact;
}

/* The functions down to lt_call_end_at return true, so that a step can end with one. */

static inline bool lt_parser_go(lt_call_parser *p, lt_call_step next) {
    p->step = next;
    p->mark = p->at;
    return true;
}

static inline bool lt_parser_pass(lt_call_parser *p) {
    p->at++;
    return true;
}

/* The call being read is prose, or cannot be read. */
bool lt_call_give_up(lt_call_parser *p);

/* The call being read ends at this closing tag, or before this other tag, or with NULL at the cursor. */
bool lt_call_end_at(lt_call_parser *p, const lt_tag *tag);

/* Leaves what has streamed of the call unfinished, so that its arguments can change and stream as the next call. */
void lt_call_start_over(lt_call_parser *p);

/* Names the call being read. False if it may not have that name. */
bool lt_call_set_name(lt_call_parser *p, lt_string name);

/* NULL if no such tool is declared. */
const lt_callable *lt_parser_find_tool(const lt_call_parser *p, lt_string name);

/* dsml.c: the steps of DSML's parameters. */
bool lt_read_parameters(lt_call_parser *p);
bool lt_read_value(lt_call_parser *p);

/* json.c: the steps of calls whose arguments are JSON. */
bool lt_read_name(lt_call_parser *p);
bool lt_read_before_json(lt_call_parser *p);
bool lt_read_json(lt_call_parser *p);
bool lt_read_after_json(lt_call_parser *p);
