// A rank's mailboxes and those of its peers: their memory, the count of rounds, and the collectives that are kernels of
// their own. mailbox.cuh has the protocol.
#pragma once

#include "kernels/comm/links.h"
#include "kernels/cuda/comm/mailbox.cuh"
#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// An all-reduce over peer memory, which runtime/fusion.cu may leave to the kernel that makes or takes the values.
struct PeerSum {
    bf16 *values;
    size_t count;
};

class Peers {
  public:
    // `failure` is pinned host memory: see Round.
    Peers(lt_group &group, int *failure);
    Peers(const Peers &) = delete;
    ~Peers();

    // With all ranks, which get the same answer: null, or why they cannot use peer memory. A rank that is alone takes
    // slots of its own for those of its peers, so it receives what it sends.
    const char *map();

    int64_t timeout_ms;

    // The largest tensor that fits the mailboxes, if the ranks' parts of it are equal.
    size_t most_bytes(lt_collective collective) const;
    // kNone if the values do not fit the mailboxes.
    Shots shots_for(size_t count) const;
    bool holds(const lt_spread_rows &spread) const;

    Round next_round();
    // Queues the addition of the rounds so far to the base. A graph must begin and end with none left to add.
    void settle();

    void sum(const PeerSum &sum);
    void all_gather(const lt_spread_rows &spread);
    void reduce_scatter(const lt_spread_rows &spread, void *out);

  private:
    lt_group &group;
    Context &ctx;
    uint64_t *mailboxes[Round::kMaxRanks] = {};
    Round round{};
};

} // namespace lt
