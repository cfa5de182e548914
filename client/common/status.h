/* The daemon's status as `latent status` prints it and `latent bench` records it. */
#pragma once

#include <jansson.h>
#include <latent/client.h>

json_t *lt_status_to_json(const latent_status *status);

/* Prints the lines that describe the model, the device and the settings. */
void lt_status_print_configuration(const latent_status *status);
