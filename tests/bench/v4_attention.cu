// One layer of V4's attention at its published sizes, from the store to the result. The plan, made once a step, is not
// timed. Every list is the indexer's own choice among random keys.
#include <algorithm>

#include "kernels/v4_attention.h"
#include "tests/bench/attention.cuh"

namespace {

constexpr int kWindow = 128, kIndexHeads = 64, kIndexDim = 128, kScoredRows = 512;
constexpr int kStride = (1 << 20) / LT_V4_INDEXED_RATIO; // as in a daemon that allows the longest context
constexpr int kProjected = 4 * (kLatent + kIndexDim) + kIndexHeads;

enum Step { kStore = 1, kIndexer = 2, kAttention = 4, kAll = 7 };

struct Shape {
    int steps, ratio, heads, sequences, context, tokens;
};

const Shape kShapes[] = {
    {kStore, 4, 64, 1, 4096, 1},         {kStore, 128, 64, 1, 4096, 1},        {kStore, 4, 64, 1, 32768, 4096},
    {kStore, 128, 64, 1, 32768, 4096},   {kIndexer, 4, 64, 1, 4096, 1},        {kIndexer, 4, 64, 1, 1 << 20, 1},
    {kIndexer, 4, 64, 1, 32768, 4096},   {kAttention, 0, 64, 1, 4096, 1},      {kAttention, 4, 64, 1, 4096, 1},
    {kAttention, 128, 64, 1, 4096, 1},   {kAttention, 4, 64, 64, 4096, 1},     {kAttention, 4, 128, 64, 8192, 1},
    {kAttention, 4, 64, 1, 32768, 4096}, {kAttention, 128, 64, 1, 4096, 4096}, {kAttention, 128, 64, 1, 1 << 20, 1024},
    {kAttention, 4, 16, 1, 32768, 4096}, {kAttention, 128, 16, 1, 4096, 4096}, {kAll, 4, 64, 1, 1024, 1},
    {kAll, 4, 64, 1, 4096, 1},           {kAll, 4, 64, 1, 32768, 1},           {kAll, 128, 64, 1, 4096, 1},
    {kAll, 4, 64, 1, 1 << 20, 1},        {kAll, 128, 64, 1, 1 << 20, 1},       {kAll, 4, 64, 64, 4096, 1},
    {kAll, 128, 64, 64, 4096, 1},        {kAll, 4, 64, 64, 4096, 4},
};

// Random bytes serve as FP8 and as BF16 once their exponents are held in.
__global__ void fill_kernel(uint32_t *words, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        words[i] = ((uint32_t)lt_mix64(i) & 0x83FF83FF & ~0x00400040u) | 0x3C003C00;
}

class Layer {
  public:
    double bytes = 0, operations = 0;
    int sets;

    Layer(Bench &opened, const Shape &layer_shape)
        : bench(opened), shape(layer_shape),
          batch(shuffled_batch(bench, shape.sequences, shape.context, shape.tokens, LT_V4_PAGE_TOKENS)),
          pages(shape.sequences * shape.context / LT_V4_PAGE_TOKENS), top_k(shape.ratio != LT_V4_INDEXED_RATIO ? 0
                                                                            : shape.heads == 128               ? 1024
                                                                                                               : 512),
          cache{LT_FP8, kLatent, kRope, kWindow, shape.ratio, kIndexDim},
          set_bytes(lt_v4_layer_bytes(cache, pages, shape.sequences)) {
        count_work();
        sets = shape.tokens > 4 ? 1 : std::min(Bench::cold_sets(bytes), (int)(4e9 / set_bytes) + 1);
        pool = bench.zeros<char>(sets * set_bytes);
        fill_kernel<<<1024, 256, 0, lt::context(bench.backend).stream>>>(reinterpret_cast<uint32_t *>(pool),
                                                                         sets * set_bytes / 4);
        make_parameters();
        lt_v4_plan_params plan{batch, cache, shape.heads, top_k};
        bench.ops->v4_plan(bench.backend, &plan);
        run(kStore | kIndexer, 0);
    }

    void run(int steps, int set) {
        store.cache = attention.cache = lt_v4_place(cache, pool + set * set_bytes, pages);
        store.indexer.cache = lt_v4_index_cache(store.cache);
        if (steps & kStore)
            bench.ops->v4_store(bench.backend, &store);
        for (int first = 0; steps & kIndexer && top_k && first < batch.rows; first += kScoredRows) {
            lt_index_window window{first, std::min(kScoredRows, batch.rows - first), scores, kStride, shape.ratio};
            lt_index_scores_params scoring{batch, store.indexer, window};
            lt_index_choose_params choosing{batch, window, attention.choice};
            bench.ops->index_scores(bench.backend, &scoring);
            bench.ops->index_choose(bench.backend, &choosing);
        }
        if (steps & kAttention)
            bench.ops->v4_attention(bench.backend, &attention);
    }

