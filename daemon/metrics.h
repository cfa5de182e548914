/* Counts and times of requests, all users together. For the I/O thread. */
#pragma once

#include "daemon/requests/request.h"

enum { LT_TIME_BOUNDS = 18 };

/* In seconds, ascending. */
extern const double lt_time_bounds[LT_TIME_BOUNDS];

typedef struct lt_time_histogram {
    uint64_t counts[LT_TIME_BOUNDS + 1]; /* of times up to each bound and above the one before; then of the rest */
    double seconds;
} lt_time_histogram;

/* Starts zeroed. */
typedef struct lt_metrics {
    uint64_t requests, refused_requests; /* taken in, and turned away at a limit */
    uint64_t prompt_tokens, cached_tokens, generated_tokens;
    lt_time_histogram first_token, later_tokens;
} lt_metrics;

void lt_metrics_note_arrival(lt_metrics *metrics, lt_request *request);

/* Counts what has been sent to the request's client since the last call. */
void lt_metrics_note_progress(lt_metrics *metrics, lt_request *request);
