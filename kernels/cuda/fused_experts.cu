// With few rows each, the experts cost only their bytes, so one resident kernel streams all of them without a pause.
//
// The work is a list of small tiles: every group of an expert's tokens by every few rows of its gate and up matrix, and
// then the same for the down matrices. Blocks draw tickets for them. In a block, one warp draws and fetches weights
// into a ring, one gathers the tokens' rows, sixteen widen and multiply, sharing a tile by rows and along K, and two
// add up their sums and store them. A down tile's weights are fetched at once, and only its rows wait until the group's
// gate tiles are done. Those have lower tickets, which running blocks hold, so the wait ends however few are resident.
#include "kernels/cuda/fused_experts.cuh"

#include <algorithm>

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/tensor_map.cuh"

namespace lt {
namespace {

constexpr int kMultipliers = 16, kFinishers = 2, kThreads = 32 * (kMultipliers + 2 + kFinishers);
constexpr int kMostTokens = 16, kMostGroups = 768, kMostSplits = 8, kMostStages = 10;

// No warp is ever this many tiles ahead of another.
constexpr int kSlots = 16;

// One of the matrices. A tile of it is two halves of 8 x row_tiles rows: gate rows and their up rows, or neighbours.
// A stage holds `splits` blocks of 128 columns of both.
struct Part {
    CUtensorMap map; // FP8 only
    lt_matrix weight;
    bool gated;
    int first_expert, row_tiles, splits, row_blocks, column_blocks;
    int half_bytes; // of one block of one half

    __host__ __device__ int x_row_bytes() const { return splits * LT_SCALE_BLOCK * sizeof(bf16) + 16; }
    __host__ __device__ int sum_stride() const { return 16 * row_tiles + 4; }
    __device__ int first_row(int row_block, int half) const {
        return gated ? 8 * row_tiles * row_block + half * (weight.rows / 2) : 8 * row_tiles * (2 * row_block + half);
    }
};

// In the workspace's counters.
struct Progress {
    unsigned ticket, blocks_done;
    unsigned gate_stores[kMostGroups];
};
static_assert(sizeof(Progress) <= kCounters * sizeof(int32_t));

struct Job {
    Part part[4]; // in the order of the work: gate and up of the shared and the routed experts, then down of both
    lt_routing routing;
    int rows, capacity;
    const bf16 *x;
    bf16 *hidden, *out;
    int hidden_stride;
    Progress *progress;
    int stages, stage_bytes, x_offset;
    int prefetch_bytes;
};

struct PackedGroup {
    uint32_t expert : 10, size : 5, first : 17;
};

struct Slot {
    struct alignas(16) Tile {
        int part, row_block, group;
        PackedGroup members; // a size of 0 ends the work
    } tile;
    // These come with the tile's first stage.
    int pick[kMostTokens];
    float weight[kMostTokens];
    uint32_t band[2]; // each half's entry in a 4-bit matrix's `scales`
};

struct Control {
    Barrier landed[kMostStages], used[kMostStages], posted[kSlots], summed, collected;
    Slot slot[kSlots];
    float scale[kMostStages][kMostSplits][2]; // FP8's, by half
    PackedGroup group[kMostGroups];
    int groups, shared_groups, warp_groups[kMultipliers];
};

constexpr int kControlBytes = LT_ROUND_UP(sizeof(Control), 1024);

#if LT_HOPPER

// Shared memory is the control block, the stages (weights [split][half], then x [token][split]) and the tile's sums.
struct Ring {
    const Job &job;
    uint8_t *memory;
    int stage = 0, round = 0, turn = 0;

