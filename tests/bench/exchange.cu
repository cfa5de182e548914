// Expert parallelism: one of eight ranks' receive, experts and combine in a layer of V3, between the two collectives.
#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/cuda/comm/dispatch_combine.cuh"
#include "tests/bench/bench.cuh"

namespace {

constexpr int kRanks = 8, kExperts = 256, kHeld = kExperts / kRanks, kTopK = 8, kDim = 7168, kWidth = 2048;

std::vector<int32_t> random_routing(int rows) {
    std::mt19937 random(rows);
    std::vector<int32_t> all(kExperts), experts;
    std::iota(all.begin(), all.end(), 0);
    for (int row = 0; row < rows; row++)
        std::sample(all.begin(), all.end(), std::back_inserter(experts), kTopK, random);
    return experts;
}

void measure_rank(Bench &bench, const Case &what, int rows, lt_matrix gate_up, lt_matrix down) {
    const lt_exchange_ops &ops = lt::kExchangeOps;
    lt_packet packet{down.dtype == LT_FP8 ? LT_FP8 : LT_BF16, kDim, kTopK};
    lt_routing all{kExperts, kTopK, bench.upload(random_routing(rows)),
                   bench.upload(std::vector<float>(rows * kTopK, 1))};
    lt_dispatch_params dispatch{
        rows, bench.random_rows(rows, kDim), all, packet, bench.zeros<char>(rows * lt_packet_bytes(packet)), 1};
    ops.dispatch(bench.backend, &dispatch);

    lt_routing held{kHeld,
                    kTopK,
                    bench.zeros<int32_t>(rows * kTopK),
                    bench.zeros<float>(rows * kTopK),
                    bench.zeros<int32_t>(kHeld),
                    bench.zeros<int32_t>(kHeld * rows)};
    held.ep_size = kRanks;
    lt_receive_params receive{rows, packet, dispatch.packets, {}, 0, held, bench.zeros<uint16_t>(rows * kDim)};
    lt_experts_params experts{rows, receive.x, held, gate_up, down, bench.zeros<uint16_t>(rows * kTopK * kDim)};
    lt_combine_params combine{rows, kDim, held, experts.out, nullptr, 0, 0, bench.zeros<uint16_t>(rows * kDim)};
    bench.measure(what, 1, [&](int) {
        ops.receive(bench.backend, &receive);
        bench.ops->experts(bench.backend, &experts);
        ops.combine(bench.backend, &combine);
    });
}

void measure_layer(Bench &bench, lt_dtype dtype, int rows) {
    std::string name = format("exchange %s, %d rows", name_of(dtype), rows);
    if (!bench.begin(name))
        return;
    std::vector<int32_t> count(kExperts);
    for (int32_t expert : random_routing(rows))
        count[expert]++;
    count.resize(kHeld);
    double weights = 3.0 * kDim * kWidth, used = kHeld - std::count(count.begin(), count.end(), 0);
    Case what{name, used * weights * bytes_per_weight(dtype),
              2 * weights * std::accumulate(count.begin(), count.end(), 0), dtype == LT_FP8};
    lt_matrix gate_up = bench.random_matrix(dtype, kHeld, 2 * kWidth, kDim, 0.02f);
    lt_matrix down = bench.random_matrix(dtype, kHeld, kDim, kWidth, 0.02f);
    measure_rank(bench, what, rows, gate_up, down);
}

} // namespace

void bench_exchange(Bench &bench) {
    for (lt_dtype dtype : {LT_FP8, LT_NVFP4})
        for (int rows : {64, 512})
            measure_layer(bench, dtype, rows);
}
