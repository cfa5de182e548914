/* How a connection between two hosts becomes one of a rank's sockets. Each end proves that it knows the secret without
 * sending it. What follows the handshake is neither signed nor encrypted. */
#pragma once

#include "daemon/ranks/compatibility.h"

typedef struct lt_seat {
    int32_t rank;
    int32_t socket; /* below LT_RANK_SOCKETS */
} lt_seat;

/* Says why the seat cannot be had, or returns 0. */
typedef int lt_seat_check(void *context, lt_seat seat, lt_error *error);

/* The coordinator's side. It takes a few seconds at most, and tells the other end of a refusal. */
int lt_handshake_admit(int fd, const lt_compatibility *terms, lt_seat_check *check, void *context, lt_seat *seat,
                       lt_error *error);

/* The joining host's side. -EAGAIN means that there was no answer, and any other failure that retrying is of no use. */
int lt_handshake_apply(int fd, const lt_compatibility *terms, lt_seat seat, lt_error *error);
