// Passing values between the blocks of a cluster without a fence on global memory, which takes half a microsecond.
#pragma once

#include "kernels/cuda/ptx/sm90_tma.cuh"

namespace lt {

// After Barrier::init, for barriers that other blocks will signal after a cluster_sync_relaxed().
__device__ __forceinline__ void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Waits for every thread of the cluster that has not left. It makes no store visible.
__device__ __forceinline__ void cluster_sync_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another block.
__device__ __forceinline__ uint32_t address_in_block(const void *own, int block) {
    uint32_t remote;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(own)), "r"(block));
    return remote;
}

// The Barrier at `landed`, in the same block as `to`, counts the bytes.
__device__ __forceinline__ void send_to_block(uint32_t to, float4 value, uint32_t landed) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(landed)
        : "memory");
}

} // namespace lt
