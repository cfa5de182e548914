#include "client/http/server.h"

#include "base/clock.h"
#include "base/integer.h"
#include "client/http/access.h"
#include "client/http/api/anthropic/response.h"
#include "client/http/api/openai/response.h"
#include "client/http/api/responses/response.h"
#include "client/http/api/tokenize.h"
#include "client/http/body.h"
#include "client/http/driver.h"
#include "client/http/journal.h"

#include <microhttpd.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { IDLE_SECONDS = 75, STREAM_BLOCK_BYTES = 16 << 10 };

/* Connections that were evicted count for libmicrohttpd until their threads have ended. */
enum { CLOSING_CONNECTIONS = 256 };

static const lt_api *const apis[] = {&lt_openai_chat,        &lt_openai_completions,     &lt_openai_responses,
                                     &lt_anthropic_messages, &lt_anthropic_count_tokens, &lt_vllm_tokenize,
                                     &lt_vllm_detokenize};

/* API is a POST to one of `apis`, and PREFLIGHT a browser's OPTIONS. The rest are a GET. */
typedef enum route { UNKNOWN, HEALTH, METRICS, MODELS, API, PREFLIGHT } route;

static const char *const route_names[] = {[UNKNOWN] = "unknown",
                                          [HEALTH] = "/health",
                                          [METRICS] = "/metrics",
                                          [MODELS] = "/v1/models",
                                          [PREFLIGHT] = "preflight"};

typedef struct connection_state {
    lt_caller caller;
    lt_http_lease lease;
    char address[48]; /* numeric; empty on a Unix socket */
} connection_state;

/* A request and its response. */
typedef struct exchange {
    lt_gateway *gateway;
    struct MHD_Connection *connection;
    connection_state *shared; /* with the connection's other requests */
    route route;
    const lt_api *api;     /* with the route API */
    char unknown_path[64]; /* with the route UNKNOWN, if it may be logged */
    int64_t arrival_us;
    unsigned status; /* once a response is queued */
    lt_tenant tenant;
    lt_http_error refusal; /* sent once the body has gone by, since many clients read nothing before that */
    bool closes_connection;
    lt_buffer body, out;
    size_t received, sent;
    lt_driver driver;
    lt_driver_state state;
} exchange;

static const char *header(const exchange *self, const char *name) {
    return MHD_lookup_connection_value(self->connection, MHD_HEADER_KIND, name);
}

static bool is_origin_allowed(const exchange *self) {
    return lt_access_allows_origin(self->gateway, header(self, "Origin"));
}

static const char *method_of(const exchange *self) {
    return self->route == API ? "POST" : "GET";
}

/* ---- Responses ---- */

static enum MHD_Result respond(exchange *self, unsigned status, const char *type, struct MHD_Response *response) {
    if (!response)
        return MHD_NO;
    const char *const headers[][2] = {
        {"Content-Type", type},
        {"Cache-Control", "no-store"},
        {"X-Accel-Buffering", self->driver.request.streams ? "no" : NULL}, /* or nginx holds events and comments back */
        {"Connection", self->gateway->is_stopping || self->closes_connection ? "close" : NULL},
        {"WWW-Authenticate", status == 401 ? "Bearer" : NULL},
        {"Allow", status == 405 ? method_of(self) : NULL},
        {"Retry-After", status == 429 || status == 503 ? "1" : NULL},
        {"Access-Control-Allow-Origin", is_origin_allowed(self) ? self->gateway->allowed_origin : NULL},
        {"Access-Control-Allow-Headers",
         self->route == PREFLIGHT ? header(self, "Access-Control-Request-Headers") : NULL},
    };
    for (size_t i = 0; i < LT_COUNT(headers); i++)
        if (headers[i][1])
            MHD_add_response_header(response, headers[i][0], headers[i][1]);
    self->gateway->metrics.responses[self->status = status]++;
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

static enum MHD_Result respond_with_error(exchange *self, lt_http_error *error) {
    /* Anthropic's clients name themselves in a header, which is all that tells them apart on the common routes. */
    const lt_api *api = self->api                           ? self->api
                        : header(self, "anthropic-version") ? &lt_anthropic_messages
                                                            : &lt_openai_chat;
    lt_http_error_find_param(error, api->own_keys);
    lt_buffer_release(&self->out);
    api->write_error(NULL, NULL, error, &self->out);
    return respond_with_buffer(self, error->status, "application/json");
}

/* Time spent waiting for the daemon is not the caller's idleness. Setting a timeout anew also restarts its clock. */
static void restart_idle_clock(const exchange *self) {
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    MHD_set_connection_option(self->connection, MHD_CONNECTION_OPTION_TIMEOUT, (unsigned)IDLE_SECONDS);
}

static void wait_for_output(exchange *self) {
    self->sent = self->out.size = 0;
    self->state = lt_driver_wait(&self->driver);
    restart_idle_clock(self);
}

static ssize_t read_stream(void *user, uint64_t position, char *into, size_t room) {
    (void)position;
    exchange *self = user;
    if (self->sent == self->out.size && !self->out.failed) {
        if (self->state != LT_DRIVER_RUNNING)
            return MHD_CONTENT_READER_END_OF_STREAM;
        wait_for_output(self);
        if (self->state == LT_DRIVER_FAILED)
            lt_driver_end_stream(&self->driver);
    }
    if (self->state == LT_DRIVER_ABANDONED || self->out.failed)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = LT_MIN(room, self->out.size - self->sent);
    memcpy(into, self->out.bytes + self->sent, size);
    self->sent += size;
    return (ssize_t)size;
}

/* A stream's status waits for its first event or keep-alive comment, so that the daemon's refusal is an HTTP error. */
static enum MHD_Result answer_api(exchange *self) {
    self->driver = (lt_driver){.gateway = self->gateway,
                               .api = self->api,
                               .tenant = &self->tenant,
                               .lease = &self->shared->lease,
                               .out = &self->out};
    if (!lt_driver_start(&self->driver, &self->body))
        return respond_with_error(self, &self->driver.error);
    wait_for_output(self);
    if (self->state == LT_DRIVER_ABANDONED)
        return MHD_NO;
    if (self->state == LT_DRIVER_FAILED)
        return respond_with_error(self, &self->driver.error);
    if (!self->driver.request.streams)
        return respond_with_buffer(self, 200, "application/json");
    return respond(self, 200, "text/event-stream; charset=utf-8",
                   MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_stream, self, NULL));
}

