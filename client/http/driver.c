#include "client/http/driver.h"

#include "base/clock.h"
#include "base/integer.h"
#include "base/json_text.h"
#include "client/http/body.h"

#include <errno.h>
#include <poll.h>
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
    const lt_api_request *request = &self->request;
    const latent_status *status;
    self->client = lt_gateway_connect(self->gateway, self->tenant, 0, &status, &self->error);
    if (!self->client || !lt_gateway_model(self->gateway, status, request->model[0] ? request->model : NULL,
                                           self->reply.model, &self->error))
        return false;
    if (!request->needs_vocabulary)
        return true;
    self->vocabulary = lt_vocabulary_hold(&self->gateway->vocabularies, self->client, status, &self->error);
    self->reply.vocabulary = self->vocabulary ? self->vocabulary->tokens : NULL;
    return self->vocabulary != NULL;
}

/* ---- Events ---- */

static size_t event_bytes(const lt_driver *self, const latent_event *event) {
    size_t text = event->text_size + event->reasoning_size + (event->tool_call ? event->tool_call->arguments_size : 0);
    size_t bytes = BYTES_PER_TEXT_BYTE * text + BYTES_PER_LOGPROB * event->logprob_count * (1 + event->top_count);
    if (event->type == LATENT_EVENT_PROMPT) /* each choice echoes it */
        return (bytes + BYTES_PER_ECHOED_TOKEN * event->token_count) * self->request.choices;
    return bytes;
}

static bool charge_for_reply(lt_driver *self) {
    return lt_lease_resize(self->lease, LT_ROUND_UP(self->reply_bytes + 1, CHARGE_STEP_BYTES), &self->error);
}

static void add_usage(latent_usage *sum, const latent_event *finish) {
    sum->completion_tokens += finish->usage->completion_tokens;
    if (finish->choice == 0) {
        sum->prompt_tokens += finish->usage->prompt_tokens;
        sum->cached_tokens += finish->usage->cached_tokens;
    }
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
    if (event->type == LATENT_EVENT_FINISH)
        add_usage(&self->reply.usage, event);
    size_t prompt = 0;
    while (self->request_ids[prompt] != event->request_id)
        prompt++;
    self->api->on_event(self->state, &self->reply, prompt, event, self->out);
    return 0;
}

static bool submit(lt_driver *self) {
    for (size_t i = 0; i < self->request.prompt_count; i++) {
        latent_request *request = self->request.prompts[i];
        latent_request_set_tenant(request, self->tenant->name, LATENT_STRLEN);
        if (self->request.choices > 1)
            latent_request_set_choices(request, (int32_t)self->request.choices);
        latent_error cause;
        if (latent_submit(self->client, request, on_event, self, &self->request_ids[i], &cause) < 0)
            return lt_http_fail_from_daemon(&self->error, &cause);
    }
    return true;
}

bool lt_driver_start(lt_driver *driver, lt_buffer *body) {
    driver->reply.request = &driver->request;
    driver->state = calloc(1, driver->api->state_bytes);
    lt_string text = lt_buffer_view(body);
    bool has_started = (driver->state || lt_http_fail_no_memory(&driver->error)) && charge_for_parsing(driver, text) &&
                       parse(driver, text) && connect_to_daemon(driver) && submit(driver);
    for (size_t i = 0; i < driver->request.prompt_count; i++) {
        latent_request_free(driver->request.prompts[i]);
        driver->request.prompts[i] = NULL;
    }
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

bool lt_driver_is_in_flight(const lt_driver *driver) {
    return driver->client && latent_in_flight(driver->client) > 0;
}

void lt_driver_release(lt_driver *driver) {
    latent_close(driver->client);
    lt_vocabulary_drop(driver->vocabulary);
    if (driver->state)
        driver->api->release(driver->state);
    free(driver->state);
}
