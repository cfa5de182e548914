/* An HTTP API is one lt_api record. It turns a body into an lt_api_request, and the daemon's events into the reply's
 * bytes. driver.c talks to the daemon for all of them, and server.c lists them. */
#pragma once

#include "base/buffer.h"
#include "client/http/error.h"

#include <jansson.h>

enum { LT_API_MAX_CHOICES = 256, LT_MODEL_NAME_BYTES = 256 };

/* What the caller asks for. It holds nothing of the body. */
typedef struct lt_api_request {
    latent_request *prompts[LT_API_MAX_CHOICES]; /* each with its settings; the driver frees them */
    size_t prompt_count;
    size_t choices; /* for each prompt */
    bool streams, needs_vocabulary;
    char model[LT_MODEL_NAME_BYTES]; /* empty if none is named */
} lt_api_request;

/* What the driver knows of the reply so far. */
typedef struct lt_api_reply {
    const lt_api_request *request;
    char model[LT_MODEL_NAME_BYTES];     /* the name that it is served by */
    const latent_vocabulary *vocabulary; /* with needs_vocabulary */
    latent_usage usage;                  /* of the choices that have finished; a prompt counts once */
} lt_api_reply;

/* `state` is the API's own for one request: `state_bytes`, zeroed at first. */
typedef struct lt_api {
    const char *route; /* for POST */
    size_t state_bytes;

    /* Must leave `body`, an object, unchanged. */
    bool (*parse)(void *state, json_t *body, lt_api_request *request, lt_http_error *error);

    /* Any event but an ERROR, of that prompt. A stream writes server-sent events to `out`; otherwise it is kept. */
    void (*on_event)(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event, lt_buffer *out);

    /* After the last choice has finished: writes the whole reply, or the stream's last events. */
    void (*finish)(void *state, const lt_api_reply *reply, lt_buffer *out);

    /* Writes the body of an error response, or the events that end a stream which has begun. */
    void (*write_error)(const lt_http_error *error, bool ends_stream, lt_buffer *out);

    /* Called however far the request got. */
    void (*release)(void *state);
} lt_api;
