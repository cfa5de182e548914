// The small steps of a decode. Their inputs come straight from the previous kernel, so they are timed from L2.
#include <random>

#include "tests/bench/bench.cuh"

namespace {

void measure_add_norm(Bench &bench, int rows, int dim, int addends) {
    std::string name = format("add and norm, %d x %d, %d rows", addends, dim, rows);
    if (!bench.begin(name))
        return;
    lt_add_norm_params p{rows, dim, bench.zeros<float>(rows * dim), bench.random_rows(rows * addends, dim), addends};
    p.weight = bench.upload(std::vector<float>(dim, 1)), p.eps = 1e-6f, p.out = bench.zeros<uint16_t>(rows * dim);
    bench.measure({name, rows * dim * (2.0 * addends + 10)}, 1, [&](int) { bench.ops->add_norm(bench.backend, &p); });
}

void measure_sample(Bench &bench, int rows, bool greedy) {
    constexpr int kVocab = 129280;
    std::string name = format("sample, %s, %d rows", greedy ? "greedy" : "top-p", rows);
    if (!bench.begin(name))
        return;
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 2);
    std::vector<float> logits(rows * kVocab);
    for (float &logit : logits)
        logit = normal(random);
    std::vector<lt_sample_row> samples;
    for (int r = 0; r < rows; r++)
        samples.push_back({r, 1, 0, {uint64_t(r), greedy ? 0 : 0.6f, 0.95f, 0, 0, 1}});
    lt_sample_params p{rows, kVocab, bench.upload(logits), bench.upload(samples)};
    p.slots = bench.zeros<lt_slot_state>(rows), p.out = bench.zeros<lt_sampled>(rows);
    bench.measure({name, 4.0 * rows * kVocab}, 1, [&](int) { bench.ops->sample(bench.backend, &p); });
}

} // namespace

void bench_steps(Bench &bench) {
    for (int rows : {1, 8192}) {
        measure_add_norm(bench, rows, 2048, 8);
        measure_add_norm(bench, rows, 4096, 1);
        measure_add_norm(bench, rows, 7168, 1);
        measure_add_norm(bench, rows, 7168, 9);
    }
    for (int rows : {1, 64})
        for (bool greedy : {true, false})
            measure_sample(bench, rows, greedy);
}
