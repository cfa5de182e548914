// The protocol by which a host's GPUs exchange small tensors through each other's memory, for use inside any kernel.
//
// A rank has two buffers, each with a slot for every sender. The ranks go through the same numbered rounds, one for
// each collective, and round n uses buffer n % 2. A sender stores 64-bit words of 32 data bits and the round's number,
// and the receiver polls each word until it has that number. So there is no barrier, fence or sentinel, and nothing is
// cleared. tests/models/mailbox.pml is a model of this for Spin.
//
// Memory ordering, in the terms of the PTX memory model. Every access to a mailbox is a relaxed access of one aligned
// 64-bit word at system scope; a vector access counts as one for each element. So all accesses to a word are morally
// strong, and none is a data race.
//  - A load returns all of one store (Atomicity), so a word with the round's number holds that round's data. A word
//    announces nothing but itself, and so needs no release or acquire.
//  - A store of round n + 2 must not overwrite a word that is yet to be read in round n. In every round each rank
//    receives from every other. A rank sends in a round only after pdl_wait(), that is once its loads of the round
//    before have returned. So B's store in n + 2 depends on its load of a word that A stored in n + 1, and that store
//    depends on A's load in n having found n. A load that read B's later store would close a cycle of dependencies and
//    reads, which the No Thin Air axiom forbids.
//  - The stores to a word come from one sender, in kernels that follow each other on its stream. So they are in
//    coherence order, and an earlier round's cannot hide a later one's.
#pragma once

#include "kernels/cuda/ptx/common.cuh"

namespace lt {

// One collective, as a kernel's parameter.
struct Round {
    static constexpr int kMaxRanks = 8, kSlotWords = 1 << 18;
    // The slots are interleaved in stripes, as [stripe][buffer][sender][word], so that a small round touches one page.
    static constexpr int kStripeWords = 1 << 10, kWords = 2 * kMaxRanks * kSlotWords;
    // A slot's last word is for rounds in which a rank may have nothing else to send.
    static constexpr int kPresenceWord = kSlotWords - 1, kDataWords = kSlotWords - 32;

    int ranks; // 0 for no collective
    // The round's number is *base + index. The first is in device memory, so that a graph can be replayed.
    uint32_t index;
    const uint32_t *base;
    uint64_t *outbox[kMaxRanks]; // this rank's slot in each rank's first buffer
    const uint64_t *inbox;
    int *failure; // in host memory: once it is not 0, nothing waits
    uint64_t timeout_ns;
};

// How an all-reduce goes. In one shot every rank gets all values and adds them. In two shots each adds a part and sends
// the sums, which takes a second trip but a quarter of the traffic among eight.
enum class Shots { kNone, kOne, kTwo };

// What a tensor must be a multiple of to go in two shots: eight values for each lane of a warp.
constexpr int kTwoShotValues = 256;

class Mailbox {
  public:
    static constexpr int kMaxRanks = Round::kMaxRanks;
    static constexpr uint32_t kNothing = 0x80008000; // two BF16 values of -0, which change no sum

    // May be made before pdl_wait(), but not used. Without `is_used` the round may be empty.
    __device__ __forceinline__ explicit Mailbox(const Round &r, bool is_used = true) : round(r), number(0) {
        if (is_used)
            asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(number) : "l"(r.base));
        number += r.index;
    }

