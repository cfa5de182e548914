// Collectives over peer memory as kernels of their own. A block sends before it waits, and waits only for blocks of
// the same or a lower index on the other ranks, so the blocks need not all be resident.
#include "kernels/cuda/comm/spread.cuh"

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
        mailbox.sum_in_place<kShots>(values, piece);
}

// ---- All-gather and reduce-scatter ----

__global__ __launch_bounds__(kThreads) void all_gather_kernel(const __grid_constant__ Spread p) {
    Mailbox mailbox(p.round);
    pdl_wait();
    pdl_trigger();
    gather_word(p, mailbox);
}

// Only the homes of a row's experts send their part of it.
__global__ __launch_bounds__(kThreads) void reduce_scatter_kernel(const __grid_constant__ Spread p, uint32_t *out) {
    Mailbox mailbox(p.round);
    pdl_wait();
    pdl_trigger();
    bool is_inside = p.word() >= 0;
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

} // namespace

void Peers::sum(const PeerSum &sum) {
    int pieces = sum.count / 8;
    launch(ctx, "all-reduce", shots_for(sum.count) == Shots::kOne ? sum_kernel<Shots::kOne> : sum_kernel<Shots::kTwo>,
           {dim3(LT_CEIL_DIV(pieces, kThreads)), kThreads}, next_round(), reinterpret_cast<uint4 *>(sum.values),
           pieces);
}

void Peers::all_gather(const lt_spread_rows &spread) {
    launch(ctx, "all-gather", all_gather_kernel, shape_for(group, spread, kThreads),
           describe(group, spread, next_round()));
}

void Peers::reduce_scatter(const lt_spread_rows &spread, void *out) {
    launch(ctx, "reduce-scatter", reduce_scatter_kernel, shape_for(group, spread, kThreads),
           describe(group, spread, next_round()), static_cast<uint32_t *>(out));
}

} // namespace lt
