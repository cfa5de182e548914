// What carries the tensors that do not take peer memory: NCCL, or a stand-in that only takes its time.
#pragma once

#include <memory>

#include "kernels/comm/links.h"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// The calls are those of lt_collectives and lt_links, on a stream of the caller's choice.
struct Transport {
    virtual ~Transport() = default;
    virtual int connect(const lt_connect_log *, lt_error *) { return 0; }
    virtual void disconnect() {}
    virtual void interrupt() {}
    virtual int register_memory(void *, size_t, const lt_connect_log *, lt_error *) { return 0; }
    virtual void deregister_memory() {}

    virtual void all_reduce(void *values, size_t count, bool merges, cudaStream_t) = 0;
    virtual void broadcast(void *data, size_t bytes, cudaStream_t) = 0;
    virtual void all_gather(const lt_spread_rows &, cudaStream_t) = 0;
    virtual void reduce_scatter(const lt_spread_rows &, void *out, cudaStream_t) = 0;
};

int open_nccl(lt_group &group, std::unique_ptr<Transport> &transport, lt_error *error);
std::unique_ptr<Transport> simulate_nccl(lt_group &group);

} // namespace lt
