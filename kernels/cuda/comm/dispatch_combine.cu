// MoE dispatch and combine for expert parallelism, and the embedding look-up and logits of a sharded vocabulary.
// These kernels run on either side of a collective. They move little, so each is one launch with all loads in flight.
#include "kernels/cuda/comm/dispatch_combine.cuh"

#include "kernels/cuda/comm/spread.cuh"
#include "kernels/cuda/quant/nvfp4_layout_cublas.cuh"
#include "kernels/cuda/runtime/context.cuh"
#include "kernels/cuda/runtime/fusion.cuh"
#include "kernels/cuda/sampling/candidates.cuh"

namespace lt {
namespace {

constexpr int kThreads = 256, kRowThreads = 512, kCombineThreads = 128;

// ---- A packet's values. A thread takes 16 at a time, and a block one row. ----

struct Sixteen {
    Eight low, high;

    __device__ static Sixteen load(const bf16 *row, int column, int dim) {
        return column < dim ? Sixteen{Eight::load(row + column), Eight::load(row + column + 8)} : Sixteen{};
    }
    __device__ float largest_magnitude() const { return fmaxf(low.largest_magnitude(), high.largest_magnitude()); }
};

__device__ void copy_row(const void *from, void *to, int dim) {
    for (int i = threadIdx.x; i < dim / 8; i += blockDim.x)
        static_cast<uint4 *>(to)[i] = static_cast<const uint4 *>(from)[i];
}

__device__ uint2 divided_to_fp8(Eight value, float scale) {
#pragma unroll
    for (float &v : value.v)
        v /= scale;
    return value.to_fp8();
}

__device__ void pack_as_fp8(const bf16 *x, lt_packet packet, uint8_t *values, float *scales) {
    int dim = packet.dim;
    for (int first = 0; first < dim; first += blockDim.x * 16) {
        int column = first + threadIdx.x * 16;
        Sixteen value = Sixteen::load(x, column, dim);
        float scale = lt_fp8_scale(warp_max<LT_SCALE_BLOCK / 16>(value.largest_magnitude()));
        if (column >= dim)
            continue;
        scale = packet.binary_scales ? raise_to_power_of_two(scale) : scale;
        uint2 low = divided_to_fp8(value.low, scale), high = divided_to_fp8(value.high, scale);
        *reinterpret_cast<uint4 *>(values + column) = {low.x, low.y, high.x, high.y};
        if (column % LT_SCALE_BLOCK == 0)
            scales[column / LT_SCALE_BLOCK] = scale;
    }
}

__device__ void pack_as_fp4(const bf16 *x, int dim, uint8_t *values, float *scales) {
    __shared__ float warp_largest[kRowThreads / 32];
    float largest = 0;
    for (int column = threadIdx.x * 16; column < dim; column += blockDim.x * 16)
        largest = fmaxf(largest, Sixteen::load(x, column, dim).largest_magnitude());
    warp_largest[threadIdx.x / 32] = warp_max(largest);
    __syncthreads();
    float row_scale = warp_max(warp_largest[threadIdx.x % (kRowThreads / 32)]) / LT_NVFP4_RANGE;
    if (threadIdx.x == 0)
        *scales = row_scale;
    for (int column = threadIdx.x * 16; column < dim; column += blockDim.x * 16) {
        Sixteen value = Sixteen::load(x, column, dim);
        Fp4Group group = Fp4Group::round(value.low, value.high, row_scale);
        reinterpret_cast<uint64_t *>(values)[column / 16] = group.codes;
        reinterpret_cast<uint8_t *>(scales + 1)[column / 16] = group.scale;
    }
}

__device__ void dequant_values(lt_packet packet, const uint8_t *values, bf16 *x) {
    if (packet.dtype == LT_BF16)
        return copy_row(values, x, packet.dim);
    auto scales = reinterpret_cast<const float *>(values + lt_packet_scale_offset(packet));
    for (int column = threadIdx.x * 16; column < packet.dim; column += blockDim.x * 16) {
        Sixteen value;
        if (packet.dtype == LT_FP8) {
            uint4 bits = *reinterpret_cast<const uint4 *>(values + column);
            value = {Eight::from_fp8({bits.x, bits.y}), Eight::from_fp8({bits.z, bits.w})};
        } else {
            Fp4Group group{reinterpret_cast<const uint64_t *>(values)[column / 16],
                           reinterpret_cast<const uint8_t *>(scales + 1)[column / 16]};
            value = {group.dequant(0), group.dequant(1)};
        }
        float scale = scales[packet.dtype == LT_FP8 ? column / LT_SCALE_BLOCK : 0];
        (value.low * scale).store(x + column);
        (value.high * scale).store(x + column + 8);
    }
}

// ---- Experts ----

// One copy of the packet of the block's row (x).
__device__ __forceinline__ uint8_t *packet_of_block(const lt_dispatch_params &p, size_t copy) {
    return static_cast<uint8_t *>(p.packets) + (copy * p.rows + blockIdx.x) * lt_packet_bytes(p.packet);
}

// The block's last warps have the fewest values, so they take the routing.
__device__ __forceinline__ int warps_after() {
    return (kRowThreads - 1 - threadIdx.x) / 32;
}

// For one warp.
__device__ __forceinline__ void pack_routing(const lt_dispatch_params &p, int copy) {
    size_t row = blockIdx.x;
    uint8_t *packet = packet_of_block(p, copy);
    if (int j = threadIdx.x % 32; j < p.packet.top_k) {
        int expert = p.routing.expert[row * p.packet.top_k + j], moved = copy * p.routing.experts / p.copies;
        float weight = p.routing.weight[row * p.packet.top_k + j];
        reinterpret_cast<int *>(packet + lt_packet_expert_offset(p.packet))[j] =
            expert < 0 ? -1 : (expert + moved) % p.routing.experts;
        reinterpret_cast<float *>(packet + lt_packet_weight_offset(p.packet))[j] = weight;
    }
}

__device__ __forceinline__ void pack_values(const lt_dispatch_params &p, int copy) {
    uint8_t *packet = packet_of_block(p, copy);
    const bf16 *x = static_cast<const bf16 *>(p.x) + size_t{blockIdx.x} * p.packet.dim;
    auto scales = reinterpret_cast<float *>(packet + lt_packet_scale_offset(p.packet));
    if (p.packet.dtype == LT_FP8)
        pack_as_fp8(x, p.packet, packet, scales);
    else if (p.packet.dtype == LT_NVFP4)
        pack_as_fp4(x, p.packet.dim, packet, scales);
    else
        copy_row(x, packet, p.packet.dim);
}

// A block for each row (x) and copy (y).
__global__ __launch_bounds__(kRowThreads) void dispatch_kernel(lt_dispatch_params p) {
    pdl_trigger_and_wait();
    if (warps_after() == 0)
        pack_routing(p, blockIdx.y);
    pack_values(p, blockIdx.y);
}

// The blocks of a row each make the whole packet, with the same bits, so that none waits for another to send its part.
// Further copies get their values from the first.
__global__ __launch_bounds__(kRowThreads) void dispatch_gather_kernel(lt_dispatch_params p,
                                                                      const __grid_constant__ Spread spread) {
    Mailbox mailbox(spread.round);
    pdl_wait();
    pdl_trigger();
    if (blockIdx.x < p.rows) {
        if (int copy = warps_after(); copy < p.copies)
            pack_routing(p, copy);
        pack_values(p, 0);
        __syncthreads();
    }
    if (p.copies > 1 && spread.word() >= 0 && 4 * spread.word() < lt_packet_expert_offset(p.packet)) {
        uint32_t word = spread.at(0);
        for (int copy = 1; copy < p.copies; copy++)
            spread.at(copy) = word;
    }
    gather_word(spread, mailbox);
}

// The routed slots of all rows, in packets or not.
struct RoutedSlots {
    const int *expert;
    const float *weight;
    size_t stride;

