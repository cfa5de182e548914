/* The gateway's connections and memory, divided fairly among tenants as base/ledger.h says. Any thread may call it. */
#pragma once

#include "base/ledger.h"
#include "client/http/error.h"

#include <pthread.h>
#include <sys/queue.h>

/* Connections that no tenant has claimed may go so far beyond the limit, before the oldest of them is closed. */
enum { LT_SPARE_CONNECTIONS = 64 };

/* What one HTTP connection holds. */
typedef struct lt_http_lease {
    struct lt_http_quota *quota;
    int fd;
    lt_account *account; /* of its latest request's tenant; NULL while it is unclaimed */
    size_t bytes;
    bool is_evicted;
    TAILQ_ENTRY(lt_http_lease) link; /* while it is unclaimed */
} lt_http_lease;

typedef struct lt_http_quota {
    size_t max_connections, max_bytes;
    pthread_mutex_t lock; /* over the rest, and the leases */
    lt_ledger ledger;
    TAILQ_HEAD(, lt_http_lease) unclaimed; /* oldest first */
    size_t unclaimed_count;
} lt_http_quota;

void lt_http_quota_init(lt_http_quota *quota, size_t max_connections, size_t max_bytes);

/* For a new connection, whose socket must stay open until lt_lease_end. If there are too many, the oldest that no
 * tenant has claimed is shut down, so that connections which send nothing keep nobody out. */
void lt_lease_begin(lt_http_lease *lease, lt_http_quota *quota, int fd);
void lt_lease_end(lt_http_lease *lease);

/* Counts the connection as this tenant's, or fails if the tenant has its share. The lease must hold no bytes. */
bool lt_lease_claim(lt_http_lease *lease, const char *tenant, lt_http_error *error);

/* Sets how much memory the connection's request holds. Only growing can fail, which needs a claimed lease. */
bool lt_lease_resize(lt_http_lease *lease, size_t bytes, lt_http_error *error);
