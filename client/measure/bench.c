/* `latent bench`: its settings, and the choice of method. */
#include "client/measure/bench.h"

#include "base/file.h"
#include "base/integer.h"
#include "client/common/arguments.h"
#include "client/common/commands.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

enum { USUAL_TURNS = 8 };

static const struct {
    const char *name;
    int64_t input_tokens, output_tokens;
} workloads[] = {{"8k1k", 8192, 1024}, {"1k1k", 1024, 1024}, {"1k8k", 1024, 8192}};

/* Adds the concurrency levels of one item: "N", or "N..M" for N, 2N, 4N and so on, and M. */
static bool add_levels(lt_bench *job, char *item) {
    char *dots = strstr(item, "..");
    if (dots)
        *dots = '\0';
    int64_t level, last;
    if (!lt_cli_read_integer(item, 1, LT_BENCH_MAX_STREAMS, &level) ||
        !lt_cli_read_integer(dots ? dots + 2 : item, (double)level, LT_BENCH_MAX_STREAMS, &last))
        return false;
    for (; job->level_count < LT_BENCH_MAX_LEVELS; level = LT_MIN(2 * level, last)) {
        job->levels[job->level_count++] = level;
        if (level == last)
            return true;
    }
    return false;
}

static bool read_levels(lt_bench *job) {
    for (const char *list = job->concurrency;;) {
        size_t length = strcspn(list, ",");
        char item[16];
        snprintf(item, sizeof item, "%.*s", (int)length, list);
        if (length >= sizeof item || !add_levels(job, item))
            return false;
        if (!list[length])
            return true;
        list += length + 1;
    }
}

static void fill(int64_t *setting, int64_t usual) {
    if (*setting < 0)
        *setting = usual;
}

int lt_bench_settle(lt_bench *job, const char *command) {
    if (!read_levels(job))
        return lt_cli_wrong_call(command,
                                 "--concurrency takes numbers from 1 to %d, such as 1,16,64 or 4..64, not '%s'",
                                 LT_BENCH_MAX_STREAMS, job->concurrency);
    if (job->workload) {
        size_t i = 0;
        while (i < LT_COUNT(workloads) && strcmp(workloads[i].name, job->workload) != 0)
            i++;
        if (i == LT_COUNT(workloads))
            return lt_cli_wrong_call(command, "--workload takes 8k1k, 1k1k or 1k8k, not '%s'", job->workload);
        if (job->input_tokens >= 0 || job->output_tokens >= 0)
            return lt_cli_wrong_call(command, "--workload goes with neither --input-tokens nor --output-tokens");
        job->input_tokens = workloads[i].input_tokens;
        job->output_tokens = workloads[i].output_tokens;
    }
    fill(&job->input_tokens, 1024);
    fill(&job->output_tokens, 256);
    fill(&job->warmups, job->is_closed_loop ? 2 : 1);
    fill(&job->repeats, job->is_closed_loop ? 10 : 3);
    fill(&job->seed, 0);
    if (job->range_ratio < 0)
        job->range_ratio = job->is_closed_loop ? 0.8 : 1;
    return LT_CLI_GO_ON;
}

json_t *lt_bench_describe(const lt_bench *job, lt_report *report) {
    json_object_update_new(report->json, json_pack("{s:s, s:I, s:I, s:f, s:f, s:I, s:I}", "method",
                                                   job->is_closed_loop ? "inferencex"
                                                   : job->turns        ? "turns"
                                                                       : "rounds",
                                                   "input_tokens", (json_int_t)job->input_tokens, "output_tokens",
                                                   (json_int_t)job->output_tokens, "range_ratio", job->range_ratio,
                                                   "temperature", job->temperature, "warmup", (json_int_t)job->warmups,
                                                   "repeats", (json_int_t)job->repeats));
    if (job->turns)
        json_object_set_new(report->json, "turns", json_integer(job->turns));
    /* InferenceX asks that results which it did not produce be labelled unofficial. */
    if (job->is_closed_loop)
        json_object_update_new(report->json, json_pack("{s:I, s:b}", "seed", (json_int_t)job->seed, "unofficial", 1));
    json_object_set_new(report->json, "results", json_array());
    return json_object_get(report->json, "results");
}

