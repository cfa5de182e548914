/* Presents the wire's events as the public structs, which point into them. */
#pragma once

#include <latent/client.h>

#include "proto/latent.pb-c.h"

/* An event, with room for the parts that it points to. */
typedef struct lt_client_event {
    latent_event event;
    latent_usage usage;
    latent_start start;
    latent_error error;
    latent_tool_call tool_call;
} lt_client_event;

/* Returns 1, or 0 for a kind that is no latent_event, or -EPROTO if the lengths of its arrays disagree. */
int lt_client_event_from_wire(lt_client_event *view, const Lt__Event *wire);

latent_event lt_client_error_event(uint64_t request_id, const latent_error *error);

latent_status lt_client_status_from_wire(const Lt__Status *wire);
