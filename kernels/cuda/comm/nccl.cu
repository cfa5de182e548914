// Collectives between GPUs, through NCCL. The library is loaded when a group is opened, so that nothing needs it to
// build or to run on one GPU.
#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <dlfcn.h>
#include <mutex>
#include <thread>

#include "kernels/comm/links.h"
#include "kernels/cuda/comm/dispatch_combine.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {
namespace {

// ---- The library ----

using Comm = struct NcclComm *;

struct UniqueId {
    char bytes[128];
};

enum Type : int { kBytes = 1, kWords = 2, kBf16 = 9 };
constexpr int kSum = 0, kRemoteError = 6, kOldestVersion = 21800;

struct Library {
    int (*version)(int *);
    const char *(*error_string)(int);
    const char *(*last_error)(Comm);
    int (*make_id)(UniqueId *);
    int (*join)(Comm *, int ranks, UniqueId, int rank);
    int (*abort)(Comm);
    int (*group_start)();
    int (*group_end)();
    int (*all_reduce)(const void *, void *, size_t, Type, int op, Comm, cudaStream_t);
    int (*reduce)(const void *, void *, size_t, Type, int op, int root, Comm, cudaStream_t);
    int (*reduce_scatter)(const void *, void *, size_t, Type, int op, Comm, cudaStream_t);
    int (*broadcast)(const void *, void *, size_t, Type, int root, Comm, cudaStream_t);
    int (*all_gather)(const void *, void *, size_t, Type, Comm, cudaStream_t);
};

// The library stays loaded: its threads may outlive a communicator.
int load(Library &nccl, lt_error *error) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    auto find = [&](auto &function, const char *name) {
        return (function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name)));
    };
    if (!library || !find(nccl.version, "ncclGetVersion") || !find(nccl.error_string, "ncclGetErrorString") ||
        !find(nccl.last_error, "ncclGetLastError") || !find(nccl.make_id, "ncclGetUniqueId") ||
        !find(nccl.join, "ncclCommInitRank") || !find(nccl.abort, "ncclCommAbort") ||
        !find(nccl.group_start, "ncclGroupStart") || !find(nccl.group_end, "ncclGroupEnd") ||
        !find(nccl.all_reduce, "ncclAllReduce") || !find(nccl.reduce, "ncclReduce") ||
        !find(nccl.reduce_scatter, "ncclReduceScatter") || !find(nccl.broadcast, "ncclBroadcast") ||
        !find(nccl.all_gather, "ncclAllGather"))
        return lt_fail(error, -ENOENT, "several GPUs need NCCL 2.18 or later (the package libnccl2): %s", dlerror());
    int version = 0;
    if (nccl.version(&version) != 0 || version < kOldestVersion)
        return lt_fail(error, -ENOTSUP, "several GPUs need NCCL 2.18 or later, and this is %d.%d", version / 10000,
                       version / 100 % 100);
    return 0;
}

// ---- A communicator ----

struct Transport {
    lt_group &group;
    Context &ctx;
    Library nccl{};
    Comm comm = nullptr;
    cudaStream_t beside = nullptr;
    cudaEvent_t forked = nullptr, gathered = nullptr;

    // ncclCommAbort ends the kernels at once, but returns only when the graphs that use the communicator are gone. So
    // it has a thread of its own.
    std::thread aborter;
    std::mutex lock;
    std::condition_variable changed;
    bool is_ending = false, is_in_call = false;

    explicit Transport(lt_group &own) : group(own), ctx(context(own.backend)) {}

    bool passes(int result, const char *what) {
        if (result != 0) {
            lt_error reason;
            lt_error_set(&reason, "NCCL: %s. %s", nccl.error_string(result), nccl.last_error(nullptr));
            fail(ctx, what, reason.message);
        }
        if (result == kRemoteError)
            lt_group_abort(&group);
        return result == 0;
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
        passes(queue(), what);
        set(is_in_call, false);
    }

