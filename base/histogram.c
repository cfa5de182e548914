#include "base/histogram.h"

const double lt_time_bounds[LT_TIME_BOUNDS] = {0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05,
                                               0.1,   0.25,  0.5,   1,     2.5,    5,    10,    30,    120};

void lt_histogram_observe(lt_time_histogram *histogram, double seconds, int32_t count) {
    int bucket = 0;
    while (bucket < LT_TIME_BOUNDS && seconds > lt_time_bounds[bucket])
        bucket++;
    histogram->counts[bucket] += count;
    histogram->seconds += seconds * count;
}
