// Persistent causal FlashAttention-3 forward kernel for sm90 in BF16: GQA with heads of 64 or 128, and expanded MLA
// with keys of 192 and values of 128, dense or masked. It serves long prefill chunks; kernels/select/attention.c has
// the rule.
//
// A work item is 128 queries of one head. The producer thread takes items from an atomic counter and loads Q, K and V
// by TMA. Two consumer warpgroups have 64 queries each and play ping-pong: while one's wgmmas run, the other takes its
// softmax.
#include "kernels/cuda/attention/sm90_prefill.cuh"

#include "kernels/cuda/ptx/sm90_wgmma.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt {
namespace {

constexpr int kTile = kPrefillTile, kLine = LT_TILE_ROW_BYTES, kPlaneBytes = kTile * kLine;
constexpr int kPlaneChannels = kLine / sizeof(bf16), kStages = 2;

// In powers of two. BF16 probabilities have the range to spare.
[[maybe_unused]] constexpr float kSlack = 8;

struct Job {
    CUtensorMap query_map, key_map, rotated_map, value_map;
    int rows, heads, group;
    int position, key_tiles; // the first row's place in the window, and the window's size
    int row_tiles;           // the last so many tiles of rows see some of the window
    int section_heads;       // heads whose K and V fit L2 together
    bool resumes;
    float to_log2;
    bf16 *out;
    float *log_sum_exp;
    unsigned *items_taken;
    const uint32_t *mask; // from the window's first tile on
};

struct Item {
    int head, first_row; // first_row is negative when there are no more
    int key_tiles;
};

template <int kDim_, bool kRotated_, bool kSparse_ = false>
struct Shared {
    static constexpr int kDim = kDim_, kKeyPlanes = kDim / kPlaneChannels + kRotated_;
#if LT_HOPPER
    static constexpr bool kRotated = kRotated_, kSparse = kSparse_;
#endif

    alignas(1024) uint8_t query[kKeyPlanes][kPlaneBytes];
    uint8_t key[kStages][kKeyPlanes][kPlaneBytes];
    uint8_t value[kStages][kTile / kPlaneChannels][kDim * kLine];
    Barrier query_full, query_empty, key_full[kStages], key_empty[kStages], value_full[kStages], value_empty[kStages];
    Item item; // published with the queries
};

#if LT_HOPPER

constexpr int kConsumerWarps = 8;

// Items go section by section. Within one, the last queries see the most keys and so go first.
__device__ __forceinline__ Item find_item(const Job &job, int index) {
    int section_items = job.section_heads * job.row_tiles, first_head = index / section_items * job.section_heads;
    int heads = min(job.section_heads, job.heads - first_head), within = index % section_items;
    int first_row = ((job.rows - 1) / kTile - within / heads) * kTile;
    int last_position = job.position + min(first_row + kTile, job.rows) - 1;
    return {first_head + within % heads, first_row, min(job.key_tiles, last_position / kTile + 1)};
}

template <typename S>
__device__ __forceinline__ void run_producer(const Job &job, S &shared) {
    constexpr int kHeadPlanes = S::kDim / kPlaneChannels;
    int items = job.heads * job.row_tiles, round = 0, turn = 0;
#pragma unroll 1
    for (int index = blockIdx.x; index < items; round++) {
        Item item = find_item(job, index);
        int kv_head = item.head / job.group;
        auto load_keys = [&](int tile) {
            int stage = (turn + tile) % kStages;
            Barrier &full = shared.key_full[stage];
            shared.key_empty[stage].wait((turn + tile) / kStages - 1);
            full.arrive_expect_tx(sizeof shared.key[0]);
            for (int i = 0; i < kHeadPlanes; i++)
                tma_load_2d(shared.key[stage][i], &job.key_map, (kv_head * kHeadPlanes + i) * kLine, tile * kTile,
                            full);
            if constexpr (S::kRotated)
                tma_load_2d(shared.key[stage][kHeadPlanes], &job.rotated_map, 0, tile * kTile, full);
        };
        load_keys(0);
        shared.query_empty.wait(round - 1);
        shared.item = item;
        shared.query_full.arrive_expect_tx(sizeof shared.query);
        for (int i = 0; i < S::kKeyPlanes; i++)
            tma_load_2d(shared.query[i], &job.query_map, (item.head * S::kKeyPlanes + i) * kLine, item.first_row,
                        shared.query_full);
            // K runs a tile ahead of V, as the consumers need them.
#pragma unroll 1
        for (int tile = 0; tile < item.key_tiles; tile++) {
            if (tile + 1 < item.key_tiles)
                load_keys(tile + 1);
            int stage = (turn + tile) % kStages;
            shared.value_empty[stage].wait((turn + tile) / kStages - 1);
            shared.value_full[stage].arrive_expect_tx(sizeof shared.value[0]);
            for (int i = 0; i < 2; i++)
                tma_load_2d(shared.value[stage][i], &job.value_map, (2 * tile + i) * kLine, kv_head * S::kDim,
                            shared.value_full[stage]);
            // Each item counts once, so the counter wraps back to zero with the last.
            if (tile == max(0, item.key_tiles - 2))
                index = gridDim.x + atomicInc(job.items_taken, items - 1);
        }
        turn += item.key_tiles;
    }
    shared.query_empty.wait(round - 1);
    shared.item.first_row = -1;
    shared.query_full.arrive();
}

// A thread has two rows, eight apart. Entry 4 j + 2 r + c of `score` or `sum` is column 8 j + 2 (lane % 4) + c of row
// r.
template <typename S>
class Consumer {
  public:
    __device__ __forceinline__ Consumer(const Job &j, S &s, int its_warpgroup)
        : job(j), shared(s), warpgroup(its_warpgroup) {}

