// The operations on either side of a collective.
#pragma once

#include "kernels/cuda/comm/peers.cuh"

namespace lt {

extern const lt_exchange_ops kExchangeOps;

// With `shots` it also takes the all-reduce of its result. It returns false, and does nothing, if it cannot.
bool combine(Context &ctx, const lt_combine_params &p, Shots shots = Shots::kNone);

} // namespace lt
