/* The library's own view of a latent_request. */
#pragma once

#include <latent/client.h>

#include "proto/latent.pb-c.h"

/* Lends the request's message, or reports what went wrong while it was being built. */
int lt_client_request_message(const latent_request *request, Lt__Generate **generate, latent_error *error);

/* NULL unless the request is a turn. */
latent_conversation *lt_client_request_conversation(const latent_request *request);
