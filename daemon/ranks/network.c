/* Left alone, NCCL listens on the first interface that is not loopback, even for the GPUs of one host. */
#include "daemon/ranks/network.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Keepalives are the kernel's, so a rank that is loading or busy answers them too. */
enum { CONNECT_PATIENCE_S = 2, KEEPALIVE_INTERVAL_S = 5, KEEPALIVE_PROBES = 4, MAX_PORT = 65535 };

static const char loopback[] = "=lo";

bool lt_split_address(const char *address, char *host, char *port) {
    int end = 0;
    if (sscanf(address, "[%1024[^]]]:%5[0-9]%n", host, port, &end) != 2 &&
        sscanf(address, "%1024[^][:]:%5[0-9]%n", host, port, &end) != 2)
        return false;
    long number = strtol(port, NULL, 10);
    return !address[end] && number > 0 && number <= MAX_PORT;
}

static int resolve(const lt_config *config, struct addrinfo **found, lt_error *error) {
    char host[NI_MAXHOST], port[NI_MAXSERV];
    lt_split_address(config->coordinator, host, port);
    int code = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, found);
    return code ? lt_fail(error, -EAGAIN, "cannot find the coordinator %s: %s", host, gai_strerror(code)) : 0;
}

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

void lt_tune_connection(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_INTERVAL_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
}

void lt_set_send_timeout(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 1000 * KEEPALIVE_INTERVAL_S * (1 + KEEPALIVE_PROBES));
}

static void name_address(const struct sockaddr *address, char *name) {
    if (getnameinfo(address, sizeof(struct sockaddr_storage), name, NI_MAXHOST, NULL, 0, NI_NUMERICHOST) != 0)
        snprintf(name, NI_MAXHOST, "an unknown address");
}

void lt_name_peer(int fd, char *name) {
    struct sockaddr_storage address = {0};
    getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    name_address((struct sockaddr *)&address, name);
}

/* Closes the socket, if there is one. */
static int fail_at(const lt_config *config, const char *deed, int fd, int status, lt_error *error) {
    lt_error_set(error, "cannot %s %s: %s", deed, config->coordinator,
                 strerror(errno == EINPROGRESS ? ETIMEDOUT : errno));
    if (fd >= 0)
        close(fd);
    return status;
}

int lt_listen_for_hosts(const lt_config *config, lt_error *error) {
    struct addrinfo *found;
    int fd = resolve(config, &found, error);
    if (fd < 0)
        return fd;
    fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (fd < 0 || bind(fd, found->ai_addr, found->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        fd = fail_at(config, "listen on", fd, -errno, error);
    freeaddrinfo(found);
    return fd;
}

/* The limit on sending is also the one on connecting. */
static int limit_sending(int fd, int seconds) {
    return setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = seconds}, sizeof(struct timeval));
}

static int connect_by(const lt_config *config, int type, lt_error *error) {
    struct addrinfo *found;
    int fd = resolve(config, &found, error);
    if (fd < 0)
        return fd;
    fd = socket(found->ai_family, type | SOCK_CLOEXEC, 0);
    if (fd < 0 || limit_sending(fd, CONNECT_PATIENCE_S) < 0 || connect(fd, found->ai_addr, found->ai_addrlen) < 0 ||
        limit_sending(fd, 0) < 0)
        fd = fail_at(config, "reach", fd, fd < 0 ? -errno : -EAGAIN, error);
    freeaddrinfo(found);
    return fd;
}

int lt_connect_to_coordinator(const lt_config *config, lt_error *error) {
    int fd = connect_by(config, SOCK_STREAM, error);
    if (fd >= 0)
        lt_tune_connection(fd);
    return fd;
}

/* The one that this host reaches the coordinator from, in NCCL's spelling of an exact name. Connecting a datagram
 * socket sends nothing, and only picks the route. */
static int find_interface(const lt_config *config, char name[1 + IF_NAMESIZE], lt_error *error) {
    int fd = connect_by(config, SOCK_DGRAM, error);
    if (fd < 0)
        return fd;
    struct sockaddr_storage own = {0};
    getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own});
    close(fd);
    char wanted[NI_MAXHOST], address[NI_MAXHOST];
    name_address((struct sockaddr *)&own, wanted);
    struct ifaddrs *all;
    if (getifaddrs(&all) < 0)
        return lt_fail(error, -EIO, "cannot list the network's interfaces: %m");
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        if (!one->ifa_addr || one->ifa_addr->sa_family != own.ss_family)
            continue;
        name_address(one->ifa_addr, address);
        if (strcmp(address, wanted) == 0)
            snprintf(name, 1 + IF_NAMESIZE, "=%s", one->ifa_name);
    }
    freeifaddrs(all);
    return 0;
}

static bool stays_on_loopback(void) {
    const char *interface = getenv("NCCL_SOCKET_IFNAME");
    return interface && (strcmp(interface, loopback) == 0 || strcmp(interface, loopback + 1) == 0);
}

int lt_set_nccl_defaults(const lt_config *config, lt_error *error) {
    char interface[1 + IF_NAMESIZE];
    memcpy(interface, loopback, sizeof loopback);
    int status = config->hosts > 1 ? find_interface(config, interface, error) : 0;
    if (status < 0)
        return status;
    setenv("NCCL_SOCKET_IFNAME", interface, 0);
    setenv("NCCL_RAS_ENABLE", "0", 0);      /* a service of its own, on a fixed port that any local user could reach */
    setenv("NCCL_RUNTIME_CONNECT", "0", 0); /* so that its buffers exist before the KV pool takes what is left */
    setenv("NCCL_GRAPH_REGISTER", "0", 0);  /* or graph capture would hand our cuMem buffers to peers and to NVLS */
    if (stays_on_loopback())
        setenv("NCCL_IB_DISABLE", "1", 0);
    return 0;
}

/* Daemons that meet over loopback cannot see each other's lists of GPUs. */
bool lt_may_share_gpu(const lt_config *config) {
    bool may_share = config->hosts > 1 && stays_on_loopback();
    for (int i = 0; i < config->gpu_count; i++)
        for (int j = 0; j < i; j++)
            may_share |= config->gpus[i] == config->gpus[j];
    return may_share;
}

/* NCCL refuses two ranks on one GPU unless it takes them for two hosts. */
void lt_set_nccl_host_id(const lt_config *config, int32_t rank) {
    char name[32];
    snprintf(name, sizeof name, "latentd-rank-%d", rank);
    if (lt_may_share_gpu(config))
        setenv("NCCL_HOSTID", name, 1);
}
