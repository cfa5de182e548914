/* Turns one reply's token ids into text as they arrive: whole UTF-8 only, reasoning and tool calls apart from the
 * answer, cut at a stop string. The newlines that follow a think tag are dropped. One thread at a time may use a
 * decoder. */
#pragma once

#include "base/chat.h"
#include "model/tokenizer/token_list.h"

typedef struct lt_text lt_text;
typedef struct lt_reply lt_reply;

enum { LT_MAX_STOP_STRINGS = 64, LT_MAX_STOP_BYTES = 1024 };

/* Where the prompt leaves the model. */
typedef enum lt_reply_start {
    LT_REPLY_PLAIN,     /* in the answer; without a chat, think tags are text too */
    LT_REPLY_MAY_THINK, /* reasoning only if the reply opens with <think> */
    LT_REPLY_THINKING,  /* inside the reasoning, until </think> */
} lt_reply_start;

typedef struct lt_reply_options {
    lt_reply_start start;
    const lt_string *stops; /* copied; they are looked for in the answer, not in reasoning or calls */
    size_t stop_count;
    const lt_chat *chat; /* may be NULL; calls are looked for if it has tools, whose names are copied */
    bool is_constrained; /* a grammar shapes the answer, so think tags within it stay text */
    size_t min_tokens;   /* a stop string that ends within so many first tokens is plain text */
} lt_reply_options;

/* News of a tool call. A call's fragments join to its arguments. One that is cut off, or proves unreadable and so comes
 * as text or mended as the next call, never gets `arguments`. */
typedef struct lt_call_delta {
    size_t index; /* among the calls that the reply has begun */
    lt_string name, fragment;
    lt_string arguments; /* empty until the call closes; then the whole JSON object */
} lt_call_delta;

/* The strings last until the next call on the decoder. If both have text, the reasoning came first. */
typedef struct lt_reply_chunk {
    lt_string reasoning, answer;
    const lt_call_delta *deltas; /* they follow the text */
    size_t delta_count;
    bool out_of_memory; /* the reply is of no more use */
    /* This token completed a stop string, or the last call allowed. It is the reply's last: drop the ids and logprobs
     * of any later ones. The stop string itself is in no chunk. */
    bool stopped;
} lt_reply_chunk;

/* -EINVAL, with the cause, for stop strings that are empty, not UTF-8, too long or too many. `text` must outlive it. */
int lt_reply_new(const lt_text *text, const lt_reply_options *options, lt_reply **reply, lt_error *error);
void lt_reply_free(lt_reply *reply);

/* Takes one token; it allocates only with tools. Special tokens (end of sequence among them) and ids without text add
 * nothing, unless they are the markup of calls. Bytes that are not UTF-8 become U+FFFD. The caller decides whether an
 * id ends the reply. */
lt_reply_chunk lt_reply_push(lt_reply *reply, int32_t token);

/* One of these releases what was held back: the first if the model ended the reply, the second if a limit or a cancel
 * did, which drops an unfinished call. After a stop string it is empty. */
lt_reply_chunk lt_reply_finish(lt_reply *reply);
lt_reply_chunk lt_reply_cut(lt_reply *reply);

/* The stop string that ended the reply; empty if none did. */
lt_string lt_reply_stop_string(const lt_reply *reply);

/* After the end: whether the tokens pushed are the reply's text and calls, no more and no less, and so can stand for it
 * in a later prompt. Fills all of `sampled` but its ids. */
bool lt_reply_is_verbatim(const lt_reply *reply, lt_sampled_reply *sampled);
