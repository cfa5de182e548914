/* `latent bench` by rounds: the sweep over concurrency, and its table or JSON. */
#include "client/common/terminal.h"
#include "client/measure/bench.h"
#include "client/measure/bench_round.h"
#include "client/measure/bench_workload.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static const struct {
    const char *key, *heading;
    int decimals;
} columns[LT_BENCH_FIGURE_COUNT] = {
    [LT_BENCH_TTFT_MS] = {"ttft_ms", "TTFT ms", 1},
    [LT_BENCH_PREFILL_RATE] = {"prefill_tokens_per_s", "prefill tok/s", 0},
    [LT_BENCH_TPOT_MS] = {"tpot_ms", "TPOT ms", 2},
    [LT_BENCH_DECODE_RATE] = {"decode_tokens_per_s", "decode tok/s", 1},
    [LT_BENCH_DECODE_WINDOW] = {"decode_window_s", "window s", 2},
    [LT_BENCH_OUTPUT_RATE] = {"output_tokens_per_s", "output tok/s", 1},
    [LT_BENCH_STEP_MS] = {"step_ms", "step ms", 2},
    [LT_BENCH_ACCEPTANCE] = {"acceptance", "acceptance", 3},
};

static void print_heading(const lt_bench *job) {
    printf("%-10s%" PRId64 " random tokens in, %" PRId64 " out, temperature %g; medians of %" PRId64 " rounds\n\n",
           "load", job->input_tokens, job->output_tokens, job->temperature, job->repeats);
    printf("streams");
    for (int i = 0; i < LT_BENCH_FIGURE_COUNT; i++)
        printf("%14s", columns[i].heading);
    putchar('\n');
    fflush(stdout);
}

static void print_row(size_t streams, const lt_bench_round *row) {
    printf("%7zu", streams);
    for (int i = 0; i < LT_BENCH_FIGURE_COUNT; i++)
        lt_print_figure(14, columns[i].decimals, row->figures[i]);
    putchar('\n');
    fflush(stdout);
}

static json_t *add_figures(json_t *object, const lt_bench_round *round) {
    for (int i = 0; i < LT_BENCH_FIGURE_COUNT; i++)
        json_object_set_new(object, columns[i].key, lt_json_figure(round->figures[i]));
    json_object_set_new(object, "cached_tokens", json_integer((json_int_t)round->cached_tokens));
    return object;
}

/* The median of each figure, and the sum of the cached tokens. */
static lt_bench_round summarise(const lt_bench_round *rounds, size_t count) {
    lt_bench_round summary = {0};
    for (int figure = 0; figure < LT_BENCH_FIGURE_COUNT; figure++) {
        double values[LT_BENCH_MAX_REPEATS];
        for (size_t i = 0; i < count; i++)
            values[i] = rounds[i].figures[figure];
        summary.figures[figure] = lt_bench_median(values, count);
    }
    for (size_t i = 0; i < count; i++)
        summary.cached_tokens += rounds[i].cached_tokens;
    return summary;
}

static void warn_of_flaws(const lt_bench *job, size_t streams, const lt_bench_round *summary) {
    if (job->output_tokens > 1 && isnan(summary->figures[LT_BENCH_DECODE_RATE]))
        lt_complain("%zu streams never all decoded at once: raise --output-tokens, or the daemon's --max-batch or "
                    "--kv-tokens",
                    streams);
    if (summary->cached_tokens)
        lt_complain("%" PRIu64 " prompt tokens came from the prefix cache", summary->cached_tokens);
}

static int measure_level(const lt_bench *job, lt_report *report, size_t streams, unsigned short random[3],
                         json_t *results, lt_error *error) {
    const lt_bench_load load = {streams, (size_t)job->input_tokens, (size_t)job->output_tokens,
                                lt_bench_vocab(report->status->vocab_size), (float)job->temperature};
    lt_bench_round rounds[LT_BENCH_MAX_REPEATS] = {0};
    for (int64_t i = -job->warmups; i < job->repeats; i++) {
        if (i < 0)
            lt_progress_show("concurrency %zu: warming up", streams);
        else
            lt_progress_show("concurrency %zu: round %" PRId64 " of %" PRId64, streams, i + 1, job->repeats);
        int result = lt_bench_run_round(report->client, &load, random, &rounds[i < 0 ? 0 : i], error);
        if (result < 0)
            return result;
    }
    lt_progress_clear();

    lt_bench_round summary = summarise(rounds, (size_t)job->repeats);
    json_t *result = add_figures(json_pack("{s:I}", "concurrency", (json_int_t)streams), &summary);
    json_t *each = json_array();
    for (int64_t i = 0; i < job->repeats; i++)
        json_array_append_new(each, add_figures(json_object(), &rounds[i]));
    json_object_set_new(result, "rounds", each);
    json_array_append_new(results, result);
    if (!report->as_json)
        print_row(streams, &summary);
    warn_of_flaws(job, streams, &summary);
    return 0;
}

int lt_bench_steady(const lt_bench *job, lt_report *report, lt_error *error) {
    /* With a fixed seed, a second run would find the first one's prompts in the prefix cache. */
    unsigned short random[3];
    arc4random_buf(random, sizeof random);
    json_t *results = lt_bench_describe(job, report);
    if (!report->as_json)
        print_heading(job);
    int result = 0;
    for (size_t i = 0; i < job->level_count && result == 0; i++)
        result = measure_level(job, report, (size_t)job->levels[i], random, results, error);
    return result;
}
