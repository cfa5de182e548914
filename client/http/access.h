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

bool lt_access_admit(const lt_gateway *gateway, lt_caller *caller, const char *authorization, lt_tenant *tenant,
                     lt_http_error *error);
