/* Scores with their 95% confidence intervals. */
#pragma once

#include <jansson.h>

/* What cannot be told is NaN. */
typedef struct lt_estimate {
    double value, low, high;
} lt_estimate;

/* right[i] of the `repeats` answers to question i were right. Wilson's interval, in which repeats count as further
 * questions only as far as they differ from each other. */
lt_estimate lt_estimate_accuracy(const size_t *right, size_t questions, size_t repeats);

typedef struct lt_window_score {
    double logprob; /* summed */
    size_t tokens;
} lt_window_score;

/* The windows are the samples, since the tokens of one are not independent. */
lt_estimate lt_estimate_perplexity(const lt_window_score *windows, size_t count);

json_t *lt_estimate_to_json(lt_estimate estimate);
