// The transport through NCCL.
#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "kernels/comm/nccl_connect.h"
#include "kernels/comm/trial.h"
#include "kernels/cuda/comm/transport.cuh"

namespace lt {
namespace {

// ---- The GPU's part in nccl_connect.h. It has no Context, which its thread may outlive. ----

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

int all_reduce_in_place(const lt_nccl *nccl, lt_nccl_comm *comm, void *values, size_t count, const bool *is_cancelled,
                        lt_error *error) {
    cudaStream_t stream = nullptr;
    int code = cuda_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), error);
    if (code)
        return code;
    code = lt_nccl_check(nccl, nccl->all_reduce(values, values, count, LT_NCCL_BF16, LT_NCCL_SUM, comm, stream), error);
    if (!code)
        code = await_stream(stream, is_cancelled, error);
    if (!code)
        cudaStreamDestroy(stream);
    return code;
}

// NCCL's initialisation has been seen to take a minute on eight GPUs.
const lt_nccl_device kDevice = {select_device, all_reduce_host_values, all_reduce_in_place, 300'000, 60'000};

// ---- A communicator ----

struct Nccl : Transport {
    lt_group &group;
    Context &ctx;
    lt_nccl nccl{};
    lt_nccl_comm *comm = nullptr;
    lt_nccl_window *window = nullptr;

    // ncclCommAbort ends the kernels at once, but returns only when the graphs that use the communicator are gone. So
    // it has a thread of its own.
    std::thread aborter;
    std::mutex lock;
    std::condition_variable changed;
    bool is_ending = false, is_disconnecting = false, is_in_call = false;

    explicit Nccl(lt_group &own) : group(own), ctx(context(own.backend)) {}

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
        lt_nccl_comm *ending = comm;
        guard.unlock();
        cudaSetDevice(ctx.options.device_index);
        if (ending)
            nccl.comm_abort(ending);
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

    bool all_equal(const lt_rank_rows &rows) const { return std::equal(rows.of + 1, rows.of + group.ranks, rows.of); }

    int connect(const lt_connect_log *log, lt_error *error) override {
        if (int code = lt_nccl_connect(&group, &kDevice, log, &nccl, &comm, error))
            return code;
        aborter = std::thread([this] { abort_at_the_end(); });
        return 0;
    }

    // Even this is an abort, since destroying a communicator may wait for the other ranks.
    void disconnect() override {
        set(is_disconnecting, true);
        if (aborter.joinable())
            aborter.join();
        set(is_disconnecting, false);
        comm = nullptr;
    }

    void interrupt() override { set(is_ending, true); }

    // lt_nccl_register may itself abort and replace the communicator, so the aborter is left without one meanwhile.
    int register_memory(void *memory, size_t bytes, const lt_connect_log *log, lt_error *error) override {
        std::unique_lock<std::mutex> guard(lock);
        if (is_ending)
            return 0;
        lt_nccl_comm *lent = std::exchange(comm, nullptr);
        guard.unlock();
        int code = lt_nccl_register(&group, &kDevice, log, &nccl, &lent, memory, bytes, &window, error);
        guard.lock();
        comm = lent;
        guard.unlock();
        if (code || !window)
            return code;
        if (const char *objection = lt_try_symmetric_memory(lt_links_of(&group), memory, log)) {
            deregister_memory();
            lt_nccl_log_no_window(&group, log, objection);
        } else if (log->line && group.rank == 0) {
            char line[80];
            snprintf(line, sizeof line, "symmetric memory: %zu MiB registered with NCCL", bytes >> 20);
            log->line(log->context, line);
        }
        return 0;
    }

    void deregister_memory() override {
        if (lt_nccl_window *old = std::exchange(window, nullptr))
            call("deregistering memory", [&] { return nccl.window_deregister(comm, old); });
    }

    void all_reduce(void *values, size_t count, bool merges, cudaStream_t stream) override {
        call("all-reduce", [&] {
            return nccl.all_reduce(values, values, count, merges ? LT_NCCL_INT32 : LT_NCCL_BF16, LT_NCCL_SUM, comm,
                                   stream);
        });
    }

    void broadcast(void *data, size_t bytes, cudaStream_t stream) override {
        call("broadcast", [&] { return nccl.broadcast(data, data, bytes, LT_NCCL_UINT8, 0, comm, stream); });
    }

    void all_gather(const lt_spread_rows &spread, cudaStream_t stream) override {
        size_t row_bytes = spread.row_bytes;
        auto row = [&](int index) { return static_cast<char *>(spread.data) + index * row_bytes; };
        call("all-gather", [&] {
            if (int each = spread.rows.of[0]; all_equal(spread.rows))
                return nccl.all_gather(row(group.rank * each), row(0), each * row_bytes, LT_NCCL_UINT8, comm, stream);
            return for_each_rank(spread.rows, [&](int rank, int first, int count) {
                return nccl.broadcast(row(first), row(first), count * row_bytes, LT_NCCL_UINT8, rank, comm, stream);
            });
        });
    }

    void reduce_scatter(const lt_spread_rows &spread, void *out, cudaStream_t stream) override {
        size_t width = spread.row_bytes / sizeof(uint16_t);
        auto row = [&](int index) { return static_cast<uint16_t *>(spread.data) + index * width; };
        call("reduce-scatter", [&] {
            if (int each = spread.rows.of[0]; all_equal(spread.rows))
                return nccl.reduce_scatter(row(0), out, each * width, LT_NCCL_BF16, LT_NCCL_SUM, comm, stream);
            return for_each_rank(spread.rows, [&](int rank, int first, int count) {
                return nccl.reduce(row(first), out, count * width, LT_NCCL_BF16, LT_NCCL_SUM, rank, comm, stream);
            });
        });
    }
};

} // namespace

int open_nccl(lt_group &group, std::unique_ptr<Transport> &transport, lt_error *error) {
    auto opened = std::make_unique<Nccl>(group);
    int code = lt_nccl_load(&opened->nccl, error);
    transport = std::move(opened);
    return code;
}

} // namespace lt
