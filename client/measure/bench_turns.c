/* `latent bench` by conversations of many turns, which shows what the prefix cache and its tiers keep. Every
 * conversation takes a turn before any takes its next, the worst order for a cache that evicts the least recently used.
 */
#include "base/integer.h"
#include "client/common/terminal.h"
#include "client/measure/bench.h"
#include "client/measure/bench_figures.h"
#include "client/measure/bench_workload.h"
#include "client/measure/closed_loop.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Without --conversations, they end up holding so many times the KV pool. */
enum { POOLS_HELD = 4 };

typedef struct conversation {
    struct level *level;
    int32_t *tokens;
    size_t length, repeated; /* the latter is what the current turn's prompt repeats */
    double sent_at;          /* NaN once its first token has come */
} conversation;

/* One concurrency's run. */
typedef struct level {
    const lt_bench *job;
    lt_report *report;
    conversation *conversations;
    size_t count;
    unsigned short random[3];
    double *ttft; /* of the turns after the first */
    size_t ttft_count;
    uint64_t repeated_tokens, cached_tokens, output_tokens;
    latent_error failure;
} level;

static size_t final_length(const lt_bench *job) {
    return (size_t)(job->turns * (job->input_tokens + job->output_tokens));
}

static int on_event(const latent_event *event, void *user) {
    conversation *self = user;
    level *run = self->level;
    if (event->type == LATENT_EVENT_TOKENS) {
        if (self->repeated && !isnan(self->sent_at))
            run->ttft[run->ttft_count++] = 1e3 * (lt_cli_seconds() - self->sent_at);
        self->sent_at = NAN;
        for (size_t i = 0; i < event->token_count && self->length < final_length(run->job); i++)
            self->tokens[self->length++] = event->tokens[i];
    } else if (event->type == LATENT_EVENT_FINISH) {
        run->repeated_tokens += self->repeated;
        run->cached_tokens += LT_MIN(event->usage->cached_tokens, self->repeated);
        run->output_tokens += event->usage->completion_tokens;
    } else if (event->type == LATENT_EVENT_ERROR) {
        run->failure = *event->error;
    }
    return 0;
}

static int start_turn(void *user, size_t index, lt_error *error) {
    level *run = user;
    conversation *self = &run->conversations[index];
    self->repeated = self->length;
    uint32_t vocab_size = lt_bench_vocab(run->report->status->vocab_size);
    for (int64_t i = 0; i < run->job->input_tokens; i++)
        self->tokens[self->length++] = (int32_t)(nrand48(run->random) % vocab_size);
    latent_request *request = latent_request_new();
    latent_request_set_tokens(request, self->tokens, self->length);
    latent_request_set_max_tokens(request, (int32_t)run->job->output_tokens);
    latent_request_set_temperature(request, (float)run->job->temperature);
    latent_request_set_ignore_eos(request, true);
    self->sent_at = lt_cli_seconds();
    return lt_closed_loop_submit(run->report->client, request, on_event, self, error);
}

static int run_turns(level *run, size_t concurrency, lt_error *error) {
    int result = 0;
    for (int64_t turn = 1; turn <= run->job->turns && result == 0; turn++) {
        char label[64];
        snprintf(label, sizeof label, "concurrency %zu, turn %" PRId64, concurrency, turn);
        result = lt_closed_loop_run(run->report->client,
                                    &(lt_closed_loop){run->count, concurrency, label, start_turn, run}, error);
        if (result == 0 && run->failure.number < 0)
            result = lt_fail(error, run->failure.number, "%s", run->failure.message);
    }
    return result;
}

static int refresh_status(lt_report *report, lt_error *error) {
    latent_error failure;
    int result = latent_get_status(report->client, &report->status, &failure);
    return result < 0 ? lt_fail(error, result, "%s", failure.message) : 0;
}

static const struct {
    const char *key, *heading;
    int decimals;
} columns[] = {
    {"hit_rate", "hit rate", 4},      {"host_hit_tokens", "from host", 0}, {"disk_hit_tokens", "from disk", 0},
    {"median_ttft_ms", "TTFT ms", 1}, {"p99_ttft_ms", "p99 TTFT ms", 1},   {"output_tokens_per_s", "output tok/s", 1},
};

