/* Samples carry no timestamps, which a textfile collector would refuse. */
#include "client/common/prometheus.h"

#include "base/integer.h"

#include <inttypes.h>

enum { LABEL_ENTRIES = sizeof(lt_labels) / sizeof(char *) };

void lt_prometheus_head(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_label(FILE *out, char before, const char *name, const char *value) {
    fprintf(out, "%c%s=\"", before, name);
    for (; *value; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n')
            fputc('\\', out);
        fputc(*value == '\n' ? 'n' : *value, out);
    }
    fputc('"', out);
}

/* Writes a sample up to its value. `bound` is a histogram's label `le`, or NULL. */
static void begin_sample(FILE *out, const char *name, const char *suffix, const lt_labels labels, const char *bound) {
    fprintf(out, "%s%s", name, suffix);
    int written = 0;
    for (int i = 0; i < LABEL_ENTRIES; i += 2)
        if (labels[i + 1])
            write_label(out, written++ ? ',' : '{', labels[i], labels[i + 1]);
    if (bound)
        write_label(out, written++ ? ',' : '{', "le", bound);
    fputs(written ? "} " : " ", out);
}

void lt_prometheus_sample(FILE *out, const char *name, const lt_labels labels, uint64_t value) {
    begin_sample(out, name, "", labels, NULL);
    fprintf(out, "%" PRIu64 "\n", value);
}

void lt_prometheus_histogram(FILE *out, const char *name, const lt_labels labels, const latent_histogram *histogram) {
    uint64_t count = 0;
    for (size_t i = 0; i <= histogram->bound_count; i++) {
        char bound[32] = "+Inf";
        if (i < histogram->bound_count)
            snprintf(bound, sizeof bound, "%g", histogram->bounds[i]);
        begin_sample(out, name, "_bucket", labels, bound);
        fprintf(out, "%" PRIu64 "\n", count += histogram->counts[i]);
    }
    begin_sample(out, name, "_sum", labels, NULL);
    fprintf(out, "%.6f\n", histogram->sum);
    begin_sample(out, name, "_count", labels, NULL);
    fprintf(out, "%" PRIu64 "\n", count);
}

/* ---- The daemon's ---- */

typedef struct metric {
    const char *name, *type, *help;
    uint64_t value;
} metric;

/* Past the last, the name is NULL. */
static metric metric_at(const latent_status *status, size_t index) {
    const metric metrics[] = {
        {"latentd_ready", "gauge", "Whether the model is loaded.", status->ready},
        {"latentd_asleep", "gauge", "Whether it has freed its GPU memory.", status->asleep},
        {"latentd_clients", "gauge", "Open connections.", status->clients},
        {"latentd_requests_running", "gauge", "Requests that have a slot.", status->running},
        {"latentd_requests_queued", "gauge", "Requests that wait for a slot or for pages.", status->queued},
        {"latentd_slots", "gauge", "The most requests that run together.", status->max_batch},
        {"latentd_kv_pool_tokens", "gauge", "The size of the KV pool.", status->kv_tokens_total},
        {"latentd_kv_held_tokens", "gauge", "What running requests hold of the KV pool.", status->kv_tokens_held},
        {"latentd_kv_host_tokens", "gauge", "The size of the prefix cache in host memory.",
         status->kv_host.tokens_total},
        {"latentd_kv_host_held_tokens", "gauge", "What is cached in host memory.", status->kv_host.tokens_held},
        {"latentd_kv_host_hit_tokens_total", "counter", "Hits in host memory.", status->kv_host.hit_tokens},
        {"latentd_kv_disk_tokens", "gauge", "The size of the prefix cache on disk.", status->kv_disk.tokens_total},
        {"latentd_kv_disk_held_tokens", "gauge", "What is cached on disk.", status->kv_disk.tokens_held},
        {"latentd_kv_disk_hit_tokens_total", "counter", "Hits on disk.", status->kv_disk.hit_tokens},
        {"latentd_requests_total", "counter", "Requests taken in.", status->requests},
        {"latentd_refused_requests_total", "counter", "Requests turned away at a limit.", status->refused_requests},
        {"latentd_preemptions_total", "counter", "Times that a running request was queued again.", status->preemptions},
        {"latentd_prompt_tokens_total", "counter", "Tokens of prompts, cached ones included.", status->prompt_tokens},
        {"latentd_cached_tokens_total", "counter", "Tokens of prompts found in the prefix cache.",
         status->cached_tokens},
        {"latentd_evicted_tokens_total", "counter", "Cached tokens that gave way in the KV pool.",
         status->evicted_tokens},
        {"latentd_generated_tokens_total", "counter", "Tokens sent to clients.", status->generated_tokens},
        {"latentd_drafted_tokens_total", "counter", "Drafts checked.", status->drafted_tokens},
        {"latentd_accepted_tokens_total", "counter", "Drafts accepted.", status->accepted_tokens},
    };
    return index < LT_COUNT(metrics) ? metrics[index] : (metric){0};
}

static void write_times(FILE *out, const lt_prometheus_daemon *daemons, size_t count, bool is_first_token) {
    const char *name = is_first_token ? "latentd_time_to_first_token_seconds" : "latentd_time_per_token_seconds";
    lt_prometheus_head(out, name, "histogram",
                       is_first_token ? "From a request's arrival to its first token."
                                      : "The wait for each later token.");
    for (size_t i = 0; i < count; i++) {
        const latent_status *status = daemons[i].status;
        const latent_histogram *times = !status          ? NULL
                                        : is_first_token ? &status->first_token_seconds
                                                         : &status->token_seconds;
        if (times && times->counts)
            lt_prometheus_histogram(out, name, (lt_labels){"daemon", daemons[i].name}, times);
    }
}

void lt_prometheus_write(FILE *out, const lt_prometheus_daemon *daemons, size_t count) {
    lt_prometheus_head(out, "latentd_info", "gauge", "What is being served.");
    for (size_t i = 0; i < count; i++) {
        const latent_status *status = daemons[i].status;
        if (status)
            lt_prometheus_sample(out, "latentd_info",
                                 (lt_labels){"daemon", daemons[i].name, "version", status->version, "model",
                                             status->model, "device", status->device},
                                 1);
    }
    static const latent_status none;
    metric each;
    for (size_t index = 0; (each = metric_at(&none, index)).name; index++) {
        lt_prometheus_head(out, each.name, each.type, each.help);
        for (size_t i = 0; i < count; i++)
            if (daemons[i].status)
                lt_prometheus_sample(out, each.name, (lt_labels){"daemon", daemons[i].name},
                                     metric_at(daemons[i].status, index).value);
    }
    write_times(out, daemons, count, true);
    write_times(out, daemons, count, false);
}
