#include "client/http/listener.h"

#include "client/common/arguments.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

static int listen_at(const struct sockaddr *address, socklen_t size) {
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int failure = -errno;
    close(fd);
    return failure;
}

/* Only a socket that nobody listens on is replaced. */
static void remove_if_stale(const struct sockaddr_un *address) {
    struct stat about;
    if (lstat(address->sun_path, &about) < 0 || !S_ISSOCK(about.st_mode))
        return;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return;
    if (connect(probe, (const struct sockaddr *)address, sizeof *address) < 0 && errno == ECONNREFUSED)
        unlink(address->sun_path);
    close(probe);
}

static int listen_on_path(const char *path, lt_error *error) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return lt_fail(error, -EINVAL, "a socket's path may have %zu bytes at most", sizeof address.sun_path - 1);
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    remove_if_stale(&address);
    int fd = listen_at((const struct sockaddr *)&address, sizeof address);
    return fd >= 0 ? fd : lt_fail(error, -EIO, "cannot listen on %s: %s", path, strerror(-fd));
}

static int listen_on_port(const char *address, lt_error *error) {
    const char *colon = strrchr(address, ':');
    int64_t port;
    if (!colon || colon == address || !lt_cli_read_integer(colon + 1, 0, 65535, &port))
        return lt_fail(error, -EINVAL, "--listen takes ADDR:PORT or a path such as ./http.sock, not '%s'", address);
    int bracket = address[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * bracket, address + bracket);
    struct addrinfo *found;
    int result = getaddrinfo(host, colon + 1, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (result != 0)
        return lt_fail(error, -EIO, "cannot listen on %s: %s", address, gai_strerror(result));
    int fd = listen_at(found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return fd >= 0 ? fd : lt_fail(error, -EIO, "cannot listen on %s: %s", address, strerror(-fd));
}

static void describe(lt_http_listener *listener) {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
    } address = {0};
    socklen_t size = sizeof address;
    getsockname(listener->fd, &address.any, &size);
    if (address.any.sa_family == AF_UNIX) {
        snprintf(listener->name, sizeof listener->name, "%.108s", address.local.sun_path);
        listener->is_unix = listener->is_local = true;
        return;
    }
    char host[64] = "", port[8] = "";
    getnameinfo(&address.any, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(listener->name, sizeof listener->name, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
    listener->is_local = !strncmp(host, "127.", 4) || !strcmp(host, "::1");
    /* Connections inherit this, so that no token waits for the acknowledgement of the one before. */
    setsockopt(listener->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

int lt_http_listen(const char *address, lt_http_listener *listener, lt_error *error) {
    *listener = (lt_http_listener){.fd = SD_LISTEN_FDS_START};
    int passed = sd_listen_fds(true);
    if (passed > 0 && (passed > 1 || sd_is_socket(listener->fd, AF_UNSPEC, SOCK_STREAM, 1) <= 0))
        return lt_fail(error, -EINVAL, "the socket unit must have exactly one ListenStream=");
    if (passed <= 0) {
        listener->path = strchr(address, '/') ? address : NULL;
        listener->fd = listener->path ? listen_on_path(address, error) : listen_on_port(address, error);
    }
    if (listener->fd < 0)
        return listener->fd;
    describe(listener);
    return 0;
}

void lt_http_listener_close(lt_http_listener *listener) {
    if (listener->path)
        unlink(listener->path);
    close(listener->fd);
}
