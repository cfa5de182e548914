/* How a connection between two hosts becomes one of a rank's sockets. Each end proves that it knows the secret without
 * sending it. What follows the handshake is neither signed nor encrypted. */
#pragma once

#include "daemon/ranks/compatibility.h"

typedef struct lt_rank_socket_id {
    int32_t rank;
    int32_t socket; /* below LT_RANK_SOCKETS */
} lt_rank_socket_id;

/* Returns 0 if that rank and socket are still to be connected, and otherwise says why not. */
typedef int lt_rank_socket_check(void *context, lt_rank_socket_id socket_id, lt_error *error);

/* The coordinator's side. It takes a few seconds at most, and tells the other end of a refusal. */
int lt_handshake_accept(int fd, const lt_compatibility *compatibility, lt_rank_socket_check *check, void *context,
                        lt_rank_socket_id *socket_id, lt_error *error);

/* The joining host's side. -EAGAIN means that there was no answer, and any other failure that retrying is of no use. */
int lt_handshake_join(int fd, const lt_compatibility *compatibility, lt_rank_socket_id socket_id, lt_error *error);
