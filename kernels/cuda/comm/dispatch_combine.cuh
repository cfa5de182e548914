// The operations on either side of a collective.
#pragma once

#include "kernels/cuda/comm/peers.cuh"

namespace lt {

extern const lt_exchange_ops kExchangeOps;

// With `shots` it also takes the all-reduce of its result. Two shots need rows of a multiple of kTwoShotValues.
void combine(Context &ctx, const lt_combine_params &p, Shots shots = Shots::kNone);

// As in lt_collectives, for tensors that take peer memory.
void dispatch_and_gather(Context &ctx, const lt_group &group, const lt_dispatch_params &p,
                         const lt_spread_rows &spread);
void combine_and_scatter(Context &ctx, const lt_group &group, lt_combine_params p, const lt_spread_rows &spread,
                         void *out);

} // namespace lt
