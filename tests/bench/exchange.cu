// One of eight ranks' part in a layer of V3's experts, between the two collectives. Its rivals are the two masked
// grouped products alone, on rows that someone has copied into place for free.
#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/cuda/comm/dispatch_combine.cuh"
#include "tests/bench/bench.cuh"

namespace {

constexpr int kRanks = 8, kExperts = 256, kHeld = kExperts / kRanks, kPicks = 8, kDim = 7168, kWidth = 2048;

std::vector<int32_t> random_picks(int rows) {
    std::mt19937 random(rows);
    std::vector<int32_t> all(kExperts), picks;
    std::iota(all.begin(), all.end(), 0);
    for (int row = 0; row < rows; row++)
        std::sample(all.begin(), all.end(), std::back_inserter(picks), kPicks, random);
    return picks;
}

void measure_listed(Bench &bench, const Case &what, int rows, lt_matrix gate_up, lt_matrix down) {
    const lt_exchange_ops &ops = lt::kExchangeOps;
    lt_packet packet{down.dtype == LT_FP8 ? LT_FP8 : LT_BF16, kDim, kPicks};
    lt_routing all{kExperts, kPicks, bench.upload(random_picks(rows)),
                   bench.upload(std::vector<float>(rows * kPicks, 1))};
    lt_dispatch_params dispatch{
        rows, bench.random_rows(rows, kDim), all, packet, bench.zeros<char>(rows * lt_packet_bytes(packet)), 1};
    ops.dispatch(bench.backend, &dispatch);

    lt_routing held{kHeld,
                    kPicks,
                    bench.zeros<int32_t>(rows * kPicks),
                    bench.zeros<float>(rows * kPicks),
                    bench.zeros<int32_t>(kHeld),
                    bench.zeros<int32_t>(kHeld * rows)};
    held.spread = kRanks;
    lt_receive_params receive{rows, packet, dispatch.packets, {}, 0, held, bench.zeros<uint16_t>(rows * kDim)};
    lt_experts_params experts{rows, receive.x, held, gate_up, down, bench.zeros<uint16_t>(rows * kPicks * kDim)};
    lt_combine_params combine{rows, kDim, held, experts.out, nullptr, 0, 0, bench.zeros<uint16_t>(rows * kDim)};
    bench.measure(what, 1, [&](int) {
        ops.receive(bench.backend, &receive);
        bench.ops->experts(bench.backend, &experts);
        ops.combine(bench.backend, &combine);
    });
}

// A graph must allow for every row picking the same expert.
void measure_masked(Bench &bench, const Case &what, int rows, const int32_t *count, lt_matrix gate_up, lt_matrix down) {
    lt_grouped_params first{rows,
                            count,
                            gate_up,
                            true,
                            bench.random_rows(kHeld * rows, kDim),
                            bench.zeros<uint16_t>(kHeld * rows * kWidth)};
    lt_grouped_params second{rows, count, down, false, first.out, bench.zeros<uint16_t>(kHeld * rows * kDim)};
    bench.measure(what, 1, [&](int) {
        bench.ops->grouped(bench.backend, &first);
        bench.ops->grouped(bench.backend, &second);
    });
}

void measure_layer(Bench &bench, lt_dtype dtype, int rows, bool masked) {
    std::string name =
        format("exchange %s, %d rows, %s", name_of(dtype), rows, masked ? "masked products alone" : "listed");
    if (!bench.begin(name))
        return;
    std::vector<int32_t> count(kExperts);
    for (int32_t expert : random_picks(rows))
        count[expert]++;
    count.resize(kHeld);
    double weights = 3.0 * kDim * kWidth, used = kHeld - std::count(count.begin(), count.end(), 0);
    Case what{name, used * weights * bytes_per_weight(dtype),
              2 * weights * std::accumulate(count.begin(), count.end(), 0), dtype == LT_FP8};
    lt_matrix gate_up = bench.random_matrix(dtype, kHeld, 2 * kWidth, kDim, 0.02f);
    lt_matrix down = bench.random_matrix(dtype, kHeld, kDim, kWidth, 0.02f);
    if (masked)
        measure_masked(bench, what, rows, bench.upload(count), gate_up, down);
    else
        measure_listed(bench, what, rows, gate_up, down);
}

} // namespace

void bench_exchange(Bench &bench) {
    for (lt_dtype dtype : {LT_FP8, LT_NVFP4})
        for (int rows : {64, 512})
            for (bool masked : {false, true})
                measure_layer(bench, dtype, rows, masked);
}
