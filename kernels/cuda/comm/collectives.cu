// Collectives between GPUs: small tensors take peer memory, and the others the transport. All are queued on the back
// end's stream, or on a side stream that joins it again, so CUDA graphs capture them.
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "kernels/comm/trial.h"
#include "kernels/cuda/comm/dispatch_combine.cuh"
#include "kernels/cuda/comm/peers.cuh"
#include "kernels/cuda/comm/transport.cuh"
#include "kernels/cuda/runtime/fusion.cuh"
#include "kernels/cuda/runtime/memory.cuh"

namespace lt {
namespace {

// A ticket whose event has been used again waits for a later collective, which is as safe.
constexpr int kEvents = 16;

struct Communicator {
    lt_links &links;
    Context &ctx;
    int *peer_failure; // see Round
    std::unique_ptr<Transport> transport;
    cudaStream_t side_stream = nullptr;
    cudaEvent_t events[kEvents] = {}, forked = nullptr;
    lt_ticket last_ticket = 0;

    bool takes_peers(lt_collective collective, size_t bytes) const {
        return ctx.peers && bytes <= links.peer_bytes[collective];
    }

    bool takes_peers(lt_collective collective, const lt_spread_rows &spread) const {
        return takes_peers(collective, lt_bytes_before(&spread, links.group.ranks)) && ctx.peers->holds(spread);
    }

    // Calls queue(stream) for the stream that `spread` asks for.
    template <typename Queue>
    lt_ticket on_stream(const lt_spread_rows &spread, Queue queue) {
        if (!spread.overlaps)
            return queue(ctx.stream), 0;
        check(ctx, cudaEventRecord(forked, ctx.stream), "starting a collective");
        check(ctx, cudaStreamWaitEvent(side_stream, forked), "starting a collective");
        queue(side_stream);
        last_ticket = last_ticket % kEvents + 1;
        check(ctx, cudaEventRecord(events[last_ticket - 1], side_stream), "starting a collective");
        return last_ticket;
    }

    void drop_peers() {
        enter(&ctx);
        delete ctx.peers;
        ctx.peers = nullptr;
        links.peer_failure = nullptr;
    }

