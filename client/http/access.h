/* Who is admitted, and as which tenant: by API key, or without keys by Unix user. */
#pragma once

#include "client/http/gateway.h"
#include "client/http/peer.h"

/* The other end of one connection. Set `fd` and zero the rest. */
typedef struct lt_caller {
    int fd;
    bool is_identified;
    lt_peer peer;
} lt_caller;

/* Each of these takes a header's value, or NULL if the request has no such header. */

bool lt_access_allows_origin(const lt_gateway *gateway, const char *origin);

/* Keeps web pages out: any page can make a browser post to loopback, and through DNS rebinding read the reply. */
bool lt_access_check_site(const lt_gateway *gateway, const char *host, const char *origin, lt_http_error *error);

/* A key comes in `authorization` as a bearer token, or as Anthropic's x-api-key. `tenant` is set as soon as the caller
 * is known, and lasts as long as `caller`. */
bool lt_access_admit(lt_gateway *gateway, lt_caller *caller, const char *authorization, const char *api_key,
                     lt_tenant *tenant, lt_http_error *error);

/* A Unix user may use only the daemons whose sockets that user could open. Any other tenant may use all. */
bool lt_access_check_daemon(const lt_tenant *tenant, const char *socket_path, lt_http_error *error);

/* Whether it may see all tenants' metrics: root, the gateway's own user, and those that --operators names. */
bool lt_access_is_operator(const lt_gateway *gateway, const lt_tenant *tenant);
