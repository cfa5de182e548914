// The kernel benchmarks' harness: random device data, timing and the report.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/cuda/runtime/context.cuh"

// One kernel at one shape. Bytes and operations are the least that the job needs.
struct Case {
    std::string name;
    double bytes, operations;
    bool fp8_ceiling;   // its GEMMs run on FP8 tensor cores
    const char *peer;   // null if none was measured
    double peer_micros; // on an H200, by the same method
};

class Bench {
  public:
    lt_backend *backend;
    const lt_ops *ops;

    Bench(lt_backend *opened, std::vector<std::string> name_filters);

    // Whether the filters select this case. If so, the previous case's memory is freed.
    bool begin(const std::string &name);

    // Waits for everything queued.
    void finish();

    // How many copies of `bytes` of data it takes for a pass over them to miss L2.
    static int cold_sets(double bytes);

    template <typename T>
    T *zeros(size_t count) {
        return static_cast<T *>(take(count * sizeof(T)));
    }
    template <typename T>
    T *upload(const std::vector<T> &values) {
        T *device = zeros<T>(values.size());
        require(backend->device->upload(backend, device, values.data(), values.size() * sizeof(T), &error));
        return device;
    }
    lt_matrix random_matrix(lt_dtype dtype, int count, int rows, int cols, float deviation, int scale_block = 0);
    void *random_rows(int rows, int cols, float deviation = 1) {
        return random_matrix(LT_BF16, 1, rows, cols, deviation).data;
    }

    // The median time of one call(set), in microseconds, over replays of a graph that goes round the sets.
    double time(int sets, const std::function<void(int)> &call);
    void measure(const Case &what, int sets, const std::function<void(int)> &call);

    void measure_ceilings();
    bool write_json(const char *path) const;

  private:
    struct Result {
        Case what;
        double micros, share;
        const char *bound;
    };

    void *take(size_t bytes);
    void require(int status) const;

    std::vector<std::string> filters;
    std::vector<Result> results;
    char *arena = nullptr;
    size_t used = 0;
    uint64_t seed = 0;
    double read_rate = 0, bf16_rate = 0, fp8_rate = 0; // per microsecond
    lt_error error{};
};

template <typename... Args>
std::string format(const char *pattern, Args... args) {
    char text[160];
    snprintf(text, sizeof text, pattern, args...);
    return text;
}

inline double bytes_per_weight(lt_dtype dtype) {
    return lt_is_4bit(dtype) ? 0.5 + 1.0 / lt_fp4_group(dtype) : lt_dtype_bytes(dtype);
}

inline const char *name_of(lt_dtype dtype) {
    return dtype == LT_MXFP4 ? "mxfp4" : dtype == LT_NVFP4 ? "nvfp4" : dtype == LT_FP8 ? "fp8" : "bf16";
}

void bench_grouped(Bench &bench);
void bench_attention(Bench &bench);
void bench_gqa(Bench &bench);
void bench_sparse(Bench &bench);
void bench_v4_attention(Bench &bench);
void bench_gemm(Bench &bench);
void bench_experts(Bench &bench);
void bench_exchange(Bench &bench);
void bench_steps(Bench &bench);
void bench_mhc(Bench &bench);
