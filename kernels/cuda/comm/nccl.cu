// Collectives between GPUs, through NCCL. They are queued on the back end's stream, so CUDA graphs capture them; only
// the all-gather has a side stream, to overlap with the shared expert.
#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernels/comm/links.h"
#include "kernels/comm/nccl_connect.h"
#include "kernels/cuda/comm/dispatch_combine.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {
namespace {

// ---- The GPU's part in lt_nccl_connect. It has no Context, which its thread may outlive. ----

int cuda_status(cudaError_t status, lt_error *error) {
    return status == cudaSuccess ? 0 : lt_fail(error, -EIO, "CUDA: %s", cudaGetErrorString(status));
}

int select_device(int32_t index, lt_error *error) {
    return cuda_status(cudaSetDevice(index), error);
}

// Polls, since a collective that hangs would keep cudaStreamSynchronize from returning.
int await_stream(cudaStream_t stream, const bool *is_cancelled, lt_error *error) {
    cudaError_t status;
    while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady) {
        if (__atomic_load_n(is_cancelled, __ATOMIC_ACQUIRE))
            return lt_fail(error, -ECANCELED, "the all-reduce was cancelled");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return cuda_status(status, error);
}

int all_reduce_host_values(const lt_nccl *nccl, lt_nccl_comm *comm, int32_t *values, size_t count,
                           const bool *is_cancelled, lt_error *error) {
    size_t bytes = sizeof *values * count;
    cudaStream_t stream = nullptr;
    void *buffer = nullptr;
    int code = cuda_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), error);
    if (!code)
        code = cuda_status(cudaMalloc(&buffer, bytes), error);
    if (!code)
        code = cuda_status(cudaMemcpyAsync(buffer, values, bytes, cudaMemcpyHostToDevice, stream), error);
    if (!code)
        code = lt_nccl_check(nccl, nccl->all_reduce(buffer, buffer, count, LT_NCCL_INT32, LT_NCCL_SUM, comm, stream),
                             error);
    if (!code)
        code = await_stream(stream, is_cancelled, error);
    if (!code)
        code = cuda_status(cudaMemcpy(values, buffer, bytes, cudaMemcpyDeviceToHost), error);
    if (code)
        return code; // the few MiB are not freed: cudaFree would wait for a kernel that may never end
    cudaFree(buffer);
    cudaStreamDestroy(stream);
    return 0;
}

// NCCL's initialisation has been seen to take a minute on eight GPUs.
const lt_nccl_device kDevice = {select_device, all_reduce_host_values, 300'000, 60'000};

// ---- A communicator ----

struct Transport {
    lt_group &group;
    Context &ctx;
    lt_nccl nccl{};
    lt_nccl_comm *comm = nullptr;
    cudaStream_t side_stream = nullptr;
    cudaEvent_t forked = nullptr, gathered = nullptr;

    // ncclCommAbort ends the kernels at once, but returns only when the graphs that use the communicator are gone. So
    // it has a thread of its own.
    std::thread aborter;
    std::mutex lock;
    std::condition_variable changed;
    bool is_ending = false, is_disconnecting = false, is_in_call = false;

    explicit Transport(lt_group &own) : group(own), ctx(context(own.backend)) {}

    void note_result(int result, const char *what) {
        lt_error reason;
        if (lt_nccl_check(&nccl, result, &reason) < 0)
            fail(ctx, what, reason.message);
        if (result == LT_NCCL_REMOTE_ERROR)
            lt_group_abort(&group);
    }

    void set(bool &flag, bool value) {
        std::lock_guard<std::mutex> guard(lock);
        flag = value;
        changed.notify_all();
    }

    // The abort frees the communicator, so no call may start after it.
    template <typename Call>
    void call(const char *what, Call queue) {
        enter(&ctx);
        std::unique_lock<std::mutex> guard(lock);
        if (is_ending)
            return fail(ctx, what, "the exchange between ranks was aborted");
        is_in_call = true;
        guard.unlock();
        note_result(queue(), what);
        set(is_in_call, false);
    }

    // A call that does not return is itself waiting for a lost rank, and only the abort can end it.
    void abort_at_the_end() {
        std::unique_lock<std::mutex> guard(lock);
        changed.wait(guard, [&] { return is_ending || is_disconnecting; });
        changed.wait_for(guard, std::chrono::seconds(1), [&] { return !is_in_call; });
        guard.unlock();
        cudaSetDevice(ctx.options.device_index);
        nccl.comm_abort(comm);
    }

    // Parts of unequal size take one collective for each rank, which NCCL runs as one kernel.
    template <typename Call>
    int for_each_rank(const lt_rank_rows &rows, Call queue) {
        int result = nccl.group_start();
        for (int rank = 0; rank < group.ranks && result == 0; rank++)
            result = queue(rank, lt_rows_before(&rows, rank), rows.of[rank]);
        int end = nccl.group_end();
        return result ? result : end;
    }
};

Transport &transport_of(lt_group *group) {
    return *static_cast<Transport *>(lt_links_of(group)->transport);
}

