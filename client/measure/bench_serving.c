/* `latent bench` by InferenceX's method: a closed loop at each concurrency, after a warm-up, and the table. */
#include "base/integer.h"
#include "client/common/terminal.h"
#include "client/measure/bench_result.h"
#include "client/measure/bench_workload.h"
#include "client/measure/closed_loop.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

enum { TOLERATED_FAILURES_PERCENT = 5 };

static const struct {
    const char *key, *heading;
    int decimals;
} columns[] = {
    {"tput_per_gpu", "tok/s/GPU", 1},   {"output_tput_per_gpu", "out/s/GPU", 1},
    {"median_intvty", "tok/s/user", 1}, {"median_ttft_ms", "TTFT ms", 1},
    {"p99_ttft_ms", "p99", 1},          {"median_tpot_ms", "TPOT ms", 2},
    {"p99_tpot_ms", "p99", 2},          {"median_itl_ms", "ITL ms", 2},
    {"p99_itl_ms", "p99", 2},           {"median_e2el", "E2EL s", 2},
};

/* The run at one concurrency. Its arrays are preallocated, so that timing a token costs one clock read and two stores.
 */
typedef struct level {
    const lt_bench *job;
    lt_report *report;
    lt_bench_request *requests;
    struct listener *listeners;
    int32_t *prompt; /* [input_tokens] */
    uint32_t run;    /* names the tenant, which keeps other runs' prompts from being found in the prefix cache */
    bool is_warming;
    lt_bench_timings timings;
    size_t gap_capacity;
    latent_error failure; /* the latest */
} level;

typedef struct listener {
    level *owner;
    lt_bench_timing *timing;
} listener;

static int on_event(const latent_event *event, void *user) {
    level *self = ((listener *)user)->owner;
    lt_bench_timing *timing = ((listener *)user)->timing;
    if (event->type == LATENT_EVENT_TOKENS && event->token_count > 0) {
        double now = lt_cli_seconds();
        if (timing->first_at == 0)
            timing->first_at = now;
        else if (self->timings.gap_count < self->gap_capacity)
            self->timings.gaps[self->timings.gap_count++] = now - timing->last_at;
        timing->last_at = now;
    } else if (event->type == LATENT_EVENT_FINISH) {
        timing->succeeded = true;
        timing->usage = *event->usage;
    } else if (event->type == LATENT_EVENT_ERROR) {
        self->failure = *event->error;
    }
    return 0;
}

static int start(void *user, size_t index, lt_error *error) {
    level *self = user;
    uint32_t vocab_size = lt_bench_vocab(self->report->status->vocab_size);
    const lt_bench_request *drawn = &self->requests[self->is_warming ? 0 : index];
    for (uint32_t at = 0; at < drawn->input_tokens; at++)
        self->prompt[at] = (int32_t)((drawn->first_token + at) % vocab_size);
    char tenant[64];
    snprintf(tenant, sizeof tenant, "bench-%" PRIx32 "-%zu", self->run, index / vocab_size);

    latent_request *request = latent_request_new();
    latent_request_set_tokens(request, self->prompt, drawn->input_tokens);
    latent_request_set_max_tokens(request, (int32_t)drawn->output_tokens);
    latent_request_set_temperature(request, (float)self->job->temperature);
    latent_request_set_ignore_eos(request, true);
    latent_request_set_tenant(request, tenant, LATENT_STRLEN);
    if (self->is_warming)
        return lt_closed_loop_submit(self->report->client, request, NULL, NULL, error);
    self->listeners[index] = (listener){self, &self->timings.requests[index]};
    self->timings.requests[index].sent_at = lt_cli_seconds();
    return lt_closed_loop_submit(self->report->client, request, on_event, &self->listeners[index], error);
}

