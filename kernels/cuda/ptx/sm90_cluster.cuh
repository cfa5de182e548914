// Distributed shared memory on sm90: passes values between the blocks of a cluster without a global-memory fence,
// which takes half a microsecond.
#pragma once

#include "kernels/cuda/ptx/sm90_tma.cuh"

namespace lt {

// After Barrier::init, for barriers that other blocks will signal after a cluster_sync_relaxed().
__device__ __forceinline__ void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Waits for every thread of the cluster that has not left. It makes no store visible.
__device__ __forceinline__ void cluster_sync_relaxed() {
    cluster_arrive_relaxed();
    cluster_wait();
}

// The address of `own` in the shared memory of the cluster's block `block`.
__device__ __forceinline__ uint32_t map_shared_rank(const void *own, int block) {
    uint32_t remote;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(own)), "r"(block));
    return remote;
}

// Stores to another block's shared memory. The Barrier at `full`, in the same block as `to`, counts the bytes.
__device__ __forceinline__ void st_async(uint32_t to, float4 value, uint32_t full) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(full)
        : "memory");
}

__device__ __forceinline__ void st_async(uint32_t to, float value, uint32_t full) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to), "f"(value),
                 "r"(full)
                 : "memory");
}

} // namespace lt
