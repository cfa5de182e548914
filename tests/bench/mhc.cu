// One sublayer's hyper-connection. Every call has a cold mixing matrix. A decode's rows come straight from the previous
// kernel, so they are in L2; a long prompt's are too many for it.
#include <random>

#include "kernels/mhc.h"
#include "tests/bench/bench.cuh"

namespace {

void measure_mix(Bench &bench, int dim, int addends, int rows) {
    std::string name = format("hyper-connection, width %d, %d addends, %d rows", dim, addends, rows);
    if (!bench.begin(name))
        return;
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.01f);
    std::vector<float> fn(LT_MHC_NUMBERS * LT_STREAMS * dim);
    for (float &weight : fn)
        weight = normal(random);
    double row_bytes = 2.0 * rows * dim * (2 * LT_STREAMS + addends + 1), matrix_bytes = 4.0 * fn.size();
    std::vector<float *> matrices(Bench::cold_sets(matrix_bytes + row_bytes));
    matrices.resize(LT_ROUND_UP(matrices.size(), 2));
    for (float *&matrix : matrices)
        matrix = bench.upload(fn);

    lt_mhc_update *updates[] = {bench.zeros<lt_mhc_update>(rows), bench.zeros<lt_mhc_update>(rows)};
    lt_mhc_mix_params p{rows};
    p.state = {dim, bench.random_rows(rows * LT_STREAMS, dim), bench.random_rows(rows * addends, dim), addends};
    p.weights.base = bench.zeros<float>(LT_MHC_NUMBERS), p.weights.scale = bench.upload(std::vector<float>(3, 1));
    p.norm_weight = bench.upload(std::vector<float>(dim, 1));
    p.eps = p.mhc_eps = 1e-6f, p.iterations = 20, p.out = bench.zeros<uint16_t>((size_t)rows * dim);
    auto call = [&](int set) {
        p.weights.fn = matrices[set], p.next = updates[set % 2];
        bench.ops->mhc_mix(bench.backend, &p);
    };
    call(1);
    bench.measure({name, row_bytes + matrix_bytes}, matrices.size(), [&](int set) {
        p.state.update = updates[1 - set % 2];
        call(set);
    });
}

} // namespace

// Attention's output is one addend, and the experts' are seven.
void bench_mhc(Bench &bench) {
    for (int dim : {4096, 7168})
        for (int addends : {1, 7})
            for (int rows : {1, 8, 64, 256, 1024, 4096})
                measure_mix(bench, dim, addends, rows);
}
