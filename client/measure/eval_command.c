/* `latent eval`, and `latent report`, which measures the speed first. */
#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/terminal.h"
#include "client/measure/bench.h"
#include "client/measure/eval.h"

#include <errno.h>
#include <limits.h>
#include <sys/stat.h>

#define OPERANDS "TASK FILE... [TASK FILE...]"
#define TASKS                                                                                                          \
    "TASK is perplexity (of any text), gsm8k, mgsm, gpqa, aime or math500, and its files are the data\n"               \
    "set's own. The exit status is 1 if a request fails or a score misses its threshold. For example:\n\n"

static bool is_same_file(const char *one, const char *other) {
    struct stat a, b;
    return one && other && stat(one, &a) == 0 && stat(other, &b) == 0 && S_ISREG(a.st_mode) && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

/* Refuses an output path that is also a data set, the prompt, the examples or the journal. */
static int check_apart(const char *option, const char *path, const lt_eval *job, lt_error *error) {
    bool is_input = is_same_file(path, job->journal_path) || is_same_file(path, job->prompt_path) ||
                    is_same_file(path, job->examples_path);
    for (size_t set = 0; set < job->set_count; set++)
        for (size_t i = 0; i < job->sets[set].path_count; i++)
            is_input |= is_same_file(path, job->sets[set].paths[i]);
    return is_input ? lt_fail(error, -EINVAL, "%s would overwrite %s, which this run reads", option, path) : 0;
}

/* `speed` may be NULL. */
static int measure(const lt_bench *speed, lt_eval *accuracy, lt_report *report) {
    lt_error error;
    if (lt_eval_load(accuracy, &error) < 0) {
        lt_complain("%s", error.message);
        return LT_CLI_FAILED;
    }
    if (!lt_report_open(report))
        return LT_CLI_FAILED;
    int result = lt_eval_begin(accuracy, report, &error);
    if (result == 0)
        result = check_apart("--output", report->output_path, accuracy, &error);
    if (result == 0 && speed)
        result = check_apart("--plot", speed->plot_path, accuracy, &error);
    if (result == 0 && speed)
        result = lt_bench_run(speed, report, &error);
    if (result == 0)
        result = lt_eval_run(accuracy, report, &error);
    return lt_report_close(report, result, &error);
}

int lt_command_eval(int argc, char **argv) {
    lt_eval job = LT_EVAL_DEFAULTS;
    lt_report report = {0};
    const lt_cli_option options[] = {
        LT_EVAL_OPTIONS(&job),
        {"repeats", "N", "answers to each question (default 1)", .integer = &job.repeats, .min = 1,
         .max = LT_EVAL_MAX_REPEATS},
        {"seed", "N", "of sampling and of the order of choices (default 0)", .integer = &job.seed, .max = UINT32_MAX},
        {"concurrency", "N", "requests in flight (default 64)", .integer = &job.concurrency, .min = 1,
         .max = LT_EVAL_MAX_CONCURRENCY},
        LT_REPORT_OPTIONS(&report),
        {0},
    };
    const lt_cli_syntax syntax = {
        .operands = OPERANDS,
        .description = "Scores the daemon's model, with a 95% confidence interval.\n" TASKS
                       "  $ latent eval gsm8k test.jsonl --examples train.jsonl --threshold 0.91",
        .min_operands = 1,
        .max_operands = INT_MAX,
        .options = options,
    };
    char **operands;
    int status = lt_cli_parse(&syntax, argc, argv, &operands);
    if (status == LT_CLI_GO_ON)
        status = lt_eval_settle(&job, operands, argv[0]);
    if (status == LT_CLI_GO_ON)
        status = measure(NULL, &job, &report);
    lt_eval_release(&job);
    return status;
}

int lt_command_report(int argc, char **argv) {
    lt_bench speed = LT_BENCH_UNSET;
    speed.is_closed_loop = true;
    lt_eval accuracy = LT_EVAL_DEFAULTS;
    lt_report report = {0};
    const lt_cli_option options[] = {
        LT_BENCH_OPTIONS(&speed),
        LT_EVAL_OPTIONS(&accuracy),
        {"eval-repeats", "N", "answers to each question (default 1)", .integer = &accuracy.repeats, .min = 1,
         .max = LT_EVAL_MAX_REPEATS},
        {"eval-concurrency", "N", "questions in flight (default 64)", .integer = &accuracy.concurrency, .min = 1,
         .max = LT_EVAL_MAX_CONCURRENCY},
        LT_REPORT_OPTIONS(&report),
        {0},
    };
    const lt_cli_syntax syntax = {
        .operands = OPERANDS,
        .description =
            "Measures the speed by InferenceX's method and then the accuracy, over one connection to one run\n"
            "of the daemon, and writes both into one report.\n" TASKS
            "  $ latent report --workload 8k1k --concurrency 4..64 --output report.json gsm8k test.jsonl",
        .min_operands = 1,
        .max_operands = INT_MAX,
        .options = options,
    };
    char **operands;
    int status = lt_cli_parse(&syntax, argc, argv, &operands);
    if (status == LT_CLI_GO_ON)
        status = lt_bench_settle(&speed, argv[0]);
    if (status == LT_CLI_GO_ON)
        status = lt_eval_settle(&accuracy, operands, argv[0]);
    accuracy.seed = speed.seed;
    if (status == LT_CLI_GO_ON)
        status = measure(&speed, &accuracy, &report);
    lt_eval_release(&accuracy);
    return status;
}
