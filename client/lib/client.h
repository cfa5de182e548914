/* A connection's state, shared by the pollable calls (client.c) and the blocking ones built on them (blocking.c). */
#pragma once

#include <latent/client.h>
#include <sys/queue.h>

#include "ipc/channel.h"
#include "proto/latent.pb-c.h"

/* Where a blocking call learns how its request ended. */
typedef struct lt_client_outcome {
    bool done;
    latent_error error; /* its number stays 0 on success */
    Lt__Event *reply;   /* the final event, on success; the caller frees it */
} lt_client_outcome;

/* A request in flight. */
typedef struct lt_client_call {
    uint64_t id;
    latent_callback *callback; /* may be NULL */
    void *user;
    lt_client_outcome *outcome;        /* may be NULL */
    latent_conversation *conversation; /* of a turn */
    int32_t choices, finished;         /* replies asked for, and those that have had their FINISH */
    bool cancelled;
} lt_client_call;

struct latent_client {
    int socket;
    lt_channel channel;
    latent_options options; /* owns its strings */
    lt_client_call *calls;  /* by rising id */
    size_t call_count, call_capacity;
    uint64_t last_id;
    bool dispatching;
    bool has_submitted;     /* so the program may be watching the descriptor */
    bool daemon_is_leaving; /* it has answered `unavailable` */
    latent_error lost;      /* why the connection is unusable, once its number is set */
    latent_status status;
    Lt__Event *status_reply; /* holds the strings of `status` */
    LIST_HEAD(, latent_conversation) conversations;
};

/* Gives the request its id, and sends it. */
int lt_client_start(latent_client *client, Lt__Request *request, lt_client_call call, latent_error *error);

/* The same for a request to generate, which may be a turn. `id` may be NULL. */
int lt_client_generate(latent_client *client, const latent_request *request, lt_client_call call, uint64_t *id,
                       latent_error *error);

/* Sends a request that gets no answer. A failure loses the connection. */
void lt_client_tell(latent_client *client, const Lt__Request *request);

/* NULL if no such request is in flight. */
lt_client_call *lt_client_find_call(const latent_client *client, uint64_t id);

/* Reconnects if the daemon has gone or is going, and nobody can be watching the descriptor. */
void lt_client_follow_restart(latent_client *client);

/* Fails inside a callback, where the ring is already being read. */
int lt_client_check_outside_callback(const latent_client *client, latent_error *error);
