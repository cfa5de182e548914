#include "client/common/status.h"

#include "client/common/arguments.h"
#include "client/common/commands.h"
#include "client/common/connection.h"
#include "client/common/prometheus.h"
#include "client/common/terminal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

static void __attribute__((format(printf, 2, 3))) print_row(const char *label, const char *format, ...) {
    char text[8192];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    printf("%-10s", label);
    lt_write_harmless(stdout, text, strlen(text));
    putchar('\n');
}

static double gibibytes(uint64_t bytes) {
    return (double)bytes / (1 << 30);
}

static const char *on_off(bool value) {
    return value ? "on" : "off";
}

void lt_status_print_configuration(const latent_status *status) {
    print_row("model", "%s (%s)", status->model, status->model_type);
    print_row("weights", "%s, %.2f GiB, quantize %s, activations %s",
              status->synthetic_weights ? "synthetic" : "from the checkpoint", gibibytes(status->weight_bytes),
              status->quantize, status->activations);
    print_row("device", "%s%s%s; graphs %s, %s attention", status->device, status->device_name[0] ? ", " : "",
              status->device_name, on_off(status->graphs), status->tuned_attention ? "tuned" : "portable");
    if (status->tp > 1)
        print_row("layout", "tp %u, ep %u, dp-attention %s; GPUs: %u, hosts: %u", status->tp, status->ep,
                  on_off(status->dp_attention), status->gpus, status->hosts);
    if (status->one_rank)
        print_row("benchmark", "one rank of %u, collectives left out", status->tp);
    print_row("KV cache", "%s, %" PRIu64 " tokens, %.2f GiB, prefix cache %s", status->kv_dtype,
              status->kv_tokens_total, gibibytes(status->kv_bytes), on_off(status->prefix_cache));
    print_row("limits", "context %u tokens, batch %u, prefill chunk %u, mtp %s", status->max_context, status->max_batch,
              status->prefill_chunk, status->mtp);
}

static void print_tier(const char *label, const latent_cache_tier *tier) {
    if (tier->bytes)
        print_row(label, "%" PRIu64 " of %" PRIu64 " tokens cached, in up to %.2f GiB; %" PRIu64 " tokens of hits",
                  tier->tokens_held, tier->tokens_total, gibibytes(tier->bytes), tier->hit_tokens);
}

static void print_status(const latent_status *status) {
    if (!status->ready) {
        print_row("state", "not ready, %.0f%% loaded (latentd %s)", 100 * status->load_progress, status->version);
        print_row("model", "%s", status->model);
        return;
    }
    print_row("state", "%s (latentd %s)", status->asleep ? "asleep" : "ready", status->version);
    lt_status_print_configuration(status);
    print_tier("host KV", &status->kv_host);
    print_tier("disk KV", &status->kv_disk);
    print_row("clients", "%u", status->clients);
    print_row("requests", "%u running, %u queued, holding %" PRIu64 " KV tokens", status->running, status->queued,
              status->kv_tokens_held);
    print_row("so far", "%" PRIu64 " requests, %" PRIu64 " refused, %" PRIu64 " preemptions", status->requests,
              status->refused_requests, status->preemptions);
    print_row("tokens", "%" PRIu64 " generated; %" PRIu64 " in prompts, %" PRIu64 " of them cached",
              status->generated_tokens, status->prompt_tokens, status->cached_tokens);
    if (status->drafted_tokens)
        print_row("drafts", "%u in the latest step; %.1f%% of %" PRIu64 " accepted", status->drafts,
                  100 * lt_status_acceptance(status), status->drafted_tokens);
}

/* Running totals, from which --watch takes differences. */
typedef struct totals {
    double when, generated, prompted;
    double first_tokens, first_seconds, later_tokens, later_seconds;
} totals;

static double observations(const latent_histogram *histogram) {
    uint64_t all = 0;
    for (size_t i = 0; histogram->counts && i <= histogram->bound_count; i++)
        all += histogram->counts[i];
    return (double)all;
}

