/* Sends each question of a data set to the model --repeats times, and grades the replies. */
#include "base/integer.h"
#include "client/common/terminal.h"
#include "client/measure/closed_loop.h"
#include "client/measure/eval.h"
#include "client/measure/eval_statistics.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

typedef struct gathered {
    FILE *stream;
    char *bytes;
    size_t size;
} gathered;

/* One request: one repeat of one question. */
typedef struct attempt {
    LIST_ENTRY(attempt) link;
    struct exam *owner;
    size_t index, repeat;
    lt_eval_question question;
    char key[LT_DIGEST_CHARS + 1];
    gathered text, reasoning;
} attempt;

typedef struct exam {
    lt_eval *job;
    const lt_eval_set *set;
    latent_client *client;
    size_t questions;
    uint32_t max_context;
    size_t *right[LT_EVAL_MAX_METRICS]; /* [questions] */
    json_int_t resumed, failed, truncated, unanswered, output_tokens;
    LIST_HEAD(, attempt) attempts;
} exam;

static void free_attempt(attempt *self) {
    LIST_REMOVE(self, link);
    gathered *parts[] = {&self->text, &self->reasoning};
    for (size_t i = 0; i < LT_COUNT(parts); i++) {
        if (parts[i]->stream)
            fclose(parts[i]->stream);
        free(parts[i]->bytes);
    }
    free(self);
}

/* Grades a reply, new or from the journal, and adds it to the counts. The reasoning is never graded. */
static void mark(const attempt *self, const json_t *record, lt_eval_marks *marks) {
    exam *owner = self->owner;
    const char *text = json_string_value(json_object_get(record, "text"));
    owner->set->task->mark(self->question, text ? text : "", marks);
    for (size_t i = 0; i < LT_EVAL_MAX_METRICS; i++)
        owner->right[i][self->index] += marks->is_right[i];
    owner->unanswered += !marks->given[0][0];
    owner->truncated += json_is_true(json_object_get(record, "truncated"));
    owner->output_tokens += json_integer_value(json_object_get(record, "output_tokens"));
}

static void fail(const attempt *self, const char *message) {
    const json_t *row = self->question.row;
    const char *file = json_string_value(json_object_get(row, "file"));
    if (self->owner->failed++ == 0)
        lt_complain("%s, line %.0f: %s", file ? file : "", lt_json_figure_at(row, "line"), message);
}

static json_t *finished_text(gathered *part) {
    return fflush(part->stream) == 0 && !ferror(part->stream) ? json_stringn(part->bytes, part->size) : NULL;
}

static void finish(attempt *self, const latent_event *event) {
    const lt_eval_task *task = self->owner->set->task;
    json_t *record =
        json_pack("{s:s, s:s, s:I, s:I, s:o, s:o, s:I, s:b}", "key", self->key, "task", task->name, "index",
                  (json_int_t)self->index, "repeat", (json_int_t)self->repeat, "text", finished_text(&self->text),
                  "reasoning", finished_text(&self->reasoning), "output_tokens",
                  (json_int_t)event->usage->completion_tokens, "truncated", !strcmp(event->finish_reason, "length"));
    if (!record) {
        fail(self, "out of memory");
        return;
    }
    lt_eval_marks marks = {0};
    mark(self, record, &marks);
    json_object_set_new(record, "max_context", json_integer(self->owner->max_context));
    json_object_set_new(record, "expected", json_string(marks.expected));
    for (size_t i = 0; i < LT_EVAL_MAX_METRICS && task->metrics[i]; i++)
        json_object_set_new(record, task->metrics[i],
                            json_pack("{s:s, s:b}", "given", marks.given[i], "right", marks.is_right[i]));
    lt_eval_journal_add(&self->owner->job->journal, record);
}

static int on_event(const latent_event *event, void *user) {
    attempt *self = user;
    if (event->type == LATENT_EVENT_TOKENS) {
        fwrite(event->text, 1, event->text_size, self->text.stream);
        fwrite(event->reasoning, 1, event->reasoning_size, self->reasoning.stream);
    } else if (event->type == LATENT_EVENT_FINISH) {
        finish(self, event);
        free_attempt(self);
    } else if (event->type == LATENT_EVENT_ERROR) {
        fail(self, event->error->message);
        free_attempt(self);
    }
    return 0;
}

/* The texts of the chat, from the user and the assistant by turns. */
static json_t *compose(const attempt *self) {
    const lt_eval_set *set = self->owner->set;
    const char *prompt = json_string_value(self->owner->job->prompt);
    json_t *turns = json_array();
    int result = 0;
    for (size_t i = 0; i < json_array_size(set->examples); i++) {
        const json_t *example = json_array_get(set->examples, i);
        result |= json_array_append_new(turns, lt_eval_task_ask(set->task, prompt, (lt_eval_question){example, 0}));
        result |= json_array_append(turns, json_object_get(example, "answer"));
    }
    if ((result | json_array_append_new(turns, lt_eval_task_ask(set->task, prompt, self->question))) == 0)
        return turns;
    json_decref(turns);
    return NULL;
}

/* Sets the attempt's key in the journal. It is a hash of the whole prompt, so a changed prompt or file is asked anew.
 */
static bool name_attempt(attempt *self, json_t *turns) {
    json_t *identity = json_pack("[IIO]", (json_int_t)self->index, (json_int_t)self->repeat, turns);
    char *text = json_dumps(identity, JSON_COMPACT);
    json_decref(identity);
    if (!text)
        return false;
    lt_eval_digest(text, strlen(text), self->key);
    free(text);
    return true;
}

