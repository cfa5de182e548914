/* The life of clients and requests. A request waits for the model, is prepared here or by a worker, and is scheduled.
 * Its client can be done with it at any point; it is freed when the workers or the engine have handed it back. */
#include "daemon/service.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/watchdog.h"
#include "daemon/log.h"
#include "daemon/requests/conversation.h"
#include "daemon/requests/events.h"
#include "daemon/requests/quota.h"
#include "daemon/requests/workers.h"
#include "daemon/sleep.h"

enum { MAX_CLIENT_REQUESTS = 4096, UPDATES_BATCH = 256 };

static const char stopping_message[] = "latentd is stopping or restarting";

LIST_HEAD(request_list, lt_request);

struct lt_client {
    lt_connection *connection;
    uid_t uid;
    bool shares_cache;
    struct request_list requests; /* those that are owed a final event */
    int request_count;            /* of their choices */
    bool has_no_share;            /* it named a tenant that has its share of the connections already */
    lt_conversations conversations;
    bool is_paused;
    int64_t deadline_ms;
    TAILQ_ENTRY(lt_client) paused_link;
};

typedef struct service {
    const lt_config *config;
    lt_server *server;
    lt_engine *engine;
    const lt_served *served; /* NULL while loading, and `workers` with it */
    lt_workers *workers;
    struct request_list requests;
    struct lt_request_queue early;  /* came during loading */
    TAILQ_HEAD(, lt_client) paused; /* by deadline */
    lt_quotas quotas;
    lt_metrics metrics;
    uint32_t clients, unscheduled;
    lt_watchdog watchdog;
    lt_sleep sleep;
    int stop_fd;
    int stop_signals;          /* with any, new requests are refused */
    int64_t drain_deadline_ms; /* 0 until it drains */
} service;

/* ---- Requests ---- */

/* Detaches a request from its client, and stops the work on it. */
static void close_request(service *self, lt_request *request) {
    LIST_REMOVE(request, client_link);
    lt_quota_close(request);
    request->client->request_count -= request->choices;
    request->client = NULL;
    atomic_store_explicit(&request->is_closed, true, memory_order_relaxed);
    if (request->is_scheduled)
        lt_engine_cancel(self->engine, request->sequence);
    else
        self->unscheduled--;
}

static void fail_request(service *self, lt_request *request, Lt__ErrorCode code, const char *message) {
    lt_connection_send_error(request->client->connection, request->id, code, message);
    close_request(self, request);
}

static void fail_all_requests(service *self, Lt__ErrorCode code, const char *message) {
    lt_request *request;
    LIST_FOREACH(request, &self->requests, service_link) {
        if (request->client)
            fail_request(self, request, code, message);
    }
}

static void forget_request(lt_request *request) {
    LIST_REMOVE(request, service_link);
    lt_quota_release(request);
    lt_request_free(request);
}

static void enlist(service *self, lt_client *client, lt_request *request) {
    lt_metrics_note_arrival(&self->metrics, request);
    request->client = client;
    self->unscheduled++;
    LIST_INSERT_HEAD(&client->requests, request, client_link);
    LIST_INSERT_HEAD(&self->requests, request, service_link);
}

static void schedule(service *self, lt_request *request) {
    request->is_scheduled = true;
    self->unscheduled--;
    request->sequence->owner = request;
    request->sequence->paused = request->client->is_paused;
    lt_sleep_note_request(&self->sleep);
    lt_engine_add(self->engine, request->sequence);
}

/* Makes each further choice a request of its own. They wait until the first has put the prompt in the prefix cache. */
static void split_choices(service *self, lt_request *first) {
    STAILQ_CONCAT(&first->followers, &first->other_choices);
    lt_request *choice;
    STAILQ_FOREACH(choice, &first->followers, queue_link) {
        lt_quota_split(first, choice);
        enlist(self, first->client, choice);
        choice->noted_seconds = first->noted_seconds;
    }
}