    __device__ Control &control() const { return *reinterpret_cast<Control *>(memory); }
    __device__ uint8_t *weights() const { return memory + kControlBytes + stage * job.stage_bytes; }
    __device__ float *sums() const {
        return reinterpret_cast<float *>(memory + kControlBytes + job.stages * job.stage_bytes);
    }
    __device__ Barrier &landed() const { return control().landed[stage]; }
    __device__ Barrier &used() const { return control().used[stage]; }
    __device__ Slot &slot() const { return control().slot[turn % kSlots]; }
    __device__ Slot::Tile await_tile() const {
        control().posted[turn % kSlots].wait(turn / kSlots);
        return slot().tile;
    }
    __device__ void advance() {
        if (++stage == job.stages)
            stage = 0, round++;
    }
};

// Memory is idle while the router runs, so the weights that are sure to be needed are drawn into L2.
__device__ __forceinline__ void prefetch_shared(const Job &job) {
    constexpr int kPiece = 8 << 10;
    int at = (threadIdx.x % 32 * gridDim.x + blockIdx.x) * kPiece, set = job.part[0].weight.count ? 0 : 1;
    for (int i = set; at < job.prefetch_bytes && i < 4; i += 2) {
        const lt_matrix &weight = job.part[i].weight;
        size_t each = matrix_bytes(weight), bytes = min(job.routing.shared, weight.count) * each;
        if (at + kPiece <= bytes)
            prefetch_bulk(static_cast<const char *>(weight.data) + weight.count * each - bytes + at, kPiece);
        if (at < bytes)
            return;
        at -= LT_ROUND_UP(bytes, kPiece);
    }
}

// Lists the groups from the last expert down, so that the shared ones come first. The whole block calls it.
__device__ __forceinline__ void list_groups(const Job &job, Control &control) {
    static_assert(LT_MAX_EXPERTS <= 32 * kMultipliers);
    int expert = job.routing.experts - 1 - threadIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    int count = expert >= 0 ? job.routing.count[expert] : 0, own = LT_CEIL_DIV(count, kMostTokens);
    int through = warp_prefix_sum(own);
    if (lane == 31 && warp < kMultipliers)
        control.warp_groups[warp] = through;
    __syncthreads();
    int at =
        __reduce_add_sync(kAllLanes, lane < min(warp, kMultipliers) ? control.warp_groups[lane] : 0) + through - own;
    if (expert == job.part[0].first_expert - 1)
        control.shared_groups = at;
    if (expert == 0)
        control.groups = at + own;
    for (uint32_t first = 0; first < count; first += kMostTokens)
        control.group[at++] = {(uint32_t)expert, min(count - first, (uint32_t)kMostTokens), first};
    __syncthreads();
}

__device__ __forceinline__ int draw_ticket(const Job &job) {
    return threadIdx.x % 32 == 0 ? atomicAdd(&job.progress->ticket, 1) : 0;
}

__device__ __forceinline__ Slot::Tile find_tile(const Job &job, const Control &control, unsigned ticket) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int first = i % 2 ? control.shared_groups : 0, end = i % 2 ? control.groups : control.shared_groups;
        unsigned row_blocks = job.part[i].row_blocks, tiles = (end - first) * row_blocks;
        if (ticket < tiles) {
            int group = first + ticket / row_blocks;
            return {i, int(ticket % row_blocks), group, control.group[group]};
        }
        ticket -= tiles;
    }
    return {};
}

// Starts the copy of one half's block of columns.
__device__ __forceinline__ void fetch_half(const Part &part, int matrix, int row, int block, uint8_t *to,
                                           Barrier &landed, uint64_t policy) {
    const lt_matrix &weight = part.weight;
    if (weight.dtype == LT_FP8)
        return copy_tile(to, &part.map, block * LT_SCALE_BLOCK, matrix * weight.rows + row, landed, policy);
    int scale_bytes = row_scale_bytes(weight.dtype), rows = 8 * part.row_tiles, within = row % LT_SCALE_BLOCK;
    size_t chunk = (matrix * weight.rows + row) / LT_SCALE_BLOCK * part.column_blocks + block;
    auto from = static_cast<const uint8_t *>(weight.data) + chunk * (kChunkValueBytes + LT_SCALE_BLOCK * scale_bytes);
    copy_bulk(to, from + within * kRowValueBytes, rows * kRowValueBytes, landed, policy);
    copy_bulk(to + rows * kRowValueBytes, from + kChunkValueBytes + within * scale_bytes, rows * scale_bytes, landed,
              policy);
}

// A lane for each block of each half.
__device__ __forceinline__ void fetch_weights(const Job &job, Ring ring, int ticket) {
    uint64_t policy = cache_policy(true);
    int lane = threadIdx.x % 32;
    for (;; ring.turn++, ticket = draw_ticket(job)) {
        Slot::Tile tile = find_tile(job, ring.control(), __shfl_sync(kAllLanes, ticket, 0));
        if (lane == 0)
            ring.slot().tile = tile, ring.control().posted[ring.turn % kSlots].arrive();
        if (tile.members.size == 0)
            return;
        const Part &part = job.part[tile.part];
        int matrix = tile.members.expert - part.first_expert, row = part.first_row(tile.row_block, lane % 2);
#pragma unroll 1
        for (int first = 0; first < part.column_blocks; first += part.splits, ring.advance()) {
            int halves = 2 * min(part.splits, part.column_blocks - first);
            ring.used().wait(ring.round - 1);
            if (lane == 0)
                ring.landed().arrive_expecting(halves * part.half_bytes);
            __syncwarp();
            if (lane < halves)
                fetch_half(part, matrix, row, first + lane / 2, ring.weights() + lane * part.half_bytes, ring.landed(),
                           policy);
        }
    }
}

