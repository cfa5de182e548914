/* What all of the gateway's threads share. There is one thread for each HTTP connection, and each request opens its own
 * connection to a daemon. So a large body, a slow reader or a restart of the daemon concerns no other request, and
 * closing that connection is all it takes to cancel. */
#pragma once

#include "client/http/keys.h"
#include "client/http/metrics.h"
#include "client/http/models.h"
#include "client/http/quota.h"

typedef struct lt_gateway {
    lt_http_models models;
    const char *address;                                    /* as --listen gave it */
    const char *allowed_origin, *allowed_hosts, *operators; /* each may be NULL */
    bool listens_on_unix_socket, has_keys;
    size_t max_body_bytes, max_tree_bytes; /* of a request, as text and once parsed */
    int keep_alive_ms;

    lt_keys keys;
    lt_http_quota quota;
    lt_http_metrics metrics;
    _Atomic bool is_stopping;
} lt_gateway;

/* Connects if the tenant may, and asks for the status, which lasts as long as the client. NULL on failure. A
 * `timeout_ms` of 0 is libclient's usual one. */
latent_client *lt_gateway_connect(const lt_http_model *model, const lt_tenant *tenant, int timeout_ms,
                                  const latent_status **status, lt_http_error *error);

/* The bodies of the GET routes. `id` is NULL for the list of models. */
bool lt_gateway_health(const lt_gateway *gateway, lt_buffer *out, lt_http_error *error);
bool lt_gateway_models(const lt_gateway *gateway, const lt_tenant *tenant, const char *id, lt_buffer *out,
                       lt_http_error *error);
void lt_gateway_metrics(lt_gateway *gateway, const lt_tenant *tenant, lt_buffer *out);
