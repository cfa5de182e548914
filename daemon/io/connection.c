#include "daemon/io/connection.h"

#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <syslog.h>
#include <unistd.h>

#include "base/clock.h"
#include "ipc/channel.h"
#include "ipc/control.h"

enum {
    DEFAULT_HANDSHAKE_MS = 5000,
    DEFAULT_BACKLOG_BYTES = 128 << 20,
    DEFAULT_USER_BYTES = 1 << 30,
    REQUESTS_PER_TURN = 64,
    /* Past this backlog, new requests wait in their ring: their answers could only add to it. */
    STOP_READING_BYTES = 1 << 20,
};

struct lt_connection {
    lt_connections *all;
    lt_source source;
    struct ucred peer;
    lt_account *account;  /* of its uid and tenant */
    size_t counted_bytes; /* charged to that: its rings and message buffers */
    int64_t hello_deadline_us;
    lt_channel channel;
    void *client; /* from `opened`; NULL while in the greeting list */
    TAILQ_ENTRY(lt_connection) link;
    lt_connection *next_touched;
    bool touched;
    bool due; /* it needs serving without a further doorbell */
    bool congested;
    bool closing;
};

void lt_connections_log(const lt_connections *all, int priority, const char *format, ...) {
    if (!all->options.callbacks.log)
        return;
    char line[512];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    all->options.callbacks.log(all->options.context, priority, line);
}

static void touch(lt_connection *connection) {
    if (connection->touched)
        return;
    connection->touched = true;
    connection->next_touched = connection->all->touched;
    connection->all->touched = connection;
}

static void make_due(lt_connection *connection) {
    connection->due = true;
    touch(connection);
}

void lt_connection_close(lt_connection *connection, const char *reason) {
    if (connection->closing)
        return;
    connection->closing = true;
    make_due(connection);
    if (reason)
        lt_connections_log(connection->all, LOG_WARNING, "closing the client with pid %d and uid %u: %s",
                           (int)connection->peer.pid, (unsigned)connection->peer.uid, reason);
}

/* What to log for a failure of ipc/. A client that simply left is not logged. */
static const char *describe(int failure) {
    switch (failure) {
    case -ECONNRESET:
        return NULL;
    case -EPROTO:
        return "it corrupted a ring's index";
    case -EBADMSG:
        return "it sent a malformed message";
    case -EMSGSIZE:
        return "a message is over the size limit";
    case -ENOBUFS:
        return "it stopped reading and its backlog is full";
    default:
        return strerror(-failure);
    }
}

/* Brings the account up to date, and returns whether it is over its share of the uid's memory. */
static bool recount(lt_connection *connection) {
    lt_account_refund(connection->account, LT_RESOURCE_BYTES, connection->counted_bytes);
    connection->counted_bytes = lt_channel_memory_bytes(&connection->channel);
    lt_account_charge(connection->account, LT_RESOURCE_BYTES, connection->counted_bytes);
    return !lt_account_fits(connection->account, LT_RESOURCE_BYTES, 0, connection->all->options.user_bytes);
}

static void join_account(lt_connection *connection, lt_account *account) {
    connection->account = account;
    lt_account_charge(account, LT_RESOURCE_CONNECTIONS, 1);
    lt_account_charge(account, LT_RESOURCE_BYTES, connection->counted_bytes);
}

static void leave_account(lt_connection *connection) {
    lt_account_refund(connection->account, LT_RESOURCE_CONNECTIONS, 1);
    lt_account_refund(connection->account, LT_RESOURCE_BYTES, connection->counted_bytes);
    lt_users_close_account(connection->account);
}

int lt_connection_set_tenant(lt_connection *connection, lt_string tenant) {
    lt_connections *all = connection->all;
    lt_account *account = lt_users_open_account(&all->users, connection->peer.uid, tenant);
    if (!account)
        return -ENOMEM;
    /* Until it has moved, this connection counts among the others', so each limit is raised by what it holds. */
    if (!lt_account_fits(account, LT_RESOURCE_CONNECTIONS, 1, (size_t)all->options.user_connections + 1) ||
        !lt_account_fits(account, LT_RESOURCE_BYTES, connection->counted_bytes,
                         all->options.user_bytes + connection->counted_bytes)) {
        lt_users_close_account(account);
        return -EBUSY;
    }
    leave_account(connection);
    join_account(connection, account);
    return 0;
}

