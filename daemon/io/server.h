/* The daemon's I/O loop: the listener, and each client's handshake, rings and doorbell. One thread calls everything
 * here but lt_server_wake. Callbacks run only inside lt_server_turn and lt_server_free, and may call anything else. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/slice.h"
#include "ipc/message.h"
#include "proto/latent.pb-c.h"

typedef struct lt_server lt_server;
typedef struct lt_connection lt_connection; /* valid from `opened` until `closed` returns */

typedef enum lt_poller_kind {
    LT_POLLER_AUTO, /* io_uring, or epoll where that is forbidden */
    LT_POLLER_IO_URING,
    LT_POLLER_EPOLL,
} lt_poller_kind;

typedef struct lt_server_callbacks {
    /* Returns the `client` that the other callbacks get, or NULL to turn the connection away. */
    void *(*opened)(void *context, lt_connection *connection, uid_t uid);
    /* The callee owns `request`, and frees it from any thread with lt_message_free. It is well-formed protobuf and
     * nothing more: kinds may be unset and enums out of range. */
    void (*request)(void *context, void *client, Lt__Request *request);
    /* The connection is no longer congested. */
    void (*drained)(void *context, void *client);
    void (*closed)(void *context, void *client);
    /* One line for the log, with a syslog priority. May be NULL. */
    void (*log)(void *context, int priority, const char *line);
} lt_server_callbacks;

typedef struct lt_server_options {
    /* Where to listen; the file's mode follows the umask. A stale socket there is replaced, and a live one is an error.
     * NULL takes over `listen_fd`, a listening SOCK_SEQPACKET socket. */
    const char *socket_path;
    int listen_fd;
    lt_poller_kind poller;
    int handshake_timeout_ms; /* 0: five seconds */
    size_t backlog_bytes;     /* for each connection; 0: 128 MiB */
    int user_connections;     /* for each uid; 0: half of the descriptor limit, and at most 4,096 */
    size_t user_bytes;        /* of rings and message buffers, for each uid; 0: 1 GiB */
    lt_server_callbacks callbacks;
    void *context;
} lt_server_options;

/* Call it from the thread that will run the loop. */
int lt_server_new(const lt_server_options *options, lt_server **server, lt_error *error);

/* Closes each connection, calling `closed`, and removes the socket file if it made one. Clients can still read the
 * events that had reached their rings. Accepts NULL. */
void lt_server_free(lt_server *server);

/* Rings the doorbells owed since the last turn, one for each sleeping client; sleeps until there is work, a wake-up or
 * the timeout (negative: none); then runs the callbacks that are due. It may return early. Fails only if the poller
 * does. */
int lt_server_turn(lt_server *server, int timeout_ms, lt_error *error);

/* From now on new clients stay in the listener's queue, for the next process. */
void lt_server_stop_accepting(lt_server *server);

/* Makes the current turn return, or the next if none is running. Any thread may call it. */
void lt_server_wake(lt_server *server);

/* Calls `readable` in each turn in which `fd` is readable, for the life of the server. The caller keeps `fd`. */
int lt_server_watch(lt_server *server, int fd, void (*readable)(void *context), void *context, lt_error *error);

/* "io_uring" or "epoll". */
const char *lt_server_poller_name(const lt_server *server);

/* Copies the event out, and never blocks or runs a callback. What the ring cannot take waits in the backlog, in order.
 * An event is never skipped: if it cannot be kept, the connection is closed in the next turn. */
void lt_connection_send(lt_connection *connection, const Lt__Event *event);

/* Sends an Error event. */
void lt_connection_send_error(lt_connection *connection, uint64_t request_id, Lt__ErrorCode code, const char *message);

/* Whether events wait in the backlog. Pause the client's sequences until `drained`. */
bool lt_connection_congested(const lt_connection *connection);

/* Whether the client's process had this group, as its own or a supplementary one, when it connected. */
bool lt_connection_in_group(const lt_connection *connection, gid_t group);

/* From now on the connection and its memory count against this tenant's share of the uid's limits. Fails with -EBUSY,
 * and changes nothing, if the tenant has its share of the connections already. */
int lt_connection_set_tenant(lt_connection *connection, lt_string tenant);

/* Empty unless one was set. */
lt_string lt_connection_tenant(const lt_connection *connection);

/* Closes it in the next turn. A `reason` is logged; NULL closes quietly. */
void lt_connection_close(lt_connection *connection, const char *reason);
