// Turns a GEMV's call into the kernel's parameters and the shape of its launch.
#pragma once

#include "kernels/cuda/gemv/job.cuh"

namespace lt::gemv {

constexpr int kRegisters = 64; // of a thread

// Returns false after recording a failure.
bool plan_gemv(Context &ctx, const Call &call, Job &job, Shape &shape);

} // namespace lt::gemv
