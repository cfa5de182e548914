/* The settings of an evaluation, and the data sets that it scores. */
#pragma once

#include "client/measure/eval_journal.h"
#include "client/measure/eval_tasks.h"
#include "client/measure/report.h"

enum { LT_EVAL_MAX_SETS = 32, LT_EVAL_MAX_REPEATS = 1024, LT_EVAL_MAX_CONCURRENCY = 4096 };

/* A task and its files, which are scored together. */
typedef struct lt_eval_set {
    const lt_eval_task *task;
    char **paths;
    size_t path_count;
    double threshold; /* NaN for none */

    json_t *files;    /* each one's path and digest */
    json_t *rows;     /* see eval_data.h; for perplexity, each file's text */
    json_t *examples; /* the few-shot examples */
} lt_eval_set;

typedef struct lt_eval {
    const char *thresholds, *journal_path, *prompt_path, *examples_path, *effort;
    bool thinking, resumes_anyway;
    int64_t concurrency, repeats, limit, max_tokens, shots, window, seed;
    double temperature, top_p;

    lt_eval_set sets[LT_EVAL_MAX_SETS];
    size_t set_count;
    json_t *prompt; /* the text of prompt_path */
    lt_eval_journal journal;
} lt_eval;

#define LT_EVAL_DEFAULTS                                                                                               \
    {                                                                                                                  \
        .concurrency = 64, .repeats = 1, .limit = INT32_MAX, .max_tokens = 16384, .shots = -1, .window = 1024,         \
        .top_p = 1                                                                                                     \
    }

/* The options that `latent eval` and `latent report` share. Their names differ from all of `latent bench`'s. */
#define LT_EVAL_OPTIONS(job)                                                                                           \
    {"threshold", "X,X,...", "the worst score that passes, for each task: 0 to 1, or a perplexity",                    \
     .text = &(job)->thresholds},                                                                                      \
        {"resume", "FILE", "keep each answer in this file, and ask only what it lacks", .text = &(job)->journal_path}, \
        {"resume-anyway", NULL, "keep those answers although the daemon or its model's files have changed",            \
         .flag = &(job)->resumes_anyway},                                                                              \
        {"limit",         "N", "only each task's first N questions or windows", .integer = &(job)->limit, .min = 1,    \
         .max = INT32_MAX},                                                                                            \
        {"think", NULL, "let the model reason before it answers", .flag = &(job)->thinking},                           \
        {"effort", "low|medium|high|max", "think, with this reasoning_effort", .text = &(job)->effort},                \
        {"max-tokens",                                                                                                 \
         "N",                                                                                                          \
         "the longest reply, reasoning included (default 16384)",                                                      \
         .integer = &(job)->max_tokens,                                                                                \
         .min = 1,                                                                                                     \
         .max = INT32_MAX},                                                                                            \
        {"temperature", "T", "for the answers (default 0, greedy)", .number = &(job)->temperature, .max = 100},        \
        {"top-p", "P", "for the answers (default 1)", .number = &(job)->top_p, .max = 1},                              \
        {"prompt", "FILE", "your own wording, with {question} and for gpqa {choices}", .text = &(job)->prompt_path},   \
        {"examples", "FILE", "gsm8k's train.jsonl, for solved examples", .text = &(job)->examples_path},               \
        {"shots", "N", "solved examples for gsm8k (default 5 with --examples, else 0)", .integer = &(job)->shots,      \
         .max = 64},                                                                                                   \
    {                                                                                                                  \
        "window", "N", "tokens in each window of perplexity (default 1024)", .integer = &(job)->window, .min = 2,      \
                                                                             .max = 1 << 22                            \
    }

/* Parses the operands and the options that were given as strings. Returns LT_CLI_GO_ON, or the exit status after a
 * complaint. */
int lt_eval_settle(lt_eval *job, char **operands, const char *command);

/* Reads the files. Call lt_eval_release afterwards, whatever the result. */
int lt_eval_load(lt_eval *job, lt_error *error);
void lt_eval_release(lt_eval *job);

/* Checks the settings against the daemon's, records them, and opens the journal. */
int lt_eval_begin(lt_eval *job, lt_report *report, lt_error *error);

/* Scores every set, prints the table and adds to the report. */
int lt_eval_run(lt_eval *job, lt_report *report, lt_error *error);

/* A request with the job's sampling settings. `turns` are texts from the user and the assistant alternately. */
latent_request *lt_eval_chat_request(const lt_eval *job, const json_t *turns);

/* The two kinds of task. They add `metrics` and their counts to `score`. */
int lt_eval_questions(lt_eval *job, const lt_eval_set *set, lt_report *report, json_t *score, lt_error *error);
int lt_eval_perplexity(lt_eval *job, const lt_eval_set *set, lt_report *report, json_t *score, lt_error *error);
