/* The library's own view of a latent_conversation. */
#pragma once

#include "client/lib/client.h"

/* `turn` after the conversation's messages from `first` on. All of `joined` is borrowed but its array of messages,
 * which the caller frees. */
int lt_conversation_join(const latent_conversation *conversation, const Lt__Chat *turn, size_t first, Lt__Chat *joined,
                         latent_error *error);

/* As lt_client_start, for a turn of call.conversation. */
int lt_conversation_start_turn(latent_client *client, Lt__Request *request, lt_client_call call, latent_error *error);

/* `event` is the final one, or NULL. It fails if there is no memory for the reply, and the turn is then undone. */
int lt_conversation_end_turn(latent_conversation *conversation, const Lt__Event *event, latent_error *error);

/* For a new connection, on which the daemon holds none of the client's conversations. */
void lt_conversations_unhold(latent_client *client);

/* For a client that is being closed. */
void lt_conversations_orphan(latent_client *client);
