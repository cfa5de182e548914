// Causal attention with keys of 192 and values of 128 channels, in BF16 on Hopper.
//
// A block takes 128 queries of one head. One thread fetches tiles of keys and values. Two warpgroups have 64 queries
// each and take turns at the tensor cores: while one's products run, the other works out its softmax.
#include "kernels/cuda/attention/mla/sm90_prefill.cuh"

#include "kernels/cuda/ptx/sm90_wgmma.cuh"
#include "kernels/cuda/ptx/tensor_map.cuh"

namespace lt {
namespace {

constexpr int kTile = kExpandedTile, kPlaneBytes = kTile * LT_TILE_ROW_BYTES, kKeyPlanes = 3, kValuePlanes = 2;
constexpr int kStages = 2;

struct Job {
    CUtensorMap query_map, key_map, rotated_map, value_map;
    int rows, heads;
    int position, tiles; // the first row's place in the window, and the window's size
    bool resumes;
    float to_log2;
    bf16 *out;
    float *log_totals;
};

template <int kPlanes>
struct alignas(1024) Planes {
    uint8_t plane[kPlanes][kPlaneBytes];
};

struct Shared {
    Planes<kKeyPlanes> query, key[kStages];
    Planes<kValuePlanes> value[kStages];
    Barrier query_full, key_full[kStages], key_used[kStages], value_full[kStages], value_used[kStages];
};

#if LT_HOPPER

__device__ __forceinline__ void fetch(const Job &job, Shared &shared, int head, int first_row, int tiles) {
    constexpr int kLine = LT_TILE_ROW_BYTES;
    shared.query_full.arrive_expect_tx(sizeof shared.query);
    for (int i = 0; i < kKeyPlanes; i++)
        tma_load_2d(shared.query.plane[i], &job.query_map, (head * kKeyPlanes + i) * kLine, first_row,
                    shared.query_full);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
        int stage = tile % kStages;
        shared.key_used[stage].wait(tile / kStages - 1);
        shared.key_full[stage].arrive_expect_tx(sizeof shared.key[0]);
        for (int i = 0; i < 2; i++)
            tma_load_2d(shared.key[stage].plane[i], &job.key_map, (2 * head + i) * kLine, tile * kTile,
                        shared.key_full[stage]);
        tma_load_2d(shared.key[stage].plane[2], &job.rotated_map, 0, tile * kTile, shared.key_full[stage]);
        shared.value_used[stage].wait(tile / kStages - 1);
        shared.value_full[stage].arrive_expect_tx(sizeof shared.value[0]);
        for (int i = 0; i < kValuePlanes; i++)
            tma_load_2d(shared.value[stage].plane[i], &job.value_map, (kValuePlanes * tile + i) * kLine,
                        head * LT_EXPANDED_DIM, shared.value_full[stage]);
    }
}

// A thread's two rows, eight apart. Entry 4 j + 2 r + c of `score` or `sum` is column 8 j + 2 (lane % 4) + c of row r.
class Rows {
  public:
    __device__ __forceinline__ Rows(const Job &j, Shared &s, int its_head, int first_row, int its_group)
        : job(j), shared(s), head(its_head), group(its_group),
          row(first_row + 64 * group + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4) {}

    __device__ __forceinline__ void attend(int tiles, int first_masked) {
        resume();
        if (group == 1)
            pass_turn();
        shared.query_full.wait(0);
        await_turn();
        start_scores(0);
        pass_turn();
        wgmma_wait<0>();
        weigh(0, first_masked);
        hand_over();
#pragma unroll 1
        for (int tile = 1; tile < tiles; tile++) {
            await_turn();
            start_scores(tile);
            start_sums(tile - 1);
            pass_turn();
            wgmma_wait<1>();
            weigh(tile, first_masked);
            finish_sums(tile - 1);
            hand_over();
        }
        if (group == 0)
            await_turn();
        start_sums(tiles - 1);
        finish_sums(tiles - 1);
        store();
    }

  private:
    const Job &job;
    Shared &shared;
    int head, group, row;
    float score[64], sum[64];
    uint32_t weights[8][4];
    float reference[2], total[2], rescale[2]; // a base-2 exponent, and this lane's part of the sum

    __device__ __forceinline__ void await_turn() const {
        named_barrier_sync(1 + group, 2 * kWarpgroup);
    }
    __device__ __forceinline__ void pass_turn() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(2 * kWarpgroup) : "memory");
    }

    __device__ __forceinline__ size_t pair(int r) const {
        return (size_t)(row + 8 * r) * job.heads + head;
    }
    __device__ __forceinline__ uint32_t *out(int r) const {
        return reinterpret_cast<uint32_t *>(job.out + pair(r) * LT_EXPANDED_DIM) + threadIdx.x % 4;
    }

    __device__ __forceinline__ void resume() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            bool resumes = job.resumes && row + 8 * r < job.rows;
            reference[r] = resumes ? job.log_totals[pair(r)] : -1e30f, total[r] = 0.25f;
