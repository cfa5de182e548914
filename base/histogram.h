/* A histogram of times, in the buckets that all metrics share. */
#pragma once

#include <stdint.h>

enum { LT_TIME_BOUNDS = 18 };

/* In seconds, ascending. */
extern const double lt_time_bounds[LT_TIME_BOUNDS];

/* Starts zeroed. */
typedef struct lt_time_histogram {
    uint64_t counts[LT_TIME_BOUNDS + 1]; /* of times up to each bound and above the one before; then of the rest */
    double seconds;
} lt_time_histogram;

/* Adds one time, `count` times over. */
void lt_histogram_observe(lt_time_histogram *histogram, double seconds, int32_t count);
