#include "client/http/access.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool lt_access_allows_origin(const lt_gateway *gateway, const char *origin) {
    const char *allowed = gateway->allowed_origin;
    return origin && allowed && (!strcmp(allowed, "*") || !strcmp(allowed, origin));
}

/* Takes the port, an IPv6 address's brackets and a final dot off HOST[:PORT]. */
static void host_name(const char *host, char name[NI_MAXHOST]) {
    bool is_bracketed = host[0] == '[';
    size_t size = strcspn(host + is_bracketed, is_bracketed ? "]" : ":");
    size -= size > 0 && host[is_bracketed + size - 1] == '.';
    snprintf(name, NI_MAXHOST, "%.*s", (int)size, host + is_bracketed);
}

static bool is_listed(const char *name, const char *list) {
    for (const char *item = list; item && *(item += strspn(item, ", "));) {
        size_t size = strcspn(item, ", ");
        if ((size == 1 && *item == '*') || (size == strlen(name) && !strncasecmp(item, name, size)))
            return true;
        item += size;
    }
    return false;
}

/* Addresses, and names that no stranger's DNS server answers for. Containers reach their host under .internal. */
static bool is_own_host(const lt_gateway *gateway, const char *name) {
    struct in6_addr address;
    char machine[NI_MAXHOST] = "", listened[NI_MAXHOST];
    gethostname(machine, sizeof machine - 1);
    host_name(gateway->address, listened);
    const char *domain = strrchr(name, '.');
    return inet_pton(AF_INET, name, &address) == 1 || inet_pton(AF_INET6, name, &address) == 1 ||
           is_listed(domain ? domain + 1 : name, "localhost,internal") || !strcasecmp(name, machine) ||
           !strcasecmp(name, listened);
}

/* A page has no API key and cannot reach a Unix socket, so those need a check only if the operator asks for one. */
static bool is_host_allowed(const lt_gateway *gateway, const char *host) {
    if (!host || (!gateway->allowed_hosts && (gateway->has_keys || gateway->listens_on_unix_socket)))
        return true;
    char name[NI_MAXHOST];
    host_name(host, name);
    return is_listed(name, gateway->allowed_hosts) || is_own_host(gateway, name);
}

bool lt_access_check_site(const lt_gateway *gateway, const char *host, const char *origin, lt_http_error *error) {
    if (!is_host_allowed(gateway, host))
        return lt_http_fail(error, 403, "host_not_allowed", "requests for the host '%.100s' need --allow-host", host);
    if (!gateway->has_keys && origin && !lt_access_allows_origin(gateway, origin))
        return lt_http_fail(error, 403, "origin_not_allowed", "requests from web pages need --allow-origin");
    return true;
}

bool lt_access_check_daemon(const lt_tenant *tenant, const char *socket_path, lt_http_error *error) {
    const lt_peer *user = tenant->user;
    /* For the gateway's own user, connecting is the check. */
    int status = !user || user->uid == geteuid() ? 0 : lt_peer_may_connect(user, socket_path);
    if (status == -EACCES)
        return lt_http_fail(error, 403, "permission_denied",
                            "%s may not use latentd: is this user in the group of its socket?", user->user_name);
    return status == 0 ||
           lt_http_fail(error, 503, "no_daemon", "latentd's socket cannot be reached: %s", strerror(-status));
}

bool lt_access_is_operator(const lt_gateway *gateway, const lt_tenant *tenant) {
    return (tenant->user && (tenant->user->uid == 0 || tenant->user->uid == geteuid())) ||
           is_listed(tenant->label, gateway->operators);
}

/* Fails, with the last daemon's cause, unless some daemon admits the user. */
static bool admit_user(const lt_gateway *gateway, const lt_tenant *tenant, lt_http_error *error) {
    lt_http_error refusal = {0};
    for (size_t i = 0; i < gateway->models.count; i++)
        if (lt_access_check_daemon(tenant, gateway->models.items[i].socket_path, &refusal))
            return true;
    *error = refusal;
    return false;
}

static const char *bearer_token(const char *authorization) {
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return NULL;
    return authorization + strlen(scheme) + strspn(authorization + strlen(scheme), " ");
}

bool lt_access_admit(lt_gateway *gateway, lt_caller *caller, const char *authorization, const char *api_key,
                     lt_tenant *tenant, lt_http_error *error) {
    if (gateway->has_keys)
        return lt_keys_admit(&gateway->keys, bearer_token(authorization), tenant) ||
               lt_keys_admit(&gateway->keys, api_key, tenant) ||
               lt_http_fail(error, 401, "invalid_api_key",
                            "send a valid API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
    lt_peer *peer = &caller->peer;
    int status = caller->is_identified ? 0 : lt_peer_identify(caller->fd, peer);
    if (status < 0) {
        lt_peer_release(peer);
        return lt_http_fail(error, 403, "permission_denied",
                            "cannot tell which user is calling (%s); use --api-keys or a Unix socket",
                            strerror(-status));
    }
    caller->is_identified = true;
    snprintf(tenant->label, sizeof tenant->label, "%s", peer->is_local ? peer->user_name : peer->address);
    if (!peer->is_local) {
        snprintf(tenant->name, sizeof tenant->name, "address %s", peer->address);
        return true;
    }
    snprintf(tenant->name, sizeof tenant->name, "uid %u", (unsigned)peer->uid);
    tenant->user = peer;
    return admit_user(gateway, tenant, error);
}