#pragma unroll
            for (int j = 0; j < 16; j++) {
                float2 two = unpack_bf16(resumes ? out(r)[4 * j] : 0);
                sum[4 * j + 2 * r] = two.x, sum[4 * j + 2 * r + 1] = two.y;
            }
        }
    }

    __device__ __forceinline__ void start_scores(int tile) {
        SmemDescriptor queries(shared.query.plane[0] + group * kPlaneBytes / 2), keys(&shared.key[tile % kStages]);
        shared.key_full[tile % kStages].wait(tile / kStages);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4 * kKeyPlanes; i++) {
            int at = i / 4 * kPlaneBytes + i % 4 * 32;
            wgmma_bf16(score, queries.at(at), keys.at(at), i > 0);
        }
        wgmma_commit();
    }

    // Turns the finished scores into probabilities.
    __device__ __forceinline__ void weigh(int tile, int first_masked) {
        pin(score);
        shared.key_used[tile % kStages].arrive_warp();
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
            float next = fmaxf(reference[r], warp_max<4>(fmaxf(largest[0], largest[1])) * job.to_log2);
            rescale[r] = fast_exp2(reference[r] - next), reference[r] = next, total[r] *= rescale[r];
        }
#pragma unroll
        for (int i = 0; i < 64; i++) {
            score[i] = fast_exp2(fmaf(score[i], job.to_log2, -reference[i / 2 % 2]));
            total[i / 2 % 2] += score[i];
        }
        pin(score);
    }

    __device__ __forceinline__ void hand_over() {
#pragma unroll
        for (int i = 0; i < 32; i++)
            weights[i / 4][i % 4] = pack_bf16(score[2 * i], score[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < 64; i++)
            sum[i] *= rescale[i / 2 % 2];
        pin(sum);
#pragma unroll
        for (int i = 0; i < 32; i++)
            asm volatile("" : "+r"(weights[i / 4][i % 4]));
    }

    __device__ __forceinline__ void start_sums(int tile) {
        SmemDescriptor values(&shared.value[tile % kStages]);
        shared.value_full[tile % kStages].wait(tile / kStages);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 8; i++)
            wgmma_bf16(sum, weights[i], values.at(i / 4 * kPlaneBytes + i % 4 * 32), true);
        wgmma_commit();
    }

    __device__ __forceinline__ void finish_sums(int tile) {
        wgmma_wait<0>();
        pin(sum);
        shared.value_used[tile % kStages].arrive_warp();
    }

    __device__ __forceinline__ void store() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float whole = warp_sum<4>(total[r]), inverse = __fdividef(1, whole);
            if (row + 8 * r >= job.rows)
                continue;
            if (threadIdx.x % 4 == 0)
                job.log_totals[pair(r)] = reference[r] + __log2f(whole);
#pragma unroll
            for (int j = 0; j < 16; j++)
                out(r)[4 * j] = pack_bf16(sum[4 * j + 2 * r] * inverse, sum[4 * j + 2 * r + 1] * inverse);
        }
    }
};

#endif

// The last queries have the most to do, so they go first.
__global__ __launch_bounds__(3 * kWarpgroup, 1) void expanded_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    int head = blockIdx.x, first_row = (gridDim.y - 1 - blockIdx.y) * kTile, first = job.position + first_row;
    int tiles = min(job.tiles, (first + 2 * kTile - 1) / kTile);
    if (threadIdx.x < kStages) {
        shared.key_full[threadIdx.x].init(1), shared.key_used[threadIdx.x].init(8);
        shared.value_full[threadIdx.x].init(1), shared.value_used[threadIdx.x].init(8);
    }
    if (threadIdx.x == 0)
        shared.query_full.init(1);
    fence_proxy_async();
    __syncthreads();
    pdl_trigger_and_wait();
    if (tiles <= 0)
        return;
    int role = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
    if (role == 0) {
        setmaxnreg_dec<24>();
        if (threadIdx.x < 32 && elect_one())
            fetch(job, shared, head, first_row, tiles);
    } else {
        setmaxnreg_inc<240>();
        Rows(job, shared, head, first_row, role - 1).attend(tiles, (first + 1) / kTile);
    }
#endif
}

} // namespace

void attend_expanded(Context &ctx, const lt_mla_expanded_params &p, const ExpandedWindow &window) {
    Job job{.rows = p.rows,
            .heads = p.absorb_key.count,
            .position = p.position - window.first,
            .tiles = window.tokens / kTile,
            .resumes = window.first > 0,
            .to_log2 = p.scale * kLog2e,
            .out = static_cast<bf16 *>(p.out),
            .log_totals = window.log_totals};
    auto map = [&](const void *data, size_t rows, size_t cols, size_t stride, CUtensorMap &to) {
        return map_rows(ctx, {data, cols * sizeof(bf16), rows, stride * sizeof(bf16)}, kTile, to);
    };
    int width = job.heads * LT_EXPANDED_DIM;
    if (map(p.query, p.rows, width + job.heads * kRopeDim, p.query_stride, job.query_map) &&
        map(window.keys, window.tokens, width, width, job.key_map) &&
        map(window.rotated, window.tokens, kRopeDim, kRopeDim, job.rotated_map) &&
        map(window.values, width, window.tokens, window.tokens, job.value_map))
        launch(ctx, "expanded attention", expanded_kernel,
               {dim3(job.heads, LT_CEIL_DIV(p.rows, kTile)), 3 * kWarpgroup, sizeof(Shared)}, job);
}

} // namespace lt