    // Words `at` and on, as far as `data` goes: one word, or two from an even place.
    template <int kWords>
    __device__ __forceinline__ void send(int rank, int at, const uint32_t (&data)[kWords]) const {
        uint64_t *to = round.outbox[rank] + (buffer_word() + place(0, at)), tag = uint64_t{number} << 32;
        if constexpr (kWords == 1)
            asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(tag | data[0]) : "memory");
        else
            asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(tag | data[0]),
                         "l"(tag | data[1])
                         : "memory");
    }

    // Where word `at` from a rank arrives.
    __device__ __forceinline__ static int place(int rank, int at) {
        unsigned stripe = unsigned(at) / Round::kStripeWords, word = unsigned(at) % Round::kStripeWords;
        return (stripe * 2 * kMaxRanks + rank) * Round::kStripeWords + word;
    }

    // Waits for data[i] at place_of(i), with all loads in flight at once. Where `wanted` lacks bit i, data[i] is
    // kNothing. After a failure all are zeros.
    template <int kCount, int kWords, typename PlaceOf>
    __device__ __forceinline__ void receive(uint32_t (&data)[kCount][kWords], unsigned wanted, PlaceOf place_of) const {
        const uint64_t *buffer = round.inbox + buffer_word();
        uint64_t since_ns = 0;
        for (unsigned polls = 1;; polls++) {
            uint64_t word[kCount][2];
            uint32_t stale = 0;
#pragma unroll
            for (int i = 0; i < kCount; i++) {
                word[i][0] = word[i][1] = uint64_t{number} << 32 | kNothing;
                int at = place_of(i);
                if (wanted >> i & 1 && kWords == 1)
                    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];"
                                 : "=l"(word[i][0])
                                 : "l"(buffer + at)
                                 : "memory");
                else if (wanted >> i & 1)
                    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                                 : "=l"(word[i][0]), "=l"(word[i][1])
                                 : "l"(buffer + at)
                                 : "memory");
            }
#pragma unroll
            for (int i = 0; i < kCount * kWords; i++) {
                data[i / kWords][i % kWords] = uint32_t(word[i / kWords][i % kWords]);
                stale |= uint32_t(word[i / kWords][i % kWords] >> 32) ^ number;
            }
            if (!stale)
                return;
            if (polls % kPollsPerCheck == 0 && gives_up(since_ns))
                break;
        }
