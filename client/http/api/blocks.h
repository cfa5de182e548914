/* Groups a reply's events into blocks of reasoning, text and tool calls, one after another: Anthropic's content blocks,
 * and the output items of OpenAI's Responses. */
#pragma once

#include "client/http/api.h"

typedef enum lt_block_kind { LT_BLOCK_REASONING, LT_BLOCK_TEXT, LT_BLOCK_CALL } lt_block_kind;

typedef struct lt_block {
    lt_block_kind kind;
    size_t index;
    lt_buffer text;  /* so far; of a call, its arguments */
    char *id, *name; /* a call's */
    bool is_cut;     /* by the limit on tokens; or it is a call that turned out unreadable */
} lt_block;

/* Writes a stream's events. `piece` has been added to the block's text already. */
typedef struct lt_block_writer {
    void (*open)(void *state, const lt_block *block, lt_buffer *out);
    void (*add)(void *state, const lt_block *block, lt_string piece, lt_buffer *out);
    void (*close)(void *state, const lt_block *block, lt_buffer *out);
} lt_block_writer;

/* Set the first two fields for a stream, and zero the rest. */
typedef struct lt_blocks {
    const lt_block_writer *writer;
    void *state;

    lt_block *items;
    size_t count;
    bool is_open;    /* the last of them */
    lt_buffer held;  /* text that came while a call was open */
    uint32_t tokens; /* so far */
    uint32_t reasoning_tokens;
    bool reached_limit; /* on tokens */
} lt_blocks;

/* Running out of memory fails `out`. */
void lt_blocks_add(lt_blocks *blocks, const latent_event *event, lt_buffer *out);

/* Writes reasoning as a JSON string, for a field that clients send back unread. The mark before it tells it from the
 * ciphertext that other servers put there. */
#define LT_PLAIN_REASONING "plain:"
void lt_write_opaque_reasoning(lt_string reasoning, lt_buffer *out);

/* Whether a whole reply has the block. It leaves out a call whose arguments are not whole. */
static inline bool lt_block_is_usable(const lt_block *block) {
    return block->kind != LT_BLOCK_CALL || !block->is_cut;
}

void lt_blocks_release(lt_blocks *blocks);