__device__ __forceinline__ void await_gate_tiles(const Job &job, const Slot::Tile &tile) {
    unsigned wanted = kFinishers * job.part[tile.part - 2].row_blocks, seen;
    do
        asm volatile("ld.acquire.gpu.u32 %0, [%1];"
                     : "=r"(seen)
                     : "l"(job.progress->gate_stores + tile.group)
                     : "memory");
    while (seen < wanted);
}

// The last block to need the counters leaves them at zero.
__device__ __forceinline__ void retire(const Job &job, const Control &control) {
    bool last = threadIdx.x % 32 == 0 && atomicInc(&job.progress->blocks_done, gridDim.x - 1) == gridDim.x - 1;
    if (!__any_sync(kAllLanes, last))
        return;
    job.progress->ticket = 0;
    for (int group = threadIdx.x % 32; group < control.groups; group += 32)
        job.progress->gate_stores[group] = 0;
}

__device__ __forceinline__ void gather_x(const Job &job, Ring ring) {
    int lane = threadIdx.x % 32;
    for (Slot::Tile tile; (tile = ring.await_tile()).members.size; ring.turn++) {
        const Part &part = job.part[tile.part];
        const lt_matrix &weight = part.weight;
        bool fp8 = weight.dtype == LT_FP8;
        int size = tile.members.size;
        const int32_t *member = job.routing.members + tile.members.expert * job.rows + tile.members.first + lane;
        int band =
            ((tile.members.expert - part.first_expert) * weight.rows + part.first_row(tile.row_block, lane % 2)) /
            LT_SCALE_BLOCK;
        unsigned pick = lane < size ? *member : 0;
        if (!part.gated)
            await_gate_tiles(job, tile);
        if (lane < size)
            copy_word_async(ring.slot().pick + lane, member),
                copy_word_async(ring.slot().weight + lane, job.routing.weight + pick);
        if (!fp8 && lane < 2)
            copy_word_async(ring.slot().band + lane, weight.scales + band);

        uint32_t start = part.gated ? pick / job.routing.picks * (weight.cols / 8) : pick * (job.hidden_stride / 8);
        auto from = reinterpret_cast<const uint4 *>(part.gated ? job.x : job.hidden) + lane;
        uint32_t place = job.x_offset + (lane ^ (fp8 ? lane / 8 % 2 * 2 : 0)) * 16, stride = part.x_row_bytes();
#pragma unroll 1
        for (int first = 0; first < part.column_blocks; first += part.splits, ring.advance()) {
            int blocks = min(part.splits, part.column_blocks - first);
            ring.used().wait(ring.round - 1);
            if (fp8 && lane < 2 * blocks)
                copy_word_async(&ring.control().scale[ring.stage][lane / 2][lane % 2],
                                weight.scales + band * lt_scale_stride(weight.cols) + first + lane / 2);
#pragma unroll 1
            for (int block = 0; block < blocks; block += 2) {
                uint32_t to = shared_address(ring.weights()) + place + 256 * block;
                const uint4 *column = from + 16 * (first + block);
#pragma unroll 2
                for (int token = 0; token < size; token++, to += stride)
                    if (uint32_t row = __shfl_sync(kAllLanes, start, token); block + lane / 16 < blocks)
                        copy_async(to, column + row);
            }
            ring.landed().arrive_after_copies();
        }
    }
    retire(job, ring.control());
}

// A warp's work on one stage: eight rows of each half by 128 columns. sum[n][2 half + c] is row lane / 4 for token
// 8 n + 2 (lane % 4) + c.
template <lt_dtype kType, int kTokenTiles>
struct Multiplier {
    uint32_t values, scales, half_bytes, x[kTokenTiles];

