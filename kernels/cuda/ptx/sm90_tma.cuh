// PTX wrappers for sm90: mbarrier, TMA, named barriers and setmaxnreg. Only code under LT_HOPPER may call them.
#pragma once

#include "kernels/cuda/ptx/common.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LT_HOPPER 1
#else
#define LT_HOPPER 0
#endif

namespace lt {

constexpr int kWarpgroup = 128;

// An mbarrier in shared memory.
struct Barrier {
    uint64_t state;

    __device__ __forceinline__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // One arrival for a whole warp.
    __device__ __forceinline__ void arrive_warp() {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            arrive();
    }
    __device__ __forceinline__ void arrive_expect_tx(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // One arrival for a whole warp, on this barrier in each of the cluster's first `blocks` blocks.
    __device__ __forceinline__ void arrive_warp_in_cluster(int blocks) {
        __syncwarp();
        if (threadIdx.x % 32 < blocks)
            asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
                         "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(shared_address(this)),
                         "r"(threadIdx.x % 32)
                         : "memory");
    }
    // Arrives once this thread's cp_async calls have completed.
    __device__ __forceinline__ void arrive_after_cp_async() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    __device__ __forceinline__ bool is_over(int round) {
        uint32_t over;
        asm volatile(
            "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
            : "=r"(over)
            : "r"(shared_address(this)), "r"(round & 1));
        return over;
    }
    // Waits for the end of phase `round`, counted from 0. Round -1 is over from the start.
    __device__ __forceinline__ void wait(int round) {
        asm volatile("{\n.reg .pred over;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                     "@!over bra again;\n}" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};

// True in one lane of a converged warp. Unlike a test of the lane, it lets the compiler keep addresses uniform.
__device__ __forceinline__ bool elect_one() {
    uint32_t elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
    return elected;
}

// Orders this thread's stores to shared memory before later reads and writes by wgmma and TMA.
__device__ __forceinline__ void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void tma_load_1d(void *to, const void *from, int bytes, Barrier &full) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&full))
                 : "memory");
}

__device__ __forceinline__ void tma_load_2d(void *to, const void *tensor_map, int column, int row, Barrier &full) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(to)),
        "l"(tensor_map), "r"(column), "r"(row), "r"(shared_address(&full))
        : "memory");
}

__device__ __forceinline__ void tma_load_3d(void *to, const void *tensor_map, int column, int row, int plane,
                                            Barrier &full) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(shared_address(to)),
        "l"(tensor_map), "r"(column), "r"(row), "r"(plane), "r"(shared_address(&full))
        : "memory");
}

// An L2 cache hint. Data that is read once is evicted first, so that it does not push out code and activations.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return read_once ? first : normal;
}

__device__ __forceinline__ void tma_load_1d(void *to, const void *from, int bytes, Barrier &full, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&full)), "l"(policy)
        : "memory");
}

__device__ __forceinline__ void tma_load_2d(void *to, const void *tensor_map, int column, int row, Barrier &full,
                                            uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
                 "l"(tensor_map), "r"(column), "r"(row), "r"(shared_address(&full)), "l"(policy)
                 : "memory");
}

__device__ __forceinline__ void tma_load_4d(void *to, const void *tensor_map, int4 at, Barrier &full, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
                 "l"(tensor_map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&full)), "l"(policy)
                 : "memory");
}

// The first coordinate is 0.
__device__ __forceinline__ void tma_load_5d(void *to, const void *tensor_map, int4 at, Barrier &full, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {0, %2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
                 "l"(tensor_map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&full)), "l"(policy)
                 : "memory");
}

// Multicast into both blocks of a cluster of two, and counted by the barrier in each.
__device__ __forceinline__ void tma_load_2d_multicast(void *to, const void *tensor_map, int column, int row,
                                                      Barrier &full) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
                 "l"(tensor_map), "r"(column), "r"(row), "r"(shared_address(&full)), "h"(uint16_t{3})
                 : "memory");
}

__device__ __forceinline__ void cluster_sync() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void tma_prefetch_descriptor(const void *tensor_map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(tensor_map));
}

__device__ __forceinline__ void tma_prefetch_l2(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void stmatrix_x4(uint32_t row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(a), "r"(b), "r"(c),
                 "r"(d)
                 : "memory");
}

__device__ __forceinline__ void named_barrier_sync(int barrier_id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier_id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int barrier_id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier_id), "r"(threads) : "memory");
}

__device__ __forceinline__ void sync_warpgroup(int barrier_id) {
    asm volatile("bar.sync %0, 128;" ::"r"(barrier_id) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

} // namespace lt
