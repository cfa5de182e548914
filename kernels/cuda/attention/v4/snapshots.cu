// Copies V4's slots to and from snapshots. A warp moves a key at a time, and the whole block the states.
#include "kernels/cuda/attention/v4/v4.cuh"
#include "kernels/cuda/ptx/common.cuh"

namespace lt {
namespace {

constexpr int kThreads = 1024;
constexpr int kLayers = 64; // as many as a kernel's parameters hold

struct Job {
    const lt_v4_copy *copy;
    char *snapshots;
    size_t snapshot_bytes;
    lt_v4_cache layer[kLayers];
    size_t offset[kLayers];
};

__device__ __forceinline__ void move(bool restores, char *in_slot, char *saved, int bytes, int thread, int threads) {
    auto from = reinterpret_cast<const uint4 *>(restores ? saved : in_slot);
    auto to = reinterpret_cast<uint4 *>(restores ? in_slot : saved);
    for (int i = thread; i < bytes / 16; i += threads)
        to[i] = from[i];
}

// A block for each copy (x) and layer (y).
__global__ __launch_bounds__(kThreads, 1) void snapshots_kernel(const __grid_constant__ Job job) {
    pdl_trigger_and_wait();
    lt_v4_copy copy = job.copy[blockIdx.x];
    if (copy.slot < 0)
        return;
    lt_v4_cache cache = job.layer[blockIdx.y];
    char *saved = job.snapshots + copy.snapshot * job.snapshot_bytes + job.offset[blockIdx.y];
    int key_bytes = lt_v4_key_bytes(cache), state_bytes = lt_v4_state_bytes(cache);
    for (int i = threadIdx.x / 32; i < cache.window; i += kThreads / 32)
        if (int position = copy.position - cache.window + i; position >= 0)
            move(copy.restores, lt_v4_ring_key(cache, copy.slot, position), saved + i * key_bytes, key_bytes,
                 threadIdx.x % 32, 32);
    for (int i = 0; i < LT_V4_SNAPSHOT_STATES; i++)
        if (int position = copy.position - LT_V4_SNAPSHOT_STATES + i; position >= 0)
            move(copy.restores, lt_v4_ring_state(cache, copy.slot, position),
                 saved + cache.window * key_bytes + i * state_bytes, state_bytes, threadIdx.x, kThreads);
}

} // namespace

void v4_snapshots(lt_backend *backend, const lt_v4_snapshots_params *p) {
    Job job{p->copy, static_cast<char *>(p->snapshots), 0, {}, {}};
    for (int layer = 0; layer < p->layers; layer++)
        job.snapshot_bytes += lt_v4_snapshot_bytes(p->layer[layer]);
    size_t offset = 0;
    for (int first = 0; first < p->layers; first += kLayers) {
        int count = LT_MIN(kLayers, p->layers - first);
        for (int i = 0; i < count; i++) {
            job.layer[i] = p->layer[first + i], job.offset[i] = offset;
            offset += lt_v4_snapshot_bytes(job.layer[i]);
        }
        launch(context(backend), "v4_snapshots", snapshots_kernel, {dim3(p->copies, count), kThreads}, job);
    }
}

} // namespace lt