static void start_followers(service *self, lt_request *first) {
    for (lt_request *choice; (choice = STAILQ_FIRST(&first->followers));) {
        STAILQ_REMOVE_HEAD(&first->followers, queue_link);
        if (choice->client)
            schedule(self, choice);
        else
            forget_request(choice);
    }
}

static void take_prepared(service *self, lt_request *request) {
    lt_client *client = request->client;
    if (client && request->sequence && !request->refusal) {
        lt_quota_recharge(self->config, request);
        self->metrics.refused_requests += request->refusal != 0;
    }
    if (client && request->sequence && !request->refusal) {
        split_choices(self, request);
        schedule(self, request);
        return;
    }
    if (client) {
        if (request->refusal)
            lt_send_refusal(client->connection, request);
        else
            lt_send_tokenized(client->connection, request);
        close_request(self, request);
    }
    forget_request(request);
}

static void prepare(service *self, lt_request *request) {
    if (!self->served) {
        STAILQ_INSERT_TAIL(&self->early, request, queue_link);
    } else if (lt_request_is_small(request)) {
        lt_request_prepare(request, self->served);
        take_prepared(self, request);
    } else {
        lt_workers_give(self->workers, request);
    }
}

static lt_request *find_request(lt_client *client, uint64_t id) {
    lt_request *request = LIST_FIRST(&client->requests);
    while (request && request->id != id)
        request = LIST_NEXT(request, client_link);
    return request;
}

/* Returns whether it has taken the message. */
static bool open_request(service *self, lt_client *client, Lt__Request *message) {
    if (find_request(client, message->id)) {
        lt_connection_close(client->connection, "it reused the id of a request in flight");
        return false;
    }
    if (self->stop_signals) {
        lt_connection_send_error(client->connection, message->id, LT__ERROR_CODE__UNAVAILABLE, stopping_message);
        return false;
    }
    if (self->sleep.is_ordered && message->kind_case == LT__REQUEST__KIND_GENERATE) {
        lt_connection_send_error(client->connection, message->id, LT__ERROR_CODE__UNAVAILABLE, lt_asleep_message);
        return false;
    }
    if (client->request_count >= MAX_CLIENT_REQUESTS) {
        self->metrics.refused_requests++;
        lt_error error;
        lt_error_set(&error, "a connection may have %d requests in flight", MAX_CLIENT_REQUESTS);
        lt_connection_send_error(client->connection, message->id, LT__ERROR_CODE__OVERLOADED, error.message);
        return false;
    }
    lt_request *request = lt_request_new(message, client->uid);
    if (!request) {
        lt_connection_send_error(client->connection, message->id, LT__ERROR_CODE__OVERLOADED, "out of memory");
        return false;
    }
    if (request->tenant.size == 0)
        request->tenant = lt_connection_tenant(client->connection);
    if ((request->refusal = lt_quota_open(&self->quotas, self->config, request, &request->error)) < 0) {
        self->metrics.refused_requests++;
        lt_send_refusal(client->connection, request);
        lt_request_free(request);
        return true;
    }
    if ((request->refusal = lt_turn_begin(&client->conversations, request)) < 0) {
        lt_send_refusal(client->connection, request);
        lt_quota_close(request);
        lt_quota_release(request);
        lt_request_free(request);
        return true;
    }
    request->shares_cache = client->shares_cache;
    request->cache_group = self->config->cache_group;
    client->request_count += request->choices;
    enlist(self, client, request);
    prepare(self, request);
    return true;
}

static void cancel_request(service *self, lt_client *client, uint64_t id) {
    for (lt_request *request; (request = find_request(client, id));) {
        lt_send_cancelled(client->connection, request);
        close_request(self, request);
    }
}

static void set_tenant(lt_client *client, lt_string tenant) {
    if (tenant.size > LT_MAX_TENANT_BYTES || lt_connection_tenant(client->connection).size > 0)
        lt_connection_close(client->connection, "it named a second tenant, or one whose name is too long");
    else if (tenant.size > 0)
        client->has_no_share = lt_connection_set_tenant(client->connection, tenant) < 0;
}

