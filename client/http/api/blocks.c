#include "client/http/api/blocks.h"

#include <stdlib.h>

static lt_block *open_block(const lt_blocks *self, lt_block_kind kind) {
    return self->is_open && self->items[self->count - 1].kind == kind ? &self->items[self->count - 1] : NULL;
}

static void close_last(lt_blocks *self, bool is_cut, lt_buffer *out) {
    if (!self->is_open)
        return;
    self->is_open = false;
    self->items[self->count - 1].is_cut = is_cut;
    if (self->writer)
        self->writer->close(self->state, &self->items[self->count - 1], out);
}

/* `call` is NULL unless it is one. A call that is still open at this point will never be whole. */
static lt_block *begin(lt_blocks *self, lt_block_kind kind, const latent_tool_call *call, lt_buffer *out) {
    close_last(self, open_block(self, LT_BLOCK_CALL) != NULL, out);
    lt_block *items = reallocarray(self->items, self->count + 1, sizeof *items);
    out->failed |= !items;
    if (!items)
        return NULL;
    self->items = items;
    lt_block *block = &items[self->count];
    *block = (lt_block){.kind = kind, .index = self->count};
    if (call && (!(block->id = strdup(call->id)) || !(block->name = strdup(call->name)))) {
        free(block->id);
        out->failed = true;
        return NULL;
    }
    self->count++;
    self->is_open = true;
    if (self->writer)
        self->writer->open(self->state, block, out);
    return block;
}

static void extend(lt_blocks *self, lt_block *block, lt_string piece, lt_buffer *out) {
    if (!block || piece.size == 0)
        return;
    out->failed |= lt_buffer_append(&block->text, piece) < 0;
    if (self->writer)
        self->writer->add(self->state, block, piece, out);
}

static void add_text(lt_blocks *self, lt_block_kind kind, lt_string piece, lt_buffer *out) {
    if (piece.size > 0)
        extend(self, open_block(self, kind) ? open_block(self, kind) : begin(self, kind, NULL, out), piece, out);
}

static void add_held_text(lt_blocks *self, lt_buffer *out) {
    add_text(self, LT_BLOCK_TEXT, lt_buffer_view(&self->held), out);
    self->held.size = 0;
}

/* A token's text comes before its part of a call. One that ends a call and goes on with text must not cut the call. */
static void add_tokens(lt_blocks *self, const latent_event *event, lt_buffer *out) {
    add_held_text(self, out);
    self->tokens += (uint32_t)event->token_count;
    if (event->reasoning_size > 0)
        self->reasoning_tokens = self->tokens;
    add_text(self, LT_BLOCK_REASONING, (lt_string){event->reasoning, event->reasoning_size}, out);
    lt_string text = {event->text, event->text_size};
    if (open_block(self, LT_BLOCK_CALL))
        out->failed |= lt_buffer_append(&self->held, text) < 0;
    else
        add_text(self, LT_BLOCK_TEXT, text, out);
}

static void add_arguments(lt_blocks *self, const latent_tool_call *call, lt_buffer *out) {
    lt_block *block = open_block(self, LT_BLOCK_CALL);
    if (!block || strcmp(block->id, call->id) != 0) {
        add_held_text(self, out);
        block = begin(self, LT_BLOCK_CALL, call, out);
    }
    extend(self, block, (lt_string){call->arguments, call->arguments_size}, out);
}

void lt_blocks_add(lt_blocks *blocks, const latent_event *event, lt_buffer *out) {
    if (event->type == LATENT_EVENT_TOKENS) {
        add_tokens(blocks, event, out);
    } else if (event->type == LATENT_EVENT_TOOL_DELTA) {
        add_arguments(blocks, event->tool_delta, out);
    } else if (event->type == LATENT_EVENT_TOOL_CALL) {
        close_last(blocks, false, out);
    } else if (event->type == LATENT_EVENT_FINISH) {
        add_held_text(blocks, out);
        blocks->reached_limit = !strcmp(event->finish_reason, "length");
        close_last(blocks, blocks->reached_limit || open_block(blocks, LT_BLOCK_CALL), out);
    }
}

void lt_write_opaque_reasoning(lt_string reasoning, lt_buffer *out) {
    lt_buffer marked = {0};
    lt_buffer_put(&marked, LT_PLAIN_REASONING);
    out->failed |= lt_buffer_append(&marked, reasoning) < 0;
    lt_buffer_quote(out, marked.bytes, marked.size);
    lt_buffer_release(&marked);
}

void lt_blocks_release(lt_blocks *blocks) {
    for (size_t i = 0; i < blocks->count; i++) {
        lt_buffer_release(&blocks->items[i].text);
        free(blocks->items[i].id);
        free(blocks->items[i].name);
    }
    free(blocks->items);
    lt_buffer_release(&blocks->held);
}
