/* What sampling from whole rows and from shards of the vocabulary have in common. */
#pragma once

#include "kernels/comm/candidates.h"
#include "kernels/cpu/cpu.h"

/* The position of the row's new token. */
int32_t lt_cpu_sample_position(const lt_sample_params *p, const lt_sample_row *row);

/* Gumbel noise. */
float lt_cpu_noise(const lt_sampling *sampling, int32_t position, int32_t token);

/* Applies the row's penalties, bias and mask to the logits of `count` tokens from `first` on. */
void lt_cpu_adjust_logits(const lt_sample_params *p, const lt_sample_row *row, int32_t first, int32_t count,
                          const float *logits, float *values);

/* Adds an entry to a list of at most `wanted`, which is sorted with the earlier of equals first. Returns its length. */
int32_t lt_cpu_list_if_likelier(lt_token_logprob *top, int32_t listed, int32_t wanted, lt_token_logprob entry);

/* The entries of lt_exchange_ops. */
void lt_cpu_propose(lt_backend *backend, const lt_shard_sample_params *p);
void lt_cpu_weigh(lt_backend *backend, const lt_shard_sample_params *p);
void lt_cpu_choose(lt_backend *backend, const lt_shard_sample_params *p);
