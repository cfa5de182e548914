/* The requests in flight, and the dispatch of their events. Between dispatches the event ring is always armed, which is
 * what lets any event loop sleep on the socket. */
#include "client/lib/client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/integer.h"
#include "base/version.h"
#include "client/lib/connect.h"
#include "client/lib/conversation.h"
#include "client/lib/error.h"
#include "client/lib/event.h"
#include "client/lib/request.h"
#include "ipc/control.h"
#include "ipc/message.h"

const char *latent_version(void) {
    return LT_VERSION;
}

/* An older program's struct is shorter. A newer one's is longer, which is fine if it uses none of the new fields. */
static int read_options(const latent_options *given, latent_options *options, latent_error *error) {
    *options = (latent_options){0};
    if (!given)
        return 0;
    if (given->size < sizeof given->size)
        return lt_client_fail(error, -EINVAL, "latent_options.size must be set to sizeof(latent_options)");
    for (size_t i = sizeof *options; i < given->size; i++)
        if (((const char *)given)[i])
            return lt_client_fail(error, -ENOTSUP, "an option needs a newer libclient than " LT_VERSION);
    memcpy(options, given, LT_MIN(given->size, sizeof *options));
    return 0;
}

static void send_tenant(latent_client *client) {
    if (!client->options.tenant)
        return;
    Lt__SetTenant set = LT__SET_TENANT__INIT;
    set.tenant = (ProtobufCBinaryData){strlen(client->options.tenant), (uint8_t *)client->options.tenant};
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_SET_TENANT;
    wire.set_tenant = &set;
    lt_client_tell(client, &wire);
}

int latent_connect(const latent_options *options, latent_client **client, latent_error *error) {
    latent_options known;
    int result = read_options(options, &known, error);
    if (result)
        return result;
    latent_client *fresh = calloc(1, sizeof *fresh);
    char *path = strdup(lt_client_socket_path(&known));
    char *tenant = known.tenant ? strdup(known.tenant) : NULL;
    bool has_memory = fresh && path && (tenant || !known.tenant);
    known.socket_path = path;
    known.tenant = tenant;
    result = has_memory ? lt_client_connect(&known, &fresh->channel, error)
                        : lt_client_fail(error, -ENOMEM, "out of memory");
    if (result < 0) {
        free(tenant);
        free(path);
        free(fresh);
        return result;
    }
    fresh->socket = result;
    fresh->options = known;
    send_tenant(fresh);
    *client = fresh;
    return 0;
}

void latent_close(latent_client *client) {
    if (!client)
        return;
    lt_conversations_orphan(client);
    close(client->socket);
    lt_channel_destroy(&client->channel);
    lt_message_free(client->status_reply);
    free(client->calls);
    free((char *)client->options.socket_path);
    free((char *)client->options.tenant);
    free(client);
}

int latent_fd(const latent_client *client) {
    return client->socket;
}

size_t latent_in_flight(const latent_client *client) {
    return client->call_count;
}

/* Marks the connection as lost. Shutting the socket down makes the daemon cancel our requests, and makes it readable,
 * so that the next dispatch fails the calls in flight. */
static void lose_connection(latent_client *client, int failure) {
    if (client->lost.number)
        return;
    if (failure == -ECONNRESET)
        lt_client_error_set(&client->lost, failure, "latentd stopped or closed the connection");
    else if (failure == -EPROTO || failure == -EBADMSG || failure == -EMSGSIZE)
        lt_client_error_set(&client->lost, -EPROTO, "the memory shared with latentd holds a corrupt message");
    else
        lt_client_error_set(&client->lost, failure, "lost the connection to latentd: %s", strerror(-failure));
    shutdown(client->socket, SHUT_RDWR);
}

static void ring_if_owed(latent_client *client) {
    if (lt_channel_owes_doorbell(&client->channel))
        lt_doorbell_ring(client->socket);
}

static int reserve_call(latent_client *client) {
    if (client->call_count < client->call_capacity)
        return 0;
    size_t capacity = 2 * client->call_capacity + 8;
    lt_client_call *calls = reallocarray(client->calls, capacity, sizeof *calls);
    if (!calls)
        return -ENOMEM;
    client->calls = calls;
    client->call_capacity = capacity;
    return 0;
}

static int compare_call(const void *key, const void *element) {
    uint64_t wanted = *(const uint64_t *)key, id = ((const lt_client_call *)element)->id;
    return (wanted > id) - (wanted < id);
}