bool all_equal(const lt_group &group, const lt_rank_rows &rows) {
    return std::equal(rows.of + 1, rows.of + group.ranks, rows.of);
}

int connect(lt_group *group, const lt_connect_log *log, lt_error *error) {
    Transport &t = transport_of(group);
    Context &ctx = enter(group->backend);
    int least = 0, greatest = 0;
    check(ctx, cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
    check(ctx, cudaStreamCreateWithPriority(&t.side_stream, cudaStreamNonBlocking, greatest), "creating a stream");
    for (cudaEvent_t *event : {&t.forked, &t.gathered})
        check(ctx, cudaEventCreateWithFlags(event, cudaEventDisableTiming), "creating an event");
    if (int code = report_failure(ctx, error))
        return code;
    if (int code = lt_nccl_connect(group, &kDevice, log, &t.nccl, &t.comm, error))
        return code;
    t.aborter = std::thread([&t] { t.abort_at_the_end(); });
    return group->check(group, error);
}

// Even this is an abort, since destroying a communicator may wait for the other ranks.
void disconnect(lt_group *group) {
    Transport &t = transport_of(group);
    t.set(t.is_disconnecting, true);
    if (t.aborter.joinable())
        t.aborter.join();
    t.set(t.is_disconnecting, false);
    enter(&t.ctx);
    for (cudaEvent_t event : {t.forked, t.gathered})
        if (event)
            cudaEventDestroy(event);
    if (t.side_stream)
        cudaStreamDestroy(t.side_stream);
    cudaGetLastError();
    t.comm = nullptr, t.side_stream = nullptr, t.forked = t.gathered = nullptr;
}

void all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    Transport &t = transport_of(group);
    t.call("all-reduce", [&] {
        return t.nccl.all_reduce(values, values, count, merges ? LT_NCCL_INT32 : LT_NCCL_BF16, LT_NCCL_SUM, t.comm,
                                 t.ctx.stream);
    });
}

void broadcast(lt_group *group, void *data, size_t bytes) {
    Transport &t = transport_of(group);
    t.call("broadcast", [&] { return t.nccl.broadcast(data, data, bytes, LT_NCCL_UINT8, 0, t.comm, t.ctx.stream); });
}

void begin_all_gather(lt_group *group, void *data, const lt_rank_rows *rows, size_t row_bytes) {
    Transport &t = transport_of(group);
    Context &ctx = enter(group->backend);
    auto row = [&](int index) { return static_cast<char *>(data) + index * row_bytes; };
    check(ctx, cudaEventRecord(t.forked, ctx.stream), "all-gather");
    check(ctx, cudaStreamWaitEvent(t.side_stream, t.forked), "all-gather");
    t.call("all-gather", [&] {
        if (int each = rows->of[0]; all_equal(*group, *rows))
            return t.nccl.all_gather(row(group->rank * each), data, each * row_bytes, LT_NCCL_UINT8, t.comm,
                                     t.side_stream);
        return t.for_each_rank(*rows, [&](int rank, int first, int count) {
            return t.nccl.broadcast(row(first), row(first), count * row_bytes, LT_NCCL_UINT8, rank, t.comm,
                                    t.side_stream);
        });
    });
    check(ctx, cudaEventRecord(t.gathered, t.side_stream), "all-gather");
}

void end_all_gather(lt_group *group) {
    Context &ctx = enter(group->backend);
    check(ctx, cudaStreamWaitEvent(ctx.stream, transport_of(group).gathered), "all-gather");
}

void reduce_scatter(lt_group *group, void *values, const lt_rank_rows *rows, int32_t width, void *out) {
    Transport &t = transport_of(group);
    cudaStream_t stream = t.ctx.stream;
    auto row = [&](size_t index) { return static_cast<uint16_t *>(values) + index * width; };
    t.call("reduce-scatter", [&] {
        if (size_t each = rows->of[0]; all_equal(*group, *rows))
            return t.nccl.reduce_scatter(values, out, each * width, LT_NCCL_BF16, LT_NCCL_SUM, t.comm, stream);
        return t.for_each_rank(*rows, [&](int rank, int first, size_t count) {
            return t.nccl.reduce(row(first), out, count * width, LT_NCCL_BF16, LT_NCCL_SUM, rank, t.comm, stream);
        });
    });
}

const lt_collectives kCollectives = {connect,          disconnect,     all_reduce,    broadcast,
                                     begin_all_gather, end_all_gather, reduce_scatter};

void interrupt(void *transport) {
    auto &t = *static_cast<Transport *>(transport);
    t.set(t.is_ending, true);
}

void close_transport(void *transport) {
    auto &t = *static_cast<Transport *>(transport);
    interrupt(transport);
    disconnect(&t.group);
    delete &t;
}

} // namespace
} // namespace lt

int lt_cuda_equip(lt_links *links, lt_error *error) {
    links->group.ops = &lt::kExchangeOps;
    if (links->group.is_alone)
        return 0;
    auto transport = new lt::Transport(links->group);
    links->group.collectives = &lt::kCollectives;
    links->transport = transport, links->interrupt = lt::interrupt, links->close = lt::close_transport;
    return lt_nccl_load(&transport->nccl, error);
}
