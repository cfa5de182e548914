// Tensors in which the ranks' rows follow each other, as the kernels that exchange them over peer memory see them.
#pragma once

#include "kernels/cuda/comm/peers.cuh"

namespace lt {

// Unless said otherwise, a thread takes one word (y) of every rank's row (x).
struct Spread {
    static constexpr int kMaxRanks = Round::kMaxRanks;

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

    // Counted down from the row's end, and negative past its start. All blocks of a packet wait for its routing, so the
    // first to be scheduled must send that.
    __device__ int word() const { return row_words - 1 - int(blockIdx.y * blockDim.x + threadIdx.x); }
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
    // Likewise, from the packet of any row of the tensor, and from that of a rank's row.
    __device__ unsigned homes_at(size_t row) const {
        return packets ? homes_of(packets[row * packet_words + lane_expert_word()]) : ~0u;
    }
    __device__ unsigned homes_of_row(int of) const {
        return has_row(of) ? homes_at(first_row[of] + blockIdx.x) : 0;
    }
};

// A thread's part of an all-gather. A packet's routing goes to every rank, and its values only to the homes of its
// experts.
__device__ __forceinline__ void gather_word(const Spread &p, const Mailbox &mailbox) {
    constexpr int kMaxRanks = Spread::kMaxRanks;
    bool is_inside = p.word() >= 0, is_routing = p.packets && p.word() >= p.expert_word;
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

// A rank that is alone follows no hint, since it must send all that it is to receive.
inline Spread describe(const lt_group &group, const lt_spread_rows &spread, const Round &round) {
    Spread p{round, static_cast<uint32_t *>(spread.data), group.rank, int(spread.row_bytes / 4)};
    p.is_alone = group.is_alone;
    p.receivers = spread.only_to_rank_0 && !group.is_alone ? 1 : (1u << group.ranks) - 1;
    const lt_expert_homes *homes = group.is_alone ? nullptr : spread.homes;
    for (int rank = 0; rank <= Spread::kMaxRanks; rank++) {
        p.first_row[rank] = lt_rows_before(&spread.rows, LT_MIN(rank, group.ranks));
        p.first_expert[rank] = homes && rank < group.ranks ? lt_rows_before(&homes->experts, rank) : INT32_MAX;
    }
    if (homes) {
        p.packets = static_cast<const uint32_t *>(homes->packets), p.top_k = homes->packet.top_k;
        p.packet_words = lt_packet_bytes(homes->packet) / 4, p.expert_word = lt_packet_expert_offset(homes->packet) / 4;
    }
    return p;
}

inline Shape shape_for(const lt_group &group, const lt_spread_rows &spread, unsigned threads) {
    int most_rows = *std::max_element(spread.rows.of, spread.rows.of + group.ranks);
    return {dim3(most_rows, LT_CEIL_DIV(spread.row_bytes / 4, threads)), threads};
}

} // namespace lt
