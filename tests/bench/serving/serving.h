/* Benchmarks of a running latentd under many users, through libclient. Each returns whether its target was met. */
#pragma once

#include <latent/client.h>

bool lt_bench_clients(void);
bool lt_bench_latency(int32_t long_tokens);
bool lt_bench_memory(int daemon_pid, int requests);

/* This one needs a model's folder and no daemon. */
bool lt_bench_turn(const char *model, int32_t history_tokens);

/* These end the program on a failure. */
void lt_bench_check(int result, const latent_error *error);
latent_client *lt_bench_connect(void);

/* For exactly `max_tokens` greedy tokens after a random prompt. Equal seeds give equal prompts. */
latent_request *lt_bench_request(int32_t prompt_tokens, int32_t max_tokens, uint64_t seed);

double lt_bench_seconds(void);

/* Sorts the values. */
double lt_bench_median(double *values, int count);
