/* The gateway's own metrics, in all and by tenant. Any thread may call these. */
#pragma once

#include "client/http/outcome.h"

#include <pthread.h>
#include <stdio.h>

/* Tenants after so many share the label "(others)", which bounds the memory and the size of a scrape. */
enum { LT_HTTP_STATUSES = 600, LT_MAX_COUNTED_TENANTS = 1024 };

/* Initialise the lock, and zero the rest. */
typedef struct lt_http_metrics {
    _Atomic size_t active_requests;
    _Atomic uint64_t responses[LT_HTTP_STATUSES], abandoned_requests;

    pthread_mutex_t lock; /* over the rest */
    struct lt_tenant_metrics *tenants;
    size_t tenant_count;
} lt_http_metrics;

void lt_http_metrics_count(lt_http_metrics *metrics, const lt_http_outcome *outcome);

/* In Prometheus's text format: the totals, and the series of the tenant with this label, or with NULL of all. */
void lt_http_metrics_write(lt_http_metrics *metrics, const char *label, FILE *out);

void lt_http_metrics_release(lt_http_metrics *metrics);