static totals totals_of(const latent_status *status) {
    return (totals){.when = lt_cli_seconds(),
                    .generated = (double)status->generated_tokens,
                    .prompted = (double)status->prompt_tokens,
                    .first_tokens = observations(&status->first_token_seconds),
                    .first_seconds = status->first_token_seconds.sum,
                    .later_tokens = observations(&status->token_seconds),
                    .later_seconds = status->token_seconds.sum};
}

static void print_mean(const char *label, const char *what, double seconds, double tokens) {
    if (tokens > 0)
        print_row(label, "%.1f ms %s, on average", 1000 * seconds / tokens, what);
}

static void print_rates(totals before, totals now) {
    double seconds = now.when - before.when;
    print_row("now", "%.0f generated and %.0f prompt tokens a second", (now.generated - before.generated) / seconds,
              (now.prompted - before.prompted) / seconds);
    print_mean("", "to the first token", now.first_seconds - before.first_seconds,
               now.first_tokens - before.first_tokens);
    print_mean("", "for each later token", now.later_seconds - before.later_seconds,
               now.later_tokens - before.later_tokens);
}

typedef struct view {
    bool as_json, as_prometheus, watches;
    double interval;
    totals before; /* `when` is 0 until something has been shown */
} view;

static void show(view *self, const latent_status *status) {
    if (self->as_prometheus) {
        lt_prometheus_write(stdout, &(lt_prometheus_daemon){.status = status}, 1);
    } else if (self->as_json) {
        json_t *json = lt_status_to_json(status);
        json_dumpf(json, stdout, JSON_REAL_PRECISION(4));
        putchar('\n');
        json_decref(json);
    } else {
        bool is_repeat = self->before.when > 0;
        if (self->watches && isatty(STDOUT_FILENO))
            fputs("\033[H\033[J", stdout);
        else if (is_repeat)
            putchar('\n');
        print_status(status);
        totals now = totals_of(status);
        if (is_repeat && status->ready && now.generated >= self->before.generated)
            print_rates(self->before, now);
        self->before = now;
    }
}

static int run(view *self, latent_client *client) {
    for (;; usleep((useconds_t)(1e6 * self->interval))) {
        const latent_status *status;
        latent_error error;
        if (latent_get_status(client, &status, &error) < 0) {
            lt_complain("%s", error.message);
            return LT_CLI_FAILED;
        }
        show(self, status);
        if (fflush(stdout) != 0) {
            lt_complain("cannot write to standard output: %m");
            return LT_CLI_FAILED;
        }
        if (!self->watches)
            return LT_CLI_OK;
    }
}

int lt_command_status(int argc, char **argv) {
    const char *socket_path = NULL;
    view shown = {.interval = 1};
    const lt_cli_option options[] = {
        {"json", NULL, "print one JSON object", .flag = &shown.as_json},
        {"prometheus", NULL, "print metrics in Prometheus's text format", .flag = &shown.as_prometheus},
        {"watch", NULL, "show it again and again, with the current speed", .flag = &shown.watches},
        {"interval", "SECONDS", "how often --watch looks (1)", .number = &shown.interval, .min = 0.05, .max = 3600},
        LT_CLI_SOCKET_OPTION(&socket_path),
        {0},
    };
    const lt_cli_syntax syntax = {.description = "Shows the daemon's model, settings and load.", .options = options};
    int exit_status = lt_cli_parse(&syntax, argc, argv, NULL);
    if (exit_status != LT_CLI_GO_ON)
        return exit_status;
    if (shown.as_prometheus && (shown.as_json || shown.watches))
        return lt_cli_wrong_call(argv[0], "--prometheus goes with neither --json nor --watch");

    latent_client *client = lt_cli_connect(socket_path);
    if (!client)
        return LT_CLI_FAILED;
    exit_status = run(&shown, client);
    latent_close(client);
    return exit_status;
}
