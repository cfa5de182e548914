#include "client/http/driver.h"

#include "base/clock.h"
#include "base/integer.h"
#include "base/json_text.h"
#include "client/http/body.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

/* What a reply's parts take as JSON, twice over, since a whole reply is copied once. */
enum { BYTES_PER_TEXT_BYTE = 2, BYTES_PER_ECHOED_TOKEN = 16, BYTES_PER_LOGPROB = 160 };

/* A reply is charged in steps of this, so that most tokens take no lock. */
enum { CHARGE_STEP_BYTES = 64 << 10 };

/* ---- Starting ---- */

static bool parse(lt_driver *self, lt_string text) {
    lt_error cause;
    json_t *body = lt_json_read(text, &cause);
    bool is_parsed = false;
    if (!body)
        lt_http_fail(&self->error, 400, "invalid_request", "the body is not valid JSON: %s", cause.message);
    else if (!json_is_object(body))
        lt_http_fail(&self->error, 400, "invalid_request", "the body must be a JSON object");
    else
        is_parsed = self->api->parse(self->state, body, &self->request, &self->error);
    json_decref(body);
    return is_parsed;
}

static bool charge_for_parsing(lt_driver *self, lt_string text) {
    size_t tree_bytes = lt_body_tree_bytes(text), limit = self->gateway->max_tree_bytes;
    if (tree_bytes > limit)
        return lt_http_fail(&self->error, 413, "too_large",
                            "the body has so many values that parsing it would take over %zu MiB", limit >> 20);
    return lt_lease_resize(self->lease, (1 + LT_BODY_TEXT_COPIES) * text.size + tree_bytes, &self->error);
}

static bool connect_to_daemon(lt_driver *self) {
    const latent_status *status;
    lt_http_model *model = lt_http_models_find(&self->gateway->models, self->request.model, &self->error);
    if (!model || !(self->client = lt_gateway_connect(model, self->tenant, 0, &status, &self->error)))
        return false;
    lt_http_model_name(model, status, self->reply.model);
    self->reply.context_tokens = status->max_context;
    if (!status->ready && self->request.job == LT_API_TOKENIZE)
        return lt_http_fail(&self->error, 503, "unavailable", "the model is still loading");
    if (!self->request.needs_vocabulary)
        return true;
    self->vocabulary = lt_vocabulary_hold(&model->vocabularies, self->client, status, &self->error);
    self->reply.vocabulary = self->vocabulary ? self->vocabulary->tokens : NULL;
    return self->vocabulary != NULL;
}

/* ---- Events ---- */

static size_t event_bytes(const lt_driver *self, const latent_event *event) {
    size_t text =
        event->text_size + event->reasoning_size + (event->tool_delta ? event->tool_delta->arguments_size : 0);
    size_t bytes = BYTES_PER_TEXT_BYTE * text + BYTES_PER_LOGPROB * event->logprob_count * (1 + event->top_count);
    if (event->type == LATENT_EVENT_PROMPT) /* each choice echoes it */
        return (bytes + BYTES_PER_ECHOED_TOKEN * event->token_count) * self->request.choices;
    if (event->type == LATENT_EVENT_FINISH) /* only that of a tokenize has ids */
        bytes += (self->request.needs_vocabulary ? 4 : 1) * event->token_count * BYTES_PER_ECHOED_TOKEN;
    return bytes;
}

static bool charge_for_reply(lt_driver *self) {
    return lt_lease_resize(
        self->lease, LT_ROUND_UP(self->request.kept_bytes + self->reply_bytes + 1, CHARGE_STEP_BYTES), &self->error);
}

/* A prompt's usage comes with its first token, or without one at its finish. */
static void count(lt_driver *self, size_t prompt, const latent_event *event) {
    latent_usage *sum = &self->reply.usage;
    if (self->request.job != LT_API_GENERATE) {
        sum->prompt_tokens = (uint32_t)event->token_count;
        return;
    }
    if ((event->start || event->usage) && event->choice == 0 && !self->is_counted[prompt]) {
        self->is_counted[prompt] = true;
        sum->prompt_tokens += event->start ? event->start->prompt_tokens : event->usage->prompt_tokens;
        sum->cached_tokens += event->start ? event->start->cached_tokens : event->usage->cached_tokens;
    }
    if (event->type == LATENT_EVENT_TOKENS) {
        if (sum->completion_tokens == 0) {
            self->first_token_us = lt_monotonic_us();
            self->queue_seconds = event->start ? event->start->queue_seconds : 0;
        }
        sum->completion_tokens += (uint32_t)event->token_count;
    }
    for (int i = 0; event->type == LATENT_EVENT_FINISH && i < LT_FINISH_REASONS; i++)
        self->finishes[i] += !strcmp(event->finish_reason, lt_finish_reasons[i]);
}

static int on_event(const latent_event *event, void *user) {
    lt_driver *self = user;
    if (self->error.status)
        return 0;
    if (event->type == LATENT_EVENT_ERROR) {
        lt_http_fail_from_daemon(&self->error, event->error);
        self->error.prompt_tokens = event->prompt_tokens;
        self->error.prompt_is_longer = event->prompt_is_longer;
        return 0;
    }
    self->reply_bytes += event_bytes(self, event);
    if (!charge_for_reply(self))
        return 0;
    size_t prompt = 0;
    while (self->request_ids[prompt] != event->request_id)
        prompt++;
    count(self, prompt, event);
    if (self->api->on_event)
        self->api->on_event(self->state, &self->reply, prompt, event, self->out);
    return 0;
}

