/* Requests to the Hugging Face hub, at $HF_ENDPOINT and with $HF_TOKEN where they are set, and when to repeat them. */
#pragma once

#include "base/error.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Three of the windows in which the hub counts requests. */
enum { LT_HUB_RETRY_SECONDS = 900 };

/* Shared by a command's threads, after one of them has made the first request alone. Start with LT_HUB. */
typedef struct lt_hub {
    void (*note)(const char *line);          /* tells the user */
    void (*show_progress)(const char *line); /* optional; each line replaces the last, and NULL ends them */
    int64_t retry_seconds;                   /* how long a request may go on failing */

    atomic_bool cancelled, has_answered;
    _Atomic int64_t quiet_until_ms; /* until then, a retry is not announced */
    pthread_mutex_t output_lock;    /* held around the two functions above */
} lt_hub;

#define LT_HUB(note_function)                                                                                          \
    { .note = (note_function), .retry_seconds = LT_HUB_RETRY_SECONDS, .output_lock = PTHREAD_MUTEX_INITIALIZER }

void lt_hub_note(lt_hub *hub, const char *format, ...) __attribute__((format(printf, 2, 3)));

typedef struct lt_hub_request {
    /* Takes the body's next bytes; a negative errno ends the request with that result. */
    int (*write)(void *context, const char *bytes, size_t size);
    void *context;
    int64_t offset; /* of the first byte wanted */

    char next_query[2048]; /* of a listing's following page, with its '?'; empty on the last */
    int64_t wait_seconds;  /* what the hub asked for with its refusal, or 0 */
} lt_hub_request;

/* One try at ENDPOINT/path. -EAGAIN is a failure that may pass, such as a rate limit or a broken connection. -ERANGE
 * means that the server will only send the file from its start. */
int lt_hub_get(lt_hub *hub, const char *path, lt_hub_request *request, lt_error *error);

/* A run of failures. Zero it at first, and after any progress. */
typedef struct lt_hub_backoff {
    int failures;
    int64_t began_ms;
} lt_hub_backoff;

/* After -EAGAIN: sleeps as the hub asked, or else longer each time, and returns 0. If that would take longer than
 * allowed, returns -EAGAIN and adds to `error`. */
int lt_hub_await_retry(lt_hub *hub, lt_hub_backoff *backoff, const lt_hub_request *failed, lt_error *error);
