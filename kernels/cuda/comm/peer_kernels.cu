// Collectives over peer memory as kernels of their own. A block sends before it waits, and waits only for the block of
// the same index on the other ranks, so the blocks need not all be resident.
#include <algorithm>

#include "kernels/cuda/comm/peers.cuh"

namespace lt {
namespace {

constexpr int kThreads = 128, kMaxRanks = Round::kMaxRanks;

// ---- All-reduce ----

template <Shots kShots>
__global__ __launch_bounds__(kThreads) void sum_kernel(const __grid_constant__ Round round, uint4 *values, int pieces) {
    Mailbox mailbox(round);
    pdl_wait();
    pdl_trigger();
    if (int piece = blockIdx.x * kThreads + threadIdx.x; piece < pieces)
        values[piece] = mailbox.sum<kShots>(values[piece], piece);
}

// A block for each kPairedColumns (x) and two rows (y).
__global__ void sum_paired_kernel(const __grid_constant__ Round round, uint16_t *values, int rows, int width) {
    Mailbox mailbox(round);
    pdl_trigger_and_wait();
    int row = 2 * blockIdx.y, column = blockIdx.x * kPairedColumns + threadIdx.x, count = row + 1 < rows ? 4 : 2;
    auto at = [&](int i) -> uint16_t & { return values[(row + i / 2) * width + column + i % 2 * blockDim.x]; };
    uint32_t pairs[1][2] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[0][i % 2] |= i < count ? at(i) << i / 2 * 16 : 0;
    mailbox.sum_in_one_shot(pairs, paired_word(row, column, width));
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < count)
            at(i) = pairs[0][i % 2] >> i / 2 * 16;
}

// ---- All-gather and reduce-scatter. A thread takes one word (y) of every rank's row (x). ----

struct Spread {
    Round round;
    uint32_t *data;
    int rank, row_words;
    int first_row[kMaxRanks + 1];
    unsigned receivers; // a bit for each rank
    bool is_alone;

    // As in lt_expert_homes, in words; `packets` is null without them.
    const uint32_t *packets;
    int packet_words, expert_word, top_k;
    int first_expert[kMaxRanks + 1];

    __device__ int word() const { return blockIdx.y * kThreads + threadIdx.x; }
    __device__ int slot_word() const { return blockIdx.x * row_words + word(); }
    __device__ bool has_row(int of) const { return first_row[of] + int(blockIdx.x) < first_row[of + 1]; }
    __device__ uint32_t &at(int of) const { return data[size_t(first_row[of] + blockIdx.x) * row_words + word()]; }

    // For a whole warp, whose lanes have a row's experts: a bit for each rank that holds any.
    __device__ unsigned homes_of(int expert) const {
        int home = 0;
#pragma unroll
        for (int rank = 1; rank < kMaxRanks; rank++)
            home += expert >= first_expert[rank];
        return __reduce_or_sync(kAllLanes, expert >= 0 ? 1u << home : 0);
    }
    __device__ int lane_expert_word() const {
        return expert_word + threadIdx.x % 32 % top_k;
    }
    // Likewise, from a rank's packet.
    __device__ unsigned homes_of_row(int of) const {
        return !has_row(of) ? 0
               : packets    ? homes_of(packets[size_t(first_row[of] + blockIdx.x) * packet_words + lane_expert_word()])
                            : ~0u;
    }
};

// A packet's routing goes to every rank, and its values only to the homes of its experts.
__global__ __launch_bounds__(kThreads) void all_gather_kernel(const __grid_constant__ Spread p) {
    Mailbox mailbox(p.round);
    pdl_wait();
    pdl_trigger();
    bool is_inside = p.word() < p.row_words, is_routing = p.packets && p.word() >= p.expert_word;
    unsigned homes = p.homes_of_row(p.rank), others = ~(1u << p.rank);
    unsigned to = p.receivers & others & (is_routing ? ~0u : homes);
#pragma unroll
    for (int rank = 0; rank < kMaxRanks; rank++)
        if (int source = p.is_alone ? rank : p.rank; is_inside && to >> rank & 1 && p.has_row(source))
            mailbox.send(rank, p.slot_word(), {p.at(source)});
    if (blockIdx.x == 0 && blockIdx.y == 0)
        mailbox.meet();
    if (!(p.receivers >> p.rank & 1))
        return;

    uint32_t words[kMaxRanks][1];
    unsigned from = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxRanks; rank++)
        from |= p.has_row(rank) << rank & others;
    if (p.packets) {
        int expert_word = blockIdx.x * p.row_words + p.lane_expert_word();
        mailbox.receive(words, from, [&](int rank) { return Mailbox::place(rank, expert_word); });
#pragma unroll
        for (int rank = 0; rank < kMaxRanks; rank++)
            if (!(p.homes_of(words[rank][0]) >> p.rank & 1) && !is_routing)
                from &= ~(1u << rank);
    }
    from = is_inside ? from : 0;
    mailbox.receive(words, from, [&](int rank) { return Mailbox::place(rank, p.slot_word()); });
#pragma unroll
    for (int rank = 0; rank < kMaxRanks; rank++)
        if (from >> rank & 1)
            p.at(rank) = words[rank][0];
}

