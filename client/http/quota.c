#include "client/http/quota.h"

#include <sys/socket.h>

void lt_http_quota_init(lt_http_quota *quota, size_t max_connections, size_t max_bytes) {
    *quota =
        (lt_http_quota){.max_connections = max_connections, .max_bytes = max_bytes, .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&quota->unclaimed);
}

/* A lease is counted in its tenant's account or among the unclaimed, unless it is evicted. */
static void count_in(lt_http_lease *lease, lt_account *account) {
    lease->account = account;
    if (account) {
        lt_account_charge(account, LT_RESOURCE_CONNECTIONS, 1);
    } else if (!lease->is_evicted) {
        TAILQ_INSERT_TAIL(&lease->quota->unclaimed, lease, link);
        lease->quota->unclaimed_count++;
    }
}

static void count_out(lt_http_lease *lease) {
    if (lease->account) {
        lt_account_refund(lease->account, LT_RESOURCE_CONNECTIONS, 1);
        lt_account_close(lease->account);
    } else if (!lease->is_evicted) {
        TAILQ_REMOVE(&lease->quota->unclaimed, lease, link);
        lease->quota->unclaimed_count--;
    }
    lease->account = NULL;
}

void lt_lease_begin(lt_http_lease *lease, lt_http_quota *quota, int fd) {
    *lease = (lt_http_lease){.quota = quota, .fd = fd};
    pthread_mutex_lock(&quota->lock);
    lt_http_lease *oldest = TAILQ_FIRST(&quota->unclaimed);
    size_t open = quota->ledger.total[LT_RESOURCE_CONNECTIONS] + quota->unclaimed_count;
    if (oldest && open >= quota->max_connections + LT_SPARE_CONNECTIONS) {
        count_out(oldest);
        oldest->is_evicted = true;
        shutdown(oldest->fd, SHUT_RDWR);
    }
    count_in(lease, NULL);
    pthread_mutex_unlock(&quota->lock);
}

void lt_lease_end(lt_http_lease *lease) {
    pthread_mutex_lock(&lease->quota->lock);
    count_out(lease);
    pthread_mutex_unlock(&lease->quota->lock);
}

bool lt_lease_claim(lt_http_lease *lease, const char *tenant, lt_http_error *error) {
    lt_http_quota *quota = lease->quota;
    pthread_mutex_lock(&quota->lock);
    count_out(lease);
    lt_account *account = lt_account_open(&quota->ledger, lt_string_of(tenant));
    bool fits = account && lt_account_fits(account, LT_RESOURCE_CONNECTIONS, 1, quota->max_connections);
    if (!fits)
        lt_account_close(account);
    count_in(lease, fits ? account : NULL);
    pthread_mutex_unlock(&quota->lock);
    return fits || lt_http_fail(error, 429, "overloaded", "this tenant has its share of the gateway's %zu connections",
                                quota->max_connections);
}

bool lt_lease_resize(lt_http_lease *lease, size_t bytes, lt_http_error *error) {
    if (bytes == lease->bytes)
        return true;
    lt_http_quota *quota = lease->quota;
    pthread_mutex_lock(&quota->lock);
    size_t most = lt_account_ceiling(lease->account, quota->max_bytes);
    bool fits = bytes < lease->bytes ||
                lt_account_fits(lease->account, LT_RESOURCE_BYTES, bytes - lease->bytes, quota->max_bytes);
    if (fits) {
        lt_account_refund(lease->account, LT_RESOURCE_BYTES, lease->bytes);
        lt_account_charge(lease->account, LT_RESOURCE_BYTES, bytes);
        lease->bytes = bytes;
    }
    pthread_mutex_unlock(&quota->lock);
    if (!fits && bytes > most)
        return lt_http_fail(error, 413, "too_large",
                            "the request and its reply take over %zu MiB in the gateway; ask for less, or stream it",
                            most >> 20);
    return fits ||
           lt_http_fail(error, 429, "overloaded", "this tenant's requests take its share of the gateway's memory");
}
