/* Runs one request of any API against the daemon, from its body to the last byte of its reply. */
#pragma once

#include "client/http/api.h"
#include "client/http/gateway.h"

/* Set the first five fields and zero the rest. */
typedef struct lt_driver {
    lt_gateway *gateway;
    const lt_api *api;
    const lt_tenant *tenant;
    lt_http_lease *lease; /* is charged for the body, then for the reply that waits to be sent */
    lt_buffer *out;       /* takes the reply, or a stream's next events */

    lt_http_error error;
    lt_api_request request;

    /* The rest is driver.c's. */
    void *state;
    lt_api_reply reply;
    latent_client *client;
    lt_shared_vocabulary *vocabulary;
    uint64_t request_ids[LT_API_MAX_CHOICES]; /* for each prompt */
    bool is_counted[LT_API_MAX_CHOICES];      /* whether `reply.usage` has that prompt */
    uint32_t finishes[LT_FINISH_REASONS];
    int64_t first_token_us;
    double queue_seconds;
    size_t reply_bytes; /* an estimate of what the API holds or has written to `out` */
} lt_driver;

typedef enum lt_driver_state {
    LT_DRIVER_RUNNING,
    LT_DRIVER_FINISHED,
    LT_DRIVER_FAILED,    /* see `error` */
    LT_DRIVER_ABANDONED, /* the caller hung up */
} lt_driver_state;

/* Parses the body, which it releases, and sends the requests to the daemon. If it returns false, see `error`. */
bool lt_driver_start(lt_driver *driver, lt_buffer *body);

/* Blocks until the request has ended or the caller has hung up. A stream also returns, as LT_DRIVER_RUNNING, when `out`
 * has bytes: its next events, or after a silence a keep-alive comment. Empty `out` before each call. */
lt_driver_state lt_driver_wait(lt_driver *driver);

/* After LT_DRIVER_FAILED: writes the error as the last events of a stream that has begun. */
void lt_driver_end_stream(lt_driver *driver);

/* Fills in the model, the tokens and the times of an outcome that has its status. Accepts a driver that has not
 * started. */
void lt_driver_describe(const lt_driver *driver, int64_t arrival_us, lt_http_outcome *outcome);

/* Whether the daemon still works on it. */
bool lt_driver_is_in_flight(const lt_driver *driver);

/* Cancels what still runs. Accepts a driver that has not started. */
void lt_driver_release(lt_driver *driver);