latent_request *lt_eval_chat_request(const lt_eval *job, const json_t *turns) {
    latent_request *request = latent_request_new();
    for (size_t i = 0; i < json_array_size(turns); i++)
        latent_request_add_message(request, i % 2 ? "assistant" : "user", json_string_value(json_array_get(turns, i)),
                                   LATENT_STRLEN);
    latent_request_set_thinking(request, job->thinking);
    if (job->effort)
        latent_request_set_reasoning_effort(request, job->effort);
    latent_request_set_max_tokens(request, (int32_t)job->max_tokens);
    latent_request_set_temperature(request, (float)job->temperature);
    latent_request_set_top_p(request, (float)job->top_p);
    /* The model's own defaults would be settings that the report does not show. */
    latent_request_set_top_k(request, 0);
    latent_request_set_min_p(request, 0);
    latent_request_set_repetition_penalty(request, 1);
    return request;
}

static uint64_t draw_for(uint64_t seed, size_t index, size_t repeat) {
    char text[80], digest[LT_DIGEST_CHARS + 1];
    lt_eval_digest(text, (size_t)snprintf(text, sizeof text, "%llu %zu %zu", (unsigned long long)seed, index, repeat),
                   digest);
    digest[16] = '\0';
    return strtoull(digest, NULL, 16);
}

/* The context limit is no setting of the journal, since its default follows the GPU's free memory. */
static bool was_cut_by_smaller_context(const exam *owner, const json_t *record) {
    return json_is_true(json_object_get(record, "truncated")) &&
           lt_json_figure_at(record, "output_tokens") < (double)owner->job->max_tokens &&
           lt_json_figure_at(record, "max_context") < owner->max_context;
}

static int ask(attempt *self, json_t *turns, lt_error *error) {
    exam *owner = self->owner;
    if (!turns || !name_attempt(self, turns))
        return lt_fail(error, -ENOMEM, "out of memory");
    const json_t *earlier = lt_eval_journal_find(&owner->job->journal, self->key);
    if (earlier && !was_cut_by_smaller_context(owner, earlier)) {
        mark(self, earlier, &(lt_eval_marks){0});
        owner->resumed++;
        free_attempt(self);
        return 0;
    }
    self->text.stream = open_memstream(&self->text.bytes, &self->text.size);
    self->reasoning.stream = open_memstream(&self->reasoning.bytes, &self->reasoning.size);
    if (!self->text.stream || !self->reasoning.stream)
        return lt_fail(error, -ENOMEM, "out of memory");
    latent_request *request = lt_eval_chat_request(owner->job, turns);
    latent_request_set_seed(request, self->question.draw);
    return lt_closed_loop_submit(owner->client, request, on_event, self, error);
}

static int start(void *user, size_t number, lt_error *error) {
    exam *owner = user;
    int result = lt_eval_journal_check(&owner->job->journal, error);
    if (result < 0)
        return result;
    attempt *self = calloc(1, sizeof *self);
    if (!self)
        return lt_fail(error, -ENOMEM, "out of memory");
    self->owner = owner;
    self->index = number % owner->questions;
    self->repeat = number / owner->questions;
    self->question.row = json_array_get(owner->set->rows, self->index);
    self->question.draw = draw_for((uint64_t)owner->job->seed, self->index, self->repeat);
    LIST_INSERT_HEAD(&owner->attempts, self, link);
    json_t *turns = compose(self);
    result = ask(self, turns, error);
    json_decref(turns);
    return result;
}

static void summarise(const exam *self, json_t *score) {
    json_object_set_new(score, "available", json_integer((json_int_t)json_array_size(self->set->rows)));
    json_t *metrics = json_object();
    for (size_t i = 0; i < LT_EVAL_MAX_METRICS && self->set->task->metrics[i]; i++)
        json_object_set_new(
            metrics, self->set->task->metrics[i],
            lt_estimate_to_json(lt_estimate_accuracy(self->right[i], self->questions, (size_t)self->job->repeats)));
    json_object_update_new(score, json_pack("{s:o, s:I, s:I, s:I, s:I, s:I, s:I, s:I}", "metrics", metrics, "questions",
                                            (json_int_t)self->questions, "shots",
                                            (json_int_t)json_array_size(self->set->examples), "resumed", self->resumed,
                                            "failed", self->failed, "truncated", self->truncated, "unanswered",
                                            self->unanswered, "output_tokens", self->output_tokens));
}

int lt_eval_questions(lt_eval *job, const lt_eval_set *set, lt_report *report, json_t *score, lt_error *error) {
    size_t questions = LT_MIN(json_array_size(set->rows), (size_t)job->limit);
    size_t *right = calloc(LT_EVAL_MAX_METRICS * questions, sizeof *right);
    if (!right)
        return lt_fail(error, -ENOMEM, "out of memory");
    exam self = {job, set, report->client, questions, report->status->max_context, .right = {right, right + questions}};
    const lt_closed_loop loop = {questions * (size_t)job->repeats, (size_t)job->concurrency, set->task->name, start,
                                 &self};
    int result = lt_closed_loop_run(report->client, &loop, error);
    if (result == 0)
        summarise(&self, score);
    for (attempt *left = LIST_FIRST(&self.attempts), *next; left; left = next) {
        next = LIST_NEXT(left, link);
        free_attempt(left);
    }
    free(right);
    return result;
}
