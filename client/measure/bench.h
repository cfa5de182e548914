/* The settings of `latent bench`, and its methods: fixed rounds, InferenceX's closed loop, and conversations of many
 * turns. */
#pragma once

#include "client/measure/report.h"

enum {
    LT_BENCH_MAX_LEVELS = 64,
    LT_BENCH_MAX_STREAMS = 4096,
    LT_BENCH_MAX_REPEATS = 100,
    LT_BENCH_MAX_TOKENS = 1 << 24
};

/* A negative number stands for an option that was not given. lt_bench_settle fills in the method's defaults. */
typedef struct lt_bench {
    const char *workload, *concurrency, *plot_path;
    int64_t input_tokens, output_tokens, warmups, repeats, seed;
    double range_ratio, temperature;
    int64_t turns, conversations; /* 0 turns for the other methods; 0 conversations to go by the KV pool */

    bool is_closed_loop; /* InferenceX's method */
    int64_t levels[LT_BENCH_MAX_LEVELS];
    size_t level_count;
} lt_bench;

#define LT_BENCH_UNSET                                                                                                 \
    {                                                                                                                  \
        .concurrency = "1", .input_tokens = -1, .output_tokens = -1, .warmups = -1, .repeats = -1, .seed = -1,         \
        .range_ratio = -1                                                                                              \
    }

#define LT_BENCH_OPTIONS(job)                                                                                           \
    {"workload", "8k1k|1k1k|1k8k", "InferenceX's lengths: 8,192 or 1,024 tokens in, then out",                          \
     .text = &(job)->workload},                                                                                         \
        {"input-tokens",                                                                                                \
         "N",                                                                                                           \
         "the longest prompt (default 1024)",                                                                           \
         .integer = &(job)->input_tokens,                                                                               \
         .min = 1,                                                                                                      \
         .max = LT_BENCH_MAX_TOKENS},                                                                                   \
        {"output-tokens",           "N", "the longest reply (default 256)", .integer = &(job)->output_tokens, .min = 1, \
         .max = LT_BENCH_MAX_TOKENS},                                                                                   \
        {"range-ratio", "R", "lengths are drawn from R times the longest up (default 0.8)",                             \
         .number = &(job)->range_ratio, .max = 1},                                                                      \
        {"concurrency", "N,N..N", "numbers of streams; 4..64 doubles from 4 to 64 (default 1)",                         \
         .text = &(job)->concurrency},                                                                                  \
        {"warmup", "N", "untimed requests for each stream (default 2; in rounds, 1)", .integer = &(job)->warmups,       \
         .max = LT_BENCH_MAX_REPEATS},                                                                                  \
        {"repeats",                                                                                                     \
         "N",                                                                                                           \
         "timed requests for each stream (default 10; in rounds, 3)",                                                   \
         .integer = &(job)->repeats,                                                                                    \
         .min = 1,                                                                                                      \
         .max = LT_BENCH_MAX_REPEATS},                                                                                  \
        {"seed", "N", "of everything that is drawn (default 0)", .integer = &(job)->seed, .max = UINT32_MAX}, {         \
        "plot", "FILE", "draw throughput against speed per user, as SVG", .text = &(job)->plot_path                     \
    }

/* Parses the options that were given as strings, and fills in the defaults. Returns LT_CLI_GO_ON, or the exit status
 * after a complaint. */
int lt_bench_settle(lt_bench *job, const char *command);

/* Measures by the job's method, prints the table and adds to the report. */
int lt_bench_run(const lt_bench *job, lt_report *report, lt_error *error);

/* The methods. Each begins with lt_bench_describe, which records the settings and returns the list for results. */
int lt_bench_steady(const lt_bench *job, lt_report *report, lt_error *error);
int lt_bench_serving(const lt_bench *job, lt_report *report, lt_error *error);
int lt_bench_turns(const lt_bench *job, lt_report *report, lt_error *error);
json_t *lt_bench_describe(const lt_bench *job, lt_report *report);

/* Draws the results of lt_bench_serving. */
void lt_bench_plot(FILE *out, const lt_bench *job, const lt_report *report);