lt_client_call *lt_client_find_call(const latent_client *client, uint64_t id) {
    if (client->call_count == 0)
        return NULL;
    return bsearch(&id, client->calls, client->call_count, sizeof *client->calls, compare_call);
}

int lt_client_start(latent_client *client, Lt__Request *request, lt_client_call call, latent_error *error) {
    if (client->lost.number)
        return lt_client_error_copy(error, &client->lost);
    request->id = call.id = ++client->last_id;
    int result = reserve_call(client);
    if (!result)
        result = lt_channel_send(&client->channel, &request->base);
    if (result == -ENOMEM)
        return lt_client_fail(error, -ENOMEM, "out of memory");
    if (result == -EMSGSIZE)
        return lt_client_fail(error, -EMSGSIZE, "the request is over the limit of %d MiB", LT_MAX_MESSAGE_BYTES >> 20);
    if (result) {
        lose_connection(client, result);
        return lt_client_error_copy(error, &client->lost);
    }
    client->calls[client->call_count++] = call;
    ring_if_owed(client);
    return 0;
}

int lt_client_generate(latent_client *client, const latent_request *request, lt_client_call call, uint64_t *id,
                       latent_error *error) {
    Lt__Request wire = LT__REQUEST__INIT;
    wire.kind_case = LT__REQUEST__KIND_GENERATE;
    int result = lt_client_request_message(request, &wire.generate, error);
    if (result)
        return result;
    call.choices = wire.generate->choices;
    call.conversation = lt_client_request_conversation(request);
    result = call.conversation ? lt_conversation_start_turn(client, &wire, call, error)
                               : lt_client_start(client, &wire, call, error);
    if (!result && id)
        *id = wire.id;
    return result;
}

int latent_submit(latent_client *client, const latent_request *request, latent_callback *callback, void *user,
                  uint64_t *request_id, latent_error *error) {
    client->has_submitted = true;
    return lt_client_generate(client, request, (lt_client_call){.callback = callback, .user = user}, request_id, error);
}

void lt_client_tell(latent_client *client, const Lt__Request *request) {
    if (client->lost.number)
        return;
    int result = lt_channel_send(&client->channel, &request->base);
    if (result)
        lose_connection(client, result);
    ring_if_owed(client);
}

void latent_cancel(latent_client *client, uint64_t request_id) {
    lt_client_call *call = lt_client_find_call(client, request_id);
    if (!call || call->cancelled || client->lost.number)
        return;
    call->cancelled = true;
    Lt__Cancel cancel = LT__CANCEL__INIT;
    Lt__Request wire = LT__REQUEST__INIT;
    wire.id = request_id;
    wire.kind_case = LT__REQUEST__KIND_CANCEL;
    wire.cancel = &cancel;
    lt_client_tell(client, &wire);
}

/* `event` is NULL for the answers that only blocking calls ask for. Takes `reply`, which may be NULL. */
static void end_call(latent_client *client, lt_client_call *entry, const latent_event *event, Lt__Event *reply) {
    /* The callback may submit, which moves the table. */
    lt_client_call call = *entry;
    client->call_count--;
    memmove(entry, entry + 1, (size_t)(client->calls + client->call_count - entry) * sizeof *entry);
    latent_event no_memory;
    latent_error cause;
    if (call.conversation && lt_conversation_end_turn(call.conversation, reply, &cause) < 0) {
        no_memory = lt_client_error_event(call.id, &cause);
        event = &no_memory;
    }
    if (event && event->error && event->error->number == -EAGAIN)
        client->daemon_is_leaving = true;
    if (event && call.callback)
        call.callback(event, call.user);
    if (call.outcome) {
        call.outcome->done = true;
        if (event && event->error) {
            call.outcome->error = *event->error;
        } else {
            call.outcome->reply = reply;
            reply = NULL;
        }
    }
    lt_message_free(reply);
}

static bool is_final(const Lt__Event *wire) {
    return wire->kind_case == LT__EVENT__KIND_FINISH || wire->kind_case == LT__EVENT__KIND_ERROR ||
           wire->kind_case == LT__EVENT__KIND_TOKENIZED || wire->kind_case == LT__EVENT__KIND_STATUS ||
           wire->kind_case == LT__EVENT__KIND_VOCABULARY;
}

