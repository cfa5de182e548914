/* The I/O thread: it joins clients, workers and the engine. */
#pragma once

#include "daemon/config.h"
#include "daemon/fd_store.h"

/* Loads the model and serves it until a failure, which has then been logged, or until `stop_fd` (a signalfd or an
 * eventfd) has been read and the requests have drained. It listens on `listen_fd`, or on the configured socket if that
 * is -1. `store` may be NULL. After -ETIMEDOUT a thread is still waiting for the device, and exit handlers would too.
 */
int lt_serve(const lt_config *config, lt_fd_store *store, int listen_fd, int stop_fd);