/* ---- Clients that do not read ---- */

static void set_paused(service *self, lt_client *client, bool paused) {
    if (client->is_paused == paused)
        return;
    client->is_paused = paused;
    if (paused) {
        client->deadline_ms = lt_now_ms() + 1000 * (int64_t)self->config->stall_timeout_s;
        TAILQ_INSERT_TAIL(&self->paused, client, paused_link);
    } else {
        TAILQ_REMOVE(&self->paused, client, paused_link);
    }
    lt_request *request;
    LIST_FOREACH(request, &client->requests, client_link) {
        if (request->is_scheduled)
            lt_engine_pause(self->engine, request->sequence, paused);
    }
}

/* The connection stays open, so that the client finds out why when it reads again. */
static void fail_stalled_clients(service *self) {
    for (lt_client *client; (client = TAILQ_FIRST(&self->paused)) && client->deadline_ms <= lt_now_ms();) {
        lt_error error;
        lt_error_set(&error, "the client left its replies unread for %d s", self->config->stall_timeout_s);
        if (client->request_count)
            lt_log(LOG_NOTICE, "dropping %d requests of uid %u: %s", client->request_count, client->uid, error.message);
        while (!LIST_EMPTY(&client->requests))
            fail_request(self, LIST_FIRST(&client->requests), LT__ERROR_CODE__STALLED, error.message);
        set_paused(self, client, false);
    }
}

static int ms_to_next_deadline(const service *self) {
    int64_t deadline_ms = lt_watchdog_deadline(&self->watchdog, !LIST_EMPTY(&self->requests));
    if (!TAILQ_EMPTY(&self->paused))
        deadline_ms = LT_MIN(deadline_ms, TAILQ_FIRST(&self->paused)->deadline_ms);
    if (self->drain_deadline_ms)
        deadline_ms = LT_MIN(deadline_ms, self->drain_deadline_ms);
    if (self->served)
        deadline_ms = LT_MIN(deadline_ms, lt_sleep_deadline(&self->sleep));
    int64_t left_ms = deadline_ms - lt_now_ms();
    return left_ms < 0 ? 0 : (int)LT_MIN(left_ms, INT_MAX);
}

/* ---- The server's callbacks ---- */

static lt_status_source status_source(const service *self) {
    return (lt_status_source){self->config,      self->engine,   self->served,          self->clients,
                              self->unscheduled, &self->metrics, self->sleep.is_ordered};
}

static void *on_opened(void *context, lt_connection *connection, uid_t uid) {
    service *self = context;
    lt_client *client = malloc(sizeof *client);
    if (!client)
        return NULL;
    *client = (lt_client){.connection = connection, .uid = uid, .conversations.config = self->config};
    client->shares_cache = self->config->shares_cache && lt_connection_in_group(connection, self->config->cache_group);
    self->clients++;
    return client;
}

static void on_request(void *context, void *sender, Lt__Request *message) {
    service *self = context;
    lt_client *client = sender;
    if (client->has_no_share) {
        self->metrics.refused_requests++;
        lt_connection_send_error(client->connection, message->id, LT__ERROR_CODE__OVERLOADED,
                                 "this tenant has its share of what latentd's user-connections and user-memory allow");
        lt_message_free(message);
        return;
    }
    switch (message->kind_case) {
    case LT__REQUEST__KIND_GENERATE:
    case LT__REQUEST__KIND_TOKENIZE:
        if (open_request(self, client, message))
            return;
        break;
    case LT__REQUEST__KIND_CANCEL:
        cancel_request(self, client, message->id);
        break;
    case LT__REQUEST__KIND_STATUS: {
        lt_status_source source = status_source(self);
        lt_send_status(client->connection, message->id, &source);
        break;
    }
    case LT__REQUEST__KIND_SLEEP:
        lt_sleep_command(&self->sleep, client->connection, client->uid, message->id, message->sleep->asleep);
        break;
    case LT__REQUEST__KIND_VOCABULARY:
        lt_send_vocabulary(client->connection, message->id, self->served);
        break;
    case LT__REQUEST__KIND_FORGET:
        lt_conversations_forget(&client->conversations, message->forget->conversation);
        break;
    case LT__REQUEST__KIND_SET_TENANT:
        set_tenant(client, lt_wire_string(message->set_tenant->tenant));
        break;
    default:
        lt_connection_send_error(client->connection, message->id, LT__ERROR_CODE__UNSUPPORTED,
                                 "this kind of request is not supported by this latentd");
    }
    lt_message_free(message);
}