    __device__ __forceinline__ Multiplier(const Part &part, int row_tile, int split, int size, uint32_t x_start)
        : half_bytes(part.half_bytes) {
        int lane = threadIdx.x % 32;
        values = 2 * split * half_bytes + Fragments<kType>::value_offset(8 * row_tile + Fragments<kType>::value_row());
        scales = 2 * split * half_bytes + 8 * part.row_tiles * kRowValueBytes +
                 (8 * row_tile + lane / 4) * row_scale_bytes(kType);
#pragma unroll
        for (int n = 0; n < kTokenTiles; n++)
            x[n] = x_start + min(8 * n + lane % 8, size - 1) * part.x_row_bytes() + lane / 8 * 16;
    }
    __device__ __forceinline__ void add(uint32_t stage, const float *, float (&sum)[kTokenTiles][4]) const {
        Fragments<kType> weights;
        weights.open(0, stage + values, stage + scales);
        weights.open(1, stage + values + half_bytes, stage + scales + half_bytes);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t a[2][4], b[4];
            weights.widen(i, a);
#pragma unroll
            for (int n = 0; n < kTokenTiles; n++) {
                load_matrices(b, stage + x[n] + 64 * i);
                mma_bf16(sum[n], a[0], b[0], b[1]), mma_bf16(sum[n], a[1], b[2], b[3]);
            }
        }
    }
};

// A lane has 32 neighbouring columns of both operands. The second 128 bytes of x have their pieces permuted.
template <int kTokenTiles>
struct Multiplier<LT_FP8, kTokenTiles> {
    uint32_t values, half_bytes, x[kTokenTiles];

    __device__ __forceinline__ Multiplier(const Part &part, int row_tile, int split, int size, uint32_t x_start)
        : half_bytes(part.half_bytes) {
        int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
        values = 2 * split * half_bytes + lt_plane_offset(8 * row_tile + g, 32 * quad);
#pragma unroll
        for (int n = 0; n < kTokenTiles; n++)
            x[n] = x_start + min(8 * n + g, size - 1) * part.x_row_bytes() + 64 * quad;
    }
    __device__ __forceinline__ void add(uint32_t stage, const float *scale, float (&sum)[kTokenTiles][4]) const {
        float block[kTokenTiles][4] = {};
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
            uint32_t low[4], high[4], at = stage + (values ^ 16 * piece);
            load_shared(low, at), load_shared(high, at + half_bytes);
#pragma unroll
            for (int k = 0; k < 4; k += 2) {
                uint32_t a[2][4], b[4];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    a[i][0] = widen_fp8<0>(low[k + i]), a[i][1] = widen_fp8<0>(high[k + i]);
                    a[i][2] = widen_fp8<1>(low[k + i]), a[i][3] = widen_fp8<1>(high[k + i]);
                }
#pragma unroll
                for (int n = 0; n < kTokenTiles; n++) {
                    load_shared(b, stage + x[n] + (32 * piece ^ (threadIdx.x & 2) * 16) + 8 * k);
                    mma_bf16(block[n], a[0], b[0], b[1]), mma_bf16(block[n], a[1], b[2], b[3]);
                }
            }
        }
        float2 both = *reinterpret_cast<const float2 *>(scale);
#pragma unroll
        for (int i = 0; i < 4 * kTokenTiles; i++)
            sum[i / 4][i % 4] += block[i / 4][i % 4] * ((i % 4 < 2 ? both.x : both.y) * kFp8Factor);
    }
};

// The sums meet in shared memory as [split][token][half][row].
template <lt_dtype kType, int kTokenTiles>
__device__ __forceinline__ void multiply_tile(const Job &job, Ring &ring, const Part &part, int size) {
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    int row_tile = warp & (part.row_tiles - 1), split = warp >> (31 - __clz(part.row_tiles));
    int own_blocks = split < part.splits ? part.column_blocks - split : 0, step = part.splits;
    Multiplier<kType, kTokenTiles> multiplier(part, row_tile, split, size, job.x_offset + 256 * split);
    float sum[kTokenTiles][4] = {};
#pragma unroll 1
    for (int first = 0, end = part.column_blocks; first < end; first += step, ring.advance()) {
        ring.landed().wait(ring.round);
        if (first < own_blocks)
            multiplier.add(shared_address(ring.weights()), ring.control().scale[ring.stage][split], sum);
        ring.used().arrive_warp();
    }
    int stride = part.sum_stride();
    float *to = ring.sums() + (split * job.capacity + 2 * quad) * stride + 8 * row_tile + g;
    ring.control().collected.wait(ring.turn - 1);
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; i++)
        if (int token = i / 4 * 8 + i % 2; token + 2 * quad < size && split < part.splits)
            to[token * stride + i % 4 / 2 * 8 * part.row_tiles] = sum[i / 4][i % 4];
    ring.control().summed.arrive_warp();
}

