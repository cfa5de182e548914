// MoE routing, and whole expert layers: both grouped GEMMs, or the fused kernel.
#include <algorithm>

#include "tests/bench/bench.cuh"

namespace {

lt_routing empty_routing(Bench &bench, int rows, int experts, int top_k) {
    return {experts,
            top_k,
            bench.zeros<int32_t>(rows * top_k),
            bench.zeros<float>(rows * top_k),
            bench.zeros<int32_t>(experts),
            bench.zeros<int32_t>(experts * rows)};
}

lt_route_params random_router(Bench &bench, int rows, int dim, int routed, int shared, int top_k) {
    lt_route_params p{rows, bench.zeros<int32_t>(rows), bench.random_rows(rows, dim)};
    p.router = bench.random_matrix(LT_BF16, 1, routed, dim, 0.02f);
    p.groups = p.top_groups = 1, p.scale = 1;
    p.routing = empty_routing(bench, rows, routed + shared, top_k + shared);
    return p;
}

struct Layer {
    const char *name;
    lt_dtype dtype, shared_dtype;
    int dim, width, routed, shared, chosen;
    int scale_block;
};

const Layer kLayers[] = {
    {"V2-Lite's layer", LT_BF16, LT_BF16, 2048, 1408, 64, 2, 6},
    {"V2-Lite's layer", LT_FP8, LT_FP8, 2048, 1408, 64, 2, 6},
    {"V2-Lite's layer", LT_NVFP4, LT_NVFP4, 2048, 1408, 64, 2, 6},
    {"an eighth of R1's layer", LT_FP8, LT_FP8, 7168, 256, 256, 1, 8},
    {"V4-Flash's layer", LT_MXFP4, LT_FP8, 4096, 2048, 256, 1, 6},
    {"a quarter of V4-Flash's layer", LT_MXFP4, LT_FP8, 4096, 512, 256, 1, 6},
    {"an eighth of V4-Flash's layer", LT_MXFP4, LT_FP8, 4096, 256, 256, 1, 6},
    {"an eighth of V4.1's layer", LT_MXFP4, LT_FP8, 5120, 288, 384, 1, 6, LT_FINE_SCALE_BLOCK},
};

// Under a random router.
void measure_experts(Bench &bench, const Layer &layer, int rows) {
    std::string name = format("experts %s, %s, %d rows", name_of(layer.dtype), layer.name, rows);
    if (!bench.begin(name))
        return;
    lt_route_params route = random_router(bench, rows, layer.dim, layer.routed, layer.shared, layer.chosen);
    bench.ops->route(bench.backend, &route);
    std::vector<int32_t> count(layer.routed);
    bench.backend->device->copy_out(bench.backend, count.data(), route.routing.count, count.size() * sizeof(int32_t));
    bench.finish();
    int used = count.size() - std::count(count.begin(), count.end(), 0);

    double weights = 3.0 * layer.dim * layer.width, slots = rows * route.routing.top_k;
    double bytes =
        weights * (used * bytes_per_weight(layer.dtype) + layer.shared * bytes_per_weight(layer.shared_dtype));
    int apart = layer.shared_dtype != layer.dtype ? layer.shared : 0, together = route.routing.experts - apart;
    std::vector<lt_experts_params> sets(Bench::cold_sets(bytes), {rows, route.x, route.routing});
    void *out = bench.zeros<uint16_t>(slots * layer.dim);
    auto make = [&](lt_dtype dtype, int experts, lt_matrix &gate_up, lt_matrix &down) {
        int padded = LT_ROUND_UP(layer.width, LT_SCALE_BLOCK);
        gate_up = bench.random_matrix(dtype, experts, 2 * padded, layer.dim, 0.02f, layer.scale_block);
        gate_up.gated_width = layer.width;
        down = bench.random_matrix(dtype, experts, layer.dim, padded, 0.02f, layer.scale_block);
    };
    for (lt_experts_params &set : sets) {
        set.out = out;
        make(layer.dtype, together, set.gate_up, set.down);
        if (apart)
            make(layer.shared_dtype, apart, set.shared_gate_up, set.shared_down);
    }
    Case what{name, bytes + 2 * (rows + slots) * layer.dim, 2 * slots * weights,
              layer.dtype == LT_FP8 || layer.dtype == LT_MXFP4};
    bench.measure(what, sets.size(), [&](int set) { bench.ops->experts(bench.backend, &sets[set]); });
}

void measure_route(Bench &bench, bool v3, int rows) {
    std::string name = format("route, %s, %d rows", v3 ? "V3" : "V2-Lite", rows);
    if (!bench.begin(name))
        return;
    lt_route_params p = v3 ? random_router(bench, rows, 7168, 256, 1, 8) : random_router(bench, rows, 2048, 64, 2, 6);
    if (v3)
        p.bias = bench.zeros<float>(256), p.sigmoid = p.normalise = true, p.groups = 8, p.top_groups = 4;
    Case what{name, 2.0 * (rows + p.router.rows) * p.router.cols, 2.0 * rows * p.router.rows * p.router.cols};
    bench.measure(what, 1, [&](int) { bench.ops->route(bench.backend, &p); });
}

} // namespace

void bench_experts(Bench &bench) {
    for (const Layer &layer : kLayers)
        for (int rows : {1, 4, 16, 64, 128, 256, 512, 1024, 8192})
            measure_experts(bench, layer, rows);
    for (bool v3 : {false, true})
        for (int rows : {1, 64, 8192})
            measure_route(bench, v3, rows);
}
