// Sampling from shards of the vocabulary: the lt_exchange_ops of the same names.
#pragma once

#include "kernels/comm/candidates.h"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

void propose(lt_backend *, const lt_shard_sample_params *);
void weigh(lt_backend *, const lt_shard_sample_params *);
void choose(lt_backend *, const lt_shard_sample_params *);

size_t propose_scratch_bytes(int rows, int tokens);

} // namespace lt
