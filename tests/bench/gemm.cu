// Dense and batched GEMMs. Our times include rounding the activations, where that is done; the peer's do not.
#include <cstring>

#include "tests/bench/bench.cuh"

namespace {

constexpr int kRows[] = {1, 16, 64, 128, 512, 4096};

struct Shape {
    const char *kind;
    lt_dtype dtype;
    int count, outputs, inputs;
    double peer_micros[LT_COUNT(kRows)];
};

const Shape kShapes[] = {
    {"dense fp8", LT_FP8, 1, 2112, 7168, {12.0, 10.3, 9.3, 0, 0, 93.8}},
    {"dense fp8", LT_FP8, 1, 24576, 1536, {14.4, 14.3, 13.8, 0, 0, 236}},
    {"dense fp8", LT_FP8, 1, 7168, 16384, {37.1, 35.2, 35.5, 0, 0, 664}},
    {"dense fp8", LT_FP8, 1, 7168, 2048, {7.6, 6.8, 6.7, 0, 0, 92.2}},
    {"dense fp8", LT_FP8, 1, 4096, 7168, {15.6, 11.8, 11.1, 0, 0, 169}},
    {"dense fp8", LT_FP8, 1, 3648, 2048},
    {"dense fp8", LT_FP8, 1, 2048, 2048},
    {"fine fp8", LT_FP8, 1, 1792, 5120},
    {"fine fp8", LT_FP8, 1, 4096, 7168},
    {"grouped output fp8", LT_FP8, 8, 1024, 4096},
    {"dense bf16", LT_BF16, 1, 2560, 4096},
    {"dense bf16", LT_BF16, 1, 6144, 4096},
    {"dense bf16", LT_BF16, 1, 4096, 4096},
    {"dense bf16", LT_BF16, 1, 28672, 4096},
    {"dense bf16", LT_BF16, 1, 4096, 14336},
    {"dense bf16", LT_BF16, 1, 256, 7168},
    {"gated bf16", LT_BF16, 1, 28672, 4096},
    {"dense nvfp4", LT_NVFP4, 1, 7168, 16384},
    {"dense bf16", LT_BF16, 1, 102400, 2048},
    {"absorbed keys", LT_FP8, 16, 512, 128},
    {"absorbed values", LT_FP8, 16, 128, 512},
    {"absorbed keys", LT_FP8, 128, 512, 128},
    {"absorbed values", LT_FP8, 128, 128, 512},
};

void measure_gemm(Bench &bench, const Shape &shape, int rows, double peer_micros) {
    std::string heads = shape.count > 1 ? format("%d x ", shape.count) : "";
    std::string name = format("%s, %s%d x %d, %d rows", shape.kind, heads.c_str(), shape.outputs, shape.inputs, rows);
    if ((shape.outputs > 100000 && rows > 128) || !bench.begin(name))
        return;
    double weights = (double)shape.count * shape.outputs * shape.inputs;
    double weight_bytes = weights * bytes_per_weight(shape.dtype);
    double row_bytes = 2.0 * shape.count * (shape.outputs + shape.inputs);
    std::vector<lt_matrix> sets(Bench::cold_sets(weight_bytes + (rows > 64 ? rows * row_bytes : 0)));
    for (lt_matrix &matrix : sets)
        matrix = bench.random_matrix(shape.dtype, shape.count, shape.outputs, shape.inputs, 0.02f,
                                     strstr(shape.kind, "fine") ? LT_FINE_SCALE_BLOCK : 0);
    lt_linear_params p{rows};
    p.gated = strstr(shape.kind, "gated");
    p.x_matrix_stride = shape.inputs, p.x_stride = shape.count * shape.inputs;
    p.out_matrix_stride = shape.outputs, p.out_stride = shape.count * shape.outputs;
    p.x = bench.random_rows(rows, p.x_stride), p.out = bench.zeros<uint16_t>(rows * p.out_stride);
    Case what{name,
              weight_bytes + rows * row_bytes,
              2 * rows * weights,
              shape.dtype == LT_FP8,
              peer_micros ? "DeepGEMM" : nullptr,
              peer_micros};
    bench.measure(what, sets.size(), [&](int set) {
        p.weight = sets[set];
        bench.ops->linear(bench.backend, &p);
    });
}

// The four GEMMs and two norms of a layer of Llama-8B in a row, so that the gaps between kernels count.
void measure_dense_layer(Bench &bench, int rows) {
    constexpr int kDim = 4096, kWidth = 14336,
                  kSizes[4][2] = {{6144, kDim}, {kDim, kDim}, {2 * kWidth, kDim}, {kDim, kWidth}};
    std::string name = format("an 8B layer without attention, %d rows", rows);
    if (!bench.begin(name))
        return;
    lt_matrix weight[4];
    double weights = 0;
    for (int i = 0; i < 4; i++) {
        weight[i] = bench.random_matrix(LT_BF16, 1, kSizes[i][0], kSizes[i][1], 0.02f);
        weights += (double)kSizes[i][0] * kSizes[i][1];
    }
    void *x[2] = {bench.random_rows(rows, kWidth), bench.random_rows(rows, kWidth)};
    lt_add_norm_params norm{rows,
                            kDim,
                            bench.zeros<float>(rows * kDim),
                            x[0],
                            1,
                            nullptr,
                            bench.upload(std::vector<float>(kDim, 1)),
                            1e-5f,
                            bench.random_rows(rows, kDim)};
    bench.measure({name, 2 * weights, 2 * rows * weights}, 1, [&](int) {
        for (int i = 0; i < 4; i++) {
            if (i % 2 == 0)
                bench.ops->add_norm(bench.backend, &norm);
            lt_linear_params p{rows, weight[i], nullptr, i == 2, i % 2 ? x[1] : norm.out, weight[i].cols};
            p.out = x[1 - i % 2], p.out_stride = weight[i].rows >> p.gated;
            bench.ops->linear(bench.backend, &p);
        }
    });
}

} // namespace

void bench_gemm(Bench &bench) {
    for (const Shape &shape : kShapes)
        for (size_t i = 0; i < LT_COUNT(kRows); i++)
            measure_gemm(bench, shape, kRows[i], shape.peer_micros[i]);
    for (int rows : {16, 32, 64, 128})
        measure_dense_layer(bench, rows);
}
