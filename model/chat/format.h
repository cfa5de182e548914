/* A chat format is one record, lt_chat_format, that the renderer, the tool-call parser and the grammar share. Each is
 * defined in a file of formats/ and listed in select.c. */
#pragma once

#include "base/chat.h"
#include "model/chat/detokenize.h"
#include "model/chat/markers.h"
#include "model/tokenizer/tokenizer.h"

typedef enum lt_call_style {
    LT_CALL_STYLE_JSON,   /* the name, then the arguments as one JSON object */
    LT_CALL_STYLE_DSML,   /* the name, then an element for each argument, with strings unescaped */
    LT_CALL_STYLE_OBJECT, /* one JSON object that holds both the name and the arguments */
} lt_call_style;

/* How a format spells tool calls:
 *
 *   TEXT lead open CALL separator CALL ... close
 *   CALL = before_name NAME after_name ARGUMENTS after_arguments */
typedef struct lt_call_syntax {
    lt_call_style style;
    const char *lead, *open, *before_name, *after_name, *after_arguments, *separator, *close;
    /* The bare tags within those strings. The block's are NULL where calls stand alone. */
    const char *block_open, *block_close, *call_open, *call_close;
    const char *parameter_open, *parameter_close; /* DSML's; the first ends where the key starts */
} lt_call_syntax;

/* Where a system message goes that does not open the chat. */
typedef enum lt_late_system {
    LT_SYSTEM_STAYS,
    LT_SYSTEM_MOVES_FIRST, /* all are joined into one, which opens the chat */
    LT_SYSTEM_JOINS_USER,  /* the format cannot mark it, so it is part of the user's turn */
} lt_late_system;

typedef enum lt_thinks { LT_THINKS_NEVER, LT_THINKS_ON_REQUEST, LT_THINKS_ALWAYS } lt_thinks;

/* What a model folder's files say that decides its format. The strings are "" and the ids -1 where it says nothing. */
typedef struct lt_model_metadata {
    const char *name; /* an override, or NULL */
    const char *model_type, *chat_template;
    bool has_dspark; /* the drafter that came with V4's 0731 release */
    int32_t bos, eos;
    const lt_vocabulary *vocabulary;
} lt_model_metadata;

typedef struct lt_chat_format lt_chat_format;
typedef struct lt_writer lt_writer;

/* A format as one model folder uses it. */
typedef struct lt_format {
    const lt_chat_format *spec; /* NULL if the folder has none */
    lt_error why_none;
    lt_thinks thinks;
    int32_t bos, end_of_turn;    /* ids; bos is -1 where the format has none */
    bool template_reasons;       /* ChatML: the template knows think tags, and cuts reasoning from earlier turns */
    bool results_on_own_lines;   /* R1: its published templates differ in this */
    bool doubles_example_braces; /* ChatML: Qwen2.5's first template does, in its instructions for tools */
    lt_buffer default_system;    /* ChatML: for a conversation that does not open with a system message */
} lt_format;

struct lt_chat_format {
    const char *name;

    /* Whether a folder looks like this format. The first match in select.c's list wins. */
    bool (*detect)(const lt_model_metadata *metadata);
    /* The tokens that the vocabulary must have. Without its `bos` or `end_of_turn`, the folder's BOS or EOS serves. */
    const char *role_markers[2], *bos, *end_of_turn;
    /* Optional: adapts `format` to the folder's template. Returns 0 or -ENOMEM. */
    int (*adapt)(lt_format *format, const lt_model_metadata *metadata);

    /* Writes all that follows the BOS. */
    lt_reply_start (*render)(const lt_writer *w);
    lt_late_system late_system;
    bool cuts_typed_reasoning; /* the renderer cuts an earlier reply at its </think>, as the template does */
    bool has_message_tools;    /* a system message may declare tools of its own */
    bool developer_asks;       /* a developer message that the assistant answers is a question, not a system message */
    bool has_tasks;            /* messages may have a task, and the role latest_reminder */

    const lt_call_syntax *calls; /* NULL if it has no tools */

    lt_thinks thinks;
    bool template_thinks_only_if_asked; /* every published one does, so another default is an edit */
    /* Every reply opens with <think> or a lone </think>, with no newlines. Otherwise the tags have their own lines. */
    bool has_think_switch;
};
