// Engram's operations on CUDA.
#pragma once

#include "kernels/cuda/runtime/context.cuh"
#include "kernels/engram.h"

namespace lt {

void engram_ngrams(lt_backend *, const lt_engram_ngrams_params *);
void engram_gather(lt_backend *, const lt_engram_gather_params *);
void engram_await(lt_backend *);
void engram_gate(lt_backend *, const lt_engram_gate_params *);

} // namespace lt