static void on_drained(void *context, void *client) {
    set_paused(context, client, false);
}

static void on_closed(void *context, void *closed) {
    service *self = context;
    lt_client *client = closed;
    while (!LIST_EMPTY(&client->requests))
        close_request(self, LIST_FIRST(&client->requests));
    set_paused(self, client, false);
    lt_sleep_forget(&self->sleep, client->connection, NULL);
    lt_conversations_release(&client->conversations);
    self->clients--;
    free(client);
}

static void on_log(void *context, int priority, const char *line) {
    (void)context;
    lt_log(priority, "%s", line);
}

static void on_stop(void *context) {
    service *self = context;
    struct signalfd_siginfo signal;
    self->stop_signals += read(self->stop_fd, &signal, sizeof signal) > 0;
}

static void wake_server(void *server) {
    lt_server_wake(server);
}

/* ---- The loop ---- */

static void send_update(service *self, const lt_updates *updates) {
    lt_request *request = updates->sequence->owner;
    lt_client *client = request->client;
    if (client) {
        if (lt_send_progress(client->connection, request, &updates->progress))
            close_request(self, request);
        lt_metrics_note_progress(&self->metrics, request);
        if (lt_connection_congested(client->connection))
            set_paused(self, client, true);
    }
    if (updates->progress.generated > 0 || updates->progress.outcome != LT_OUTCOME_NONE)
        start_followers(self, request);
    if (updates->progress.released)
        forget_request(request);
}

/* Sends new tokens to their clients, and returns whether there were any. Sending can make more updates, by cancelling a
 * sequence. */
static bool send_updates(service *self) {
    lt_updates updates[UPDATES_BATCH];
    int32_t count = lt_engine_take_updates(self->engine, updates, UPDATES_BATCH);
    for (int32_t i = 0; i < count; i++)
        send_update(self, &updates[i]);
    return count > 0;
}

static int become_ready(service *self, const lt_served *served, lt_error *error) {
    int status = lt_workers_start(served, self->server, &self->workers, error);
    if (status < 0)
        return status;
    self->served = served;
    lt_log_ready(self->config->model, served->device);
    for (lt_request *request; (request = STAILQ_FIRST(&self->early));) {
        STAILQ_REMOVE_HEAD(&self->early, queue_link);
        prepare(self, request);
    }
    return 0;
}

/* Whether the loop continues. After a stop signal it drains: requests may finish until the deadline, and a slow client
 * may read their last events. */
static bool keeps_serving(service *self) {
    if (!self->stop_signals)
        return true;
    uint32_t open = 0;
    const lt_request *request;
    LIST_FOREACH(request, &self->requests, service_link) {
        open += request->client != NULL;
    }
    if (self->stop_signals > 1 || !self->served || (!open && TAILQ_EMPTY(&self->paused)))
        return false;
    if (!self->drain_deadline_ms) {
        self->drain_deadline_ms = lt_now_ms() + 1000 * (int64_t)self->config->drain_timeout_s;
        lt_server_stop_accepting(self->server);
        lt_log_draining(open, self->config->drain_timeout_s);
    }
    return lt_now_ms() < self->drain_deadline_ms;
}

/* Returns whether it has failed the requests, which makes updates. */
static bool advance_sleep(service *self) {
    lt_status_source source = status_source(self);
    lt_error error;
    if (lt_sleep_advance(&self->sleep, !LIST_EMPTY(&self->requests), &source, &error) == 0)
        return false;
    fail_all_requests(self, LT__ERROR_CODE__UNAVAILABLE, error.message);
    return true;
}