    __device__ __forceinline__ void run() {
        if (warpgroup == 1)
            pass_tensor_cores();
#pragma unroll 1
        for (int round = 0;; round++) {
            shared.query_full.wait(round);
            // The shuffles tell the compiler that these are uniform.
            int first_row = __shfl_sync(kAllLanes, shared.item.first_row, 0);
            int tiles = __shfl_sync(kAllLanes, shared.item.key_tiles, 0);
            if (first_row < 0)
                break;
            head = shared.item.head;
            row = first_row + 64 * warpgroup + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
            attend(tiles, (job.position + first_row + 1) / kTile);
            turn += tiles;
        }
        if (warpgroup == 0)
            await_tensor_cores();
    }

  private:
    static constexpr int kSums = S::kDim / 2;
    const Job &job;
    S &shared;
    int warpgroup, head, row;
    int turn = 0; // the key tiles of all earlier items
    float score[64], sum[kSums];
    uint32_t weights[8][4], mask[2];
    float reference[2], total[2], rescale[2]; // a base-2 exponent, and this lane's part of the softmax denominator

    __device__ __forceinline__ void attend(int tiles, int first_masked) {
        load_mask(0);
        await_tensor_cores();
        start_qk(0);
        pass_tensor_cores();
        resume();
        wgmma_wait<0>();
        softmax(0, tiles, first_masked);
        hand_over();
#pragma unroll 1
        for (int tile = 1; tile < tiles; tile++) {
            await_tensor_cores();
            start_qk(tile);
            start_pv(tile - 1);
            pass_tensor_cores();
            wgmma_wait<1>();
            softmax(tile, tiles, first_masked);
            finish_pv(tile - 1);
            hand_over();
        }
        start_pv(tiles - 1);
        finish_pv(tiles - 1);
        store();
    }

    __device__ __forceinline__ void await_tensor_cores() const {
        named_barrier_sync(1 + warpgroup, 2 * kWarpgroup);
    }
    __device__ __forceinline__ void pass_tensor_cores() const {
        named_barrier_arrive(2 - warpgroup, 2 * kWarpgroup);
    }

    __device__ __forceinline__ size_t pair(int r) const {
        return (size_t)(row + 8 * r) * job.heads + head;
    }

    // Run q of this thread's channels in row r, and the entry of `sum` that holds its i-th.
    __device__ __forceinline__ bf16 *out(int r, int q) const {
        return job.out + pair(r) * S::kDim + 32 * q + threadIdx.x % 4 * 8;
    }
    __device__ __forceinline__ static constexpr int entry(int r, int q, int i) {
        return 16 * q + i / 2 * 4 + 2 * r + i % 2;
    }

