// The masked grouped product over 32 experts of V3's widths. Its rows are as many as the busiest expert's.
#include <algorithm>
#include <numeric>

#include "kernels/cuda/gemm/gemm.cuh"
#include "tests/bench/bench.cuh"

namespace {

constexpr int kExperts = 32, kEqualLoads[] = {1, 4, 16, 64, 256};

struct Shape {
    lt_dtype dtype;
    int outputs, inputs;
    double peer_micros[LT_COUNT(kEqualLoads)];
};

const Shape kShapes[] = {
    {LT_MXFP4, 4096, 7168, {151, 151, 157, 172, 430}}, {LT_MXFP4, 7168, 2048, {81.3, 81.9, 86.1, 104, 244}},
    {LT_NVFP4, 4096, 7168, {188, 188, 200, 312, 804}}, {LT_NVFP4, 7168, 2048, {103, 103, 110, 173, 417}},
    {LT_FP8, 4096, 7168, {236, 236, 236, 236, 397}},   {LT_FP8, 7168, 2048, {128, 128, 128, 128, 216}},
};

// With `fp8_in` the rows are rounded beforehand, as DeepGEMM's and Humming's are.
void measure_load(Bench &bench, const Shape &shape, const std::string &load, const std::vector<int32_t> &count,
                  const char *peer = nullptr, double peer_micros = 0, bool fp8_in = false) {
    std::string name = format("grouped %s, %d x %d, %s%s", name_of(shape.dtype), shape.outputs, shape.inputs,
                              load.c_str(), fp8_in ? ", FP8 in" : "");
    if (!bench.begin(name))
        return;
    lt::Context &ctx = lt::context(bench.backend);
    int max_rows = *std::max_element(count.begin(), count.end()), live = std::accumulate(count.begin(), count.end(), 0);
    double weights = (double)shape.outputs * shape.inputs, used = kExperts - std::count(count.begin(), count.end(), 0);
    double bytes = used * weights * bytes_per_weight(shape.dtype);
    lt_grouped_params p{max_rows,
                        bench.upload(count),
                        {},
                        false,
                        bench.random_rows(kExperts * max_rows, shape.inputs),
                        bench.zeros<uint16_t>(kExperts * max_rows * shape.outputs)};
    std::vector<lt_grouped_params> sets(Bench::cold_sets(bytes), p);
    for (lt_grouped_params &set : sets)
        set.weight = bench.random_matrix(shape.dtype, kExperts, shape.outputs, shape.inputs, 0.02f);
    Case what{name,
              bytes + live * ((fp8_in ? 1.0 : 2.0) * shape.inputs + 2.0 * shape.outputs),
              2 * live * weights,
              shape.dtype != LT_NVFP4,
              peer,
              peer_micros};
    if (!fp8_in)
        return bench.measure(what, sets.size(), [&](int set) { bench.ops->grouped(bench.backend, &sets[set]); });
    lt::Carver scratch(ctx.workspace.scratch);
    lt::Bf16Rows rows{kExperts * max_rows, shape.inputs, p.x, shape.inputs};
    lt_gemm_plan plan = lt::select_gemm(ctx, lt::masked_problem(sets[0]));
    if (plan.kernel == LT_GEMM_SM90_W8A8) {
        lt::Fp8Rows x(scratch, rows.rows, rows.cols);
        lt::quantise_rows(ctx, rows, x);
        bench.measure(what, sets.size(),
                      [&](int set) { lt::w8a8_gemm(ctx, lt::masked_problem(sets[set]), plan, x, x); });
    } else if (plan.kernel == LT_GEMM_SM90_W4A8) {
        lt::Fp8TokenRows x(scratch, rows.rows, rows.cols);
        lt::quantise_rows_per_token(ctx, rows, nullptr, x);
        bench.measure(what, sets.size(), [&](int set) { lt::w4a8_gemm(ctx, lt::masked_problem(sets[set]), plan, x); });
    }
}

} // namespace

void bench_grouped(Bench &bench) {
    std::vector<int32_t> skewed(kExperts), sparse(kExperts);
    for (int e = 0; e < kExperts; e++)
        skewed[e * 13 % kExperts] = 256 / (e + 1), sparse[e] = e % 2 ? 0 : 4;
    for (const Shape &shape : kShapes) {
        for (size_t i = 0; i < LT_COUNT(kEqualLoads); i++) {
            int rows = kEqualLoads[i];
            const char *peer = shape.dtype == LT_FP8                   ? "DeepGEMM"
                               : shape.dtype == LT_NVFP4 && rows <= 16 ? "Marlin"
                                                                       : "Humming";
            std::vector<int32_t> count(kExperts, rows);
            measure_load(bench, shape, format("%d rows each", rows), count, peer, shape.peer_micros[i]);
            if (shape.dtype != LT_NVFP4 && rows >= 64)
                measure_load(bench, shape, format("%d rows each", rows), count, peer, shape.peer_micros[i], true);
        }
        measure_load(bench, shape, "256 / rank rows", skewed);
        measure_load(bench, shape, "4 rows, half empty", sparse);
    }
}
