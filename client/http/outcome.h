/* How one request went, for the journal and the metrics. It holds none of the caller's text, and no key. */
#pragma once

#include <latent/client.h>

enum { LT_FINISH_STOP, LT_FINISH_LENGTH, LT_FINISH_TOOL_CALLS, LT_FINISH_CANCELLED, LT_FINISH_REASONS };

/* The status of a request whose caller hung up first, as nginx logs it. */
enum { LT_HTTP_ABANDONED = 499 };

/* As latent_event.finish_reason spells them. */
static const char *const lt_finish_reasons[LT_FINISH_REASONS] = {"stop", "length", "tool_calls", "cancelled"};

typedef struct lt_http_outcome {
    const char *caller;        /* the tenant's label; empty if it was not admitted */
    const char *address;       /* of a caller over TCP; or empty */
    const char *route;         /* a string that lasts for ever */
    const char *path;          /* in place of a route that does not exist, if it is safe to show; or empty */
    const char *model;         /* the name that it was served by; or empty */
    unsigned status;           /* for a stream that failed, the one that its error would have had */
    const char *cause, *param; /* the error's code, and the key at fault; each may be empty */
    bool is_probe;             /* a health check or a scrape */

    latent_usage usage;
    uint32_t finishes[LT_FINISH_REASONS];      /* of its choices */
    double queue_seconds, first_token_seconds; /* both 0 if no token came */
    double seconds;
} lt_http_outcome;
