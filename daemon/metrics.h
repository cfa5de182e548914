/* Counts and times of requests, all users together. For the I/O thread. */
#pragma once

#include "base/histogram.h"
#include "daemon/requests/request.h"

/* Starts zeroed. */
typedef struct lt_metrics {
    uint64_t requests, refused_requests; /* taken in, and turned away at a limit */
    uint64_t prompt_tokens, cached_tokens, generated_tokens;
    lt_time_histogram first_token, later_tokens;
} lt_metrics;

void lt_metrics_note_arrival(lt_metrics *metrics, lt_request *request);

/* Counts what has been sent to the request's client since the last call. */
void lt_metrics_note_progress(lt_metrics *metrics, lt_request *request);
