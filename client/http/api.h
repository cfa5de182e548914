/* An HTTP API is one lt_api record. It turns a body into an lt_api_request, and the daemon's events into the reply's
 * bytes. driver.c talks to the daemon for all of them, and server.c lists them. */
#pragma once

#include "base/buffer.h"
#include "client/http/error.h"

#include <jansson.h>
#include <time.h>

enum { LT_API_MAX_CHOICES = 256, LT_MODEL_NAME_BYTES = 256 };

/* Tokenizing and detokenizing give one event, a FINISH with the ids or the text. */
typedef enum lt_api_job { LT_API_GENERATE, LT_API_TOKENIZE, LT_API_DETOKENIZE } lt_api_job;

/* What the caller asks for. It holds nothing of the body. */
typedef struct lt_api_request {
    lt_api_job job;
    latent_request *prompts[LT_API_MAX_CHOICES]; /* each with its settings; the driver frees them */
    size_t prompt_count;
    size_t choices;  /* for each prompt */
    int32_t *tokens; /* to detokenize; the driver frees them */
    size_t token_count;
    size_t kept_bytes; /* that the API keeps of the body until the end */
    bool streams, needs_vocabulary;
    char model[LT_MODEL_NAME_BYTES]; /* empty if none is named */
} lt_api_request;

/* What the driver knows of the reply so far. */
typedef struct lt_api_reply {
    const lt_api_request *request;
    char id[33]; /* random, in hex */
    time_t created;
    uint32_t context_tokens;             /* the model's; known by the time of a tokenize's event */
    char model[LT_MODEL_NAME_BYTES];     /* the name that it is served by */
    const latent_vocabulary *vocabulary; /* with needs_vocabulary */
    latent_usage usage;                  /* of all choices together; a prompt counts once */
} lt_api_reply;

/* `state` is the API's own for one request: `state_bytes`, zeroed at first. */
typedef struct lt_api {
    const char *route;    /* for POST */
    const char *own_keys; /* of the body, beside the common settings: a list for lt_is_listed, or NULL */
    size_t state_bytes;

    /* Must leave `body`, an object, unchanged. */
    bool (*parse)(void *state, json_t *body, lt_api_request *request, lt_http_error *error);

    /* Any event but an ERROR, of that prompt. A stream writes server-sent events to `out`; otherwise it is kept.
     * May be NULL. */
    void (*on_event)(void *state, const lt_api_reply *reply, size_t prompt, const latent_event *event, lt_buffer *out);

    /* After the last choice has finished: writes the whole reply, or the stream's last events. */
    void (*finish)(void *state, const lt_api_reply *reply, lt_buffer *out);

    /* Writes the events that end a stream which has begun; or, if `state` and `reply` are NULL, an error's body. */
    void (*write_error)(void *state, const lt_api_reply *reply, const lt_http_error *error, lt_buffer *out);

    /* Called however far the request got. May be NULL. */
    void (*release)(void *state);
} lt_api;