lt_string lt_connection_tenant(const lt_connection *connection) {
    return connection->account->name;
}

void lt_connection_send(lt_connection *connection, const Lt__Event *event) {
    if (connection->closing)
        return;
    int result = lt_channel_send(&connection->channel, &event->base);
    if (result)
        lt_connection_close(connection, describe(result));
    else if (recount(connection) && lt_channel_backlog_bytes(&connection->channel) > LT_RING_BYTES)
        lt_connection_close(connection, "its unread events take its user over the limit user-memory");
    /* Only serve() clears this, so that `drained` follows every congestion. */
    connection->congested |= lt_channel_backlog_bytes(&connection->channel) > 0;
    touch(connection);
}

void lt_connection_send_error(lt_connection *connection, uint64_t request_id, Lt__ErrorCode code, const char *message) {
    Lt__Error error = LT__ERROR__INIT;
    error.code = code;
    error.message = (char *)message;
    Lt__Event event = LT__EVENT__INIT;
    event.id = request_id;
    event.kind_case = LT__EVENT__KIND_ERROR;
    event.error = &error;
    lt_connection_send(connection, &event);
}

bool lt_connection_congested(const lt_connection *connection) {
    return connection->congested;
}

bool lt_connection_in_group(const lt_connection *connection, gid_t group) {
    bool found = connection->peer.gid == group;
    socklen_t size = NGROUPS_MAX * sizeof(gid_t);
    gid_t *groups = found ? NULL : malloc(size);
    if (groups && getsockopt(connection->source.fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0)
        for (size_t i = 0; i < size / sizeof *groups; i++)
            found |= groups[i] == group;
    free(groups);
    return found;
}

static void refuse(lt_connection *connection, lt_verdict verdict, const char *reason) {
    lt_welcome_send(connection->source.fd, verdict, 0, -1);
    lt_connection_close(connection, reason);
}

static void log_limit(const lt_connection *connection, const char *limit) {
    lt_user *user = lt_user_of(connection->account);
    const size_t *total = user->ledger.total;
    if (lt_user_may_log(user))
        lt_connections_log(connection->all, LOG_WARNING,
                           "uid %u has reached the limit %s, with %zu connections and %zu MiB", (unsigned)user->uid,
                           limit, total[LT_RESOURCE_CONNECTIONS] - 1, total[LT_RESOURCE_BYTES] >> 20);
}

static void admit(lt_connection *connection) {
    lt_connections *all = connection->all;
    int memfd = lt_channel_create(&connection->channel, LT_RING_BYTES, all->options.backlog_bytes);
    if (memfd < 0) {
        refuse(connection, LT_NO_ROOM, strerror(-memfd));
        return;
    }
    if (recount(connection)) {
        log_limit(connection, "user-memory");
        refuse(connection, LT_USER_MEMORY, NULL);
        lt_channel_destroy(&connection->channel);
        recount(connection);
        close(memfd);
        return;
    }
    connection->client = all->options.callbacks.opened(all->options.context, connection, connection->peer.uid);
    if (connection->client) {
        TAILQ_REMOVE(&all->greeting, connection, link);
        TAILQ_INSERT_TAIL(&all->open, connection, link);
        int result = lt_welcome_send(connection->source.fd, LT_ACCEPTED, LT_RING_BYTES, memfd);
        if (result)
            lt_connection_close(connection, describe(result));
    } else {
        refuse(connection, LT_NO_ROOM, NULL);
    }
    close(memfd);
}

static void greet(lt_connection *connection) {
    lt_hello hello;
    int result = lt_hello_receive(connection->source.fd, &hello);
    if (result == -EAGAIN) {
        if (lt_ms_until(connection->hello_deadline_us) == 0)
            lt_connection_close(connection, "it sent no hello in time");
    } else if (result) {
        lt_connection_close(connection, result == -EPROTO ? "it speaks another protocol" : describe(result));
    } else if (hello.major != LT_PROTOCOL_MAJOR) {
        refuse(connection, LT_WRONG_VERSION, "it speaks another version of the protocol");
    } else {
        admit(connection);
    }
}

/* The id of a request that was not decoded. Encoders put it first, as field 1 of type fixed64. */
static bool peek_request_id(const uint8_t *bytes, size_t size, uint64_t *id) {
    if (size < 1 + sizeof *id || bytes[0] != (1 << 3 | PROTOBUF_C_WIRE_TYPE_64BIT))
        return false;
    memcpy(id, bytes + 1, sizeof *id);
    *id = le64toh(*id);
    return true;
}

static int deliver(lt_connection *connection, const uint8_t *bytes, size_t size) {
    const lt_server_options *options = &connection->all->options;
    ProtobufCMessage *request = NULL;
    int result = lt_message_decode(&lt__request__descriptor, bytes, size, &request);
    uint64_t id;
    if (result == -EMSGSIZE && peek_request_id(bytes, size, &id)) {
        lt_connection_send_error(connection, id, LT__ERROR_CODE__TOO_LARGE,
                                 "the request has too many messages, stop strings or biases");
        return 0;
    }
    if (!result)
        options->callbacks.request(options->context, connection->client, (Lt__Request *)request);
    return result;
}

/* A request that has come in part takes memory for as long as its client likes, so it is given up at the limit. */
static void refuse_partial_request(lt_connection *connection) {
    const uint8_t *bytes;
    size_t size = lt_channel_partial(&connection->channel, &bytes);
    uint64_t id;
    if (size <= LT_RING_BYTES)
        return;
    bool has_id = peek_request_id(bytes, size, &id);
    lt_channel_drop_partial(&connection->channel);
    if (has_id)
        lt_connection_send_error(connection, id, LT__ERROR_CODE__OVERLOADED,
                                 "this user's connections and messages take all that latentd's user-memory allows");
    else
        lt_connection_close(connection, "its message takes its user over the limit user-memory");
}

static int read_requests(lt_connection *connection) {
    lt_channel *channel = &connection->channel;
    int result = lt_channel_arm(channel);
    for (int count = 0; !result && !connection->closing; count++) {
        if (lt_channel_backlog_bytes(channel) > STOP_READING_BYTES)
            break; /* the client rings when it has made room */
        if (count == REQUESTS_PER_TURN) {
            make_due(connection);
            break;
        }
        const uint8_t *bytes;
        size_t size;
        int received = lt_channel_receive(channel, &bytes, &size);
        if (received <= 0)
            return received;
        result = deliver(connection, bytes, size);
    }
    return result;
}

static void serve(lt_connection *connection) {
    const lt_server_options *options = &connection->all->options;
    int result = lt_channel_flush(&connection->channel);
    if (!result && connection->congested && lt_channel_backlog_bytes(&connection->channel) == 0) {
        connection->congested = false;
        options->callbacks.drained(options->context, connection->client);
    }
    if (!result)
        result = read_requests(connection);
    if (result)
        lt_connection_close(connection, describe(result));
    else if (recount(connection))
        refuse_partial_request(connection);
}

static void on_readable(void *context) {
    lt_connection *connection = context;
    int result = connection->client ? lt_doorbell_clear(connection->source.fd) : 0;
    if (result)
        lt_connection_close(connection, describe(result));
    make_due(connection);
}

/* The connection must be off the touched list. */
static void destroy(lt_connection *connection) {
    lt_connections *all = connection->all;
    connection->closing = true; /* so that nothing the callback does can touch it again */
    if (connection->client)
        all->options.callbacks.closed(all->options.context, connection->client);
    lt_connection_list *list = connection->client ? &all->open : &all->greeting;
    TAILQ_REMOVE(list, connection, link);
    all->poller->remove(all->poller, &connection->source);
    close(connection->source.fd);
    lt_channel_destroy(&connection->channel);
    leave_account(connection);
    free(connection);
}

void lt_connections_init(lt_connections *all, const lt_server_options *options) {
    *all = (lt_connections){.options = *options};
    if (!options->handshake_timeout_ms)
        all->options.handshake_timeout_ms = DEFAULT_HANDSHAKE_MS;
    if (!options->backlog_bytes)
        all->options.backlog_bytes = DEFAULT_BACKLOG_BYTES;
    if (!options->user_connections)
        all->options.user_connections = lt_default_user_connections();
    if (!options->user_bytes)
        all->options.user_bytes = DEFAULT_USER_BYTES;
    TAILQ_INIT(&all->greeting);
    TAILQ_INIT(&all->open);
}

/* Returns -EUSERS, having told the client, if its user may have no more connections. */
static int enrol(lt_connection *connection) {
    lt_connections *all = connection->all;
    socklen_t size = sizeof connection->peer;
    if (getsockopt(connection->source.fd, SOL_SOCKET, SO_PEERCRED, &connection->peer, &size) < 0)
        return -errno;
    lt_account *account = lt_users_open_account(&all->users, connection->peer.uid, lt_string_of(""));
    if (!account)
        return -ENOMEM;
    join_account(connection, account);
    if (lt_account_fits(account, LT_RESOURCE_CONNECTIONS, 0, (size_t)all->options.user_connections))
        return all->poller->add(all->poller, &connection->source);
    log_limit(connection, "user-connections");
    lt_refuse_unheard(connection->source.fd, LT_USER_CONNECTIONS);
    return -EUSERS;
}

int lt_connections_add(lt_connections *all, int socket) {
    lt_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        close(socket);
        return -ENOMEM;
    }
    *connection = (lt_connection){.all = all,
                                  .source = {.fd = socket, .readable = on_readable, .context = connection},
                                  .hello_deadline_us = lt_deadline_in(all->options.handshake_timeout_ms)};
    int result = enrol(connection);
    if (result) {
        if (connection->account)
            leave_account(connection);
        close(socket);
        free(connection);
        return result == -EUSERS ? 0 : result;
    }
    TAILQ_INSERT_TAIL(&all->greeting, connection, link);
    return 0;
}

