// The GEMV's side warp. It takes small jobs for which the GEMV does not wait, dealt out over the blocks.
#pragma once

#include "kernels/cuda/gemv/routes.cuh"

#if LT_HOPPER

namespace lt::gemv {

// Down leaves a token's sum in its first slot, and zeros in the others.
__device__ __forceinline__ void clear_later_slots(const Job &job, const SideWarp &side) {
    const Part &part = job.part[1];
    side.for_own_pieces(job.route.routing.top_k - 1, [&](int token, int slot) {
        auto to =
            reinterpret_cast<uint4 *>(static_cast<bf16 *>(part.out) + token * part.out_stride + (slot + 1) * part.rows);
        for (int i = threadIdx.x % 32; i < part.rows / 8; i += 32)
            to[i] = {};
    });
}

template <typename Variant>
__device__ __forceinline__ void run_side_jobs(const Job &job) {
    const SideWarp side{job.tokens, int(blockIdx.x), job.blocks};
    if (Variant::kMode == Mode::kDense)
        side.store_mla(job.store);
    if (Variant::kMode == Mode::kGateUp) // its epilogue warps are busy with the top-k
        request_input(job, 0, threadIdx.x % 32);
    pdl_wait();
    if (job.triggers_after_wait)
        pdl_trigger();
    if constexpr (Variant::kMode == Mode::kDown)
        return clear_later_slots(job, side);
    if (Variant::kMode == Mode::kGateUp && blockIdx.x == 0)
        publish_routes(job);
    if (Variant::kMayMix)
        side.finish_sinkhorn(job.sinkhorn);
    side.store_normed<2>(job.norm_before);
}

} // namespace lt::gemv

#endif
