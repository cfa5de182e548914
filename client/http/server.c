#include "client/http/server.h"

#include "base/integer.h"
#include "client/http/api/openai/response.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>

enum { IDLE_SECONDS = 75, STREAM_BLOCK_BYTES = 16 << 10 };

/* Of the largest size; together they bound the memory that requests take before they reach the daemon. */
enum { BODIES_AT_ONCE = 16, LEAST_BODY_BUDGET = 256 << 20 };

typedef enum route { HEALTH, METRICS, MODELS, MODEL, CHAT, COMPLETIONS, PREFLIGHT } route;

static const char model_prefix[] = "/v1/models/";

static const struct {
    const char *path, *method;
} routes[] = {
    [HEALTH] = {"/health", "GET"},
    [METRICS] = {"/metrics", "GET"},
    [MODELS] = {"/v1/models", "GET"},
    [MODEL] = {model_prefix, "GET"},
    [CHAT] = {"/v1/chat/completions", "POST"},
    [COMPLETIONS] = {"/v1/completions", "POST"},
};

/* A request and its response. */
typedef struct exchange {
    lt_gateway *gateway;
    struct MHD_Connection *connection;
    route route;
    lt_tenant tenant;
    lt_problem refusal; /* sent once the body has gone by, since many clients read nothing before that */
    lt_buffer body, out;
    size_t received, held, sent;
    lt_completion completion;
} exchange;

static const char *header(const exchange *self, const char *name) {
    return MHD_lookup_connection_value(self->connection, MHD_HEADER_KIND, name);
}

static bool is_origin_allowed(const exchange *self) {
    const char *origin = header(self, "Origin"), *allowed = self->gateway->allowed_origin;
    return origin && allowed && (!strcmp(allowed, "*") || !strcmp(allowed, origin));
}

/* Responses */

