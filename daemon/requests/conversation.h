/* The conversations that a connection holds between turns. A turn owns its conversation while it runs, so workers need
 * no lock, and returns it with its Finish. An error discards it, which is safe: the client has the original, and
 * learns from each Finish how much it need not send again. For the I/O thread, unless said otherwise. */
#pragma once

#include "daemon/requests/request.h"
#include "daemon/requests/transcript.h"

typedef struct lt_turn lt_turn;

/* Starts zeroed, but for `config`. */
typedef struct lt_conversations {
    const lt_config *config;
    LIST_HEAD(, lt_conversation) list;
    int count;
} lt_conversations;

void lt_conversations_forget(lt_conversations *conversations, uint64_t id);
void lt_conversations_release(lt_conversations *conversations);

/* Sets request->turn if the request is one. The request must have its quota. A failure fills its error. */
int lt_turn_begin(lt_conversations *conversations, lt_request *request);

/* Accepts NULL. */
void lt_turn_free(lt_turn *turn);

/* The earlier messages, for the thread that prepares the request to add to. */
lt_transcript *lt_turn_transcript(lt_turn *turn);

/* The memory that its conversation takes. */
size_t lt_turn_bytes(const lt_turn *turn);

/* These append to the reply. False if memory runs out. */
bool lt_turn_note_text(lt_turn *turn, const lt_reply_chunk *chunk);
bool lt_turn_note_call(lt_turn *turn, const Lt__ToolCall *call);

/* For a scheduled request whose client is still there. Adds the reply to the conversation and to `finish`, which then
 * points into the request. */
void lt_turn_end(lt_request *request, Lt__Finish *finish);
