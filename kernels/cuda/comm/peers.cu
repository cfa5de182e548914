// Maps the ranks' mailboxes, and counts their rounds. peer_kernels.cu has the collectives.
#include "kernels/cuda/comm/peers.cuh"

#include <algorithm>
#include <unistd.h>

#include "kernels/cuda/runtime/memory.cuh"

namespace lt {
namespace {

constexpr int kWords = Round::kWords;
// The base of the rounds' numbers follows the words.
constexpr size_t kMailboxBytes = sizeof(uint64_t) * (kWords + 1);

// Adds to the base. It triggers no later kernel, so those may read the base before their pdl_wait().
//
// Numbers wrap, so a word that no round has written for long could pass for a new one. Each round therefore has one
// word looked at, and given a recent number if it is old. That reaches all words in 2^22 rounds.
__global__ void settle_kernel(uint64_t *words, uint32_t rounds) {
    constexpr int32_t kOldRounds = 1 << 16;
    auto base = reinterpret_cast<volatile uint32_t *>(words + kWords);
    pdl_wait();
    uint32_t done = *base;
    for (uint32_t i = threadIdx.x; i < rounds; i += blockDim.x) {
        auto word = reinterpret_cast<unsigned long long *>(words + (done + i) % kWords);
        if (unsigned long long seen = *const_cast<volatile unsigned long long *>(word);
            int32_t(done - (seen >> 32)) > kOldRounds)
            atomicCAS_system(word, seen, uint64_t{done} << 32);
    }
    __syncthreads();
    if (threadIdx.x == 0)
        *base = done + rounds;
    __threadfence();
}

constexpr size_t kPartBytes = sizeof(uint32_t) * Round::kDataWords;

bool allows_two_shots(size_t ranks) {
    return ranks > 2 && (ranks & (ranks - 1)) == 0;
}

} // namespace

Peers::Peers(lt_group &own, int *failure)
    : timeout_ms(own.backend->options.peer_timeout_ms), group(own), ctx(context(own.backend)) {
    round.ranks = group.ranks, round.failure = failure;
}

Peers::~Peers() {
    for (uint64_t *mailbox : mailboxes)
        release(&ctx, mailbox);
}

const char *Peers::map() {
    static_assert(Round::kMaxRanks == 8);
    if (group.ranks > Round::kMaxRanks)
        return "there are more than 8 ranks";
    // Peer memory has never run between Hopper and another kind of card.
    if (bool all_hopper = lt_holds_everywhere(&group, ctx.hopper);
        !all_hopper && !lt_holds_everywhere(&group, !ctx.hopper))
        return "the GPUs are of different kinds";
    int fds[Round::kMaxRanks], own = group.rank;
    std::fill_n(fds, group.ranks, -1);
    mailboxes[own] = static_cast<uint64_t *>(allocate_persistent(&ctx, kMailboxBytes, &fds[own]));
    if (!group.is_alone)
        lt_share_descriptors(lt_links_of(&group), fds);
    bool is_mapped = mailboxes[own];
    for (int rank = 0; rank < group.ranks; rank++) {
        if (rank != own && fds[rank] >= 0)
            mailboxes[rank] = static_cast<uint64_t *>(adopt(&ctx, fds[rank], kMailboxBytes));
        if (fds[rank] >= 0)
            close(fds[rank]);
        is_mapped &= group.is_alone || mailboxes[rank];
    }
    if (!lt_holds_everywhere(&group, is_mapped))
        return "the GPUs cannot map each other's memory";
    for (int rank = 0; rank < group.ranks; rank++)
        round.outbox[rank] =
            group.is_alone ? mailboxes[own] + rank * Round::kStripeWords : mailboxes[rank] + own * Round::kStripeWords;
    round.inbox = mailboxes[own];
    round.base = reinterpret_cast<const uint32_t *>(mailboxes[own] + kWords);
    return nullptr;
}

// In two shots, the second half of each slot is for the sums.
size_t Peers::most_bytes(lt_collective collective) const {
    if (collective == LT_ALL_REDUCE && allows_two_shots(group.ranks))
        return group.ranks * (kPartBytes - sizeof(uint32_t) * Round::kSlotWords / 2);
    return collective == LT_ALL_REDUCE || collective == LT_BROADCAST ? kPartBytes : group.ranks * kPartBytes;
}

// A second trip takes about as long as NVLink does for the traffic of one shot at kOneShotBytes.
Shots Peers::shots_for(size_t count) const {
    constexpr size_t kOneShotBytes = 640 << 10;
    size_t bytes = count * sizeof(bf16);
    if (allows_two_shots(group.ranks) && count % kTwoShotValues == 0 && group.ranks * bytes > kOneShotBytes)
        return bytes <= most_bytes(LT_ALL_REDUCE) ? Shots::kTwo : Shots::kNone;
    return count > 0 && count % 8 == 0 && bytes <= kPartBytes ? Shots::kOne : Shots::kNone;
}

bool Peers::holds(const lt_spread_rows &spread) const {
    size_t most_rows = *std::max_element(spread.rows.of, spread.rows.of + group.ranks);
    return spread.row_bytes % 4 == 0 && most_rows > 0 && most_rows * spread.row_bytes <= kPartBytes;
}

Round Peers::next_round() {
    round.index++;
    round.timeout_ns = 1'000'000 * timeout_ms;
    return round;
}

void Peers::settle() {
    if (round.index)
        launch(ctx, "counting rounds", settle_kernel, {1, 128}, mailboxes[group.rank], round.index);
    round.index = 0;
}

} // namespace lt