static enum MHD_Result respond(exchange *self, unsigned status, const char *type, struct MHD_Response *response) {
    if (!response)
        return MHD_NO;
    const char *const headers[][2] = {
        {"Content-Type", type},
        {"Cache-Control", "no-store"},
        {"Connection", self->gateway->is_stopping ? "close" : NULL},
        {"WWW-Authenticate", status == 401 ? "Bearer" : NULL},
        {"Allow", status == 405 ? routes[self->route].method : NULL},
        {"Retry-After", status == 429 || status == 503 ? "1" : NULL},
        {"Access-Control-Allow-Origin", is_origin_allowed(self) ? self->gateway->allowed_origin : NULL},
        {"Access-Control-Allow-Headers",
         self->route == PREFLIGHT ? header(self, "Access-Control-Request-Headers") : NULL},
    };
    for (size_t i = 0; i < LT_COUNT(headers); i++)
        if (headers[i][1])
            MHD_add_response_header(response, headers[i][0], headers[i][1]);
    self->gateway->responses[status]++;
    enum MHD_Result result = MHD_queue_response(self->connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result respond_with_buffer(exchange *self, unsigned status, const char *type) {
    if (self->out.failed)
        return MHD_NO;
    return respond(self, status, type,
                   MHD_create_response_from_buffer(self->out.size, self->out.bytes, MHD_RESPMEM_PERSISTENT));
}

static enum MHD_Result respond_with_problem(exchange *self, const lt_problem *problem) {
    lt_buffer_release(&self->out);
    lt_problem_write(&self->out, problem);
    return respond_with_buffer(self, problem->status, "application/json");
}

/* Time spent waiting for the daemon is not the caller's idleness. Setting a timeout anew also restarts its clock. */
static void restart_idle_clock(const exchange *self) {
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT, (unsigned)IDLE_SECONDS);
}

static bool wait_for_output(exchange *self) {
    int caller = MHD_get_connection_info(self->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    bool has_output = lt_completion_wait(&self->completion, caller);
    restart_idle_clock(self);
    return has_output;
}

static ssize_t read_stream(void *user, uint64_t position, char *into, size_t room) {
    (void)position;
    exchange *self = user;
    if (self->sent == self->out.size) {
        if (self->completion.has_ended)
            return MHD_CONTENT_READER_END_OF_STREAM;
        self->sent = self->out.size = 0;
        wait_for_output(self);
        lt_completion_write_events(&self->completion, &self->out);
    }
    if (self->completion.is_abandoned || self->out.failed)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = LT_MIN(room, self->out.size - self->sent);
    memcpy(into, self->out.bytes + self->sent, size);
    self->sent += size;
    return (ssize_t)size;
}

static void drop_body(exchange *self) {
    self->gateway->held_body_bytes -= self->held;
    self->held = 0;
    lt_buffer_release(&self->body);
}

/* Even a stream's status waits for its first token, so that a refusal by the daemon is an HTTP error. */
static enum MHD_Result complete(exchange *self) {
    lt_completion *completion = &self->completion;
    bool has_started = lt_completion_start(completion, self->gateway, &self->tenant, self->route == CHAT, &self->body);
    drop_body(self);
    if (!has_started || !wait_for_output(self))
        return completion->is_abandoned ? MHD_NO : respond_with_problem(self, &completion->problem);
    if (completion->order.streams)
        return respond(
            self, 200, "text/event-stream; charset=utf-8",
            MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream, self, NULL));
    lt_completion_write_whole(completion, &self->out);
    return respond_with_buffer(self, 200, "application/json");
}

static enum MHD_Result answer(exchange *self, const char *path) {
    if (self->refusal.status)
        return respond_with_problem(self, &self->refusal);
    if (self->route == CHAT || self->route == COMPLETIONS)
        return complete(self);
    if (self->route == PREFLIGHT)
        return respond_with_buffer(self, 204, NULL);
    if (self->route == METRICS) {
        lt_gateway_metrics(self->gateway, &self->out);
        return respond_with_buffer(self, 200, "text/plain; version=0.0.4; charset=utf-8");
    }
    const char *id = self->route == MODEL && strcmp(path, model_prefix) != 0 ? path + strlen(model_prefix) : NULL;
    bool is_fine = self->route == HEALTH ? lt_gateway_health(self->gateway, &self->out, &self->refusal)
                                         : lt_gateway_models(self->gateway, id, &self->out, &self->refusal);
    return is_fine ? respond_with_buffer(self, 200, "application/json") : respond_with_problem(self, &self->refusal);
}

/* Requests */

static bool find_route(exchange *self, const char *path, const char *method) {
    for (size_t i = 0; i < LT_COUNT(routes); i++) {
        if (i == MODEL ? strncmp(path, model_prefix, strlen(model_prefix)) != 0 : strcmp(path, routes[i].path) != 0)
            continue;
        self->route = (route)i;
        if (!strcmp(!strcmp(method, "HEAD") ? "GET" : method, routes[i].method))
            return true;
        return lt_problem_set(&self->refusal, 405, "method_not_allowed", "this route takes %s", routes[i].method);
    }
    return lt_problem_set(&self->refusal, 404, "not_found", "there is no route %.200s", path);
}

static bool admit(exchange *self, const char *path, const char *method) {
    const lt_keys *keys = &self->gateway->keys;
    if (is_origin_allowed(self) && !strcmp(method, "OPTIONS")) {
        self->route = PREFLIGHT;
        return true;
    }
    /* Any web page can make a browser post to loopback. */
    if (keys->count == 0 && header(self, "Origin") && !is_origin_allowed(self))
        return lt_problem_set(&self->refusal, 403, "origin_not_allowed", "requests from web pages need --allow-origin");
    if (!find_route(self, path, method))
        return false;
    return self->route == HEALTH || lt_keys_admit(keys, header(self, "Authorization"), &self->tenant) ||
           lt_problem_set(&self->refusal, 401, "invalid_api_key",
                          "send a valid API key as 'Authorization: Bearer KEY'");
}

static void check_size(exchange *self, size_t size) {
    size_t limit = self->gateway->max_body_bytes;
    if (!self->refusal.status && size > limit)
        lt_problem_set(&self->refusal, 413, "too_large", "the body is over the limit of %zu MiB", limit >> 20);
}

static bool is_too_much_to_skip(const exchange *self, size_t size) {
    return size > 2 * self->gateway->max_body_bytes;
}

static enum MHD_Result receive_headers(exchange *self, const char *path, const char *method) {
    const char *length = header(self, "Content-Length");
    size_t size = length ? strtoull(length, NULL, 10) : 0;
    if (admit(self, path, method))
        check_size(self, size);
    if (self->refusal.status && (is_too_much_to_skip(self, size) || header(self, "Expect")))
        return respond_with_problem(self, &self->refusal);
    return MHD_YES;
}

static enum MHD_Result receive_body(exchange *self, const char *bytes, size_t size) {
    lt_gateway *gateway = self->gateway;
    self->received += size;
    check_size(self, self->received);
    if (!self->refusal.status && (self->route == CHAT || self->route == COMPLETIONS)) {
        self->held += size;
        gateway->held_body_bytes += size;
        if (gateway->held_body_bytes > LT_MAX(BODIES_AT_ONCE * gateway->max_body_bytes, LEAST_BODY_BUDGET))
            lt_problem_set(&self->refusal, 429, "overloaded", "too many large requests are arriving at once");
        lt_buffer_add(&self->body, bytes, size);
        if (self->body.failed)
            lt_problem_no_memory(&self->refusal);
    }
    if (self->refusal.status)
        drop_body(self);
    return is_too_much_to_skip(self, self->received) ? MHD_NO : MHD_YES;
}

/* Called with the headers, with each piece of the body, and once more after it. */
static enum MHD_Result on_request(void *user, struct MHD_Connection *connection, const char *path, const char *method,
                                  const char *version, const char *bytes, size_t *size, void **state) {
    (void)version;
    exchange *self = *state;
    if (!self) {
        if (!(*state = self = calloc(1, sizeof *self)))
            return MHD_NO;
        self->gateway = user;
        self->connection = connection;
        self->gateway->active_requests++;
        return receive_headers(self, path, method);
    }
    size_t piece = *size;
    *size = 0;
    return piece > 0 ? receive_body(self, bytes, piece) : answer(self, path);
}

static void on_end(void *user, struct MHD_Connection *connection, void **state, enum MHD_RequestTerminationCode how) {
    (void)connection;
    lt_gateway *gateway = user;
    exchange *self = *state;
    if (!self)
        return;
    /* Clients often hang up as soon as they have read the stream's last event. */
    gateway->abandoned_requests += how != MHD_REQUEST_TERMINATED_COMPLETED_OK && self->completion.client &&
                                   latent_in_flight(self->completion.client) > 0;
    lt_completion_release(&self->completion);
    drop_body(self);
    lt_buffer_release(&self->out);
    free(self);
    *state = NULL;
    gateway->active_requests--;
}

struct MHD_Daemon *lt_http_start(lt_gateway *gateway, int listener) {
    return MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
                            on_request, gateway, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_COMPLETED,
                            on_end, gateway, MHD_OPTION_CONNECTION_LIMIT, gateway->max_connections,
                            MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_END);
}

void lt_http_quiesce(struct MHD_Daemon *server) {
    MHD_quiesce_daemon(server);
}

void lt_http_stop(struct MHD_Daemon *server) {
    MHD_stop_daemon(server);
}