static int run(service *self, lt_error *error) {
    for (bool was_busy = false; keeps_serving(self);) {
        const lt_served *served = NULL;
        int status = lt_server_turn(self->server, was_busy ? 0 : ms_to_next_deadline(self), error);
        if (status >= 0)
            status = lt_engine_check(self->engine, &served, error);
        if (status == 0)
            status = lt_watchdog_check(&self->watchdog, self->engine, error);
        if (status == 0 && served && !self->served)
            status = become_ready(self, served, error);
        if (status < 0)
            return status;
        if (!self->served)
            continue;
        for (lt_request *request; (request = lt_workers_take(self->workers));)
            take_prepared(self, request);
        fail_stalled_clients(self);
        was_busy = send_updates(self);
        was_busy |= advance_sleep(self);
    }
    return 0;
}

static int start(service *self, lt_fd_store *store, int listen_fd, lt_error *error) {
    lt_server_options options = {
        .socket_path = listen_fd < 0 ? self->config->socket : NULL,
        .listen_fd = listen_fd,
        .poller = self->config->poller,
        .user_connections = self->config->user_connections,
        .user_bytes = (size_t)self->config->user_memory_mib << 20,
        .callbacks = {on_opened, on_request, on_drained, on_closed, on_log},
        .context = self,
    };
    int status = lt_server_new(&options, &self->server, error);
    if (status < 0 || (status = lt_server_watch(self->server, self->stop_fd, on_stop, self, error)) < 0)
        return status;
    lt_log(LOG_INFO, "listening on %s with %s", listen_fd < 0 ? self->config->socket : "the socket from systemd",
           lt_server_poller_name(self->server));
    status = lt_engine_start(self->config, store, wake_server, self->server, &self->engine, error);
    self->sleep = (lt_sleep){.config = self->config, .engine = self->engine};
    return status;
}

/* Takes the status so far, with its error, and returns the final one. */
static int stop(service *self, int status, lt_error *error) {
    lt_log_stopping(status < 0 ? error->message : NULL);
    /* A model that has served will serve again after the restart. One that did not load may never. */
    Lt__ErrorCode code = status < 0 && !self->served ? LT__ERROR_CODE__INTERNAL : LT__ERROR_CODE__UNAVAILABLE;
    fail_all_requests(self, code, status < 0 ? error->message : stopping_message);
    lt_sleep_forget(&self->sleep, NULL, status < 0 ? error->message : stopping_message);
    /* A step can take long to end, so clients are woken before it is awaited. */
    if (self->engine) {
        self->stop_signals++;
        lt_server_stop_accepting(self->server);
        lt_server_turn(self->server, 0, NULL);
    }
    /* Both wake the server, so they end before it. */
    int stop_status = self->engine ? lt_engine_stop(self->engine, status == 0, error) : 0;
    if (stop_status < 0 && status == 0)
        lt_log_stopping(error->message);
    lt_workers_free(self->workers);
    lt_server_free(self->server);
    if (stop_status == -ETIMEDOUT)
        return stop_status;
    for (lt_request *next = LIST_FIRST(&self->requests), *request; (request = next);) {
        next = LIST_NEXT(request, service_link);
        lt_quota_release(request);
        lt_request_free(request);
    }
    lt_engine_free(self->engine);
    return status < 0 ? status : stop_status;
}

int lt_serve(const lt_config *config, lt_fd_store *store, int listen_fd, int stop_fd) {
    service self = {.config = config, .watchdog = lt_watchdog_start(), .stop_fd = stop_fd};
    STAILQ_INIT(&self.early);
    TAILQ_INIT(&self.paused);
    lt_error error;
    int status = start(&self, store, listen_fd, &error);
    if (status == 0)
        status = run(&self, &error);
    return stop(&self, status, &error);
}
