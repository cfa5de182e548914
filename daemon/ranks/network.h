/* The coordinator's address, and the interface that NCCL may use. */
#pragma once

#include <netdb.h>

#include "daemon/config.h"

/* Splits HOST:PORT or [HOST]:PORT, into buffers of NI_MAXHOST and NI_MAXSERV bytes. */
bool lt_split_address(const char *address, char *host, char *port);

/* Both return a socket. A connection that cannot be made now gives -EAGAIN. */
int lt_listen_for_hosts(const lt_config *config, lt_error *error);
int lt_connect_to_coordinator(const lt_config *config, lt_error *error);

/* Makes a connection send at once, and fail when the other host has vanished. */
void lt_tune_connection(int fd);

/* Makes it fail as soon also when the host vanishes with data on its way. Only for a socket whose other end always
 * reads. */
void lt_set_send_timeout(int fd);

/* The other end's address, in a buffer of NI_MAXHOST bytes. */
void lt_name_peer(int fd, char *name);

/* NCCL takes its settings from the environment, so these two come before any thread is started. The first holds for all
 * ranks of the host, and leaves the user's own settings alone. */
int lt_set_nccl_defaults(const lt_config *config, lt_error *error);
void lt_set_nccl_host_id(const lt_config *config, int32_t rank);

/* Whether two ranks might be on one GPU. */
bool lt_may_share_gpu(const lt_config *config);
