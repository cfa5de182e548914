// The norms between sublayers, with the all-reduce of their one addend. The values travel as in Peers::sum, so ranks
// may differ in whether they take these. Each returns false, and does nothing, if it cannot. Two shots need rows of a
// multiple of kTwoShotValues.
#pragma once

#include "kernels/cuda/comm/peers.cuh"
#include "kernels/mhc.h"

namespace lt {

bool sum_and_add_norm(Context &ctx, const lt_add_norm_params &p, Shots shots);
bool sum_and_mhc_mix(Context &ctx, const lt_mhc_mix_params &p, Shots shots, bool leaves_sinkhorn);

} // namespace lt