    // Starts from the result of the earlier windows, if there are any.
    __device__ __forceinline__ void resume() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            bool resumes = job.resumes && row + 8 * r < job.rows;
            reference[r] = resumes ? job.log_sum_exp[pair(r)] : -1e30f, total[r] = 0.25f;
#pragma unroll
            for (int q = 0; q < kSums / 16; q++) {
                Eight earlier = Eight::from_bf16(resumes ? *reinterpret_cast<const uint4 *>(out(r, q)) : uint4{});
#pragma unroll
                for (int i = 0; i < 8; i++)
                    sum[entry(r, q, i)] = earlier.v[i];
            }
        }
    }

    // A tile ahead of its use.
    __device__ __forceinline__ void load_mask(int tile) {
#pragma unroll
        for (int r = 0; S::kSparse && r < 2; r++)
            mask[r] = job.mask[(tile * job.rows + min(row + 8 * r, job.rows - 1)) * 4 + threadIdx.x % 4];
    }

    __device__ __forceinline__ void start_qk(int tile) {
        int stage = (turn + tile) % kStages;
        SmemDescriptor queries(shared.query[0] + warpgroup * kPlaneBytes / 2), keys(shared.key[stage]);
        shared.key_full[stage].wait((turn + tile) / kStages);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4 * S::kKeyPlanes; i++) {
            int at = i / 4 * kPlaneBytes + i % 4 * 32;
            wgmma_bf16(score, queries.at(at), keys.at(at), i > 0);
        }
        wgmma_commit();
    }

    // Turns the finished scores into probabilities. The reference follows the row's maximum only when that has risen by
    // more than kSlack, so the accumulator is rarely rescaled.
    __device__ __forceinline__ void softmax(int tile, int tiles, int first_masked) {
        pin(score);
        shared.key_empty[(turn + tile) % kStages].arrive_warp();
        if (tile == tiles - 1)
            shared.query_empty.arrive_warp();
#pragma unroll
        for (int i = 0; S::kSparse && i < 64; i++)
            score[i] = mask[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1 ? score[i] : -INFINITY;
        load_mask(min(tile + 1, tiles - 1));
        if (tile >= first_masked) {
            int seen = job.position + row - tile * kTile - 2 * (threadIdx.x % 4);
#pragma unroll
            for (int i = 0; i < 64; i++)
                score[i] = i / 4 * 8 + i % 2 - i / 2 % 2 * 8 <= seen ? score[i] : -INFINITY;
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float largest[2] = {-INFINITY, -INFINITY};
#pragma unroll
            for (int j = 0; j < 32; j++)
                largest[j % 2] = fmaxf(largest[j % 2], score[j / 2 * 4 + 2 * r + j % 2]);
            float next = warp_max<4>(fmaxf(largest[0], largest[1])) * job.to_log2;
            next = next > reference[r] + kSlack ? next : reference[r];
            rescale[r] = fast_exp2(reference[r] - next), reference[r] = next, total[r] *= rescale[r];
        }
#pragma unroll
        for (int i = 0; i < 64; i++) {
            score[i] = fast_exp2(fmaf(score[i], job.to_log2, -reference[i / 2 % 2]));
            total[i / 2 % 2] += score[i];
        }
        pin(score);
    }

    // Makes the probabilities the next PV wgmma's A operand.
    __device__ __forceinline__ void hand_over() {
#pragma unroll
        for (int i = 0; i < 32; i++)
            weights[i / 4][i % 4] = pack_bf16(score[2 * i], score[2 * i + 1]);
        if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
            for (int i = 0; i < kSums; i++)
                sum[i] *= rescale[i / 2 % 2];
        }
        pin(sum);
#pragma unroll
        for (int i = 0; i < 32; i++)
            asm volatile("" : "+r"(weights[i / 4][i % 4]));
    }

    __device__ __forceinline__ void start_pv(int tile) {
        int stage = (turn + tile) % kStages;
        SmemDescriptor values(shared.value[stage]);
        shared.value_full[stage].wait((turn + tile) / kStages);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 8; i++)
            wgmma_bf16(sum, weights[i], values.at(i / 4 * sizeof shared.value[0][0] + i % 4 * 32), true);
        wgmma_commit();
    }

    __device__ __forceinline__ void finish_pv(int tile) {
        wgmma_wait<0>();
        pin(sum);
        shared.value_empty[(turn + tile) % kStages].arrive_warp();
    }

    __device__ __forceinline__ void store() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float whole = warp_sum<4>(total[r]), inverse = __fdividef(1, whole);
            if (row + 8 * r >= job.rows)
                continue;
            if (threadIdx.x % 4 == 0)
                job.log_sum_exp[pair(r)] = reference[r] + __log2f(whole);
