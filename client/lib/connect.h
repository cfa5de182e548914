/* Connects to the daemon's socket and performs the handshake. */
#pragma once

#include <latent/client.h>

#include "ipc/channel.h"

/* Returns the connected socket, with `channel` attached, or a negative errno. */
int lt_client_connect(const latent_options *options, lt_channel *channel, latent_error *error);

/* The socket's path in `options`, or else $LATENT_SOCKET or the default. */
const char *lt_client_socket_path(const latent_options *options);