    __device__ explicit RoutedSlots(const lt_receive_params &p)
        : expert(p.all.expert), weight(p.all.weight), stride(p.held.top_k) {
        if (auto packets = static_cast<const char *>(p.packets)) {
            expert = reinterpret_cast<const int *>(packets + lt_packet_expert_offset(p.packet));
            weight = reinterpret_cast<const float *>(packets + lt_packet_weight_offset(p.packet));
            stride = lt_packet_bytes(p.packet) / 4;
        }
    }
};

// Reading every slot for each expert costs less than a launch to clear counters would.
__device__ void list_slots(const lt_receive_params &p, int own) {
    __shared__ int count;
    RoutedSlots routed(p);
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    auto scan = [&](auto index_of) {
        constexpr int kInFlight = 8;
        for (int first = threadIdx.x, slots = p.rows * p.held.top_k; first < slots; first += kInFlight * kRowThreads) {
            unsigned matches = 0;
#pragma unroll
            for (int i = 0, slot = first; i < kInFlight; i++, slot += kRowThreads)
                matches |= ((slot < slots ? routed.expert[index_of(slot)] : -1) == p.first_expert + own) << i;
            // What a failed exchange leaves may name an expert twice.
            for (int place = matches ? atomicAdd(&count, __popc(matches)) : 0; matches && place < p.rows;
                 matches &= matches - 1)
                p.held.slots[own * p.rows + place++] = first + (__ffs(matches) - 1) * kRowThreads;
        }
    };
    if (p.packets)
        scan([&](int slot) { return slot / p.held.top_k * routed.stride + slot % p.held.top_k; });
    else
        scan([](int slot) { return slot; });
    __syncthreads();
    if (threadIdx.x == 0)
        p.held.count[own] = min(count, p.rows);
}

// A block for each held expert, and then one for each row.
__global__ __launch_bounds__(kRowThreads) void receive_kernel(lt_receive_params p) {
    pdl_trigger_and_wait();
    if (blockIdx.x < p.held.experts)
        return list_slots(p, blockIdx.x);
    RoutedSlots routed(p);
    size_t row = blockIdx.x - p.held.experts;
    int j = threadIdx.x % 32;
    unsigned own = j < p.held.top_k ? routed.expert[row * routed.stride + j] - unsigned(p.first_expert) : ~0u;
    if (threadIdx.x < p.held.top_k) {
        p.held.expert[row * p.held.top_k + j] = own < p.held.experts ? int(own) : -1;
        p.held.weight[row * p.held.top_k + j] = routed.weight[row * routed.stride + j];
    }
    if (p.packets && __any_sync(kAllLanes, own < p.held.experts))
        dequant_values(p.packet, static_cast<const uint8_t *>(p.packets) + row * lt_packet_bytes(p.packet),
                       static_cast<bf16 *>(p.x) + row * p.packet.dim);
}

// Where a combine's sums go. A type of these has the kernel's last parameter as `Exchange`, and gives the block's row.
// With kWaits it waits for other ranks.

// To the output, through an all-reduce unless kShots is kNone.
template <Shots kShots>
struct ToAllRanks {
    using Exchange = Round;
    static constexpr bool kWaits = kShots != Shots::kNone;
    const lt_combine_params &p;
    Mailbox mailbox;
    int row = blockIdx.x;