static int submit_prompt(lt_driver *self, size_t index, latent_error *cause) {
    latent_request *prompt = self->request.prompts[index];
    latent_request_set_tenant(prompt, self->tenant->name, LATENT_STRLEN);
    if (self->request.job == LT_API_TOKENIZE)
        return latent_submit_tokenize(self->client, prompt, on_event, self, &self->request_ids[index], cause);
    if (self->request.choices > 1)
        latent_request_set_choices(prompt, (int32_t)self->request.choices);
    return latent_submit(self->client, prompt, on_event, self, &self->request_ids[index], cause);
}

static bool submit(lt_driver *self) {
    const lt_api_request *request = &self->request;
    latent_error cause;
    int status = 0;
    if (request->job == LT_API_DETOKENIZE)
        status = latent_submit_detokenize(self->client, request->tokens, request->token_count, on_event, self,
                                          self->request_ids, &cause);
    for (size_t i = 0; i < request->prompt_count && status == 0; i++)
        status = submit_prompt(self, i, &cause);
    return status == 0 || lt_http_fail_from_daemon(&self->error, &cause);
}

static void name_reply(lt_api_reply *reply) {
    uint64_t random[2];
    arc4random_buf(random, sizeof random);
    snprintf(reply->id, sizeof reply->id, "%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    reply->created = time(NULL);
}

bool lt_driver_start(lt_driver *driver, lt_buffer *body) {
    driver->reply.request = &driver->request;
    name_reply(&driver->reply);
    driver->state = calloc(1, driver->api->state_bytes);
    lt_string text = lt_buffer_view(body);
    bool has_started = (driver->state || lt_http_fail_no_memory(&driver->error)) && charge_for_parsing(driver, text) &&
                       parse(driver, text) && connect_to_daemon(driver) && submit(driver);
    for (size_t i = 0; i < driver->request.prompt_count; i++) {
        latent_request_free(driver->request.prompts[i]);
        driver->request.prompts[i] = NULL;
    }
    free(driver->request.tokens);
    driver->request.tokens = NULL;
    lt_buffer_release(body);
    lt_body_return_memory(driver->lease->bytes);
    /* Until the first event, a copy of the text may wait for the daemon to read it, or to be echoed. */
    lt_lease_resize(driver->lease, has_started ? text.size : 0, &driver->error);
    return has_started;
}

/* ---- Waiting ---- */

/* The status that came with the connection has no context length if the model was still loading. */
static void add_context_length(lt_driver *self) {
    const latent_status *status;
    if (self->error.prompt_tokens && latent_get_status(self->client, &status, NULL) == 0)
        self->error.context_tokens = status->max_context;
}

lt_driver_state lt_driver_wait(lt_driver *driver) {
    bool streams = driver->request.streams;
    if (streams)
        driver->reply_bytes = 0;
    int64_t deadline_us = lt_deadline_in(driver->gateway->keep_alive_ms);
    while (!driver->error.status && lt_driver_is_in_flight(driver)) {
        if (streams && driver->out->size == 0 && lt_ms_until(deadline_us) == 0)
            lt_buffer_put(driver->out, ": keep-alive\n\n");
        if (driver->out->size > 0 || driver->out->failed)
            return LT_DRIVER_RUNNING;
        struct pollfd fds[] = {{latent_fd(driver->client), POLLIN, 0}, {driver->lease->fd, POLLRDHUP, 0}};
        if (poll(fds, LT_COUNT(fds), streams ? lt_ms_until(deadline_us) : -1) < 0 && errno != EINTR)
            lt_http_fail_no_memory(&driver->error);
        if (fds[1].revents)
            return LT_DRIVER_ABANDONED;
        latent_dispatch(driver->client, NULL); /* a lost connection comes as each request's error */
    }
    if (driver->error.status) {
        add_context_length(driver);
        return LT_DRIVER_FAILED;
    }
    driver->api->finish(driver->state, &driver->reply, driver->out);
    return LT_DRIVER_FINISHED;
}

void lt_driver_end_stream(lt_driver *driver) {
    lt_http_error_find_param(&driver->error, driver->api->own_keys);
    driver->api->write_error(driver->state, &driver->reply, &driver->error, driver->out);
}

void lt_driver_describe(const lt_driver *driver, int64_t arrival_us, lt_http_outcome *outcome) {
    outcome->model = driver->reply.model;
    if (driver->request.job != LT_API_GENERATE)
        return;
    outcome->usage = driver->reply.usage;
    memcpy(outcome->finishes, driver->finishes, sizeof driver->finishes);
    outcome->finishes[LT_FINISH_CANCELLED] += outcome->status == LT_HTTP_ABANDONED && lt_driver_is_in_flight(driver);
    outcome->queue_seconds = driver->queue_seconds;
    outcome->first_token_seconds = driver->first_token_us ? 1e-6 * (double)(driver->first_token_us - arrival_us) : 0;
}

bool lt_driver_is_in_flight(const lt_driver *driver) {
    return driver->client && latent_in_flight(driver->client) > 0;
}

void lt_driver_release(lt_driver *driver) {
    latent_close(driver->client);
    lt_vocabulary_drop(driver->vocabulary);
    if (driver->state && driver->api->release)
        driver->api->release(driver->state);
    free(driver->state);
}
