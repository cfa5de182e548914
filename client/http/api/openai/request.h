/* The body of a completion request: what the gateway itself acts on, and the libclient requests that it stands for. */
#pragma once

#include "client/http/error.h"

#include <jansson.h>

typedef struct lt_order {
    bool is_chat, streams, streams_usage, echoes, wants_logprobs;
    size_t choices_per_prompt;
    json_t *prompts; /* a list of texts or lists of ids; for a chat, one null */
    json_t *body;    /* rewritten for lt_request_json_fill */
} lt_order;

/* Release the order whatever the result. */
bool lt_order_read(lt_order *order, bool is_chat, const lt_buffer *body, lt_problem *problem);
void lt_order_release(lt_order *order);

/* The request for one of the prompts, for the caller to free, or NULL. */
latent_request *lt_order_request(lt_order *order, size_t prompt, lt_problem *problem);

/* If the message begins with one of the body's keys, makes that the problem's `param`. Returns false. */
bool lt_order_blame(const lt_order *order, lt_problem *problem);
