/* The command line, and what the benchmarks have in common. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "tests/bench/serving/serving.h"

static uint32_t vocab_size;

void lt_bench_check(int result, const latent_error *error) {
    if (result >= 0)
        return;
    fprintf(stderr, "%s: %s\n", error->code, error->message);
    exit(1);
}

latent_client *lt_bench_connect(void) {
    latent_client *client = NULL;
    latent_error error;
    lt_bench_check(latent_connect(NULL, &client, &error), &error);
    return client;
}

latent_request *lt_bench_request(int32_t prompt_tokens, int32_t max_tokens, uint64_t seed) {
    int32_t *ids = calloc(prompt_tokens, sizeof *ids);
    if (!ids)
        return NULL;
    unsigned short dice[3] = {seed >> 32, seed >> 16, seed};
    for (int32_t i = 0; i < prompt_tokens; i++)
        ids[i] = (int32_t)(nrand48(dice) % vocab_size);
    latent_request *request = latent_request_new();
    latent_request_set_tokens(request, ids, prompt_tokens);
    latent_request_set_max_tokens(request, max_tokens);
    latent_request_set_temperature(request, 0);
    latent_request_set_ignore_eos(request, true);
    free(ids);
    return request;
}

double lt_bench_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double lt_bench_median(double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

static void describe_daemon(void) {
    latent_client *client = lt_bench_connect();
    const latent_status *status;
    latent_error error;
    lt_bench_check(latent_get_status(client, &status, &error), &error);
    if (!status->ready) {
        fputs("latentd is still loading\n", stderr);
        exit(1);
    }
    vocab_size = status->vocab_size;
    printf("%s on %s %s\n", status->model, status->device, status->device_name);
    latent_close(client);
}

/* 0 for anything but a positive number. */
static int count_at(int argc, char **argv, int index, int otherwise) {
    if (index >= argc)
        return otherwise;
    char *end;
    long count = strtol(argv[index], &end, 10);
    return *end || count < 0 || count > INT32_MAX ? 0 : (int)count;
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    if (!strcmp(name, "turn") && argc >= 3 && argc <= 4 && count_at(argc, argv, 3, 1))
        return !lt_bench_turn(argv[2], count_at(argc, argv, 3, 30000));
    int tokens = count_at(argc, argv, 2, 100000), pid = count_at(argc, argv, 2, 0);
    int requests = count_at(argc, argv, 3, 100000);
    bool clients = !strcmp(name, "clients") && argc == 2, latency = !strcmp(name, "latency") && argc <= 3 && tokens;
    if (!clients && !latency && (strcmp(name, "memory") != 0 || argc > 4 || !pid || requests < 10)) {
        fputs("Usage: serving clients | latency [TOKENS] | memory DAEMON_PID [REQUESTS] | turn MODEL_DIR [TOKENS]\n"
              "Measures the latentd at $LATENT_SOCKET, and exits with 1 if it misses the target.\n"
              "`turn` needs no daemon.\n",
              stderr);
        return 2;
    }
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
        descriptors.rlim_cur = descriptors.rlim_max;
        setrlimit(RLIMIT_NOFILE, &descriptors);
    }
    describe_daemon();
    return !(clients ? lt_bench_clients() : latency ? lt_bench_latency(tokens) : lt_bench_memory(pid, requests));
}
