/* Runs an evaluation: records its settings, scores each data set against its threshold, and prints the table. */
#include "client/measure/eval.h"

#include "base/integer.h"
#include "client/common/terminal.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

/* The keys of the daemon's status that change answers, and so must hold for all of a journal. */
static const char *const binding_keys[] = {"model",
                                           "model_type",
                                           "synthetic_weights",
                                           "synthetic_layers",
                                           "model_fingerprint",
                                           "version",
                                           "device_name",
                                           "kv_dtype",
                                           "quantize",
                                           "activations",
                                           "mtp",
                                           "tuned_attention",
                                           "tp",
                                           "ep",
                                           "dp_attention",
                                           "one_rank"};

/* A hash of the ids of a short chat, which shows the chat format and its defaults. Null if the daemon takes no chats.
 */
static json_t *chat_format_hash(const lt_eval *job, latent_client *client) {
    json_t *turns = json_pack("[sss]", "a", "b", "c");
    latent_request *request = lt_eval_chat_request(job, turns);
    json_decref(turns);
    int32_t *tokens = NULL;
    size_t count = 0;
    int result = latent_tokenize(client, request, &tokens, &count, NULL);
    char digest[LT_DIGEST_CHARS + 1];
    if (result == 0)
        lt_eval_digest(tokens, count * sizeof *tokens, digest);
    free(tokens);
    latent_request_free(request);
    return result == 0 ? json_stringn(digest, 16) : json_null();
}

static int open_journal(lt_eval *job, const lt_report *report, json_t *sampling, lt_error *error) {
    const lt_eval_settings settings = {sampling, json_object(), job->resumes_anyway};
    for (size_t i = 0; i < LT_COUNT(binding_keys); i++)
        json_object_set(settings.daemon, binding_keys[i],
                        json_object_get(json_object_get(report->json, "daemon"), binding_keys[i]));
    json_object_set_new(settings.daemon, "chat_format", chat_format_hash(job, report->client));
    int result = lt_eval_journal_open(&job->journal, job->journal_path, &settings, error);
    json_decref(settings.daemon);
    return result;
}

int lt_eval_begin(lt_eval *job, lt_report *report, lt_error *error) {
    for (size_t i = 0; i < job->set_count; i++)
        if (!job->sets[i].task->parse && job->window > report->status->max_context)
            return lt_fail(error, -E2BIG, "--window %d does not fit the context of %u tokens", (int)job->window,
                           report->status->max_context);
    if (job->repeats > 1 && job->temperature == 0)
        lt_complain("at temperature 0, repeats give much the same answers; set --temperature");

    json_t *settings =
        json_pack("{s:b, s:I, s:f, s:f, s:I}", "think", job->thinking, "max_tokens", (json_int_t)job->max_tokens,
                  "temperature", job->temperature, "top_p", job->top_p, "seed", (json_int_t)job->seed);
    json_object_set_new(settings, "effort", job->effort ? json_string(job->effort) : json_null());
    json_t *recorded = json_copy(settings);
    json_object_update_new(recorded, json_pack("{s:I, s:I, s:I, s:O?}", "repeats", (json_int_t)job->repeats,
                                               "concurrency", (json_int_t)job->concurrency, "window",
                                               (json_int_t)job->window, "prompt", job->prompt));
    json_object_set_new(report->json, "evaluation", recorded);
    int result = job->journal_path ? open_journal(job, report, settings, error) : 0;
    json_decref(settings);
    return result;
}

static void print_rows(const lt_eval_set *set, const json_t *score) {
    const char *name, *unit = set->task->parse ? "questions" : "tokens";
    json_t *metric;
    json_object_foreach(json_object_get(score, "metrics"), name, metric) {
        printf("%-12s%-12s", set->task->name, name);
        lt_print_figure(10, 4, lt_json_figure_at(metric, "value"));
        lt_print_figure(12, 4, lt_json_figure_at(metric, "low"));
        lt_print_figure(10, 4, lt_json_figure_at(metric, "high"));
        lt_print_figure(11, 4, set->threshold);
        printf("  %.0f %s\n", lt_json_figure_at(score, unit), unit);
    }
    fflush(stdout);
}

/* Every metric must reach the threshold, and every request must have been answered. */
static bool passes(const lt_eval_set *set, const json_t *score) {
    const char *task = set->task->name, *name;
    double failed = lt_json_figure_at(score, "failed"), truncated = lt_json_figure_at(score, "truncated");
    if (truncated > 0)
        lt_complain("%s: %.0f replies were cut off by --max-tokens or the context", task, truncated);
    if (failed > 0)
        lt_complain("%s: %.0f requests failed, so the score is incomplete", task, failed);
    bool passed = failed == 0;
    json_t *metric;
    json_object_foreach(json_object_get(score, "metrics"), name, metric) {
        double value = lt_json_figure_at(metric, "value");
        if (isnan(set->threshold) || (set->task->parse ? value >= set->threshold : value <= set->threshold))
            continue;
        lt_complain("%s: %s is %.4f, which misses the threshold of %g", task, name, value, set->threshold);
        passed = false;
    }
    return passed;
}

static int score_set(lt_eval *job, const lt_eval_set *set, lt_report *report, json_t *scores, lt_error *error) {
    json_t *score = json_pack("{s:s, s:O, s:o}", "task", set->task->name, "files", set->files, "threshold",
                              lt_json_figure(set->threshold));
    if (!score)
        return lt_fail(error, -ENOMEM, "out of memory");
    double began = lt_cli_seconds();
    int result = (set->task->parse ? lt_eval_questions : lt_eval_perplexity)(job, set, report, score, error);
    if (result == 0) {
        json_object_set_new(score, "duration", json_real(lt_cli_seconds() - began));
        if (!report->as_json)
            print_rows(set, score);
        bool passed = passes(set, score);
        report->fell_short |= !passed;
        json_object_set_new(score, "passed", json_boolean(passed));
        json_array_append(scores, score);
    }
    json_decref(score);
    return result < 0 ? result : lt_eval_journal_check(&job->journal, error);
}

int lt_eval_run(lt_eval *job, lt_report *report, lt_error *error) {
    if (!report->as_json)
        printf("\n%-12s%-12s%10s%12s%10s%11s  %s\n", "task", "metric", "score", "95% from", "to", "threshold", "on");
    fflush(stdout);
    json_object_set_new(report->json, "scores", json_array());
    int result = 0;
    for (size_t i = 0; i < job->set_count && result == 0; i++)
        result = score_set(job, &job->sets[i], report, json_object_get(report->json, "scores"), error);
    return result;
}