// Only the homes of a row's experts send their part of it.
__global__ __launch_bounds__(kThreads) void reduce_scatter_kernel(const __grid_constant__ Spread p, uint32_t *out) {
    Mailbox mailbox(p.round);
    pdl_wait();
    pdl_trigger();
    bool is_inside = p.word() < p.row_words;
    unsigned from = 0;
    uint32_t words[kMaxRanks][1], own[kMaxRanks];
#pragma unroll
    for (int rank = 0; rank < kMaxRanks; rank++)
        own[rank] = is_inside && p.has_row(rank) ? p.at(rank) : 0;
#pragma unroll
    for (int rank = 0; rank < kMaxRanks; rank++) {
        unsigned homes = p.homes_of_row(rank);
        if (rank == p.rank)
            from = homes & p.receivers & ~(1u << rank);
        else if (is_inside && homes >> p.rank & 1)
            mailbox.send(rank, p.slot_word(), {own[rank]});
    }
    if (blockIdx.x == 0 && blockIdx.y == 0)
        mailbox.meet();
    if (!is_inside || !p.has_row(p.rank))
        return;
    mailbox.receive(words, from, [&](int rank) { return Mailbox::place(rank, p.slot_word()); });
    out[p.slot_word()] =
        Mailbox::rounded(Mailbox::add_pairs([&](int rank) { return rank == p.rank ? own[rank] : words[rank][0]; }));
}

// A rank that is alone follows no hint, since it must send all that it is to receive.
Spread describe(const lt_group &group, const lt_spread_rows &spread, const Round &round) {
    Spread p{round, static_cast<uint32_t *>(spread.data), group.rank, int(spread.row_bytes / 4)};
    p.is_alone = group.is_alone;
    p.receivers = spread.only_to_rank_0 && !group.is_alone ? 1 : (1u << group.ranks) - 1;
    const lt_expert_homes *homes = group.is_alone ? nullptr : spread.homes;
    for (int rank = 0; rank <= kMaxRanks; rank++) {
        p.first_row[rank] = lt_rows_before(&spread.rows, LT_MIN(rank, group.ranks));
        p.first_expert[rank] = homes && rank < group.ranks ? lt_rows_before(&homes->experts, rank) : INT32_MAX;
    }
    if (homes) {
        p.packets = static_cast<const uint32_t *>(homes->packets), p.top_k = homes->packet.top_k;
        p.packet_words = lt_packet_bytes(homes->packet) / 4, p.expert_word = lt_packet_expert_offset(homes->packet) / 4;
    }
    return p;
}

Shape shape_for(const lt_group &group, const lt_spread_rows &spread) {
    int most_rows = *std::max_element(spread.rows.of, spread.rows.of + group.ranks);
    return {dim3(most_rows, LT_CEIL_DIV(spread.row_bytes / 4, kThreads)), kThreads};
}

} // namespace

void Peers::sum(const PeerSum &sum) {
    int pieces = sum.count / 8;
    launch(ctx, "all-reduce", shots_for(sum.count) == Shots::kOne ? sum_kernel<Shots::kOne> : sum_kernel<Shots::kTwo>,
           {dim3(LT_CEIL_DIV(pieces, kThreads)), kThreads}, next_round(), reinterpret_cast<uint4 *>(sum.values),
           pieces);
}

void Peers::sum_paired(bf16 *values, int rows, int width) {
    launch(ctx, "all-reduce", sum_paired_kernel,
           {dim3(width / kPairedColumns, LT_CEIL_DIV(rows, 2)), kPairedColumns / 2}, next_round(),
           reinterpret_cast<uint16_t *>(values), rows, width);
}

void Peers::all_gather(const lt_spread_rows &spread) {
    launch(ctx, "all-gather", all_gather_kernel, shape_for(group, spread), describe(group, spread, next_round()));
}

void Peers::reduce_scatter(const lt_spread_rows &spread, void *out) {
    launch(ctx, "reduce-scatter", reduce_scatter_kernel, shape_for(group, spread),
           describe(group, spread, next_round()), static_cast<uint32_t *>(out));
}

} // namespace lt