static int run_loop(level *self, bool is_warming, lt_error *error) {
    size_t streams = self->timings.concurrency;
    char label[64];
    snprintf(label, sizeof label, "concurrency %zu%s", streams, is_warming ? ", warming up" : "");
    self->is_warming = is_warming;
    self->run = arc4random();
    const lt_closed_loop loop = {is_warming ? streams * (size_t)self->job->warmups : self->timings.count, streams,
                                 label, start, self};
    return lt_closed_loop_run(self->report->client, &loop, error);
}

static int time_level(level *self, lt_error *error) {
    int result = run_loop(self, true, error);
    if (result < 0)
        return result;
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    self->timings.began_unix = (double)wall.tv_sec + 1e-9 * (double)wall.tv_nsec;
    double began = lt_cli_seconds();
    result = run_loop(self, false, error);
    self->timings.duration = lt_cli_seconds() - began;
    return result;
}

static void print_heading(const lt_bench *job) {
    printf("%-10sInferenceX's method, unofficial: up to %" PRId64 " tokens in and %" PRId64 " out, range ratio %g, "
           "%" PRId64 " requests a stream\n%-10stok/s/GPU counts input and output; latencies are medians, then the "
           "99th percentile\n\nstreams",
           "load", job->input_tokens, job->output_tokens, job->range_ratio, job->repeats, "");
    for (size_t i = 0; i < LT_COUNT(columns); i++)
        printf("%11s", columns[i].heading);
    putchar('\n');
    fflush(stdout);
}

static void print_row(size_t streams, const json_t *result) {
    printf("%7zu", streams);
    for (size_t i = 0; i < LT_COUNT(columns); i++)
        lt_print_figure(11, columns[i].decimals, lt_json_figure_at(result, columns[i].key));
    putchar('\n');
    fflush(stdout);
}

static int record(level *self, json_t *results, lt_error *error) {
    const lt_bench_timings *timings = &self->timings;
    json_t *result = lt_bench_result(self->job, self->report->status, timings);
    if (json_array_append_new(results, result) < 0)
        return lt_fail(error, -ENOMEM, "out of memory");
    if (!self->report->as_json)
        print_row(timings->concurrency, result);
    size_t failed = (size_t)lt_json_figure_at(result, "failed");
    if (failed == 0)
        return 0;
    lt_error_set(error, "%zu of %zu requests failed: %s", failed, timings->count, self->failure.message);
    if (100 * failed > TOLERATED_FAILURES_PERCENT * timings->count)
        return -EIO;
    lt_complain("%s", error->message);
    return 0;
}

static int measure_level(const lt_bench *job, lt_report *report, size_t streams, json_t *results, lt_error *error) {
    size_t count = streams * (size_t)job->repeats, gap_capacity = count * (size_t)job->output_tokens;
    level self = {
        .job = job,
        .report = report,
        .requests = lt_bench_draw(job, count, lt_bench_vocab(report->status->vocab_size)),
        .listeners = calloc(count, sizeof(listener)),
        .prompt = calloc((size_t)job->input_tokens, sizeof(int32_t)),
        .timings = {.concurrency = streams,
                    .count = count,
                    .requests = calloc(count, sizeof(lt_bench_timing)),
                    .gaps = calloc(gap_capacity, sizeof(double))},
        .gap_capacity = gap_capacity,
    };
    bool has_memory = self.requests && self.listeners && self.prompt && self.timings.requests && self.timings.gaps;
    int result = has_memory ? time_level(&self, error) : lt_fail(error, -ENOMEM, "out of memory");
    if (result == 0)
        result = record(&self, results, error);
    free(self.requests);
    free(self.listeners);
    free(self.prompt);
    free(self.timings.requests);
    free(self.timings.gaps);
    return result;
}

int lt_bench_serving(const lt_bench *job, lt_report *report, lt_error *error) {
    json_t *results = lt_bench_describe(job, report);
    if (!report->as_json)
        print_heading(job);
    int result = 0;
    for (size_t i = 0; i < job->level_count && result == 0; i++)
        result = measure_level(job, report, (size_t)job->levels[i], results, error);
    return result;
}
