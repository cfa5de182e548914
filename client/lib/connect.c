#include "client/lib/connect.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "client/lib/error.h"
#include "ipc/control.h"

enum { DEFAULT_TIMEOUT_MS = 30000, FULL_QUEUE_PAUSE_MS = 20, NO_DEADLINE = -1 };

const char *lt_client_socket_path(const latent_options *options) {
    if (options->socket_path)
        return options->socket_path;
    const char *path = secure_getenv("LATENT_SOCKET");
    return path && *path ? path : LATENT_DEFAULT_SOCKET;
}

static int time_left_ms(int64_t deadline_us) {
    return deadline_us == NO_DEADLINE ? -1 : lt_ms_until(deadline_us);
}

static int reach(int fd, const char *path, int64_t deadline_us) {
    struct sockaddr_un address;
    int result = lt_socket_address(path, &address);
    if (result)
        return result;
    /* A Unix socket connects at once unless the listener's queue is full, and poll cannot wait for room there. */
    while (connect(fd, (const struct sockaddr *)&address, sizeof address) < 0) {
        if (errno != EAGAIN)
            return -errno;
        if (time_left_ms(deadline_us) == 0)
            return -ETIMEDOUT;
        poll(NULL, 0, FULL_QUEUE_PAUSE_MS);
    }
    return 0;
}

static int await_welcome(int fd, int64_t deadline_us, lt_welcome *welcome, int *memfd) {
    for (;;) {
        int result = lt_welcome_receive(fd, welcome, memfd);
        if (result != -EAGAIN)
            return result;
        int timeout_ms = time_left_ms(deadline_us);
        if (timeout_ms == 0)
            return -ETIMEDOUT;
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) < 0 && errno != EINTR)
            return -errno;
    }
}

static int shake_hands(int fd, int64_t deadline_us, lt_welcome *welcome, lt_channel *channel) {
    int memfd = -1;
    int result = lt_hello_send(fd);
    if (!result || result == -ECONNRESET) /* the daemon may have refused and closed before it read the hello */
        result = await_welcome(fd, deadline_us, welcome, &memfd);
    if (result)
        return result;
    if (welcome->verdict == LT_WRONG_VERSION || welcome->daemon.major != LT_PROTOCOL_MAJOR)
        result = -EPROTONOSUPPORT;
    else if (welcome->verdict != LT_ACCEPTED)
        result = -EBUSY;
    else
        result = lt_channel_attach(channel, memfd, welcome->ring_bytes);
    if (memfd >= 0)
        close(memfd);
    return result;
}

static int explain(int failure, const char *path, const lt_welcome *welcome, latent_error *error) {
    switch (failure) {
    case -ENOENT:
    case -ENOTDIR:
    case -ECONNREFUSED:
        return lt_client_fail(error, -ECONNREFUSED, "latentd is not running: nothing listens on %s", path);
    case -EACCES:
    case -EPERM:
        return lt_client_fail(error, -EACCES, "permission denied for %s: is this user in the socket's group?", path);
    case -EPROTOTYPE:
    case -EPROTO:
        return lt_client_fail(error, -EPROTO, "the program that listens on %s is not latentd", path);
    case -EPROTONOSUPPORT:
        return lt_client_fail(error, failure,
                              "latentd on %s speaks protocol %d and this library speaks %d: upgrade the older one",
                              path, welcome->daemon.major, LT_PROTOCOL_MAJOR);
    case -EBUSY:
        if (welcome->verdict == LT_USER_CONNECTIONS || welcome->verdict == LT_USER_MEMORY)
            return lt_client_fail(error, failure, "this user has reached the limit %s of latentd on %s",
                                  welcome->verdict == LT_USER_MEMORY ? "user-memory" : "user-connections", path);
        return lt_client_fail(error, failure, "latentd on %s has no room for another connection", path);
    case -ETIMEDOUT:
        return lt_client_fail(error, failure, "latentd on %s did not answer in time", path);
    case -ECONNRESET:
        return lt_client_fail(error, failure, "latentd on %s closed the connection; see its log", path);
    default:
        return lt_client_fail(error, failure, "cannot connect to %s: %s", path, strerror(-failure));
    }
}

int lt_client_connect(const latent_options *options, lt_channel *channel, latent_error *error) {
    const char *path = lt_client_socket_path(options);
    int timeout_ms = options->timeout_ms ? options->timeout_ms : DEFAULT_TIMEOUT_MS;
    int64_t deadline_us = timeout_ms < 0 ? NO_DEADLINE : lt_deadline_in(timeout_ms);
    lt_welcome welcome = {0};
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return explain(-errno, path, &welcome, error);
    int result = reach(fd, path, deadline_us);
    if (!result)
        result = shake_hands(fd, deadline_us, &welcome, channel);
    if (result) {
        close(fd);
        return explain(result, path, &welcome, error);
    }
    return fd;
}
