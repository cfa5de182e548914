#include "client/http/metrics.h"

#include "base/buffer.h"
#include "base/histogram.h"
#include "client/common/prometheus.h"
#include "client/http/keys.h"

#include <stdlib.h>

enum { PROMPT, CACHED, GENERATED, TOKEN_KINDS };
enum { QUEUE, FIRST_TOKEN, TOTAL, TIME_KINDS };

typedef struct family {
    const char *name, *help;
} family;

static const family token_families[TOKEN_KINDS] = {
    [PROMPT] = {"latent_http_prompt_tokens_total", "Tokens of prompts, cached ones included."},
    [CACHED] = {"latent_http_cached_tokens_total", "Tokens of prompts found in the prefix cache."},
    [GENERATED] = {"latent_http_generated_tokens_total", "Tokens of replies."},
};
static const family time_families[TIME_KINDS] = {
    [QUEUE] = {"latent_http_queue_seconds", "From a request's arrival in the daemon to its first step."},
    [FIRST_TOKEN] = {"latent_http_first_token_seconds", "From a request's headers to its first token."},
    [TOTAL] = {"latent_http_request_seconds", "From a request's headers to its reply's end, if it generated."},
};

typedef struct request_counter {
    const char *route;
    unsigned status;
    char cause[32];
    uint64_t count;
} request_counter;

typedef struct lt_tenant_metrics {
    char label[LT_LABEL_BYTES];
    lt_buffer requests; /* an array of request_counter */
    uint64_t tokens[TOKEN_KINDS], finishes[LT_FINISH_REASONS];
    lt_time_histogram times[TIME_KINDS];
} tenant_metrics;

/* ---- Counting ---- */

static tenant_metrics *find_tenant(const lt_http_metrics *metrics, const char *label) {
    for (size_t i = 0; i < metrics->tenant_count; i++)
        if (!strcmp(metrics->tenants[i].label, label))
            return &metrics->tenants[i];
    return NULL;
}

/* NULL if memory runs out. */
static tenant_metrics *find_or_add_tenant(lt_http_metrics *metrics, const char *label) {
    tenant_metrics *found = find_tenant(metrics, label);
    if (!found && metrics->tenant_count >= LT_MAX_COUNTED_TENANTS)
        found = find_tenant(metrics, label = "(others)");
    tenant_metrics *all = found ? NULL : reallocarray(metrics->tenants, metrics->tenant_count + 1, sizeof *all);
    if (!all)
        return found;
    metrics->tenants = all;
    found = &all[metrics->tenant_count++];
    *found = (tenant_metrics){0};
    snprintf(found->label, sizeof found->label, "%s", label);
    return found;
}

static void count_request(tenant_metrics *tenant, const lt_http_outcome *outcome) {
    request_counter *counters = (request_counter *)tenant->requests.bytes;
    for (size_t i = 0; i < tenant->requests.size / sizeof *counters; i++) {
        if (counters[i].status == outcome->status && !strcmp(counters[i].route, outcome->route) &&
            !strcmp(counters[i].cause, outcome->cause)) {
            counters[i].count++;
            return;
        }
    }
    request_counter first = {.route = outcome->route, .status = outcome->status, .count = 1};
    snprintf(first.cause, sizeof first.cause, "%s", outcome->cause);
    lt_buffer_add(&tenant->requests, (const char *)&first, sizeof first);
}

static void count_reply(tenant_metrics *tenant, const lt_http_outcome *outcome) {
    tenant->tokens[PROMPT] += outcome->usage.prompt_tokens;
    tenant->tokens[CACHED] += outcome->usage.cached_tokens;
    tenant->tokens[GENERATED] += outcome->usage.completion_tokens;
    for (int i = 0; i < LT_FINISH_REASONS; i++)
        tenant->finishes[i] += outcome->finishes[i];
    if (outcome->first_token_seconds <= 0)
        return;
    lt_histogram_observe(&tenant->times[QUEUE], outcome->queue_seconds, 1);
    lt_histogram_observe(&tenant->times[FIRST_TOKEN], outcome->first_token_seconds, 1);
    lt_histogram_observe(&tenant->times[TOTAL], outcome->seconds, 1);
}

