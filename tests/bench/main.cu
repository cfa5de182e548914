// Times the CUDA operations in their default configuration.
#include <cstring>
#include <stdexcept>

#include "tests/bench/bench.cuh"

int main(int argc, char **argv) {
    const char *json_path = nullptr;
    std::vector<std::string> filters;
    lt_backend_options options{};
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "--json") && i + 1 < argc) {
            json_path = argv[++i];
        } else if (!strcmp(argv[i], "--portable")) {
            options.portable_kernels = true;
        } else if (argv[i][0] != '-') {
            filters.push_back(argv[i]);
        } else {
            fprintf(stderr, "usage: %s [--json FILE] [--portable] [PART OF A CASE'S NAME]...\n", argv[0]);
            return 2;
        }
    }
    try {
        lt_backend *backend;
        lt_error error;
        if (lt_cuda_open(&options, &backend, &error) < 0)
            throw std::runtime_error(error.message);
        Bench bench(backend, filters);
        bench.measure_ceilings();
        for (auto group : {bench_attention, bench_gqa, bench_sparse, bench_v4_attention, bench_gemm, bench_grouped,
                           bench_experts, bench_exchange, bench_steps, bench_mhc})
            group(bench);
        if (json_path && !bench.write_json(json_path))
            throw std::runtime_error(format("cannot write %s", json_path));
    } catch (const std::runtime_error &failure) {
        fprintf(stderr, "%s: %s\n", argv[0], failure.what());
        return 1;
    }
    return 0;
}