static void write_plot(FILE *out, const lt_report *report, const void *job) {
    lt_bench_plot(out, job, report);
}

int lt_bench_run(const lt_bench *job, lt_report *report, lt_error *error) {
    if (job->input_tokens + job->output_tokens > report->status->max_context)
        return lt_fail(error, -E2BIG, "%" PRId64 " tokens in and %" PRId64 " out do not fit the context of %u tokens",
                       job->input_tokens, job->output_tokens, report->status->max_context);
    if (job->turns)
        return lt_bench_turns(job, report, error);
    int result = job->plot_path ? lt_file_check_replaceable(job->plot_path, error) : 0;
    if (result == 0)
        result = job->is_closed_loop ? lt_bench_serving(job, report, error) : lt_bench_steady(job, report, error);
    return result == 0 && job->plot_path ? lt_report_save(report, write_plot, job, job->plot_path, error) : result;
}

static int choose_method(lt_bench *job, const char *method, const char *command) {
    job->is_closed_loop = job->workload || job->plot_path || job->range_ratio >= 0 || job->seed >= 0;
    bool has_turns = job->turns || job->conversations;
    if (has_turns || (method && !strcmp(method, "turns"))) {
        job->turns = job->turns ? job->turns : USUAL_TURNS;
        if (job->is_closed_loop || job->warmups >= 0 || job->repeats >= 0 || (method && strcmp(method, "turns") != 0))
            return lt_cli_wrong_call(command, "conversations go only with the tokens, --concurrency and --temperature");
    } else if (method && !strcmp(method, "inferencex"))
        job->is_closed_loop = true;
    else if (method && strcmp(method, "rounds") != 0)
        return lt_cli_wrong_call(command, "--method takes inferencex, rounds or turns, not '%s'", method);
    else if (method && job->is_closed_loop)
        return lt_cli_wrong_call(command, "--workload, --range-ratio, --seed and --plot need --method inferencex");
    return LT_CLI_GO_ON;
}

int lt_command_bench(int argc, char **argv) {
    lt_bench job = LT_BENCH_UNSET;
    lt_report report = {0};
    const char *method = NULL;
    const lt_cli_option options[] = {
        {"method", "inferencex|rounds|turns", "see above", .text = &method},
        LT_BENCH_OPTIONS(&job),
        {"turns", "N", "of each conversation (default 8)", .integer = &job.turns, .min = 2, .max = LT_BENCH_MAX_TOKENS},
        {"conversations", "N", "how many take turns (default: enough to hold four times the KV pool)",
         .integer = &job.conversations, .min = 1, .max = LT_BENCH_MAX_TOKENS},
        {"temperature", "T", "for sampling (default 0, greedy)", .number = &job.temperature, .max = 100},
        LT_REPORT_OPTIONS(&report),
        {0},
    };
    const lt_cli_syntax syntax = {
        .description =
            "Measures the daemon as a client sees it, by one of three methods.\n\n"
            "InferenceX's keeps each stream busy with requests of varied lengths, and gives latencies and the\n"
            "throughput per GPU. --workload, --range-ratio, --seed and --plot each choose it.\n\n"
            "Conversations that take turns, and grow by a prompt and a reply each time, give the hit rate of the\n"
            "prefix cache and its tiers. --turns and --conversations each choose that.\n\n"
            "Otherwise a round sends all its streams at once. That gives the rate of prefill, and the rate of\n"
            "decoding, summed over the streams, in the window in which all of them are decoding.",
        .options = options,
    };
    int status = lt_cli_parse(&syntax, argc, argv, NULL);
    if (status == LT_CLI_GO_ON)
        status = choose_method(&job, method, argv[0]);
    if (status == LT_CLI_GO_ON)
        status = lt_bench_settle(&job, argv[0]);
    if (status != LT_CLI_GO_ON)
        return status;
    if (!lt_report_open(&report))
        return LT_CLI_FAILED;
    lt_error error;
    return lt_report_close(&report, lt_bench_run(&job, &report, &error), &error);
}
