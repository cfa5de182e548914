// The grouped GEMM alone, over 32 experts of V3's widths, at the loads for which the peers were measured.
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
    int live = std::accumulate(count.begin(), count.end(), 0);
    double weights = (double)shape.outputs * shape.inputs, used = kExperts - std::count(count.begin(), count.end(), 0);
    double bytes = used * weights * bytes_per_weight(shape.dtype);
    std::vector<int32_t> slots(kExperts * live);
    for (int e = 0, first = 0; e < kExperts; first += count[e++])
        std::iota(&slots[e * live], &slots[e * live] + count[e], first);
    lt::GemmProblem problem = lt::dense_problem({live,
                                                 {},
                                                 nullptr,
                                                 false,
                                                 bench.random_rows(live, shape.inputs),
                                                 shape.inputs,
                                                 0,
                                                 bench.zeros<uint16_t>(live * shape.outputs),
                                                 shape.outputs});
    problem.routing = {kExperts, 1, nullptr, nullptr, bench.upload(count), bench.upload(slots)};
    std::vector<lt::GemmProblem> sets(Bench::cold_sets(bytes), problem);
    for (lt::GemmProblem &set : sets)
        set.p.weight = bench.random_matrix(shape.dtype, kExperts, shape.outputs, shape.inputs, 0.02f);
    Case what{name,
              bytes + live * ((fp8_in ? 1.0 : 2.0) * shape.inputs + 2.0 * shape.outputs),
              2 * live * weights,
              shape.dtype != LT_NVFP4,
              peer,
              peer_micros};
    lt_gemm_plan plan =
        lt::select_gemm(ctx, sets[0], fp8_in ? 0 : 1u << LT_GEMM_SM90_COOPERATIVE | 1u << LT_GEMM_SM90_W4A8);
    if (!fp8_in)
        return bench.measure(what, sets.size(), [&](int set) { lt::launch_gemm(ctx, sets[set], plan); });
    lt::Carver scratch(ctx.workspace.scratch);
    lt::Bf16Rows rows{live, shape.inputs, problem.p.x, shape.inputs};
    if (plan.kernel == LT_GEMM_SM90_COOPERATIVE) {
        lt::Fp8Rows x(scratch, rows.rows, rows.cols);
        lt::quantise_rows(ctx, rows, x);
        bench.measure(what, sets.size(), [&](int set) { lt::cooperative_gemm(ctx, sets[set], plan, x); });
    } else if (plan.kernel == LT_GEMM_SM90_W4A8) {
        lt::Fp8TokenRows x(scratch, rows.rows, rows.cols);
        lt::quantise_rows_per_token(ctx, rows, nullptr, x);
        bench.measure(what, sets.size(), [&](int set) { lt::w4a8_gemm(ctx, sets[set], plan, x); });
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
            measure_load(bench, shape, format("%d rows each", rows), count, peer, shape.peer_micros[i],
                         shape.dtype != LT_NVFP4 && rows >= 64);
        }
        measure_load(bench, shape, "256 / rank rows", skewed, nullptr, 0, shape.dtype != LT_NVFP4);
        measure_load(bench, shape, "4 rows, half empty", sparse);
    }
}
