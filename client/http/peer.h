/* Which Unix user is at the other end of a connection, and whether that user could open a socket file. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

typedef struct lt_peer {
    bool is_local;    /* in this network namespace, so that it has a uid and groups */
    char address[48]; /* numeric; empty on a Unix socket */
    uid_t uid;
    char user_name[48]; /* or the uid in digits, if it has none */
    gid_t *groups;      /* the process's on a Unix socket; over TCP, the user's in the group database */
    size_t group_count;
} lt_peer;

/* Over TCP it asks the kernel, through sock_diag, who owns the other socket. Returns 0 or a negative errno; a peer on
 * loopback whose owner cannot be found is a failure. */
int lt_peer_identify(int fd, lt_peer *peer);
void lt_peer_release(lt_peer *peer);

/* Whether the modes and ACLs of a socket file, and of the folders above it, let a local peer connect: 0, -EACCES, or
 * the failure to look at them. */
int lt_peer_may_connect(const lt_peer *peer, const char *path);
