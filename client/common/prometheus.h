/* Metrics in Prometheus's text format: the daemon's status, and the lines that any metric is made of. */
#pragma once

#include <latent/client.h>
#include <stdio.h>

typedef struct lt_prometheus_daemon {
    const char *name;            /* its label `daemon`; NULL for none */
    const latent_status *status; /* NULL if it did not answer */
} lt_prometheus_daemon;

void lt_prometheus_write(FILE *out, const lt_prometheus_daemon *daemons, size_t count);

/* Names and values in turn. A label whose value is NULL is left out. */
typedef const char *lt_labels[8];

/* A metric's head comes once, and all its samples follow it. */
void lt_prometheus_head(FILE *out, const char *name, const char *type, const char *help);
void lt_prometheus_sample(FILE *out, const char *name, const lt_labels labels, uint64_t value);
void lt_prometheus_histogram(FILE *out, const char *name, const lt_labels labels, const latent_histogram *histogram);