static enum MHD_Result answer(exchange *self, const char *path) {
    if (self->refusal.status)
        return respond_with_error(self, &self->refusal);
    if (self->route == API)
        return answer_api(self);
    if (self->route == PREFLIGHT)
        return respond_with_buffer(self, 204, NULL);
    if (self->route == METRICS) {
        lt_gateway_metrics(self->gateway, &self->tenant, &self->out);
        return respond_with_buffer(self, 200, "text/plain; version=0.0.4; charset=utf-8");
    }
    size_t id_start = strlen(route_names[MODELS]) + 1;
    const char *id = strlen(path) > id_start ? path + id_start : NULL;
    bool is_fine = self->route == HEALTH
                       ? lt_gateway_health(self->gateway, &self->out, &self->refusal)
                       : lt_gateway_models(self->gateway, &self->tenant, id, &self->out, &self->refusal);
    return is_fine ? respond_with_buffer(self, 200, "application/json") : respond_with_error(self, &self->refusal);
}

/* ---- Requests ---- */

/* An operator needs to know which route a client misses. A path may hold anything, so only a plain one is kept. */
static void note_unknown_path(exchange *self, const char *path) {
    if (strlen(path) < sizeof self->unknown_path && !path[strspn(path, "abcdefghijklmnopqrstuvwxyz0123456789/_-.")] &&
        !lt_may_hold_a_key(path))
        snprintf(self->unknown_path, sizeof self->unknown_path, "%s", path);
}

static void find_route(exchange *self, const char *path) {
    for (size_t i = 0; i < LT_COUNT(apis); i++)
        if (!strcmp(path, apis[i]->route))
            self->api = apis[i];
    size_t length = strlen(route_names[MODELS]);
    if (self->api)
        self->route = API;
    else if (!strcmp(path, route_names[HEALTH]))
        self->route = HEALTH;
    else if (!strcmp(path, route_names[METRICS]))
        self->route = METRICS;
    else if (!strncmp(path, route_names[MODELS], length) && (!path[length] || path[length] == '/'))
        self->route = MODELS;
    else
        note_unknown_path(self, path);
}

static bool admit(exchange *self, const char *path, const char *method) {
    lt_http_error *refusal = &self->refusal;
    find_route(self, path);
    if (!lt_access_check_site(self->gateway, header(self, "Host"), header(self, "Origin"), refusal))
        return false;
    if (is_origin_allowed(self) && !strcmp(method, "OPTIONS")) {
        self->route = PREFLIGHT;
        return true;
    }
    /* The caller is identified first, so that the log says whose request had a wrong route. */
    bool is_admitted =
        self->route == HEALTH || lt_access_admit(self->gateway, &self->shared->caller, header(self, "Authorization"),
                                                 header(self, "x-api-key"), &self->tenant, refusal);
    if (self->route == UNKNOWN)
        return lt_http_fail(refusal, 404, "not_found", "there is no route %.200s", path);
    if (strcmp(!strcmp(method, "HEAD") ? "GET" : method, method_of(self)) != 0)
        return lt_http_fail(refusal, 405, "method_not_allowed", "this route takes %s", method_of(self));
    if (self->route == HEALTH || !is_admitted)
        return is_admitted;
    self->closes_connection = !lt_lease_claim(&self->shared->lease, self->tenant.name, refusal);
    return !self->closes_connection;
}

