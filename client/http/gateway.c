#include "client/http/gateway.h"

#include "client/common/prometheus.h"
#include "client/http/access.h"

#include <stdlib.h>
#include <string.h>

/* A health check or a scrape should fail quickly, and not wait for a daemon that is restarting. */
enum { PROBE_TIMEOUT_MS = 5000 };

latent_client *lt_gateway_connect(const lt_http_model *model, const lt_tenant *tenant, int timeout_ms,
                                  const latent_status **status, lt_http_error *error) {
    if (!lt_access_check_daemon(tenant, model->socket_path, error))
        return NULL;
    const latent_options options = {
        .size = sizeof options, .socket_path = model->socket_path, .timeout_ms = timeout_ms, .tenant = tenant->name};
    latent_client *client = NULL;
    latent_error cause;
    if (latent_connect(&options, &client, &cause) == 0 && latent_get_status(client, status, &cause) == 0)
        return client;
    latent_close(client);
    lt_http_fail_from_daemon(error, &cause);
    return NULL;
}

static bool check_health(const lt_http_model *model, lt_http_error *error) {
    const latent_status *status;
    latent_client *client = lt_gateway_connect(model, &(lt_tenant){.name = "health"}, PROBE_TIMEOUT_MS, &status, error);
    if (!client) /* this route takes no key, so it does not tell the daemon's path */
        return lt_http_fail(error, 503, "unavailable", "latentd cannot be reached");
    bool is_ready = status->ready ||
                    lt_http_fail(error, 503, "unavailable", "the model is %.0f%% loaded", 100 * status->load_progress);
    if (status->awaits_wake)
        is_ready = lt_http_fail(error, 503, "unavailable", "latentd sleeps until `latent wake`");
    latent_close(client);
    return is_ready;
}

bool lt_gateway_health(const lt_gateway *gateway, lt_buffer *out, lt_http_error *error) {
    for (size_t i = 0; i < gateway->models.count; i++)
        if (!check_health(&gateway->models.items[i], error))
            return false;
    lt_buffer_put(out, "{\"status\":\"ok\"}");
    return true;
}

static bool write_model(const lt_http_model *model, const lt_tenant *tenant, int timeout_ms, const char *before,
                        lt_buffer *out, lt_http_error *error) {
    const latent_status *status;
    latent_client *client = lt_gateway_connect(model, tenant, timeout_ms, &status, error);
    if (!client)
        return false;
    char name[LT_MODEL_NAME_BYTES];
    lt_http_model_name(model, status, name);
    lt_buffer_put(out, before);
    lt_buffer_member(out, "{\"id\":", lt_string_of(name));
    lt_buffer_print(out, ",\"object\":\"model\",\"created\":0,\"owned_by\":\"latentd\",\"max_model_len\":%u}",
                    status->max_context);
    latent_close(client);
    return true;
}

/* The list leaves out the daemons that do not answer or do not admit the caller, unless that is all of them. */
bool lt_gateway_models(const lt_gateway *gateway, const lt_tenant *tenant, const char *id, lt_buffer *out,
                       lt_http_error *error) {
    const lt_http_models *models = &gateway->models;
    if (id) {
        const lt_http_model *model = lt_http_models_find(models, id, error);
        return model && write_model(model, tenant, 0, "", out, error);
    }
    lt_buffer_put(out, "{\"object\":\"list\",\"data\":[");
    size_t listed = 0;
    lt_http_error failure = {0};
    for (size_t i = 0; i < models->count; i++)
        listed += write_model(&models->items[i], tenant, models->count > 1 ? PROBE_TIMEOUT_MS : 0, listed ? "," : "",
                              out, &failure);
    lt_buffer_put(out, "]}");
    if (listed == 0)
        *error = failure;
    return listed > 0;
}

static void write_daemon_metrics(const lt_http_models *models, const lt_tenant *tenant, lt_prometheus_daemon *daemons,
                                 latent_client **clients, FILE *stream) {
    size_t count = 0;
    for (const lt_http_model *model = models->items; model < models->items + models->count; model++) {
        if (lt_http_model_is_alias(models, model))
            continue;
        const latent_status *status;
        clients[count] = lt_gateway_connect(model, tenant, PROBE_TIMEOUT_MS, &status, &(lt_http_error){0});
        daemons[count] = (lt_prometheus_daemon){model->name ? model->name : "*", clients[count] ? status : NULL};
        count++;
    }
    if (count == 1)
        daemons[0].name = NULL;
    lt_prometheus_head(stream, "latent_http_daemon_up", "gauge", "Whether latentd answers.");
    for (size_t i = 0; i < count; i++)
        lt_prometheus_sample(stream, "latent_http_daemon_up", (lt_labels){"daemon", daemons[i].name},
                             clients[i] != NULL);
    lt_prometheus_write(stream, daemons, count);
    for (size_t i = 0; i < count; i++)
        latent_close(clients[i]);
}

void lt_gateway_metrics(lt_gateway *gateway, const lt_tenant *tenant, lt_buffer *out) {
    lt_prometheus_daemon *daemons = calloc(gateway->models.count, sizeof *daemons);
    latent_client **clients = (latent_client **)calloc(gateway->models.count, sizeof(latent_client *));
    char *text = NULL;
    size_t size = 0;
    FILE *stream = daemons && clients ? open_memstream(&text, &size) : NULL;
    if (stream) {
        lt_http_metrics_write(&gateway->metrics, lt_access_is_operator(gateway, tenant) ? NULL : tenant->label, stream);
        write_daemon_metrics(&gateway->models, tenant, daemons, clients, stream);
    }
    if (stream && fclose(stream) == 0)
        lt_buffer_add(out, text, size);
    else
        out->failed = true;
    free(text);
    free((void *)clients);
    free(daemons);
}