    // A call that does not return is itself waiting for a lost rank, and only the abort can end it.
    void abort_at_the_end() {
        std::unique_lock<std::mutex> guard(lock);
        changed.wait(guard, [&] { return is_ending; });
        changed.wait_for(guard, std::chrono::seconds(1), [&] { return !is_in_call; });
        guard.unlock();
        cudaSetDevice(ctx.options.device_index);
        nccl.abort(comm);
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

bool are_alike(const lt_group &group, const lt_rank_rows &rows) {
    return std::equal(rows.of + 1, rows.of + group.ranks, rows.of);
}

int connect(lt_group *group, const lt_connect_log *, lt_error *error) {
    Transport &t = transport_of(group);
    Context &ctx = enter(group->backend);
    UniqueId ids[LT_MAX_RANKS] = {};
    int least = 0, greatest = 0;
    check(ctx, cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
    check(ctx, cudaStreamCreateWithPriority(&t.beside, cudaStreamNonBlocking, greatest), "creating a stream");
    for (cudaEvent_t *event : {&t.forked, &t.gathered})
        check(ctx, cudaEventCreateWithFlags(event, cudaEventDisableTiming), "creating an event");
    if (group->rank == 0)
        t.passes(t.nccl.make_id(&ids[0]), "starting a communicator");
    if (int code = report_failure(ctx, error))
        return code;
    if (int code = group->share(group, ids, sizeof *ids, error))
        return code;
    if (t.passes(t.nccl.join(&t.comm, group->ranks, ids[0], group->rank), "joining the other ranks"))
        t.aborter = std::thread([&t] { t.abort_at_the_end(); });
    int lost = group->check(group, error);
    return lost ? lost : report_failure(ctx, error);
}

void all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    Transport &t = transport_of(group);
    t.call("all-reduce", [&] {
        return t.nccl.all_reduce(values, values, count, merges ? kWords : kBf16, kSum, t.comm, t.ctx.stream);
    });
}

void broadcast(lt_group *group, void *data, size_t bytes) {
    Transport &t = transport_of(group);
    t.call("broadcast", [&] { return t.nccl.broadcast(data, data, bytes, kBytes, 0, t.comm, t.ctx.stream); });
}

void begin_all_gather(lt_group *group, void *data, const lt_rank_rows *rows, size_t row_bytes) {
    Transport &t = transport_of(group);
    Context &ctx = enter(group->backend);
    auto row = [&](int index) { return static_cast<char *>(data) + index * row_bytes; };
    check(ctx, cudaEventRecord(t.forked, ctx.stream), "all-gather");
    check(ctx, cudaStreamWaitEvent(t.beside, t.forked), "all-gather");
    t.call("all-gather", [&] {
        if (int each = rows->of[0]; are_alike(*group, *rows))
            return t.nccl.all_gather(row(group->rank * each), data, each * row_bytes, kBytes, t.comm, t.beside);
        return t.for_each_rank(*rows, [&](int rank, int first, int count) {
            return t.nccl.broadcast(row(first), row(first), count * row_bytes, kBytes, rank, t.comm, t.beside);
        });
    });
    check(ctx, cudaEventRecord(t.gathered, t.beside), "all-gather");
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
        if (size_t each = rows->of[0]; are_alike(*group, *rows))
            return t.nccl.reduce_scatter(values, out, each * width, kBf16, kSum, t.comm, stream);
        return t.for_each_rank(*rows, [&](int rank, int first, size_t count) {
            return t.nccl.reduce(row(first), out, count * width, kBf16, kSum, rank, t.comm, stream);
        });
    });
}

const lt_collectives kCollectives = {connect, all_reduce, broadcast, begin_all_gather, end_all_gather, reduce_scatter};

void interrupt(void *transport) {
    auto &t = *static_cast<Transport *>(transport);
    t.set(t.is_ending, true);
}

// Even an orderly end is an abort, since destroying a communicator may wait for the other ranks.
void close_transport(void *transport) {
    auto &t = *static_cast<Transport *>(transport);
    interrupt(transport);
    if (t.aborter.joinable())
        t.aborter.join();
    enter(&t.ctx);
    for (cudaEvent_t event : {t.forked, t.gathered})
        if (event)
            cudaEventDestroy(event);
    if (t.beside)
        cudaStreamDestroy(t.beside);
    cudaGetLastError();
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
    return lt::load(transport->nccl, error);
}
