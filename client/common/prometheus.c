/* Samples carry no timestamps, which a textfile collector would refuse. */
#include "client/common/prometheus.h"

#include <inttypes.h>

static void write_head(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP latentd_%s %s\n# TYPE latentd_%s %s\n", name, help, name, type);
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

static void write_histogram(FILE *out, const char *name, const char *help, const latent_histogram *histogram) {
    if (!histogram->counts)
        return;
    write_head(out, name, "histogram", help);
    uint64_t count = 0;
    for (size_t i = 0; i < histogram->bound_count; i++) {
        count += histogram->counts[i];
        fprintf(out, "latentd_%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, histogram->bounds[i], count);
    }
    count += histogram->counts[histogram->bound_count];
    fprintf(out, "latentd_%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, count);
    fprintf(out, "latentd_%s_sum %.6f\nlatentd_%s_count %" PRIu64 "\n", name, histogram->sum, name, count);
}

void lt_prometheus_write(FILE *out, const latent_status *status) {
    write_head(out, "info", "gauge", "What is being served.");
    fputs("latentd_info", out);
    write_label(out, '{', "version", status->version);
    write_label(out, ',', "model", status->model);
    write_label(out, ',', "device", status->device);
    fputs("} 1\n", out);

    const struct {
        const char *name, *type, *help;
        uint64_t value;
    } samples[] = {
        {"ready", "gauge", "Whether the model is loaded.", status->ready},
        {"clients", "gauge", "Open connections.", status->clients},
        {"requests_running", "gauge", "Requests that have a slot.", status->running},
        {"requests_queued", "gauge", "Requests that wait for a slot or for pages.", status->queued},
        {"slots", "gauge", "The most requests that run together.", status->max_batch},
        {"kv_pool_tokens", "gauge", "The size of the KV pool.", status->kv_tokens_total},
        {"kv_held_tokens", "gauge", "What running requests hold of the KV pool.", status->kv_tokens_held},
        {"requests_total", "counter", "Requests taken in.", status->requests},
        {"refused_requests_total", "counter", "Requests turned away at a limit.", status->refused_requests},
        {"preemptions_total", "counter", "Times that a running request was queued again.", status->preemptions},
        {"prompt_tokens_total", "counter", "Tokens of prompts, cached ones included.", status->prompt_tokens},
        {"cached_tokens_total", "counter", "Tokens of prompts found in the prefix cache.", status->cached_tokens},
        {"generated_tokens_total", "counter", "Tokens sent to clients.", status->generated_tokens},
        {"drafted_tokens_total", "counter", "Drafts checked.", status->drafted_tokens},
        {"accepted_tokens_total", "counter", "Drafts accepted.", status->accepted_tokens},
    };
    for (size_t i = 0; i < sizeof samples / sizeof *samples; i++) {
        write_head(out, samples[i].name, samples[i].type, samples[i].help);
        fprintf(out, "latentd_%s %" PRIu64 "\n", samples[i].name, samples[i].value);
    }
    write_histogram(out, "time_to_first_token_seconds", "From a request's arrival to its first token.",
                    &status->first_token_seconds);
    write_histogram(out, "time_per_token_seconds", "The wait for each later token.", &status->token_seconds);
}
