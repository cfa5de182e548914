#include "tests/bench/bench.cuh"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <jansson.h>
#include <stdexcept>
#include <thread>

#include "kernels/cuda/gemm/cublaslt.cuh"

namespace {

constexpr size_t kArenaBytes = size_t{13} << 30;
constexpr double kColdBytes = 300e6;
constexpr int kReplays = 13, kMinCalls = 16;
// These are burst figures, as the peers' are: a case is kept short and starts on a rested card.
constexpr std::chrono::microseconds kLongCall(150), kRest(40000);

__global__ void read_kernel(const uint4 *data, unsigned *sink) {
    unsigned folded = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        uint4 word = __ldcs(data + (blockIdx.x * 8 + i) * (size_t)blockDim.x + threadIdx.x);
        folded ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    if (folded == 1)
        *sink = folded;
}

} // namespace

Bench::Bench(lt_backend *opened, std::vector<std::string> name_filters)
    : backend(opened), ops(opened->ops), filters(std::move(name_filters)) {
    lt_op_limits limits{};
    limits.rows = 8192, limits.sequences = limits.logit_rows = 256, limits.context_tokens = 32768;
    limits.matrix_cols = 16384, limits.gated_rows = 28672, limits.heads = 128, limits.value_dim = 512,
    limits.vocab = 129280;
    limits.experts = 385, limits.top_k = 9, limits.hidden_dim = 7168, limits.expert_dim = 2048;
    const lt_device_calls &device = *backend->device;
    void *workspace = device.allocate(backend, device.workspace_bytes(backend, &limits));
    arena = static_cast<char *>(device.allocate(backend, kArenaBytes));
    if (!workspace || !arena)
        throw std::runtime_error("the benchmarks need 14 GiB of free GPU memory");
    device.bind_workspace(backend, &limits, workspace);
}

void Bench::require(int status) const {
    if (status < 0)
        throw std::runtime_error(error.message);
}

void Bench::finish() {
    require(lt_drain(backend, &error));
}

bool Bench::begin(const std::string &name) {
    auto matches = [&](const std::string &filter) { return name.find(filter) != std::string::npos; };
    if (!filters.empty() && std::none_of(filters.begin(), filters.end(), matches))
        return false;
    backend->device->fill(backend, arena, 0, used);
    finish();
    used = 0;
    return true;
}

int Bench::cold_sets(double bytes) {
    return (int)std::ceil(kColdBytes / bytes);
}

void *Bench::take(size_t bytes) {
    char *piece = arena + used;
    used += LT_ROUND_UP(bytes, 1024);
    if (used > kArenaBytes)
        throw std::runtime_error("a case needs more memory than the arena has");
    return piece;
}

lt_matrix Bench::random_matrix(lt_dtype dtype, int count, int rows, int cols, float deviation, int scale_block) {
    size_t bytes = lt_matrix_bytes(dtype, rows, cols);
    lt_matrix matrix{take(count * bytes), nullptr, dtype, count, rows, cols, zeros<float>(count), 0, scale_block};
    if (dtype != LT_BF16)
        matrix.scales = zeros<float>((size_t)count * lt_fp8_scale_rows(&matrix) * lt_fp8_scale_stride(&matrix));
    lt_randomise_params fill{matrix, ++seed, deviation};
    ops->randomise(backend, &fill);
    return matrix;
}

double Bench::time(int sets, const std::function<void(int)> &call) {
    const lt_device_calls &device = *backend->device;
    cudaStream_t stream = lt::context(backend).stream;
    call(0);
    finish();
    auto start = std::chrono::steady_clock::now();
    call(0);
    finish();
    int calls = LT_ROUND_UP(std::chrono::steady_clock::now() - start < kLongCall ? kMinCalls : 2, sets);
    lt_graph *graph;
    device.begin_graph(backend);
    for (int i = 0; i < calls; i++)
        call(i % sets);
    require(device.end_graph(backend, &graph, &error));

    std::this_thread::sleep_for(kRest);
    cudaEvent_t marks[kReplays + 1];
    for (cudaEvent_t &mark : marks) {
        cudaEventCreate(&mark);
        device.launch_graph(backend, graph);
        cudaEventRecord(mark, stream);
    }
    finish();
    std::vector<float> millis(kReplays);
    for (int i = 0; i < kReplays; i++)
        cudaEventElapsedTime(&millis[i], marks[i], marks[i + 1]);
    for (cudaEvent_t mark : marks)
        cudaEventDestroy(mark);
    device.free_graph(backend, graph);
    std::sort(millis.begin(), millis.end());
    return 1e3 * millis[kReplays / 2] / calls;
}

