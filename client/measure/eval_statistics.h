/* Scores with their 95% confidence intervals. */
#pragma once

#include <jansson.h>

/* A score and its interval's bounds. Each is NaN if there is too little data. */
typedef struct lt_estimate {
    double value, low, high;
} lt_estimate;

/* right[i] of the `repeats` answers to question i were right. The interval is Wilson's, on the effective sample size,
 * since repeats of one question are correlated. */
lt_estimate lt_estimate_accuracy(const size_t *right, size_t questions, size_t repeats);

typedef struct lt_window_score {
    double logprob; /* summed */
    size_t tokens;
} lt_window_score;

/* Perplexity, with an interval that treats each window as one sample, since a window's tokens are correlated. */
lt_estimate lt_estimate_perplexity(const lt_window_score *windows, size_t count);

json_t *lt_estimate_to_json(lt_estimate estimate);