static void report_level(const level *run, size_t concurrency, const double figures[LT_COUNT(columns)],
                         json_t *results) {
    json_t *result = json_pack("{s:I, s:I, s:I, s:I}", "concurrency", (json_int_t)concurrency, "conversations",
                               (json_int_t)run->count, "repeated_tokens", (json_int_t)run->repeated_tokens,
                               "cached_tokens", (json_int_t)run->cached_tokens);
    for (size_t i = 0; i < LT_COUNT(columns); i++)
        json_object_set_new(result, columns[i].key, lt_json_figure(figures[i]));
    json_array_append_new(results, result);
    if (run->report->as_json)
        return;
    printf("%7zu", concurrency);
    for (size_t i = 0; i < LT_COUNT(columns); i++)
        lt_print_figure(14, columns[i].decimals, figures[i]);
    putchar('\n');
    fflush(stdout);
}

static int measure_level(level *run, size_t concurrency, json_t *results, lt_error *error) {
    for (conversation *c = run->conversations; c < run->conversations + run->count; c++)
        c->length = 0;
    run->ttft_count = run->repeated_tokens = run->cached_tokens = run->output_tokens = 0;
    const latent_status before = *run->report->status;
    double began = lt_cli_seconds();
    int result = run_turns(run, concurrency, error);
    double seconds = lt_cli_seconds() - began;
    if (result < 0 || (result = refresh_status(run->report, error)) < 0)
        return result;
    const latent_status *after = run->report->status;
    lt_bench_sort(run->ttft, run->ttft_count);
    const double figures[] = {(double)run->cached_tokens / (double)run->repeated_tokens,
                              (double)(after->kv_host.hit_tokens - before.kv_host.hit_tokens),
                              (double)(after->kv_disk.hit_tokens - before.kv_disk.hit_tokens),
                              lt_bench_percentile(run->ttft, run->ttft_count, 50),
                              lt_bench_percentile(run->ttft, run->ttft_count, 99),
                              (double)run->output_tokens / seconds};
    report_level(run, concurrency, figures, results);
    return 0;
}

static void print_heading(const level *run) {
    const lt_bench *job = run->job;
    printf("%-10s%zu conversations of %" PRId64 " turns, each %" PRId64 " random tokens in and %" PRId64
           " out; they end at %.1f times the KV pool\n\nstreams",
           "load", run->count, job->turns, job->input_tokens, job->output_tokens,
           (double)(run->count * final_length(job)) / (double)run->report->status->kv_tokens_total);
    for (size_t i = 0; i < LT_COUNT(columns); i++)
        printf("%14s", columns[i].heading);
    putchar('\n');
    fflush(stdout);
}

int lt_bench_turns(const lt_bench *job, lt_report *report, lt_error *error) {
    size_t length = final_length(job);
    if (length > report->status->max_context)
        return lt_fail(error, -E2BIG, "%" PRId64 " turns make %zu tokens, which do not fit the context of %u",
                       job->turns, length, report->status->max_context);
    level run = {.job = job, .report = report, .count = (size_t)job->conversations};
    run.count = run.count ? run.count : LT_CEIL_DIV(POOLS_HELD * report->status->kv_tokens_total, length);
    arc4random_buf(run.random, sizeof run.random); /* or a second run would find the first one's conversations */
    run.conversations = calloc(run.count, sizeof *run.conversations);
    run.ttft = calloc(run.count, job->turns * sizeof *run.ttft);
    int32_t *tokens = calloc(run.count, length * sizeof *tokens);
    int result = run.conversations && run.ttft && tokens ? 0 : lt_fail(error, -ENOMEM, "out of memory");
    for (size_t i = 0; i < run.count && result == 0; i++)
        run.conversations[i] = (conversation){.level = &run, .tokens = tokens + i * length};

    json_t *results = lt_bench_describe(job, report);
    if (result == 0 && !report->as_json)
        print_heading(&run);
    for (size_t i = 0; i < job->level_count && result == 0; i++)
        result = measure_level(&run, (size_t)job->levels[i], results, error);
    free(tokens);
    free(run.ttft);
    free(run.conversations);
    return result;
}
