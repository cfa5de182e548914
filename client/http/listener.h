/* The gateway's listening socket. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

typedef struct lt_http_listener {
    int fd;
    char name[160];   /* for people */
    const char *path; /* of a Unix socket that this process made, else NULL */
    bool is_unix;
    bool is_local; /* on loopback or a Unix socket */
} lt_http_listener;

/* Takes the socket that systemd passed, or else makes one. `address` is HOST:PORT, or a path with a slash in it; any
 * other gives -EINVAL. */
int lt_http_listen(const char *address, lt_http_listener *listener, lt_error *error);
void lt_http_listener_close(lt_http_listener *listener);
