/* One concurrency's timings as a result with InferenceX's fields: those of its client's file and of its aggregate. */
#pragma once

#include "client/measure/bench.h"

/* Times are seconds on one clock. */
typedef struct lt_bench_timing {
    double sent_at, first_at, last_at;
    bool succeeded;
    latent_usage usage;
} lt_bench_timing;

typedef struct lt_bench_timings {
    size_t concurrency, count;
    lt_bench_timing *requests; /* [count] */
    double *gaps;              /* between the tokens of a request, for all requests together; gets sorted */
    size_t gap_count;
    double began_unix, duration;
} lt_bench_timings;

/* NULL if memory ran out. */
json_t *lt_bench_result(const lt_bench *job, const latent_status *status, const lt_bench_timings *timings);