void lt_http_metrics_count(lt_http_metrics *metrics, const lt_http_outcome *outcome) {
    metrics->abandoned_requests += outcome->status == LT_HTTP_ABANDONED;
    pthread_mutex_lock(&metrics->lock);
    tenant_metrics *tenant = find_or_add_tenant(metrics, *outcome->caller ? outcome->caller : "-");
    if (tenant) {
        count_request(tenant, outcome);
        count_reply(tenant, outcome);
    }
    pthread_mutex_unlock(&metrics->lock);
}

void lt_http_metrics_release(lt_http_metrics *metrics) {
    for (size_t i = 0; i < metrics->tenant_count; i++)
        lt_buffer_release(&metrics->tenants[i].requests);
    free(metrics->tenants);
}

/* ---- Writing ---- */

static void write_single(FILE *out, const char *name, const char *type, const char *help, uint64_t value) {
    lt_prometheus_head(out, name, type, help);
    lt_prometheus_sample(out, name, (lt_labels){0}, value);
}

static void write_totals(const lt_http_metrics *metrics, FILE *out) {
    write_single(out, "latent_http_requests_active", "gauge", "Requests being served, this one included.",
                 metrics->active_requests);
    write_single(out, "latent_http_abandoned_requests_total", "counter", "Requests whose client went away.",
                 metrics->abandoned_requests);
    const char *name = "latent_http_responses_total";
    lt_prometheus_head(out, name, "counter", "Responses begun, by status.");
    for (int status = 0; status < LT_HTTP_STATUSES; status++) {
        char code[16];
        if (metrics->responses[status] && snprintf(code, sizeof code, "%d", status) > 0)
            lt_prometheus_sample(out, name, (lt_labels){"code", code}, metrics->responses[status]);
    }
}

static void write_requests(const tenant_metrics *tenants, size_t count, FILE *out) {
    const char *name = "latent_http_requests_total";
    lt_prometheus_head(out, name, "counter", "Requests that have ended, by route, status and cause.");
    for (const tenant_metrics *tenant = tenants; tenant < tenants + count; tenant++) {
        const request_counter *counters = (const request_counter *)tenant->requests.bytes;
        for (size_t i = 0; i < tenant->requests.size / sizeof *counters; i++) {
            char code[16];
            snprintf(code, sizeof code, "%u", counters[i].status);
            lt_prometheus_sample(out, name,
                                 (lt_labels){"tenant", tenant->label, "route", counters[i].route, "code", code, "cause",
                                             counters[i].cause},
                                 counters[i].count);
        }
    }
}

static void write_replies(const tenant_metrics *tenants, size_t count, FILE *out) {
    const char *name = "latent_http_finishes_total";
    lt_prometheus_head(out, name, "counter", "Replies that have ended, by finish reason.");
    for (size_t i = 0; i < count; i++)
        for (int reason = 0; reason < LT_FINISH_REASONS; reason++)
            lt_prometheus_sample(out, name,
                                 (lt_labels){"tenant", tenants[i].label, "reason", lt_finish_reasons[reason]},
                                 tenants[i].finishes[reason]);
    for (int kind = 0; kind < TOKEN_KINDS; kind++) {
        lt_prometheus_head(out, name = token_families[kind].name, "counter", token_families[kind].help);
        for (size_t i = 0; i < count; i++)
            lt_prometheus_sample(out, name, (lt_labels){"tenant", tenants[i].label}, tenants[i].tokens[kind]);
    }
    for (int kind = 0; kind < TIME_KINDS; kind++) {
        lt_prometheus_head(out, name = time_families[kind].name, "histogram", time_families[kind].help);
        for (size_t i = 0; i < count; i++) {
            const lt_time_histogram *times = &tenants[i].times[kind];
            lt_prometheus_histogram(out, name, (lt_labels){"tenant", tenants[i].label},
                                    &(latent_histogram){lt_time_bounds, times->counts, LT_TIME_BOUNDS, times->seconds});
        }
    }
}

void lt_http_metrics_write(lt_http_metrics *metrics, const char *label, FILE *out) {
    write_totals(metrics, out);
    pthread_mutex_lock(&metrics->lock);
    const tenant_metrics *tenants = label ? find_tenant(metrics, label) : metrics->tenants;
    if (tenants) {
        write_requests(tenants, label ? 1 : metrics->tenant_count, out);
        write_replies(tenants, label ? 1 : metrics->tenant_count, out);
    }
    pthread_mutex_unlock(&metrics->lock);
}
