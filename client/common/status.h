/* The daemon's status as `latent status` prints it and `latent bench` records it. */
#pragma once

#include "client/lib/status_json.h"

/* Prints the lines that describe the model, the device and the settings. */
void lt_status_print_configuration(const latent_status *status);
