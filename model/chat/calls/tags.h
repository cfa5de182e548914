/* Recognises the tags of tool calls, with the misspellings of DSML that models write in practice. */
#pragma once

#include "model/chat/format.h"

/* LT_MAYBE: the text ends before it shows. */
typedef enum lt_match { LT_NO, LT_MAYBE, LT_YES } lt_match;

typedef enum lt_tag_kind {
    LT_TAG_WRAPPER,
    LT_TAG_CALL,
    LT_TAG_PARAMETER,
    LT_TAG_UNKNOWN,   /* DSML's marker with another word */
    LT_TAG_MALFORMED, /* DSML's marker without the syntax of a tag */
} lt_tag_kind;

/* How a tag spells ｜DSML｜, from the strictest to the loosest. */
typedef enum lt_marker_spelling {
    LT_MARKER_EXACT,
    LT_MARKER_MISSPELT, /* with doubled or ASCII bars */
    LT_MARKER_MISSING,
} lt_marker_spelling;

typedef struct lt_tag {
    lt_tag_kind kind;
    size_t size;
    bool is_closing, is_self_closing;
    bool is_exact; /* as the format spells it */
    lt_marker_spelling marker;
    lt_string name, string; /* DSML's attributes; empty if absent */
} lt_tag;

lt_match lt_match_prefix(lt_string text, const char *prefix);

/* Reads the tag that starts `text`. With `is_last`, no more text will come and the result is never LT_MAYBE. */
lt_match lt_tag_read(const lt_call_syntax *syntax, lt_string text, lt_marker_spelling loosest, bool is_last,
                     lt_tag *tag);
