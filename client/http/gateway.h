/* What all of the gateway's threads share. There is one thread for each HTTP connection, and each request opens its own
 * connection to the daemon. So a large body, a slow reader or a restart of the daemon concerns no other request, and
 * closing that connection is all it takes to cancel. */
#pragma once

#include "client/http/keys.h"
#include "client/http/model.h"
#include "client/http/quota.h"

enum { LT_HTTP_STATUSES = 600 };

typedef struct lt_gateway {
    const char *socket_path;                                 /* the daemon's */
    const char *address;                                     /* as --listen gave it */
    const char *model_name, *allowed_origin, *allowed_hosts; /* each may be NULL */
    bool listens_on_unix_socket;
    size_t max_body_bytes, max_tree_bytes; /* of a request, as text and once parsed */
    int keep_alive_ms;
    lt_keys keys;

    lt_http_quota quota;
    lt_vocabulary_cache vocabularies;
    _Atomic bool is_stopping;
    _Atomic size_t active_requests;
    _Atomic uint64_t responses[LT_HTTP_STATUSES], abandoned_requests;
} lt_gateway;

/* Connects and asks for the status, which lasts as long as the client. NULL on failure. A `timeout_ms` of 0 is
 * libclient's usual one. */
latent_client *lt_gateway_connect(const lt_gateway *gateway, const lt_tenant *tenant, int timeout_ms,
                                  const latent_status **status, lt_http_error *error);

/* The name that the model is served by. Without --model-name any `asked` name is accepted, and NULL always is. */
bool lt_gateway_model(const lt_gateway *gateway, const latent_status *status, const char *asked,
                      char name[LT_MODEL_NAME_BYTES], lt_http_error *error);

/* The bodies of the routes that only look. `id` is NULL for the list of models. */
bool lt_gateway_health(const lt_gateway *gateway, lt_buffer *out, lt_http_error *error);
bool lt_gateway_models(const lt_gateway *gateway, const lt_tenant *tenant, const char *id, lt_buffer *out,
                       lt_http_error *error);
void lt_gateway_metrics(const lt_gateway *gateway, const lt_tenant *tenant, lt_buffer *out);
