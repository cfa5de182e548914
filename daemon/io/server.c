/* The turn of the I/O loop, and the sources that are not clients: the listener, the wake-up and watched descriptors. */
#include "daemon/io/server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <syslog.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/io/connection.h"
#include "daemon/io/listener.h"

enum { ACCEPTS_PER_TURN = 32, ACCEPT_PAUSE_MS = 100 };

typedef struct watch {
    lt_source source;
    struct watch *next;
} watch;

struct lt_server {
    lt_poller *poller;
    lt_connections connections;
    lt_listener listener;
    lt_source arrivals;
    bool accepting;           /* whether the poller has `arrivals` */
    int64_t resume_accept_us; /* while not accepting */
    bool shortage_logged;
    int wake_fd;
    watch *watches;
};

/* A listener that cannot be served stays readable, so it leaves the poller for a while. Clients wait in its queue. */
static void pause_accepting(lt_server *server, int failure) {
    if (!server->shortage_logged)
        lt_connections_log(&server->connections, LOG_WARNING, "new clients must wait: %s", strerror(-failure));
    server->shortage_logged = true;
    if (server->accepting)
        server->poller->remove(server->poller, &server->arrivals);
    server->accepting = false;
    server->resume_accept_us = lt_deadline_in(ACCEPT_PAUSE_MS);
}

static void resume_accepting(lt_server *server) {
    int result = server->poller->add(server->poller, &server->arrivals);
    if (result)
        pause_accepting(server, result);
    else
        server->accepting = true;
}

void lt_server_stop_accepting(lt_server *server) {
    if (server->accepting)
        server->poller->remove(server->poller, &server->arrivals);
    server->accepting = false;
    server->resume_accept_us = lt_deadline_in(INT32_MAX);
}

static void accept_clients(void *context) {
    lt_server *server = context;
    int result = 0;
    for (int i = 0; i < ACCEPTS_PER_TURN && !result; i++) {
        int socket = accept4(server->listener.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        result = socket < 0 ? -errno : lt_connections_add(&server->connections, socket);
    }
    if (result == -EAGAIN)
        server->shortage_logged = false;
    else if (result)
        pause_accepting(server, result);
}

static void clear_wake(void *context) {
    const lt_server *server = context;
    eventfd_t count;
    eventfd_read(server->wake_fd, &count);
}

void lt_server_wake(lt_server *server) {
    eventfd_write(server->wake_fd, 1);
}

int lt_server_watch(lt_server *server, int fd, void (*readable)(void *context), void *context, lt_error *error) {
    watch *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (watch){.source = {.fd = fd, .readable = readable, .context = context}, .next = server->watches};
    int result = server->poller->add(server->poller, &fresh->source);
    if (result) {
        free(fresh);
        return lt_fail(error, result, "cannot watch descriptor %d: %s", fd, strerror(-result));
    }
    server->watches = fresh;
    return 0;
}

static int open_poller(lt_server *server, lt_poller_kind kind, lt_error *error) {
    if (kind != LT_POLLER_EPOLL) {
        int result = lt_uring_poller_new(&server->poller);
        if (!result)
            return 0;
        if (kind == LT_POLLER_IO_URING)
            return lt_fail(error, result, "io_uring is not available: %s", strerror(-result));
        lt_connections_log(&server->connections, LOG_NOTICE, "io_uring is not available (%s); using epoll",
                           strerror(-result));
    }
    int result = lt_epoll_poller_new(&server->poller);
    return result ? lt_fail(error, result, "cannot start epoll: %s", strerror(-result)) : 0;
}

static int start(lt_server *server, const lt_server_options *options, lt_error *error) {
    int result = open_poller(server, options->poller, error);
    if (result)
        return result;
    server->connections.poller = server->poller;
    server->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (server->wake_fd < 0) {
        result = -errno;
        return lt_fail(error, result, "cannot make an eventfd: %s", strerror(-result));
    }
    result = lt_server_watch(server, server->wake_fd, clear_wake, server, error);
    if (result)
        return result;
    result = options->socket_path ? lt_listener_bind(&server->listener, options->socket_path, error)
                                  : lt_listener_inherit(&server->listener, options->listen_fd, error);
    if (result)
        return result;
    server->arrivals = (lt_source){.fd = server->listener.fd, .readable = accept_clients, .context = server};
    resume_accepting(server);
    return 0;
}

int lt_server_new(const lt_server_options *options, lt_server **server, lt_error *error) {
    lt_server *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_server){.listener.fd = -1, .wake_fd = -1};
    lt_connections_init(&fresh->connections, options);
    int result = start(fresh, options, error);
    if (result) {
        lt_server_free(fresh);
        return result;
    }
    *server = fresh;
    return 0;
}

void lt_server_free(lt_server *server) {
    if (!server)
        return;
    if (server->accepting)
        server->poller->remove(server->poller, &server->arrivals);
    lt_listener_close(&server->listener);
    lt_connections_close_all(&server->connections);
    if (server->poller)
        server->poller->free(server->poller);
    while (server->watches) {
        watch *next = server->watches->next;
        free(server->watches);
        server->watches = next;
    }
    if (server->wake_fd >= 0)
        close(server->wake_fd);
    free(server);
}

/* A negative timeout is endless. */
static int sooner(int a_ms, int b_ms) {
    return a_ms < 0 || (b_ms >= 0 && b_ms < a_ms) ? b_ms : a_ms;
}

int lt_server_turn(lt_server *server, int timeout_ms, lt_error *error) {
    if (!server->accepting && lt_ms_until(server->resume_accept_us) == 0)
        resume_accepting(server);
    if (!server->accepting)
        timeout_ms = sooner(timeout_ms, lt_ms_until(server->resume_accept_us));
    timeout_ms = sooner(timeout_ms, lt_connections_settle(&server->connections));

    lt_source *ready[LT_POLLER_BATCH];
    int count = server->poller->wait(server->poller, timeout_ms, ready);
    if (count < 0)
        return lt_fail(error, count, "%s failed: %s", server->poller->name, strerror(-count));
    /* No connection is freed before lt_connections_serve, so every entry stays valid. */
    for (int i = 0; i < count; i++)
        ready[i]->readable(ready[i]->context);
    lt_connections_serve(&server->connections);
    return 0;
}

const char *lt_server_poller_name(const lt_server *server) {
    return server->poller->name;
}
