/* The tasks of `latent eval`: each one's file format, prompt and grader. */
#pragma once

#include "client/measure/eval_data.h"

#include <stdbool.h>
#include <stdint.h>

/* A longer answer counts as none. */
enum { LT_EVAL_MAX_METRICS = 2, LT_EVAL_ANSWER_BYTES = 512 };

/* One repeat of a row's question. `draw` is its random seed, which also shuffles any choices. */
typedef struct lt_eval_question {
    const json_t *row;
    uint64_t draw;
} lt_eval_question;

typedef struct lt_eval_marks {
    char expected[LT_EVAL_ANSWER_BYTES];
    char given[LT_EVAL_MAX_METRICS][LT_EVAL_ANSWER_BYTES]; /* empty if the reply holds no answer */
    bool is_right[LT_EVAL_MAX_METRICS];
} lt_eval_marks;

typedef struct lt_eval_task {
    const char *name;
    const char *metrics[LT_EVAL_MAX_METRICS];
    lt_eval_parser *parse; /* NULL for perplexity, which has none of the below either */
    const char *prompt;    /* NULL if it goes by the file's language */
    bool takes_examples, has_choices;
    /* `marks` starts as zeroes. `expected` stays empty if the row's own answer has the wrong form. */
    void (*mark)(lt_eval_question question, const char *reply, lt_eval_marks *marks);
} lt_eval_task;

/* NULL if no task has this name. */
const lt_eval_task *lt_eval_task_named(const char *name);

/* The user's message, as a JSON string. `prompt` replaces the task's own unless it is NULL. */
json_t *lt_eval_task_ask(const lt_eval_task *task, const char *prompt, lt_eval_question question);