static int deliver(latent_client *client, const uint8_t *bytes, size_t size) {
    ProtobufCMessage *message = NULL;
    int result = lt_message_decode(&lt__event__descriptor, bytes, size, &message);
    if (result)
        return result;
    Lt__Event *wire = (Lt__Event *)message;
    lt_client_event view;
    int viewed = lt_client_event_from_wire(&view, wire);
    lt_client_call *call = viewed < 0 ? NULL : lt_client_find_call(client, wire->id);
    if (call && wire->choice > 0 && (int64_t)wire->choice >= call->choices) {
        lt_message_free(wire);
        return -EPROTO;
    }
    bool has_more_choices = call && call->finished + 1 < call->choices;
    bool ends_one_choice = has_more_choices && wire->kind_case == LT__EVENT__KIND_FINISH;
    if (ends_one_choice) {
        call->finished++;
    } else if (call && is_final(wire)) {
        if (has_more_choices)
            latent_cancel(client, wire->id);
        end_call(client, call, viewed ? &view.event : NULL, wire);
        return 0;
    }
    if (call && viewed && (!call->cancelled || ends_one_choice) && call->callback &&
        call->callback(&view.event, call->user))
        latent_cancel(client, wire->id);
    lt_message_free(wire);
    return LT_MIN(viewed, 0);
}

static int deliver_all(latent_client *client) {
    int result = lt_channel_arm(&client->channel);
    while (!result) {
        const uint8_t *bytes;
        size_t size;
        int received = lt_channel_receive(&client->channel, &bytes, &size);
        if (received <= 0)
            return received;
        result = deliver(client, bytes, size);
    }
    return result;
}

static int exchange(latent_client *client) {
    /* What the daemon wrote before it went is still delivered. */
    int socket_state = lt_doorbell_clear(client->socket);
    int result = lt_channel_flush(&client->channel);
    if (!result)
        result = deliver_all(client);
    ring_if_owed(client);
    return result ? result : socket_state;
}

int lt_client_check_outside_callback(const latent_client *client, latent_error *error) {
    if (client->dispatching)
        return lt_client_fail(error, -EINVAL, "a callback may submit and cancel, but not wait or dispatch");
    return 0;
}

int latent_dispatch(latent_client *client, latent_error *error) {
    int result = lt_client_check_outside_callback(client, error);
    if (result)
        return result;
    client->dispatching = true;
    if (!client->lost.number)
        result = exchange(client);
    if (result)
        lose_connection(client, result);
    while (client->lost.number && client->call_count > 0) {
        latent_event event = lt_client_error_event(client->calls[0].id, &client->lost);
        end_call(client, &client->calls[0], &event, NULL);
    }
    client->dispatching = false;
    return lt_client_error_copy(error, &client->lost);
}

int latent_reconnect(latent_client *client, latent_error *error) {
    int result = lt_client_check_outside_callback(client, error);
    if (result)
        return result;
    lt_channel channel;
    int socket = lt_client_connect(&client->options, &channel, error);
    if (socket == -ECONNRESET) /* the old daemon accepted the connection and then exited */
        socket = lt_client_connect(&client->options, &channel, error);
    if (socket < 0)
        return socket;
    /* Events that have arrived are delivered first, and then what is left in flight fails. */
    latent_dispatch(client, NULL);
    lose_connection(client, -ECONNRESET);
    latent_dispatch(client, NULL);
    close(client->socket);
    lt_channel_destroy(&client->channel);
    client->socket = socket;
    client->channel = channel;
    client->lost = (latent_error){0};
    client->daemon_is_leaving = false;
    lt_conversations_unhold(client);
    send_tenant(client);
    return 0;
}

void lt_client_follow_restart(latent_client *client) {
    if (!client->has_submitted && (latent_dispatch(client, NULL) < 0 || client->daemon_is_leaving))
        latent_reconnect(client, NULL);
}

/* Whether an event came within the time allowed for spinning. */
static bool spin(const latent_client *client, int timeout_ms) {
    int64_t spin_us =
        timeout_ms < 0 ? client->options.spin_us : LT_MIN(client->options.spin_us, (int64_t)timeout_ms * 1000);
    for (int64_t end_us = lt_monotonic_us() + spin_us; lt_monotonic_us() < end_us;)
        if (lt_ring_available(&client->channel.in) != 0)
            return true;
    return false;
}

int latent_wait(latent_client *client, int timeout_ms, latent_error *error) {
    int result = lt_client_check_outside_callback(client, error);
    if (result)
        return result;
    struct pollfd doorbell = {.fd = client->socket, .events = POLLIN};
    if (!spin(client, timeout_ms) && poll(&doorbell, 1, timeout_ms) < 0) {
        if (errno == EINTR)
            return lt_client_fail(error, -EINTR, "interrupted by a signal");
        lose_connection(client, -errno);
    }
    return latent_dispatch(client, error);
}