template <lt_dtype kType>
__device__ __forceinline__ void multiply_type(const Job &job, Ring &ring, const Part &part, int size) {
    if (size <= 8)
        multiply_tile<kType, 1>(job, ring, part, size);
    else
        multiply_tile<kType, 2>(job, ring, part, size);
}

__device__ __forceinline__ void multiply(const Job &job, Ring ring) {
    for (Slot::Tile tile; (tile = ring.await_tile()).members.size; ring.turn++) {
        const Part &part = job.part[__shfl_sync(kAllLanes, tile.part, 0)];
        int size = __shfl_sync(kAllLanes, tile.members.size, 0);
        if (part.weight.dtype == LT_FP8)
            multiply_type<LT_FP8>(job, ring, part, size);
        else if (part.weight.dtype == LT_FP4)
            multiply_type<LT_FP4>(job, ring, part, size);
        else
            multiply_type<LT_MXFP4>(job, ring, part, size);
    }
}

__device__ __forceinline__ float band_factor(lt_dtype type, const uint32_t &entry) {
    return type == LT_FP8   ? 1
           : type == LT_FP4 ? __uint_as_float(entry) * kFp4Factor
                            : reinterpret_cast<const MxBand &>(entry).factor();
}

// A thread takes eight of a token's results at a time.
__device__ __forceinline__ void finish(const Job &job, Ring ring) {
    int thread = threadIdx.x % (32 * kFinishers);
    for (Slot::Tile tile; (tile = ring.await_tile()).members.size; ring.turn++) {
        const Part &part = job.part[tile.part];
        const Slot &slot = ring.slot();
        int shift = 32 - __clz(part.row_tiles) - part.gated, stride = part.sum_stride();
        ring.control().summed.wait(ring.turn);
        auto total = [&](int token, int eight) {
            const float *from = ring.sums() + token * stride + 8 * eight;
            Eight sum = Eight::load(from);
            for (int split = 1; split < part.splits; split++)
                sum += Eight::load(from + split * job.capacity * stride);
            return sum * band_factor(part.weight.dtype, slot.band[eight >= part.row_tiles]);
        };
        for (int item = thread; item < tile.members.size << shift; item += 32 * kFinishers) {
            int token = item >> shift, eight = item - (token << shift);
            size_t pick = slot.pick[token], column = part.first_row(tile.row_block, 0) + 8 * eight;
            if (part.gated)
                swiglu(total(token, eight), total(token, eight + part.row_tiles), part.weight.limit)
                    .store(job.hidden + pick * job.hidden_stride + column);
            else
                (total(token, eight) * slot.weight[token]).store(job.out + pick * part.weight.rows + column);
        }
        ring.control().collected.arrive_warp();
        if (part.gated && thread % 32 == 0)
            asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(job.progress->gate_stores + tile.group) : "memory");
    }
}

#endif

// The bound on threads is one on registers, which leaves room for the neighbouring kernels.
__global__ __launch_bounds__(1024, 1) void fused_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    extern __shared__ __align__(1024) uint8_t memory[];
    Ring ring{job, memory};
    Control &control = ring.control();
    int helper = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) - kMultipliers;
    release_dependents();
    if (threadIdx.x < kSlots) {
        control.posted[threadIdx.x].init(1);
        if (threadIdx.x < kMostStages)
            control.landed[threadIdx.x].init(1 + 32), control.used[threadIdx.x].init(kMultipliers);
        if (threadIdx.x == 0)
            control.summed.init(kMultipliers), control.collected.init(kFinishers);
        publish_shared();
    }
    if (helper == 0 && threadIdx.x % 32 < 4 && job.part[threadIdx.x % 4].row_blocks &&
        job.part[threadIdx.x % 4].weight.dtype == LT_FP8)
        prefetch_map(&job.part[threadIdx.x % 4].map);
    if (helper == 1)
        prefetch_shared(job);
    await_inputs();
    int ticket = helper == 0 ? draw_ticket(job) : 0;
    list_groups(job, control);
    if (helper < 0)
        multiply(job, ring);
    else if (helper == 0)
        fetch_weights(job, ring, ticket);
    else if (helper == 1)
        gather_x(job, ring);
    else
        finish(job, ring);
