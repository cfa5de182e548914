/* The daemon's status in Prometheus's text format. */
#pragma once

#include <latent/client.h>
#include <stdio.h>

void lt_prometheus_write(FILE *out, const latent_status *status);