    __device__ ToAllRanks(const lt_combine_params &params, const Round &round) : p(params), mailbox(round, kWaits) {}
    __device__ void begin() {}
    __device__ void store(const Eight &sum, int column) const {
        size_t at = size_t(row) * p.dim + column;
        *reinterpret_cast<uint4 *>(static_cast<bf16 *>(p.out) + at) = mailbox.sum<kShots>(sum.to_bf16(), at / 8);
    }
};

// Through a reduce-scatter to the rank that brought the row, whose output holds its own rows alone. Only the homes of a
// row's experts send their part. The rank's own rows come last, so that no block waits in the way of one that sends.
struct ToOwner {
    using Exchange = Spread;
    static constexpr bool kWaits = true;
    const lt_combine_params &p;
    const Spread &spread;
    Mailbox mailbox;
    int row, owner = 0;
    unsigned senders = 0;

    __device__ ToOwner(const lt_combine_params &params, const Spread &s)
        : p(params), spread(s), mailbox(s.round), row((blockIdx.x + s.first_row[s.rank + 1]) % p.rows) {
        while (row >= spread.first_row[owner + 1])
            owner++;
    }
    __device__ void begin() {
        senders = spread.homes_at(row) & spread.receivers & ~(1u << owner);
        if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1)
            mailbox.meet();
    }
    __device__ void store(const Eight &sum, int column) const {
        constexpr int kRanks = Spread::kMaxRanks;
        int piece = ((row - spread.first_row[owner]) * p.dim + column) / 8;
        uint4 bits = sum.to_bf16();
        uint32_t own[2][2] = {{bits.x, bits.y}, {bits.z, bits.w}}, parts[2 * kRanks][2];
        if (owner != spread.rank) {
            for (int half = 0; half < 2 && senders >> spread.rank & 1; half++)
                mailbox.send(owner, Mailbox::word_of(piece, half), own[half]);
            return;
        }
        mailbox.receive(parts, senders * (1 + (1 << kRanks)),
                        [&](int i) { return Mailbox::place(i % kRanks, Mailbox::word_of(piece, i / kRanks)); });
        auto total = [&](int half, int pair) {
            return Mailbox::rounded(Mailbox::add_pairs(
                [&](int rank) { return rank == owner ? own[half][pair] : parts[half * kRanks + rank][pair]; }));
        };
        static_cast<uint4 *>(p.out)[piece] = {total(0, 0), total(0, 1), total(1, 0), total(1, 1)};
    }
};

// One row of a combine.
template <typename To>
struct Sum : To {
    const bf16 *results, *extra; // the second may be null