    // Returns why peer memory is not to be used, or null.
    const char *open_peers(const lt_connect_log *log) {
        constexpr int64_t kTrialTimeoutMs = 10'000;
        if (const char *disabled = getenv("NCCL_P2P_DISABLE"); disabled && atoi(disabled) == 1)
            return "NCCL_P2P_DISABLE is set";
        ctx.peers = new Peers(links.group, peer_failure);
        const char *objection = ctx.peers->map();
        for (int i = 0; i < LT_COLLECTIVES; i++)
            links.peer_bytes[i] = ctx.peers->most_bytes(lt_collective(i));
        if (!objection && ctx.options.collectives == LT_COLLECTIVES_AUTO) {
            ctx.peers->timeout_ms = kTrialTimeoutMs;
            objection = lt_try_peer_memory(&links, peer_failure, log);
            ctx.peers->timeout_ms = ctx.options.peer_timeout_ms;
        }
        links.peer_failure = peer_failure;
        if (objection)
            drop_peers();
        return objection;
    }
};

Communicator &communicator_of(lt_group *group) {
    return *static_cast<Communicator *>(lt_links_of(group)->transport);
}

int connect(lt_group *group, const lt_connect_log *log, lt_error *error) {
    Communicator &c = communicator_of(group);
    Context &ctx = enter(group->backend);
    int least = 0, greatest = 0;
    check(ctx, cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
    check(ctx, cudaStreamCreateWithPriority(&c.side_stream, cudaStreamNonBlocking, greatest), "creating a stream");
    check(ctx, cudaEventCreateWithFlags(&c.forked, cudaEventDisableTiming), "creating an event");
    for (cudaEvent_t &event : c.events)
        check(ctx, cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    if (int code = report_failure(ctx, error))
        return code;
    if (int code = c.transport->connect(log, error))
        return code;
    const char *objection = ctx.options.collectives == LT_COLLECTIVES_NCCL ? nullptr : c.open_peers(log);
    if (int code = group->check(group, error))
        return code;
    if (!ctx.peers && log->line && group->rank == 0) {
        char line[160];
        snprintf(line, sizeof line, "collectives: NCCL for all tensors%s%s", objection ? ", since " : "",
                 objection ? objection : "");
        log->line(log->context, line);
    }
    return report_failure(ctx, error);
}

void disconnect(lt_group *group) {
    Communicator &c = communicator_of(group);
    if (c.transport)
        c.transport->disconnect();
    c.drop_peers();
    auto destroy = [](cudaEvent_t &event) { cudaEventDestroy(event), event = nullptr; };
    if (c.side_stream) {
        std::for_each(c.events, c.events + kEvents, destroy), destroy(c.forked);
        cudaStreamDestroy(c.side_stream);
    }
    cudaGetLastError();
    c.side_stream = nullptr;
}

// Words of which one rank's is not 0 are embeddings here, so over peer memory they are added as BF16.
void all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    Communicator &c = communicator_of(group);
    const PeerSum sum{static_cast<bf16 *>(values), count << merges};
    if (c.takes_peers(LT_ALL_REDUCE, sum.count * sizeof(bf16)) && c.ctx.peers->shots_for(sum.count) != Shots::kNone)
        record_or_run(&c.ctx, sum, 0);
    else
        c.transport->all_reduce(values, count, merges, enter(&c.ctx).stream);
}

void broadcast(lt_group *group, void *data, size_t bytes) {
    Communicator &c = communicator_of(group);
    Context &ctx = enter(&c.ctx);
    if (const lt_spread_rows one_row{data, {{1}}, bytes}; c.takes_peers(LT_BROADCAST, one_row))
        ctx.peers->all_gather(one_row);
    else
        c.transport->broadcast(data, bytes, ctx.stream);
}

lt_ticket all_gather(lt_group *group, const lt_spread_rows *spread) {
    Communicator &c = communicator_of(group);
    enter(&c.ctx);
    if (c.takes_peers(LT_ALL_GATHER, *spread))
        return c.ctx.peers->all_gather(*spread), 0;
    return c.on_stream(*spread, [&](cudaStream_t stream) { c.transport->all_gather(*spread, stream); });
}

lt_ticket reduce_scatter(lt_group *group, const lt_spread_rows *spread, void *out) {
    Communicator &c = communicator_of(group);
    enter(&c.ctx);
    if (c.takes_peers(LT_REDUCE_SCATTER, *spread))
        return c.ctx.peers->reduce_scatter(*spread, out), 0;
    return c.on_stream(*spread, [&](cudaStream_t stream) { c.transport->reduce_scatter(*spread, out, stream); });
}

void await(lt_group *group, lt_ticket ticket) {
    if (!ticket)
        return;
    Context &ctx = enter(group->backend);
    check(ctx, cudaStreamWaitEvent(ctx.stream, communicator_of(group).events[ticket - 1]), "awaiting a collective");
}

bool try_dispatch_and_gather(lt_group *group, const lt_dispatch_params *p, const lt_spread_rows *spread) {
    if (!communicator_of(group).takes_peers(LT_ALL_GATHER, *spread))
        return false;
    dispatch_and_gather(enter(group->backend), *group, *p, *spread);
    return true;
}

bool try_combine_and_scatter(lt_group *group, const lt_combine_params *p, const lt_spread_rows *spread, void *out) {
    if (!communicator_of(group).takes_peers(LT_REDUCE_SCATTER, *spread))
        return false;
    combine_and_scatter(enter(group->backend), *group, *p, *spread, out);
    return true;
}

int register_memory(lt_group *group, void *memory, size_t bytes, const lt_connect_log *log, lt_error *error) {
    Context &ctx = enter(group->backend);
    if (int code = communicator_of(group).transport->register_memory(memory, bytes, log, error))
        return code;
    int code = group->check(group, error);
    return code ? code : report_failure(ctx, error);
}

void deregister_memory(lt_group *group) {
    enter(group->backend);
    communicator_of(group).transport->deregister_memory();
}

const lt_collectives kCollectives = {connect,
                                     disconnect,
                                     all_reduce,
                                     broadcast,
                                     all_gather,
                                     reduce_scatter,
                                     await,
                                     try_dispatch_and_gather,
                                     try_combine_and_scatter,
                                     register_memory,
                                     deregister_memory};

void interrupt(void *communicator) {
    auto &c = *static_cast<Communicator *>(communicator);
    __atomic_store_n(c.peer_failure, 1, __ATOMIC_SEQ_CST);
    if (c.transport)
        c.transport->interrupt();
}

void close_communicator(void *communicator) {
    auto &c = *static_cast<Communicator *>(communicator);
    interrupt(communicator);
    disconnect(&c.links.group);
    release_staging(&c.ctx, c.peer_failure);
    delete &c;
}

} // namespace
} // namespace lt

int lt_cuda_equip(lt_links *links, lt_error *error) {
    lt_group &group = links->group;
    lt_collectives_mode mode = group.backend->options.collectives;
    group.ops = &lt::kExchangeOps;
    if (group.is_alone && mode != LT_COLLECTIVES_SIMULATED)
        return 0;
    auto peer_failure = static_cast<int *>(lt::allocate_staging(group.backend, sizeof(int)));
    if (!peer_failure)
        return lt_fail(error, -ENOMEM, "out of pinned memory");
    *peer_failure = 0;
    auto communicator = new lt::Communicator{*links, lt::context(group.backend), peer_failure};
    group.collectives = &lt::kCollectives;
    links->transport = communicator, links->interrupt = lt::interrupt, links->close = lt::close_communicator;
    if (mode == LT_COLLECTIVES_AUTO || mode == LT_COLLECTIVES_NCCL)
        return lt::open_nccl(group, communicator->transport, error);
    communicator->transport = lt::simulate_nccl(group);
    return 0;
}
