// Stands in for NCCL in the benchmark of one rank: a collective moves nothing, and holds its stream for as long as it
// would take among H200s over NVLink. The multiprocessors and the memory traffic that NCCL takes are not modelled.
#include "kernels/cuda/comm/transport.cuh"

namespace lt {
namespace {

// Published figures for eight H200s, rounded: the time of a small collective, and a ring's bytes per nanosecond.
constexpr double kLatencyNs = 17'000, kBusBandwidth = 360;

__global__ void delay_kernel(uint64_t duration_ns) {
    auto now_ns = [] {
        uint64_t time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    };
    for (uint64_t start_ns = now_ns(); now_ns() - start_ns < duration_ns;)
        __nanosleep(200);
}

struct Simulation : Transport {
    lt_group &group;

    explicit Simulation(lt_group &own) : group(own) {}

    // For so many bytes to go round a ring.
    void delay(size_t bytes, cudaStream_t stream) {
        Context &ctx = enter(group.backend);
        if (!group.is_alone)
            return fail(ctx, "collective", "the tensor does not fit the mailboxes, and there is no NCCL");
        configure_kernel(ctx, "collective", reinterpret_cast<const void *>(delay_kernel));
        delay_kernel<<<1, 1, 0, stream>>>(kLatencyNs + bytes * (1 - 1.0 / group.ranks) / kBusBandwidth);
        check(ctx, cudaGetLastError(), "collective");
    }

    void all_reduce(void *, size_t count, bool merges, cudaStream_t stream) override {
        delay(2 * count * (merges ? sizeof(uint32_t) : sizeof(uint16_t)), stream);
    }
    void broadcast(void *, size_t bytes, cudaStream_t stream) override { delay(bytes, stream); }
    void all_gather(const lt_spread_rows &spread, cudaStream_t stream) override {
        delay(lt_bytes_before(&spread, group.ranks), stream);
    }
    void reduce_scatter(const lt_spread_rows &spread, void *, cudaStream_t stream) override {
        all_gather(spread, stream);
    }
};

} // namespace

std::unique_ptr<Transport> simulate_nccl(lt_group &group) {
    return std::make_unique<Simulation>(group);
}

} // namespace lt
