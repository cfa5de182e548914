/* Parses an evaluation's command line and loads its data sets, so that every mistake shows before the first request. */
#include "base/chat.h"
#include "client/common/arguments.h"
#include "client/common/text_file.h"
#include "client/measure/eval.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { USUAL_SHOTS = 5, MAX_FILE_BYTES = 256 << 20 };

static int read_operands(lt_eval *job, char **operands, const char *command) {
    for (; *operands; operands++) {
        const lt_eval_task *task = lt_eval_task_named(*operands);
        if (task && job->set_count == LT_EVAL_MAX_SETS)
            return lt_cli_wrong_call(command, "one call takes at most %d tasks", LT_EVAL_MAX_SETS);
        if (task && (!operands[1] || lt_eval_task_named(operands[1])))
            return lt_cli_wrong_call(command, "%s needs a file; write ./NAME for one that is named like a task",
                                     task->name);
        if (task)
            job->sets[job->set_count++] = (lt_eval_set){task, operands + 1, .threshold = NAN};
        else if (job->set_count > 0)
            job->sets[job->set_count - 1].path_count++;
        else
            return lt_cli_wrong_call(
                command, "'%s' is not a task; they are perplexity, gsm8k, mgsm, gpqa, aime and math500", *operands);
    }
    return LT_CLI_GO_ON;
}

static bool read_thresholds(lt_eval *job) {
    const char *at = job->thresholds;
    for (size_t i = 0; i < job->set_count; i++) {
        char *end;
        double value = job->sets[i].threshold = strtod(at, &end);
        bool is_in_range = job->sets[i].task->parse ? value >= 0 && value <= 1 : value >= 1 && isfinite(value);
        if (end == at || !is_in_range || *end != (i + 1 < job->set_count ? ',' : '\0'))
            return false;
        at = end + 1;
    }
    return true;
}

int lt_eval_settle(lt_eval *job, char **operands, const char *command) {
    int status = read_operands(job, operands, command);
    if (status != LT_CLI_GO_ON)
        return status;
    if (job->thresholds && !read_thresholds(job))
        return lt_cli_wrong_call(command,
                                 "--threshold takes one number for each task, from 0 to 1 or a perplexity, not '%s'",
                                 job->thresholds);
    lt_effort effort = {0};
    lt_error error;
    if (job->effort && lt_effort_parse(lt_string_of(job->effort), &effort, &error) < 0)
        return lt_cli_wrong_call(command, "%s", error.message);
    job->thinking |= effort.name != LT_EFFORT_NONE;
    bool takes_examples = false;
    for (size_t i = 0; i < job->set_count; i++)
        takes_examples |= job->sets[i].task->takes_examples;
    if ((job->shots > 0 || job->examples_path) && !takes_examples)
        return lt_cli_wrong_call(command, "--shots and --examples are for gsm8k");
    if (job->shots < 0)
        job->shots = job->examples_path ? USUAL_SHOTS : 0;
    return LT_CLI_GO_ON;
}

/* Refuses a file without rows, and a row whose reference answer the grader cannot parse. */
static int check_rows(const lt_eval_task *task, const char *path, const json_t *rows, size_t first, lt_error *error) {
    if (json_array_size(rows) == first)
        return lt_fail(error, -EINVAL, "%s has no questions", path);
    for (size_t i = first; i < json_array_size(rows); i++) {
        lt_eval_marks marks = {0};
        task->mark((lt_eval_question){json_array_get(rows, i), 0}, "", &marks);
        if (!marks.expected[0])
            return lt_fail(error, -EINVAL, "%s, line %.0f: the answer does not have the form of %s's", path,
                           lt_json_figure_at(json_array_get(rows, i), "line"), task->name);
    }
    return 0;
}

static int load_file(lt_eval_set *set, const char *path, json_t *rows, lt_error *error) {
    json_t *text = NULL;
    int result = lt_text_file_read(path, MAX_FILE_BYTES, &text, error);
    if (result < 0)
        return result;
    char digest[LT_DIGEST_CHARS + 1];
    lt_eval_digest(json_string_value(text), json_string_length(text), digest);
    json_array_append_new(set->files, json_pack("{s:o?, s:s}", "path", json_string(path), "sha256", digest));
    size_t first = json_array_size(rows);
    if (!set->task->parse)
        result = json_array_append(rows, text) < 0 ? lt_fail(error, -ENOMEM, "out of memory") : 0;
    else if ((result = set->task->parse(path, text, rows, error)) == 0)
        result = check_rows(set->task, path, rows, first, error);
    json_decref(text);
    return result;
}

/* Picks the few-shot examples. Without --examples they are the set's first rows, which are then left out of the score.
 */
static int pick_examples(const lt_eval *job, lt_eval_set *set, lt_error *error) {
    json_t *source = job->examples_path ? json_array() : json_incref(set->rows);
    int result = job->examples_path ? load_file(set, job->examples_path, source, error) : 0;
    for (int64_t i = 0; i < job->shots && result == 0; i++) {
        json_array_append(set->examples, json_array_get(source, 0));
        if (json_array_remove(source, 0) < 0 || json_array_size(set->rows) == 0)
            result = lt_fail(error, -EINVAL, "%s has too few rows for --shots %d",
                             job->examples_path ? job->examples_path : set->paths[0], (int)job->shots);
    }
    json_decref(source);
    return result;
}

static int load_set(const lt_eval *job, lt_eval_set *set, lt_error *error) {
    set->files = json_array();
    set->rows = json_array();
    set->examples = json_array();
    if (set->task->has_choices && job->prompt && !strstr(json_string_value(job->prompt), "{choices}"))
        return lt_fail(error, -EINVAL, "%s has no {choices}, which %s needs", job->prompt_path, set->task->name);
    int result = 0;
    for (size_t i = 0; i < set->path_count && result == 0; i++)
        result = load_file(set, set->paths[i], set->rows, error);
    return result == 0 && set->task->takes_examples ? pick_examples(job, set, error) : result;
}

/* Reads --prompt's file, without its final line feed. */
static int load_prompt(lt_eval *job, lt_error *error) {
    int result = lt_text_file_read(job->prompt_path, MAX_FILE_BYTES, &job->prompt, error);
    if (result < 0)
        return result;
    const char *text = json_string_value(job->prompt);
    if (!strstr(text, "{question}"))
        return lt_fail(error, -EINVAL, "%s has no {question}", job->prompt_path);
    size_t size = strlen(text);
    json_string_setn(job->prompt, text, size - (text[size - 1] == '\n'));
    return 0;
}

int lt_eval_load(lt_eval *job, lt_error *error) {
    int result = job->prompt_path ? load_prompt(job, error) : 0;
    for (size_t i = 0; i < job->set_count && result == 0; i++)
        result = load_set(job, &job->sets[i], error);
    return result;
}

void lt_eval_release(lt_eval *job) {
    for (size_t i = 0; i < job->set_count; i++) {
        json_decref(job->sets[i].files);
        json_decref(job->sets[i].rows);
        json_decref(job->sets[i].examples);
    }
    json_decref(job->prompt);
    lt_eval_journal_close(&job->journal);
}
