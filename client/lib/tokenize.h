/* Requests to tokenize and to detokenize. */
#pragma once

#include "client/lib/client.h"

/* Both send the request, as lt_client_generate does. `id` may be NULL. */
int lt_client_tokenize(latent_client *client, const latent_request *request, lt_client_call call, uint64_t *id,
                       latent_error *error);
int lt_client_detokenize(latent_client *client, const int32_t *tokens, size_t count, lt_client_call call, uint64_t *id,
                         latent_error *error);