    __device__ Sum(const lt_combine_params &params, const typename To::Exchange &exchange) : To(params, exchange) {
        size_t index = To::row, own = index - params.first_extra;
        results = static_cast<const bf16 *>(params.results) + index * params.routing.top_k * params.dim;
        extra = own < params.extra_rows ? static_cast<const bf16 *>(params.extra) + own * params.dim : nullptr;
        // Kernels that wait for other ranks let only the next one start.
        if (To::kWaits)
            pdl_wait(), pdl_trigger();
        else
            pdl_trigger_and_wait();
        To::begin();
    }
};

// Without expert parallelism every slot is live, and a thread reads eight values of each. The routing has left the
// cache by now, and waiting for it would take longer than all the rest.
template <typename To>
__global__ __launch_bounds__(kCombineThreads) void combine_all_kernel(const __grid_constant__ lt_combine_params p,
                                                                      const __grid_constant__
                                                                      typename To::Exchange exchange) {
    constexpr int kInFlight = 9;
    Sum<To> row(p, exchange);
    int column = (blockIdx.y * kCombineThreads + threadIdx.x) * 8, top_k = p.routing.top_k;
    if (column >= p.dim)
        return;
    Eight sum = row.extra ? Eight::load(row.extra + column) : Eight{};
#pragma unroll 1
    for (int first = 0; first < top_k; first += kInFlight) {
        uint4 result[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; i++)
            if (first + i < top_k)
                result[i] = *reinterpret_cast<const uint4 *>(row.results + (first + i) * p.dim + column);
#pragma unroll
        for (int i = 0; i < kInFlight; i++)
            sum += Eight::from_bf16(result[i]);
    }
    row.store(sum, column);
}

// With expert parallelism, a thread reads only this rank's slots, at several places of the row unless each has to
// wait for the other ranks.
template <typename To>
constexpr int kPlacesWith = To::kWaits ? 1 : 4;

template <typename To>
__global__ __launch_bounds__(kCombineThreads) void combine_few_kernel(const __grid_constant__ lt_combine_params p,
                                                                      const __grid_constant__
                                                                      typename To::Exchange exchange) {
    constexpr int kPlaces = kPlacesWith<To>;
    Sum<To> row(p, exchange);
    auto column = [](int i) { return int((blockIdx.y * kPlaces + i) * kCombineThreads + threadIdx.x) * 8; };
    Eight sum[kPlaces] = {};
    auto add = [&](const bf16 *from) {
        uint4 bits[kPlaces] = {};
#pragma unroll
        for (int i = 0; i < kPlaces; i++)
            if (column(i) < p.dim)
                bits[i] = *reinterpret_cast<const uint4 *>(from + column(i));
#pragma unroll
        for (int i = 0; i < kPlaces; i++)
            sum[i] += Eight::from_bf16(bits[i]);
    };
    int j = threadIdx.x % 32;
    bool is_live = j < p.routing.top_k && p.routing.expert[row.row * p.routing.top_k + j] >= 0;
    for (unsigned live = __ballot_sync(kAllLanes, is_live); live; live &= live - 1)
        add(row.results + (__ffs(live) - 1) * p.dim);
    if (row.extra)
        add(row.extra);
#pragma unroll
    for (int i = 0; i < kPlaces; i++)
        if (column(i) < p.dim)
            row.store(sum[i], column(i));
}

template <typename To>
void launch_combine(Context &ctx, const lt_combine_params &p, const typename To::Exchange &exchange) {
    int blocks = LT_CEIL_DIV(p.dim, 8 * kCombineThreads * (p.routing.ep_size ? kPlacesWith<To> : 1));
    launch(ctx, "combine", p.routing.ep_size ? combine_few_kernel<To> : combine_all_kernel<To>,
           {dim3(p.rows, blocks), kCombineThreads}, p, exchange);
}

// ---- The vocabulary ----

__global__ __launch_bounds__(kThreads) void look_up_kernel(lt_look_up_params p) {
    pdl_trigger_and_wait();
    size_t row = blockIdx.x, pieces = p.table.cols / 8, piece = blockIdx.y * kThreads + threadIdx.x;
    unsigned own = p.wraps ? p.token[row] % p.table.rows : p.token[row] - p.first_token;
    if (piece < pieces)
        static_cast<uint4 *>(p.out)[row * pieces + piece] =
            own < p.table.rows ? static_cast<const uint4 *>(p.table.data)[own * pieces + piece] : uint4{};
    if (piece == 0)
        p.index[row] = row;
}

constexpr int kLogitsEach = 8;

__global__ __launch_bounds__(kThreads) void join_logits_kernel(lt_join_logits_params p) {
    pdl_trigger_and_wait();
    size_t row = blockIdx.x;
    int first = blockIdx.y * kLogitsEach * kThreads + threadIdx.x;
    float logit[kLogitsEach];
#pragma unroll
    for (int i = 0, token = first; i < kLogitsEach; i++, token += kThreads)
        if (token < p.vocab)
            logit[i] = p.parts[(token / p.width * p.rows + row) * p.width + token % p.width];
#pragma unroll
    for (int i = 0, token = first; i < kLogitsEach; i++, token += kThreads)
        if (token < p.vocab)
            p.out[row * p.vocab + token] = logit[i];
}

template <typename Word>
__global__ __launch_bounds__(kThreads) void repeat_kernel(lt_repeat_params p) {
    pdl_trigger_and_wait();
    auto data = static_cast<Word *>(p.data);
    size_t first = blockIdx.x * kThreads + threadIdx.x, own = p.own_bytes / sizeof(Word);
    if (first >= own)
        return;
    Word word = data[first];
    for (size_t at = first + own; at < p.bytes / sizeof(Word); at += own)
        data[at] = word;
}

void dispatch(lt_backend *backend, const lt_dispatch_params *p) {
    launch(enter(backend), "dispatch", dispatch_kernel, {dim3(p->rows, p->copies), kRowThreads}, *p);
}

void receive(lt_backend *backend, const lt_receive_params *p) {
    int rewritten_rows = p->held.expert == p->all.expert ? 0 : p->rows;
    launch(enter(backend), "receive", receive_kernel, {dim3(p->held.experts + rewritten_rows), kRowThreads}, *p);
}

void record_combine(lt_backend *backend, const lt_combine_params *p) {
    record_or_run(backend, *p, p->rows);
}

void look_up(lt_backend *backend, const lt_look_up_params *p) {
    dim3 grid(p->rows, LT_CEIL_DIV(p->table.cols, 8 * kThreads));
    launch(enter(backend), "look_up", look_up_kernel, {grid, kThreads}, *p);
}

void join_logits(lt_backend *backend, const lt_join_logits_params *p) {
    dim3 grid(p->rows, LT_CEIL_DIV(p->vocab, kLogitsEach * kThreads));
    launch(enter(backend), "join_logits", join_logits_kernel, {grid, kThreads}, *p);
}

void repeat(lt_backend *backend, const lt_repeat_params *p) {
    size_t word_bytes = (p->own_bytes | p->bytes | (uintptr_t)p->data) % 16 ? 4 : 16;
    launch(enter(backend), "repeat", word_bytes == 4 ? repeat_kernel<uint32_t> : repeat_kernel<uint4>,
           {dim3(LT_CEIL_DIV(p->own_bytes, word_bytes * kThreads)), kThreads}, *p);
}

} // namespace

void combine(Context &ctx, const lt_combine_params &p, Shots shots) {
    if (shots == Shots::kNone)
        launch_combine<ToAllRanks<Shots::kNone>>(ctx, p, {});
    else if (shots == Shots::kOne)
        launch_combine<ToAllRanks<Shots::kOne>>(ctx, p, ctx.peers->next_round());
    else
        launch_combine<ToAllRanks<Shots::kTwo>>(ctx, p, ctx.peers->next_round());
}

void dispatch_and_gather(Context &ctx, const lt_group &group, const lt_dispatch_params &p,
                         const lt_spread_rows &spread) {
    launch(ctx, "dispatch", dispatch_gather_kernel, shape_for(group, spread, kRowThreads), p,
           describe(group, spread, ctx.peers->next_round()));
}

void combine_and_scatter(Context &ctx, const lt_group &group, lt_combine_params p, const lt_spread_rows &spread,
                         void *out) {
    p.out = out;
    launch_combine<ToOwner>(ctx, p, describe(group, spread, ctx.peers->next_round()));
}

const lt_exchange_ops kExchangeOps = {dispatch, receive, record_combine, look_up, join_logits,
                                      propose,  weigh,   choose,         repeat};

} // namespace lt
