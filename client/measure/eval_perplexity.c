/* Perplexity. The text is cut into runs, and each is scored after one token of context: the BOS, or for a model without
 * one the token before the run. So every token counts once, but for the very first where there is no BOS. */
#include "base/integer.h"
#include "client/common/terminal.h"
#include "client/measure/closed_loop.h"
#include "client/measure/eval.h"
#include "client/measure/eval_statistics.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct listener {
    struct reading *owner;
    lt_window_score *score;
    char key[LT_DIGEST_CHARS + 1];
} listener;

typedef struct reading {
    lt_eval *job;
    latent_client *client;
    int32_t bos;     /* negative for none */
    int32_t *tokens; /* of all the files, after the BOS if there is one */
    size_t token_count;
    int32_t *window;
    listener *listeners;
    lt_window_score *scores;
    json_int_t resumed, failed;
} reading;

typedef void input_setter(latent_request *request, const char *text, size_t size);

static int tokenize(reading *self, input_setter *set_input, const char *text, int32_t **tokens, size_t *count,
                    lt_error *error) {
    latent_request *request = latent_request_new();
    set_input(request, text, LATENT_STRLEN);
    latent_error failure;
    int result = latent_tokenize(self->client, request, tokens, count, &failure);
    latent_request_free(request);
    return result < 0 ? lt_fail(error, result, "cannot tokenize the text: %s", failure.message) : 0;
}

static int append(reading *self, const int32_t *tokens, size_t count, lt_error *error) {
    int32_t *all = reallocarray(self->tokens, self->token_count + count + 1, sizeof *all);
    if (!all)
        return lt_fail(error, -ENOMEM, "out of memory");
    memcpy(all + self->token_count, tokens, count * sizeof *all);
    self->tokens = all;
    self->token_count += count;
    return 0;
}

/* Finds the BOS token by tokenizing one word as a prompt and as plain text, which gets no BOS. */
static int find_bos(reading *self, lt_error *error) {
    int32_t *prompt = NULL, *plain = NULL;
    size_t prompt_count = 0, plain_count = 0;
    int result = tokenize(self, latent_request_set_prompt, "a", &prompt, &prompt_count, error);
    if (result == 0)
        result = tokenize(self, latent_request_set_text, "a", &plain, &plain_count, error);
    self->bos = result == 0 && prompt_count > plain_count ? prompt[0] : -1;
    free(prompt);
    free(plain);
    return self->bos < 0 ? result : append(self, &self->bos, 1, error);
}

static int tokenize_files(reading *self, const json_t *texts, lt_error *error) {
    int result = find_bos(self, error);
    for (size_t i = 0; i < json_array_size(texts) && result == 0; i++) {
        int32_t *tokens = NULL;
        size_t count = 0;
        result = tokenize(self, latent_request_set_text, json_string_value(json_array_get(texts, i)), &tokens, &count,
                          error);
        if (result == 0)
            result = append(self, tokens, count, error);
        free(tokens);
    }
    if (result == 0 && self->token_count < 2)
        return lt_fail(error, -EINVAL, "the text is too short to score");
    return result;
}

static int on_event(const latent_event *event, void *user) {
    listener *self = user;
    if (event->type == LATENT_EVENT_PROMPT) {
        for (size_t i = 0; i < event->logprob_count; i++)
            self->score->logprob += event->logprobs[i];
        self->score->tokens = event->logprob_count;
    } else if (event->type == LATENT_EVENT_FINISH) {
        lt_eval_journal_add(&self->owner->job->journal,
                            json_pack("{s:s, s:s, s:I, s:I, s:o}", "key", self->key, "task", "perplexity", "index",
                                      (json_int_t)(self - self->owner->listeners), "tokens",
                                      (json_int_t)self->score->tokens, "logprob",
                                      lt_json_figure(self->score->logprob)));
    } else if (event->type == LATENT_EVENT_ERROR && self->owner->failed++ == 0) {
        lt_complain("perplexity: %s", event->error->message);
    }
    return 0;
}

static int start(void *user, size_t index, lt_error *error) {
    reading *self = user;
    int result = lt_eval_journal_check(&self->job->journal, error);
    if (result < 0)
        return result;
    size_t first = index * (size_t)(self->job->window - 1);
    size_t count = LT_MIN((size_t)self->job->window, self->token_count - first);
    memcpy(self->window, self->tokens + first, count * sizeof *self->window);
    if (self->bos >= 0)
        self->window[0] = self->bos;

    listener *target = &self->listeners[index];
    *target = (listener){self, .score = &self->scores[index]};
    lt_eval_digest(self->window, count * sizeof *self->window, target->key);
    const json_t *earlier = lt_eval_journal_find(&self->job->journal, target->key);
    if (earlier) {
        *target->score = (lt_window_score){lt_json_figure_at(earlier, "logprob"), count - 1};
        self->resumed++;
        return 0;
    }
    latent_request *request = latent_request_new();
    latent_request_set_tokens(request, self->window, count);
    latent_request_set_max_tokens(request, 0);
    latent_request_set_prompt_logprobs(request, true);
    return lt_closed_loop_submit(self->client, request, on_event, target, error);
}

static int score_windows(reading *self, json_t *score, lt_error *error) {
    size_t run = (size_t)self->job->window - 1;
    size_t windows = LT_MIN(LT_CEIL_DIV(self->token_count - 1, run), (size_t)self->job->limit);
    self->window = calloc(run + 1, sizeof *self->window);
    self->listeners = calloc(windows, sizeof *self->listeners);
    self->scores = calloc(windows, sizeof *self->scores);
    if (!self->window || !self->listeners || !self->scores)
        return lt_fail(error, -ENOMEM, "out of memory");
    const lt_closed_loop loop = {windows, (size_t)self->job->concurrency, "perplexity", start, self};
    int result = lt_closed_loop_run(self->client, &loop, error);
    if (result < 0)
        return result;
    json_object_update_new(score, json_pack("{s:{s:o}, s:I, s:I, s:I, s:I}", "metrics", "perplexity",
                                            lt_estimate_to_json(lt_estimate_perplexity(self->scores, windows)),
                                            "windows", (json_int_t)windows, "tokens",
                                            (json_int_t)LT_MIN(self->token_count - 1, windows * run), "resumed",
                                            self->resumed, "failed", self->failed));
    return 0;
}

int lt_eval_perplexity(lt_eval *job, const lt_eval_set *set, lt_report *report, json_t *score, lt_error *error) {
    reading self = {.job = job, .client = report->client};
    int result = tokenize_files(&self, set->rows, error);
    if (result == 0)
        result = score_windows(&self, score, error);
    free(self.tokens);
    free(self.window);
    free(self.listeners);
    free(self.scores);
    return result;
}
