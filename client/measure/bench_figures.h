/* The figures of `latent bench`, worked out from when each token arrived. */
#pragma once

#include <stddef.h>

/* Times are seconds on one clock. Tokens that came in one event have the same time. */
typedef struct lt_bench_stream {
    double sent_at;
    double *token_at;
    size_t tokens; /* at least 1 */
    size_t drafted_tokens, accepted_tokens;
} lt_bench_stream;

/* Indexes into an array of metrics. A metric that a round cannot measure is NaN. */
typedef enum lt_bench_figure {
    LT_BENCH_TTFT_MS,       /* from sending to the first token; the median of the streams */
    LT_BENCH_PREFILL_RATE,  /* all prompt tokens, over the time until every stream has its first token */
    LT_BENCH_TPOT_MS,       /* from the first token to the last, per further token; the median of the streams */
    LT_BENCH_DECODE_RATE,   /* tokens a second, summed over the streams, while all of them are decoding */
    LT_BENCH_DECODE_WINDOW, /* for how many seconds that was */
    LT_BENCH_OUTPUT_RATE,   /* all output tokens over the whole round, prefill included */
    LT_BENCH_STEP_MS,       /* like TPOT, but per step, which gives several tokens if drafts are accepted */
    LT_BENCH_ACCEPTANCE,    /* accepted drafts over all drafts */
    LT_BENCH_FIGURE_COUNT
} lt_bench_figure;

/* `scratch` has room for `count` values. */
void lt_bench_figures(const lt_bench_stream *streams, size_t count, size_t input_tokens, double *scratch,
                      double figures[LT_BENCH_FIGURE_COUNT]);

void lt_bench_sort(double *values, size_t count);

/* Interpolates between the two nearest ranks, as NumPy does. NaN without values. */
double lt_bench_percentile(const double *sorted, size_t count, double percent);

/* Sorts the values. NaN if any of them is. */
double lt_bench_median(double *values, size_t count);