#endif
}

bool is_streamable(const Context &ctx, const lt_matrix &weight) {
    bool rounded =
        must_round(ctx, weight) || (weight.dtype == LT_FP4 && ctx.options.activations == LT_ACTIVATIONS_NVFP4);
    return weight.dtype != LT_BF16 && !rounded && weight.cols % LT_SCALE_BLOCK == 0;
}

// Small tiles spread a few experts over the card, and tall ones read less of x.
Part plan_part(const Context &ctx, const lt_experts_params &p, const lt_matrix &weight, bool gated, int first_expert) {
    Part part{{}, weight, gated, first_expert};
    if (weight.count == 0)
        return part;
    int groups = std::min(p.routing.experts, p.rows * p.routing.picks / std::max(1, p.routing.spread));
    // Beside 4-bit experts, FP8 ones keep to stages of the same size.
    int warps = weight.dtype == LT_FP8 && p.down.dtype != LT_FP8 ? kMultipliers / 2 : kMultipliers;
    part.column_blocks = weight.cols / LT_SCALE_BLOCK;
    part.splits = 2;
    int most_splits = p.rows <= 4 ? kMostSplits : kMostSplits / 2;
    while (part.splits < most_splits && 2 * part.splits <= part.column_blocks &&
           groups * weight.rows / (16 * warps / part.splits) < 2 * ctx.multiprocessors)
        part.splits *= 2;
    part.row_tiles = warps / part.splits;
    part.row_blocks = weight.rows / (16 * part.row_tiles);
    part.half_bytes =
        8 * part.row_tiles * (weight.dtype == LT_FP8 ? LT_SCALE_BLOCK : kRowValueBytes + row_scale_bytes(weight.dtype));
    return part;
}

} // namespace

bool suits_fused_experts(const Context &ctx, const lt_experts_params &p) {
    bool shared_fit =
        !p.shared_down.count || (is_streamable(ctx, p.shared_gate_up) && is_streamable(ctx, p.shared_down));
    return ctx.hopper && p.down.dtype == LT_FP8 && p.rows > 8 && is_streamable(ctx, p.gate_up) &&
           is_streamable(ctx, p.down) && shared_fit && rows_each(gate_up_product(p, nullptr)) <= 12 &&
           most_groups(p.routing, p.rows, kMostTokens) <= kMostGroups;
}

void fused_experts(Context &ctx, const lt_experts_params &p) {
    int routed = p.down.count;
    Job job{{plan_part(ctx, p, p.shared_gate_up, true, routed), plan_part(ctx, p, p.gate_up, true, 0),
             plan_part(ctx, p, p.shared_down, false, routed), plan_part(ctx, p, p.down, false, 0)},
            p.routing,
            p.rows,
            std::min(p.rows, kMostTokens),
            static_cast<const bf16 *>(p.x),
            static_cast<bf16 *>(ctx.workspace.scratch),
            static_cast<bf16 *>(p.out),
            std::max(p.down.cols, p.shared_down.count ? p.shared_down.cols : 0),
            reinterpret_cast<Progress *>(ctx.workspace.counters)};
    int x_bytes = 0, sum_bytes = 0;
    for (Part &part : job.part) {
        size_t cols = part.weight.cols, rows = (size_t)part.weight.count * part.weight.rows;
        if (rows && part.weight.dtype == LT_FP8 &&
            !map_rows(ctx, {part.weight.data, cols, rows, cols}, 8 * part.row_tiles, part.map))
            return;
        job.x_offset = std::max(job.x_offset, 2 * part.splits * part.half_bytes);
        x_bytes = std::max(x_bytes, job.capacity * part.x_row_bytes());
        sum_bytes = std::max<int>(sum_bytes, part.splits * job.capacity * part.sum_stride() * sizeof(float));
    }
    job.stage_bytes = LT_ROUND_UP(job.x_offset + x_bytes, 1024);
    job.stages = std::min(kMostStages, (ctx.max_shared_bytes - kControlBytes - sum_bytes) / job.stage_bytes);
    job.prefetch_bytes = 24 << 20;
    size_t shared_bytes = kControlBytes + job.stages * job.stage_bytes + sum_bytes;
    launch(ctx, "fused experts", fused_kernel, {dim3(p.rows ? ctx.multiprocessors : 0), kThreads, shared_bytes}, job);
}

} // namespace lt
