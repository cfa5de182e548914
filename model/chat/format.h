/* Prompt formats: choosing one for a model folder (format.c), checking a chat against it (check.c) and writing the chat
 * in it (render*.c). */
#pragma once

#include "base/chat.h"
#include "model/chat/detokenize.h"
#include "model/tokenizer/tokenizer.h"

#define LT_DEEPSEEK_BOS "<｜begin▁of▁sentence｜>"
#define LT_DEEPSEEK_EOS "<｜end▁of▁sentence｜>"
#define LT_DEEPSEEK_USER "<｜User｜>"
#define LT_DEEPSEEK_ASSISTANT "<｜Assistant｜>"
#define LT_CHATML_START "<|im_start|>"
#define LT_CHATML_END "<|im_end|>"
#define LT_THINK_OPEN "<think>"
#define LT_THINK_CLOSE "</think>"

/* The markup of tool calls. */
#define LT_DSML "｜DSML｜"
#define LT_DSML_OPEN "<" LT_DSML
#define LT_DSML_CLOSE "</" LT_DSML
#define LT_CALLS_BEGIN "<｜tool▁calls▁begin｜>"
#define LT_CALLS_END "<｜tool▁calls▁end｜>"
#define LT_CALL_BEGIN "<｜tool▁call▁begin｜>"
#define LT_CALL_END "<｜tool▁call▁end｜>"
#define LT_CALL_SEPARATOR "<｜tool▁sep｜>"
#define LT_CHATML_CALL_OPEN "<tool_call>"
#define LT_CHATML_CALL_CLOSE "</tool_call>"

typedef enum lt_format_kind {
    LT_FORMAT_NONE,
    LT_FORMAT_V2,
    LT_FORMAT_V3,
    LT_FORMAT_R1,
    LT_FORMAT_V31,
    LT_FORMAT_V32,
    LT_FORMAT_CHATML,
    LT_FORMAT_V4,
    LT_FORMAT_V4_0731, /* differs only in its paragraphs for reasoning effort */
} lt_format_kind;

static inline bool lt_format_is_v4(lt_format_kind kind) {
    return kind == LT_FORMAT_V4 || kind == LT_FORMAT_V4_0731;
}

/* The formats whose every reply opens with <think> or with a lone </think>. */
static inline bool lt_format_has_switch(lt_format_kind kind) {
    return kind == LT_FORMAT_V31 || kind == LT_FORMAT_V32 || lt_format_is_v4(kind);
}

typedef enum lt_thinks { LT_THINKS_NEVER, LT_THINKS_ON_REQUEST, LT_THINKS_ALWAYS } lt_thinks;

typedef struct lt_format {
    lt_format_kind kind;
    lt_error why_none;
    lt_thinks thinks;
    int32_t bos, end_of_turn; /* ids; bos is -1 where the format has none */
    bool template_reasons;    /* ChatML: the template knows think tags, and cuts reasoning from earlier turns */
    lt_bytes default_system;  /* ChatML: for a conversation that does not open with a system message */
} lt_format;

/* What the choice rests on. The strings are "" and the ids -1 where the folder says nothing. */
typedef struct lt_format_clues {
    const char *name; /* an override, or NULL */
    const char *model_type, *chat_template;
    bool has_dspark; /* the drafter that came with V4's 0731 release */
    int32_t bos, eos;
    const lt_vocabulary *vocabulary;
} lt_format_clues;

/* "auto" and NULL give LT_FORMAT_NONE. */
int lt_format_parse(const char *name, lt_format_kind *kind, lt_error *error);
const char *lt_format_name(lt_format_kind kind);

/* Fails only if an override cannot be followed. `format` starts zeroed; release it with free(default_system.data). */
int lt_format_choose(lt_format *format, const lt_format_clues *clues, lt_error *error);

/* Whether `chat` can be written in this format. */
int lt_format_check(const lt_format *format, const lt_chat *chat, lt_error *error);
lt_reply_start lt_format_render(const lt_format *format, const lt_chat *chat, lt_encoder *encoder);
