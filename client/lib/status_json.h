/* The daemon's status as `latent status --json` prints it. */
#pragma once

#include <jansson.h>
#include <latent/client.h>

json_t *lt_status_to_json(const latent_status *status);

/* The share of drafts that were accepted; NaN without any. */
double lt_status_acceptance(const latent_status *status);
