#include "client/http/gateway.h"

#include "client/common/prometheus.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A probe wants a prompt answer more than it wants to outlast a restart. */
enum { PROBE_TIMEOUT_MS = 5000 };

latent_client *lt_gateway_connect(const lt_gateway *gateway, const lt_tenant *tenant, int timeout_ms,
                                  const latent_status **status, lt_http_error *error) {
    const latent_options options = {
        .size = sizeof options, .socket_path = gateway->socket_path, .timeout_ms = timeout_ms, .tenant = tenant->name};
    latent_client *client = NULL;
    latent_error cause;
    if (latent_connect(&options, &client, &cause) == 0 && latent_get_status(client, status, &cause) == 0)
        return client;
    latent_close(client);
    lt_http_fail_from_daemon(error, &cause);
    return NULL;
}

bool lt_gateway_model(const lt_gateway *gateway, const latent_status *status, const char *asked,
                      char name[LT_MODEL_NAME_BYTES], lt_http_error *error) {
    if (!gateway->model_name) {
        lt_model_name(status->model, name);
        return true;
    }
    snprintf(name, LT_MODEL_NAME_BYTES, "%s", gateway->model_name);
    return !asked || !strcmp(asked, name) ||
           lt_http_fail(error, 404, "model_not_found", "the model here is '%s', not '%.100s'", name, asked);
}

bool lt_gateway_health(const lt_gateway *gateway, lt_buffer *out, lt_http_error *error) {
    const latent_status *status;
    latent_client *client = lt_gateway_connect(gateway, &(lt_tenant){"health"}, PROBE_TIMEOUT_MS, &status, error);
    if (!client) /* this route takes no key, so it does not tell the daemon's path */
        return lt_http_fail(error, 503, "unavailable", "latentd cannot be reached");
    bool is_ready = status->ready ||
                    lt_http_fail(error, 503, "unavailable", "the model is %.0f%% loaded", 100 * status->load_progress);
    latent_close(client);
    lt_buffer_put(out, "{\"status\":\"ok\"}");
    return is_ready;
}

bool lt_gateway_models(const lt_gateway *gateway, const lt_tenant *tenant, const char *id, lt_buffer *out,
                       lt_http_error *error) {
    const latent_status *status;
    latent_client *client = lt_gateway_connect(gateway, tenant, 0, &status, error);
    char name[LT_MODEL_NAME_BYTES];
    bool is_found = client && lt_gateway_model(gateway, status, id, name, error);
    if (is_found) {
        lt_buffer_put(out, id ? "{\"id\":" : "{\"object\":\"list\",\"data\":[{\"id\":");
        lt_buffer_quote(out, name, strlen(name));
        lt_buffer_print(out, ",\"object\":\"model\",\"created\":0,\"owned_by\":\"latentd\",\"max_model_len\":%u}%s",
                        status->max_context, id ? "" : "]}");
    }
    latent_close(client);
    return is_found;
}

static void add_daemon_metrics(const latent_status *status, lt_buffer *out) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    if (stream)
        lt_prometheus_write(stream, status);
    if (stream && fclose(stream) == 0)
        lt_buffer_add(out, text, size);
    else
        out->failed = true;
    free(text);
}

static void add_head(lt_buffer *out, const char *name, const char *type, const char *help) {
    lt_buffer_print(out, "# HELP latent_http_%s %s\n# TYPE latent_http_%s %s\n", name, help, name, type);
}

static void add_metric(lt_buffer *out, const char *name, const char *type, const char *help, uint64_t value) {
    add_head(out, name, type, help);
    lt_buffer_print(out, "latent_http_%s %" PRIu64 "\n", name, value);
}

void lt_gateway_metrics(const lt_gateway *gateway, const lt_tenant *tenant, lt_buffer *out) {
    const latent_status *status;
    latent_client *client = lt_gateway_connect(gateway, tenant, PROBE_TIMEOUT_MS, &status, &(lt_http_error){0});
    add_metric(out, "daemon_up", "gauge", "Whether latentd answers.", client != NULL);
    add_metric(out, "requests_active", "gauge", "Requests being served, this one included.", gateway->active_requests);
    add_metric(out, "abandoned_requests_total", "counter", "Requests whose client went away.",
               gateway->abandoned_requests);
    add_head(out, "responses_total", "counter", "Responses begun, by status.");
    for (int code = 0; code < LT_HTTP_STATUSES; code++)
        if (gateway->responses[code])
            lt_buffer_print(out, "latent_http_responses_total{code=\"%d\"} %" PRIu64 "\n", code,
                            gateway->responses[code]);
    if (client)
        add_daemon_metrics(status, out);
    latent_close(client);
}