static void drop_body(exchange *self) {
    lt_buffer_release(&self->body);
    lt_lease_resize(&self->shared->lease, 0, &self->refusal);
}

static void check_size(exchange *self, size_t size) {
    size_t limit = self->gateway->max_body_bytes;
    if (!self->refusal.status && size > limit)
        lt_http_fail(&self->refusal, 413, "too_large", "the body is over the limit of %zu MiB", limit >> 20);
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
        return respond_with_error(self, &self->refusal);
    return MHD_YES;
}

static enum MHD_Result receive_body(exchange *self, const char *bytes, size_t size) {
    self->received += size;
    check_size(self, self->received);
    if (!self->refusal.status && self->route == API &&
        lt_lease_resize(&self->shared->lease, self->received, &self->refusal)) {
        lt_buffer_add(&self->body, bytes, size);
        if (self->body.failed)
            lt_http_fail_no_memory(&self->refusal);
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
        connection_state *shared =
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
        if (!shared || !(*state = self = calloc(1, sizeof *self)))
            return MHD_NO;
        self->shared = shared;
        self->gateway = user;
        self->connection = connection;
        self->arrival_us = lt_monotonic_us();
        self->gateway->metrics.active_requests++;
        return receive_headers(self, path, method);
    }
    size_t piece = *size;
    *size = 0;
    return piece > 0 ? receive_body(self, bytes, piece) : answer(self, path);
}

static void report(const exchange *self, bool was_completed) {
    const lt_http_error *error = self->refusal.status ? &self->refusal : &self->driver.error;
    /* Clients often hang up as soon as they have read a stream's last event, which is not abandoning it. */
    bool is_abandoned = !error->status && !was_completed && (!self->status || lt_driver_is_in_flight(&self->driver));
    lt_http_outcome outcome = {
        .caller = self->tenant.label,
        .address = self->shared->address,
        .route = self->route == API ? self->api->route : route_names[self->route],
        .path = self->unknown_path,
        .status = is_abandoned    ? LT_HTTP_ABANDONED
                  : error->status ? error->status
                                  : self->status,
        .cause = is_abandoned ? "abandoned" : error->code,
        .param = error->param,
        .is_probe = self->route == HEALTH || self->route == METRICS,
        .seconds = 1e-6 * (double)(lt_monotonic_us() - self->arrival_us),
    };
    lt_driver_describe(&self->driver, self->arrival_us, &outcome);
    lt_http_metrics_count(&self->gateway->metrics, &outcome);
    lt_journal_request(&outcome);
}

static void on_end(void *user, struct MHD_Connection *connection, void **state, enum MHD_RequestTerminationCode how) {
    (void)connection;
    lt_gateway *gateway = user;
    exchange *self = *state;
    if (!self)
        return;
    report(self, how == MHD_REQUEST_TERMINATED_COMPLETED_OK);
    size_t held_bytes = self->shared->lease.bytes;
    lt_driver_release(&self->driver);
    lt_buffer_release(&self->out);
    drop_body(self);
    free(self);
    lt_body_return_memory(held_bytes);
    *state = NULL;
    gateway->metrics.active_requests--;
}

/* Called before a connection's thread starts, and after it has ended but before the socket is closed. */
static void on_connection(void *user, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode what) {
    lt_gateway *gateway = user;
    connection_state *shared = *state;
    if (what == MHD_CONNECTION_NOTIFY_STARTED && (*state = shared = calloc(1, sizeof *shared))) {
        shared->caller.fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        const struct sockaddr *from =
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
        if (!gateway->listens_on_unix_socket)
            getnameinfo(from, from->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6),
                        shared->address, sizeof shared->address, NULL, 0, NI_NUMERICHOST);
        lt_lease_begin(&shared->lease, &gateway->quota, shared->caller.fd);
    } else if (what == MHD_CONNECTION_NOTIFY_CLOSED && shared) {
        lt_lease_end(&shared->lease);
        lt_peer_release(&shared->caller.peer);
        free(shared);
    }
}

struct MHD_Daemon *lt_http_start(lt_gateway *gateway, int listener) {
    unsigned connections = (unsigned)gateway->quota.max_connections + LT_SPARE_CONNECTIONS + CLOSING_CONNECTIONS;
    return MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
                            on_request, gateway, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_COMPLETED,
                            on_end, gateway, MHD_OPTION_NOTIFY_CONNECTION, on_connection, gateway,
                            MHD_OPTION_CONNECTION_LIMIT, connections, MHD_OPTION_CONNECTION_TIMEOUT,
                            (unsigned)IDLE_SECONDS, MHD_OPTION_END);
}

void lt_http_quiesce(struct MHD_Daemon *server) {
    MHD_quiesce_daemon(server);
}

void lt_http_stop(struct MHD_Daemon *server) {
    MHD_stop_daemon(server);
}