int lt_connections_settle(lt_connections *all) {
    for (lt_connection **at = &all->touched; *at;) {
        lt_connection *connection = *at;
        if (lt_channel_owes_doorbell(&connection->channel))
            all->poller->ring(all->poller, &connection->source);
        if (connection->due) {
            at = &connection->next_touched;
        } else {
            *at = connection->next_touched;
            connection->touched = false;
        }
    }
    if (all->touched)
        return 0;
    return TAILQ_EMPTY(&all->greeting) ? -1 : lt_ms_until(TAILQ_FIRST(&all->greeting)->hello_deadline_us);
}

void lt_connections_serve(lt_connections *all) {
    lt_connection *connection;
    TAILQ_FOREACH(connection, &all->greeting, link) {
        if (lt_ms_until(connection->hello_deadline_us) > 0)
            break;
        make_due(connection);
    }
    /* Callbacks touch connections, which start a new list; work that they make due waits for the next turn. */
    lt_connection *next = all->touched;
    all->touched = NULL;
    while ((connection = next)) {
        next = connection->next_touched;
        connection->touched = false;
        if (connection->closing) {
            destroy(connection);
            continue;
        }
        touch(connection);
        if (!connection->due)
            continue;
        connection->due = false;
        if (connection->client)
            serve(connection);
        else
            greet(connection);
    }
}

void lt_connections_close_all(lt_connections *all) {
    lt_connection *connection;
    TAILQ_FOREACH(connection, &all->greeting, link)
    lt_connection_close(connection, NULL);
    TAILQ_FOREACH(connection, &all->open, link) {
        lt_channel_flush(&connection->channel);
        lt_connection_close(connection, NULL);
    }
    lt_connections_serve(all);
}
