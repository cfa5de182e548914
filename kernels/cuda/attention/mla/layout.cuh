// The sizes of the FP8 latent cache that the sm90 kernels are compiled for, and the offsets within its pages.
#pragma once

#include "kernels/select/attention.h"

namespace lt {

constexpr int kLatentDim = LT_SM90_LATENT_DIM, kRopeDim = LT_SM90_ROPE_DIM;

constexpr int kMlaRopeOffset = kLatentDim * LT_PAGE_TOKENS, kMlaScaleOffset = kMlaRopeOffset + LT_TILE_BYTES;
constexpr int kMlaPageBytes = kMlaScaleOffset + LT_PAGE_TOKENS * sizeof(float);

} // namespace lt