#pragma unroll
            for (int q = 0; q < kSums / 16; q++) {
                Eight result;
#pragma unroll
                for (int i = 0; i < 8; i++)
                    result.v[i] = sum[entry(r, q, i)] * inverse;
                result.store(out(r, q));
            }
        }
    }
};

#endif

template <typename S>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void prefill_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<S *>(memory);
    if (threadIdx.x < kStages) {
        shared.key_full[threadIdx.x].init(1), shared.key_empty[threadIdx.x].init(kConsumerWarps);
        shared.value_full[threadIdx.x].init(1), shared.value_empty[threadIdx.x].init(kConsumerWarps);
    }
    if (threadIdx.x == 0)
        shared.query_full.init(1), shared.query_empty.init(kConsumerWarps);
    fence_proxy_async();
    __syncthreads();
    pdl_trigger_and_wait();
    int role = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
    if (role == 0) {
        setmaxnreg_dec<40>();
        if (threadIdx.x < 32 && elect_one())
            run_producer(job, shared);
    } else {
        setmaxnreg_inc<232>();
        Consumer<S>(job, shared, role - 1).run();
    }
#endif
}

template <typename S>
void launch_prefill(Context &ctx, const Job &job) {
    dim3 grid(LT_MIN(job.heads * job.row_tiles, ctx.multiprocessors));
    launch(ctx, "prefill attention", prefill_kernel<S>, {grid, 3 * kWarpgroup, sizeof(S)}, job);
}

} // namespace

void attend_window(Context &ctx, const PrefillQueries &q, const KvWindow &window) {
    constexpr size_t kL2Bytes = 20 << 20; // the part of L2 that K and V can count on
    int group = q.heads / window.kv_heads, position = q.position - window.first;
    size_t kv_head_bytes = 2 * sizeof(bf16) * window.tokens * window.head_dim;
    Job job{.rows = q.rows,
            .heads = q.heads,
            .group = group,
            .position = position,
            .key_tiles = window.tokens / kTile,
            .row_tiles = LT_CEIL_DIV(q.rows, kTile) - LT_MAX(0, -position) / kTile,
            .resumes = window.first > 0,
            .to_log2 = q.scale * kLog2e,
            .out = q.out,
            .log_sum_exp = q.log_sum_exp,
            .items_taken = reinterpret_cast<unsigned *>(ctx.workspace.counters),
            .mask = q.mask ? q.mask + (size_t)window.first / kTile * q.rows * 4 : nullptr};
    // Sections are of equal size, so that the last one is not too short to balance the blocks' loads.
    int sections = LT_CEIL_DIV(window.kv_heads, (int)LT_MAX(1, kL2Bytes / kv_head_bytes));
    job.section_heads = LT_CEIL_DIV(window.kv_heads, sections) * group;

    auto map = [&](const void *data, size_t rows, size_t cols, size_t stride, int box_rows, CUtensorMap &to) {
        return map_rows(ctx, {data, cols * sizeof(bf16), rows, stride * sizeof(bf16)}, box_rows, to);
    };
    int width = window.kv_heads * window.head_dim, query_dim = window.head_dim + (window.rotated ? kPlaneChannels : 0);
    if (!map(q.data, q.rows, q.heads * query_dim, q.stride, kTile, job.query_map) ||
        !map(window.keys, window.tokens, width, width, kTile, job.key_map) ||
        !map(window.values, width, window.tokens, window.tokens, window.head_dim, job.value_map) ||
        (window.rotated && !map(window.rotated, window.tokens, kPlaneChannels, kPlaneChannels, kTile, job.rotated_map)))
        return;
    (q.mask                   ? launch_prefill<Shared<128, true, true>>
     : window.rotated         ? launch_prefill<Shared<128, true>>
     : window.head_dim == 128 ? launch_prefill<Shared<128, false>>
                              : launch_prefill<Shared<64, false>>)(ctx, job);
}

} // namespace lt
