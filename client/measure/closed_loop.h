/* Works through numbered jobs with a fixed number of requests in flight. */
#pragma once

#include "base/error.h"

#include <latent/client.h>

typedef struct lt_closed_loop {
    size_t jobs, concurrency;
    const char *label; /* for the line of progress */
    /* Submits the job's request, or nothing if the job needs none. A failure ends the loop. */
    int (*start)(void *user, size_t job, lt_error *error);
    void *user;
} lt_closed_loop;

/* Returns once every request has ended. After a failure the client may only be closed. */
int lt_closed_loop_run(latent_client *client, const lt_closed_loop *loop, lt_error *error);

/* Submits the request and frees it. */
int lt_closed_loop_submit(latent_client *client, latent_request *request, latent_callback *callback, void *user,
                          lt_error *error);
