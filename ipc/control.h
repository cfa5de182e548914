/* What travels on a connection's SOCK_SEQPACKET socket: a hello, a welcome with the memfd, and then doorbells. No call
 * blocks or raises SIGPIPE; a peer that has gone gives -ECONNRESET. Any thread may call them. */
#pragma once

#include <stdint.h>
#include <sys/un.h>

enum {
    LT_PROTOCOL_MAGIC = 0x544E544C, /* "LTNT" on a little-endian host */
    LT_PROTOCOL_MAJOR = 1,          /* must match */
    LT_PROTOCOL_MINOR = 2,          /* counts compatible additions */
};

/* Every version's packets start like these two, so that any pair of releases can report a mismatch. Bytes beyond them
 * are ignored. */
typedef struct lt_hello {
    uint32_t magic;
    uint16_t major, minor;
    uint64_t features; /* none is defined; unknown bits are ignored */
} lt_hello;

typedef enum lt_verdict {
    LT_ACCEPTED,
    LT_WRONG_VERSION,
    LT_NO_ROOM,
    LT_USER_CONNECTIONS, /* the client's uid is at its limit of connections */
    LT_USER_MEMORY,      /* or of memory */
} lt_verdict;

typedef struct lt_welcome {
    lt_hello daemon;
    uint32_t verdict;
    uint32_t ring_bytes;
} lt_welcome;

/* -ENAMETOOLONG if the path does not fit, -ENOENT if it is empty. */
int lt_socket_address(const char *path, struct sockaddr_un *address);

/* The receiving calls return -EAGAIN if nothing has come, and -EPROTO for a packet of another protocol. */

int lt_hello_send(int socket);
int lt_hello_receive(int socket, lt_hello *hello);

/* `memfd` is -1 with a refusal. Receiving gives -EMFILE if the process has no room for the descriptor. */
int lt_welcome_send(int socket, lt_verdict verdict, uint32_t ring_bytes, int memfd);
int lt_welcome_receive(int socket, lt_welcome *welcome, int *memfd);

/* Refuses a client without waiting for its hello, which it may then be unable to send. Close the socket next. */
void lt_refuse_unheard(int socket, lt_verdict verdict);

/* A doorbell that cannot be sent shuts the socket down, so that neither side sleeps on a lost wake-up. */
void lt_doorbell_ring(int socket);

/* Takes the doorbells that wait, up to a limit. Returns 0 even if there were none. */
int lt_doorbell_clear(int socket);
