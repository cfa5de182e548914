#include "client/measure/bench_figures.h"

#include <math.h>
#include <stdlib.h>

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void lt_bench_sort(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
}

double lt_bench_percentile(const double *sorted, size_t count, double percent) {
    if (count == 0)
        return NAN;
    double rank = percent / 100 * (double)(count - 1);
    double below = sorted[(size_t)floor(rank)], above = sorted[(size_t)ceil(rank)];
    return below + (above - below) * (rank - floor(rank));
}

double lt_bench_median(double *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (isnan(values[i]))
            return NAN;
    lt_bench_sort(values, count);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static double last_token_at(const lt_bench_stream *stream) {
    return stream->token_at[stream->tokens - 1];
}

/* A stream's tokens a second, timed between its own first and last token within the window. Counting tokens between the
 * window's edges would be off by up to one decode step. */
static double rate_within(const lt_bench_stream *stream, double from, double to) {
    double first = NAN, last = NAN;
    size_t tokens = 0;
    for (size_t i = 0; i < stream->tokens && stream->token_at[i] <= to; i++) {
        double at = stream->token_at[i];
        if (at >= from && isnan(first)) {
            first = at;
        } else if (at > first) {
            last = at;
            tokens++;
        }
    }
    return (double)tokens / (last - first);
}

void lt_bench_figures(const lt_bench_stream *streams, size_t count, size_t input_tokens, double *scratch,
                      double figures[LT_BENCH_FIGURE_COUNT]) {
    double start = INFINITY, all_decoding = -INFINITY, first_done = INFINITY, end = -INFINITY, output_tokens = 0;
    for (size_t i = 0; i < count; i++) {
        start = fmin(start, streams[i].sent_at);
        all_decoding = fmax(all_decoding, streams[i].token_at[0]);
        first_done = fmin(first_done, last_token_at(&streams[i]));
        end = fmax(end, last_token_at(&streams[i]));
        output_tokens += (double)streams[i].tokens;
        scratch[i] = streams[i].token_at[0] - streams[i].sent_at;
    }
    figures[LT_BENCH_TTFT_MS] = 1e3 * lt_bench_median(scratch, count);
    figures[LT_BENCH_PREFILL_RATE] = (double)(count * input_tokens) / (all_decoding - start);
    figures[LT_BENCH_DECODE_WINDOW] = fmax(0, first_done - all_decoding);
    figures[LT_BENCH_OUTPUT_RATE] = output_tokens / (end - start);

    figures[LT_BENCH_DECODE_RATE] = 0;
    for (size_t i = 0; i < count; i++) {
        const lt_bench_stream *stream = &streams[i];
        figures[LT_BENCH_DECODE_RATE] += rate_within(stream, all_decoding, first_done);
        double decoding = last_token_at(stream) - stream->token_at[0];
        scratch[i] = stream->tokens > 1 ? decoding / (double)(stream->tokens - 1) : NAN;
    }
    figures[LT_BENCH_TPOT_MS] = 1e3 * lt_bench_median(scratch, count);

    double drafted = 0, accepted = 0;
    for (size_t i = 0; i < count; i++) {
        const lt_bench_stream *stream = &streams[i];
        double steps = (double)(stream->tokens - 1) - (double)stream->accepted_tokens;
        scratch[i] = steps > 0 ? (last_token_at(stream) - stream->token_at[0]) / steps : NAN;
        drafted += (double)stream->drafted_tokens;
        accepted += (double)stream->accepted_tokens;
    }
    figures[LT_BENCH_STEP_MS] = 1e3 * lt_bench_median(scratch, count);
    figures[LT_BENCH_ACCEPTANCE] = drafted > 0 ? accepted / drafted : NAN;
}