void Bench::measure(const Case &what, int sets, const std::function<void(int)> &call) {
    double micros = time(sets, call), rate = what.fp8_ceiling && fp8_rate ? fp8_rate : bf16_rate;
    double reading = what.bytes / read_rate, computing = what.operations / rate;
    const char *bound = reading >= computing ? "bandwidth" : rate == fp8_rate ? "FP8 rate" : "BF16 rate";
    results.push_back({what, micros, std::max(reading, computing) / micros, bound});
    printf("%-58s %9.1f %5.0f%% of %-9s", what.name.c_str(), micros, 100 * results.back().share, bound);
    if (what.peer)
        printf(" %8.1f %s", what.peer_micros, what.peer);
    printf("\n");
    fflush(stdout);
}

void Bench::measure_ceilings() {
    constexpr int kSide = 8192, kThreads = 256;
    constexpr size_t kReadBytes = size_t{1} << 30;
    lt::Context &ctx = lt::context(backend);
    auto data = static_cast<const uint4 *>(random_rows(kReadBytes / 2 / kSide, kSide));
    auto out = zeros<unsigned>(kSide * kSide / 2);
    read_rate = kReadBytes / time(1, [&](int) {
                    read_kernel<<<kReadBytes / (8 * 16 * kThreads), kThreads, 0, ctx.stream>>>(data, out);
                });

    auto rate = [&](lt_dtype dtype) {
        lt_matrix weight = random_matrix(dtype, 1, kSide, kSide, 1), x = random_matrix(dtype, 1, kSide, kSide, 1);
        float *x_scales = dtype == LT_FP8 ? upload(std::vector<float>(kSide / LT_SCALE_BLOCK * kSide, 0.01f)) : nullptr;
        lt::CublasGemm gemm{kSide, weight, x.data, kSide, x_scales, out, kSide, false};
        if (!lt::cublas_gemm(ctx, gemm))
            throw std::runtime_error("cuBLASLt refused the GEMM that measures the ceiling");
        return 2.0 * kSide * kSide * kSide / time(1, [&](int) { lt::cublas_gemm(ctx, gemm); });
    };
    bf16_rate = rate(LT_BF16);
    fp8_rate = ctx.hopper ? rate(LT_FP8) : 0;
    printf("%s: reads %.0f GB/s; cuBLASLt BF16 %.0f TFLOP/s, block FP8 %.0f TFLOP/s\n\n", backend->name,
           read_rate / 1e3, bf16_rate / 1e6, fp8_rate / 1e6);
    printf("%-58s %9s %-19s %s\n", "kernel", "us", " share of ceiling", "peer on an H200, us");
}

bool Bench::write_json(const char *path) const {
    json_t *cases = json_array();
    for (const Result &result : results) {
        const Case &what = result.what;
        json_t *peer = what.peer ? json_pack("{ss sf}", "name", what.peer, "us", what.peer_micros) : json_null();
        json_array_append_new(cases, json_pack("{ss sf sf sf ss sf so}", "name", what.name.c_str(), "us", result.micros,
                                               "bytes", what.bytes, "flops", what.operations, "bound", result.bound,
                                               "share", result.share, "peer", peer));
    }
    json_t *report =
        json_pack("{si ss sf sf sf so}", "version", 1, "device", backend->name, "read_gb_per_s", read_rate / 1e3,
                  "bf16_tflops", bf16_rate / 1e6, "fp8_tflops", fp8_rate / 1e6, "cases", cases);
    bool written = json_dump_file(report, path, JSON_INDENT(1) | JSON_REAL_PRECISION(6)) == 0;
    json_decref(report);
    return written;
}
