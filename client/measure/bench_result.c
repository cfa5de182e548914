#include "client/measure/bench_result.h"

#include "base/integer.h"
#include "client/measure/bench_figures.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static void set(json_t *object, const char *key, double figure) {
    json_object_set_new(object, key, lt_json_figure(figure));
}

static void set_count(json_t *object, const char *key, uint64_t count) {
    json_object_set_new(object, key, json_integer((json_int_t)count));
}

/* Adds a latency's statistics twice: in milliseconds as in InferenceX's per-run file, and in seconds as in its
 * aggregate. */
static void add_latency(json_t *result, const char *name, double *seconds, size_t count) {
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++)
        sum += seconds[i];
    double mean = sum / (double)count;
    for (size_t i = 0; i < count; i++)
        squares += (seconds[i] - mean) * (seconds[i] - mean);
    lt_bench_sort(seconds, count);
    const struct {
        const char *name;
        double value;
    } statistics[] = {
        {"mean", mean},
        {"median", lt_bench_percentile(seconds, count, 50)},
        {"std", sqrt(squares / (double)count)},
        {"p90", lt_bench_percentile(seconds, count, 90)},
        {"p99", lt_bench_percentile(seconds, count, 99)},
        {"p99.9", lt_bench_percentile(seconds, count, 99.9)},
    };
    for (size_t i = 0; i < LT_COUNT(statistics); i++) {
        char key[32];
        snprintf(key, sizeof key, "%s_%s_ms", statistics[i].name, name);
        set(result, key, 1e3 * statistics[i].value);
        snprintf(key, sizeof key, "%s_%s", statistics[i].name, name);
        set(result, key, statistics[i].value);
        snprintf(key, sizeof key, "%s_intvty", statistics[i].name);
        if (!strcmp(name, "tpot") && strcmp(statistics[i].name, "std") != 0)
            set(result, key, 1 / statistics[i].value);
    }
}

static void add_latencies(json_t *result, const lt_bench_timings *timings, double *scratch) {
    double *ttft = scratch, *e2el = ttft + timings->count, *tpot = e2el + timings->count;
    size_t completed = 0, decoded = 0;
    for (size_t i = 0; i < timings->count; i++) {
        const lt_bench_timing *request = &timings->requests[i];
        if (!request->succeeded)
            continue;
        ttft[completed] = request->first_at - request->sent_at;
        e2el[completed++] = request->last_at - request->sent_at;
        if (request->usage.completion_tokens > 1)
            tpot[decoded++] = (request->last_at - request->first_at) / (request->usage.completion_tokens - 1);
    }
    add_latency(result, "ttft", ttft, completed);
    add_latency(result, "tpot", tpot, decoded);
    add_latency(result, "itl", timings->gaps, timings->gap_count);
    add_latency(result, "e2el", e2el, completed);
}

static void add_totals(json_t *result, const lt_bench_timings *timings, double gpus) {
    uint64_t completed = 0, input = 0, output = 0, cached = 0, drafted = 0, accepted = 0;
    json_t *input_lens = json_array(), *output_lens = json_array();
    for (size_t i = 0; i < timings->count; i++) {
        const latent_usage *usage = &timings->requests[i].usage; /* zero for a failure */
        completed += timings->requests[i].succeeded;
        input += usage->prompt_tokens;
        output += usage->completion_tokens;
        cached += usage->cached_tokens;
        drafted += usage->drafted_tokens;
        accepted += usage->accepted_tokens;
        json_array_append_new(input_lens, json_integer(usage->prompt_tokens));
        json_array_append_new(output_lens, json_integer(usage->completion_tokens));
    }
    double duration = timings->duration;
    set(result, "duration", duration);
    set(result, "benchmark_start_time_unix", timings->began_unix);
    set(result, "benchmark_end_time_unix", timings->began_unix + duration);
    set_count(result, "completed", completed);
    set_count(result, "failed", timings->count - completed);
    set_count(result, "total_input_tokens", input);
    set_count(result, "total_output_tokens", output);
    set_count(result, "cached_tokens", cached);
    set(result, "acceptance", drafted ? (double)accepted / (double)drafted : NAN);
    set(result, "request_throughput", (double)completed / duration);
    set(result, "request_goodput:", NAN);
    set(result, "output_throughput", (double)output / duration);
    set(result, "total_token_throughput", (double)(input + output) / duration);
    set(result, "tput_per_gpu", (double)(input + output) / duration / gpus);
    set(result, "output_tput_per_gpu", (double)output / duration / gpus);
    set(result, "input_tput_per_gpu", (double)input / duration / gpus);
    json_object_set_new(result, "input_lens", input_lens);
    json_object_set_new(result, "output_lens", output_lens);
}

/* The divisor of per-GPU throughput. With --one-rank it is the whole layout's GPUs, and on the CPU it is 1. */
static uint32_t gpus_of(const latent_status *status) {
    return LT_MAX(status->one_rank ? status->tp : status->gpus, 1);
}

static void add_identity(json_t *result, const lt_bench *job, const latent_status *status,
                         const lt_bench_timings *timings) {
    char date[32];
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", localtime(&(time_t){(time_t)timings->began_unix}));
    const char *const texts[][2] = {
        {"date", date},
        {"backend", "libclient"},
        {"framework", "latentd"},
        {"model_id", status->model},
        {"tokenizer_id", status->model},
        {"model", status->model},
        {"hw", status->device_name[0] ? status->device_name : status->device},
        {"precision", strcmp(status->quantize, "off") != 0 ? status->quantize : "checkpoint"},
        {"spec_decoding", strcmp(status->mtp, "0") != 0 ? "mtp" : "none"},
        {"request_rate", "inf"},
    };
    for (size_t i = 0; i < LT_COUNT(texts); i++)
        json_object_set_new(result, texts[i][0], json_string(texts[i][1]));
    const struct {
        const char *key;
        uint64_t value;
    } counts[] = {
        {"conc", timings->concurrency},
        {"max_concurrency", timings->concurrency},
        {"num_prompts", timings->count},
        {"isl", (uint64_t)job->input_tokens},
        {"osl", (uint64_t)job->output_tokens},
        {"best_of", 1},
        {"burstiness", 1},
        {"tp", LT_MAX(status->tp, 1)},
        {"ep", LT_MAX(status->ep, 1)},
        {"gpus", gpus_of(status)},
        {"pp", 1},
        {"dcp_size", 1},
        {"pcp_size", 1},
    };
    for (size_t i = 0; i < LT_COUNT(counts); i++)
        set_count(result, counts[i].key, counts[i].value);
    json_object_update_new(result, json_pack("{s:b, s:b, s:b, s:b, s:b}", "one_rank", status->one_rank, "dp_attention",
                                             status->dp_attention, "disagg", false, "is_multinode", status->hosts > 1,
                                             "synthetic_weights", status->synthetic_weights));
}

json_t *lt_bench_result(const lt_bench *job, const latent_status *status, const lt_bench_timings *timings) {
    double *scratch = calloc(3 * timings->count, sizeof *scratch);
    json_t *result = scratch ? json_object() : NULL;
    if (result) {
        add_identity(result, job, status, timings);
        add_latencies(result, timings, scratch);
        add_totals(result, timings, gpus_of(status));
    }
    free(scratch);
    return result;
}