  private:
    void count_work() {
        double rows = batch.rows, key_bytes = lt_v4_key_bytes(cache);
        double entries = shape.ratio ? (shape.context - (shape.tokens - 1) / 2.0) / shape.ratio : 0;
        double seen = kWindow + (top_k ? std::min<double>(entries, top_k) : entries);
        if (shape.steps & kStore)
            bytes +=
                rows * (2 * kLatent + key_bytes + lt_v4_state_bytes(cache) + (top_k ? 3 * kIndexHeads * kIndexDim : 0));
        if (shape.steps & kIndexer && top_k && entries > top_k) {
            bytes += (double)pages * lt_v4_page_index_bytes(cache);
            operations += (shape.steps == kIndexer ? 2 : 1) * rows * entries * kIndexHeads * kIndexDim;
        }
        if (shape.steps & kAttention) {
            bytes += std::min<double>(rows * seen * key_bytes, set_bytes) + 4 * rows * shape.heads * kLatent;
            operations += 4 * rows * shape.heads * seen * kLatent;
        }
    }

    void make_parameters() {
        size_t rows = batch.rows;
        auto floats = [&](size_t count) { // each is a random BF16 value and a little more
            return static_cast<const float *>(bench.random_rows(count / 64, 128));
        };
        const float *projected = floats(rows * kProjected), *index = projected + 4 * kLatent, *bias = floats(1 << 16);
        const float *ones = bench.upload(std::vector<float>(kLatent, 1));
        store.batch = batch, store.key = bench.random_rows(rows, kLatent), store.key_stride = kLatent;
        store.norm_weight = store.frequency = ones, store.eps = 1e-6f;
        store.angles = bench.upload(std::vector<float>(rows * kRope, 0.7f));
        store.spilled = bench.zeros<char>(rows * lt_v4_key_bytes(cache));
        store.compressor = {projected, projected + 2 * kLatent, kProjected, bias, ones};
        store.index_compressor = {index, index + 2 * kIndexDim, kProjected, bias, ones};
        store.indexer = {{},
                         kIndexHeads,
                         top_k,
                         bench.zeros<char>(rows * lt_index_query_bytes(lt_v4_index_cache(cache), kIndexHeads))};
        store.index_query = bench.random_rows(rows, kIndexHeads * kIndexDim);
        store.index_query_stride = kIndexHeads * kIndexDim;
        store.head_weight = index + 4 * kIndexDim, store.head_weight_stride = kProjected;
        scores = top_k ? bench.zeros<float>(std::min<size_t>(rows, kScoredRows) * kStride) : nullptr;

        attention = {batch, cache, shape.heads, 0.044f, 1e-6f, bench.random_rows(rows * shape.heads, kLatent)};
        attention.q_stride = shape.heads * kLatent, attention.sinks = ones;
        attention.angles = store.angles, attention.spilled = store.spilled;
        attention.choice = {top_k, bench.zeros<int32_t>(rows * top_k)};
        attention.out = bench.zeros<uint16_t>(rows * shape.heads * kLatent);
    }

    Bench &bench;
    Shape shape;
    lt_batch batch;
    int pages, top_k;
    lt_v4_cache cache;
    size_t set_bytes;
    char *pool = nullptr;
    float *scores = nullptr;
    lt_v4_store_params store{};
    lt_v4_attention_params attention{};
};

} // namespace

void bench_v4_attention(Bench &bench) {
    for (const Shape &shape : kShapes) {
        const char *what = shape.steps == kStore       ? "store"
                           : shape.steps == kIndexer   ? "indexer"
                           : shape.steps == kAttention ? "attention"
                                                       : "layer";
        std::string name = format("v4 %s, ratio %d, %d heads, %d x last %d of %d", what, shape.ratio, shape.heads,
                                  shape.sequences, shape.tokens, shape.context);
        if (!bench.begin(name))
            continue;
        Layer layer(bench, shape);
        bench.measure({name, layer.bytes, layer.operations, shape.steps == kIndexer, nullptr, 0}, layer.sets,
                      [&](int set) { layer.run(shape.steps, set); });
    }
}
