/* One completion or chat completion, from its body to the last byte of its reply. */
#pragma once

#include "client/http/api/openai/choice.h"
#include "client/http/gateway.h"

/* Starts as zeroes. */
typedef struct lt_completion {
    lt_order order;
    lt_problem problem;
    bool is_abandoned; /* the caller hung up */

    latent_client *client;
    lt_shared_vocabulary *vocabulary;
    struct lt_choice_slot *slots;
    size_t choice_count;
    lt_buffer head; /* what every object of the reply begins with */
    latent_usage usage;
    bool has_ended; /* the stream's last event has been written */
} lt_completion;

/* Sends the requests to the daemon. If it returns false, see `problem`. */
bool lt_completion_start(lt_completion *completion, lt_gateway *gateway, const lt_tenant *tenant, bool is_chat,
                         const lt_buffer *body);

/* Blocks until there is something to write: all of the reply, or for a stream any of it. Returns false on a problem, or
 * if `caller`, a socket, is closed meanwhile. */
bool lt_completion_wait(lt_completion *completion, int caller);

void lt_completion_write_whole(lt_completion *completion, lt_buffer *out);

/* The server-sent events for what has come, a problem included. */
void lt_completion_write_events(lt_completion *completion, lt_buffer *out);

/* Cancels what still runs. */
void lt_completion_release(lt_completion *completion);