#pragma unroll
        for (int i = 0; i < kCount * kWords; i++)
            data[i / kWords][i % kWords] = 0;
    }

    // Exchanges a word with every rank. It is for the first kMaxRanks threads of one block.
    __device__ __forceinline__ void meet() const {
        uint32_t ignored[1][1];
        if (threadIdx.x >= round.ranks)
            return;
        send(threadIdx.x, Round::kPresenceWord, {0u});
        receive(ignored, 1, [](int) { return place(threadIdx.x, Round::kPresenceWord); });
    }

    // ---- Sums of BF16 pairs. They are added in float as a balanced tree over the ranks, and rounded once. ----

    template <int kRanks = kMaxRanks, int kFirst = 0, typename PairOf>
    __device__ __forceinline__ static float2 add_pairs(PairOf pair_of) {
        if constexpr (kRanks == 1) {
            return unpack_bf16(pair_of(kFirst));
        } else {
            float2 low = add_pairs<kRanks / 2, kFirst>(pair_of),
                   high = add_pairs<kRanks / 2, kFirst + kRanks / 2>(pair_of);
            return {low.x + high.x, low.y + high.y};
        }
    }

    __device__ __forceinline__ static uint32_t rounded(float2 sum) {
        return pack_bf16(sum.x, sum.y);
    }

    // The word for a half of the piece-th eight values. Threads with neighbouring pieces then store whole lines.
    __device__ __forceinline__ static int word_of(int piece, int half) {
        return (piece & ~7) * 4 + half * 16 + (piece & 7) * 2;
    }

    // In one shot, for a whole warp whose lanes have four values at word `at`. It takes four ranks at a time, which
    // halves the registers. With `are_twins`, lanes 16 apart have the same values, and take four ranks each.
    __device__ __forceinline__ uint2 sum_in_half_warps(uint2 own, int at, bool has_values, bool are_twins) const {
        constexpr int kEach = kMaxRanks / 2;
        int begin = are_twins ? threadIdx.x % 32 / 16 * kEach : 0, end = are_twins ? begin + kEach : round.ranks;
        unsigned wanted = has_values ? all_ranks() : 0;
#pragma unroll 1
        for (int first = begin; first < end; first += kEach)
#pragma unroll
            for (int i = 0; i < kEach; i++)
                if (wanted >> first >> i & 1)
                    send(first + i, at, {own.x, own.y});
        float2 sum[2] = {unpack_bf16(kNothing), unpack_bf16(kNothing)};
#pragma unroll 1
        for (int first = begin; first < end; first += kEach) {
            uint32_t parts[kEach][2];
            receive(parts, wanted >> first, [&](int i) { return place(first + i, at); });
#pragma unroll
            for (int j = 0; j < 2; j++) {
                float2 more = add_pairs<kEach>([&](int rank) { return parts[rank][j]; });
                sum[j].x += more.x, sum[j].y += more.y;
            }
        }
        if (are_twins)
#pragma unroll
            for (float2 &half : sum)
                half = {half.x + __shfl_xor_sync(kAllLanes, half.x, 16),
                        half.y + __shfl_xor_sync(kAllLanes, half.y, 16)};
        return {rounded(sum[0]), rounded(sum[1])};
    }

    // The sum over the ranks of a tensor's piece-th eight values. With two shots the number of ranks is a power of
    // two, and a whole warp calls it, with an aligned run of 32 pieces.
    template <Shots kShots>
    __device__ __forceinline__ uint4 sum(uint4 own, int piece) const {
        uint32_t pairs[2][2] = {{own.x, own.y}, {own.z, own.w}};
        if constexpr (kShots == Shots::kOne)
            sum_in_one_shot(pairs, word_of(piece, 0));
        if constexpr (kShots == Shots::kTwo)
            sum_in_two_shots(pairs, piece);
        return {pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]};
    }

    // Replaces that piece of a tensor with its sum.
    template <Shots kShots>
    __device__ __forceinline__ uint4 sum_in_place(const void *tensor, int piece) const {
        uint4 &values = static_cast<uint4 *>(const_cast<void *>(tensor))[piece];
        return values = sum<kShots>(values, piece);
    }

  private:
    static constexpr unsigned kPollsPerCheck = 4096; // a millisecond or two

    const Round &round;
    uint32_t number;

    __device__ __forceinline__ unsigned all_ranks() const {
        return (1u << round.ranks) - 1;
    }
    __device__ __forceinline__ int buffer_word() const {
        return number % 2 * kMaxRanks * Round::kStripeWords;
    }

    // For the piece whose first half is at word `at`.
    __device__ __forceinline__ void sum_in_one_shot(uint32_t (&pairs)[2][2], int at) const {
        uint32_t parts[2 * kMaxRanks][2];
#pragma unroll
        for (int i = 0; i < 2 * kMaxRanks; i++)
            if (i % kMaxRanks < round.ranks)
                send(i % kMaxRanks, at + word_of(0, i / kMaxRanks), pairs[i / kMaxRanks]);
        receive(parts, all_ranks() * (1 + (1 << kMaxRanks)),
                [&](int i) { return place(i % kMaxRanks, at + word_of(0, i / kMaxRanks)); });
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i / 2][i % 2] = rounded(add_pairs([&](int rank) { return parts[i / 2 * kMaxRanks + rank][i % 2]; }));
    }

    // The warp's lanes are divided among the ranks in runs, which store whole sectors. A lane sends its piece to its
    // rank and gets that rank's part of a piece that is this rank's to add up. The sums go back the same way.
    __device__ __forceinline__ void sum_in_two_shots(uint32_t (&pairs)[2][2], int piece) const {
        int shift = 6 - __ffs(round.ranks), lanes = 1 << shift, peer = piece % 32 >> shift;
        int at = word_of((piece / 32 << shift) + (piece & (lanes - 1)), 0);
        auto trade = [&](int first) {
            send(peer, first, pairs[0]), send(peer, first + word_of(0, 1), pairs[1]);
            receive(pairs, 3, [&](int half) { return place(peer, first + word_of(0, half)); });
        };
        trade(at);
        Eight sum = Eight::from_bf16({pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]});
        for (int step = lanes; step < 32; step *= 2)
#pragma unroll
            for (float &value : sum.v)
                value += __shfl_xor_sync(kAllLanes, value, step);
        uint4 bits = sum.to_bf16();
        pairs[0][0] = bits.x, pairs[0][1] = bits.y, pairs[1][0] = bits.z, pairs[1][1] = bits.w;
        trade(Round::kSlotWords / 2 + at);
    }

    __device__ __forceinline__ bool gives_up(uint64_t &since_ns) const {
        uint64_t now_ns;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
        since_ns = since_ns ? since_ns : now_ns;
        volatile int *failure = round.failure;
        if (now_ns > since_ns + round.timeout_ns)
            *failure = 1;
        return *failure;
    }
};

} // namespace lt
