// Latent attention over shuffled FP8 pages. The merge is timed with it; the plan, made once a step, is not.
#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/expanded.h"
#include "tests/bench/attention.cuh"

namespace {

constexpr int kStoreRows = 8192;

struct Shape {
    int heads, sequences, context, tokens;
    double peer_micros;
};

const Shape kShapes[] = {
    {16, 1, 1024, 1, 0},      {16, 64, 1024, 1, 0},     {16, 1, 4096, 1, 12.4},   {16, 16, 4096, 1, 23.8},
    {16, 128, 4096, 1, 106},  {16, 128, 4096, 2, 109},  {16, 128, 4096, 4, 114},  {16, 1, 32768, 1, 22.5},
    {16, 16, 32768, 1, 108},  {128, 1, 4096, 1, 16.0},  {128, 16, 4096, 1, 40.9}, {128, 128, 4096, 1, 218},
    {128, 128, 4096, 2, 427}, {128, 128, 4096, 4, 874}, {128, 1, 32768, 1, 28.3}, {128, 16, 32768, 1, 208},
    {16, 1, 8192, 8192, 0},   {16, 1, 1024, 1024, 0},   {16, 1, 32768, 1024, 0},  {16, 1, 32768, 8192, 0},
    {128, 1, 4096, 1024, 0},
};

// Writes `rows` random entries, from cache row 0 on, each time it is called.
lt_mla_store_params random_store(Bench &bench, lt_mla_cache cache, int rows, int heads) {
    std::vector<int32_t> cache_rows(std::max(rows, kStoreRows));
    std::iota(cache_rows.begin(), cache_rows.end(), 0);
    lt_mla_store_params store{};
    store.batch.rows = std::min(rows, kStoreRows), store.batch.cache_row = bench.upload(cache_rows);
    store.cache = cache, store.eps = 1e-6f, store.interleaved = true;
    store.kv = bench.random_rows(kStoreRows, kLatent + kRope), store.kv_stride = kLatent + kRope;
    store.norm_weight = bench.upload(std::vector<float>(kLatent, 1));
    store.angles = bench.upload(std::vector<float>(kStoreRows * kRope, 0.7f));
    store.heads = heads, store.q_stride = heads * kRope, store.q_head_stride = kRope;
    store.q_rope = bench.random_rows(kStoreRows, std::max(heads, 1) * kRope);
    return store;
}

void measure_attention(Bench &bench, const Shape &shape) {
    std::string name = shape.tokens <= 4 ? format("mla decode, %d heads, batch %d, context %d, %d query", shape.heads,
                                                  shape.sequences, shape.context, shape.tokens)
                                         : format("mla prefill, %d heads, last %d of %d tokens", shape.heads,
                                                  shape.tokens, shape.context);
    if (!bench.begin(name))
        return;
    lt_mla_cache cache{nullptr, LT_FP8, kLatent, kRope};
    int rows = shape.sequences * shape.tokens, pages = shape.sequences * shape.context / LT_PAGE_TOKENS;
    size_t set_bytes = (size_t)pages * lt_mla_page_bytes(cache);
    int sets = shape.tokens <= 4 ? Bench::cold_sets(set_bytes) : 1;
    char *pool = random_latent_pages(bench, sets * pages);
    lt_batch batch = shuffled_batch(bench, shape.sequences, shape.context, shape.tokens);
    lt_mla_plan_params plan{batch, cache, shape.heads};
    bench.ops->mla_plan(bench.backend, &plan);

    size_t pairs = (size_t)rows * shape.heads;
    lt_mla_attention_params p{batch, cache, shape.heads, 0.05f};
    p.q_latent = bench.random_rows(pairs, kLatent), p.q_rope = bench.random_rows(pairs, kRope);
    p.q_stride = shape.heads * kRope, p.q_head_stride = kRope, p.out = bench.zeros<uint16_t>(pairs * kLatent);
    double seen = shape.context - (shape.tokens - 1) / 2.0, width = 2 * kLatent + kRope;
    Case what{name,
              set_bytes + 2 * pairs * width,
              2 * pairs * seen * width,
              false,
              shape.peer_micros ? "FlashMLA FP8" : nullptr,
              shape.peer_micros};
    bench.measure(what, sets, [&](int set) {
        p.cache.pages = pool + set * set_bytes;
        bench.ops->mla_attention(bench.backend, &p);
    });
}

// With the making of keys and values, which stands for the two absorbed GEMMs.
void measure_expanded(Bench &bench, const Shape &shape) {
    constexpr int kDim = LT_EXPANDED_DIM;
    lt_mla_cache cache{nullptr, LT_FP8, kLatent, kRope};
    std::string name = format("mla expanded, %d heads, last %d of %d tokens", shape.heads, shape.tokens, shape.context);
    if (!lt::gpu_of(lt::context(bench.backend)).sm90 || !bench.begin(name))
        return;
    size_t pairs = (size_t)shape.tokens * shape.heads;
    cache.pages = random_latent_pages(bench, shape.context / LT_PAGE_TOKENS);
    lt_mla_expanded_params p{shape.tokens, shape.context - shape.tokens,
                             shuffled_batch(bench, 1, shape.context, 1).pages, cache};
    p.absorb_key = bench.random_matrix(LT_FP8, shape.heads, kLatent, kDim, 0.04f);
    p.absorb_value = bench.random_matrix(LT_FP8, shape.heads, kDim, kLatent, 0.04f), p.scale = 0.1f;
    p.query = bench.random_rows(pairs, kDim + kRope), p.query_stride = shape.heads * (kDim + kRope);
    p.out = bench.zeros<uint16_t>(pairs * kDim);
    p.work_rows = kStoreRows, p.work = bench.zeros<uint16_t>((size_t)kStoreRows * shape.heads * kLatent);
    double seen = shape.context - (shape.tokens - 1) / 2.0, width = 2 * kDim + kRope;
    double operations = 2 * pairs * seen * width + 4.0 * shape.context * shape.heads * kDim * kLatent;
    bench.measure({name, 2 * pairs * width, operations}, 1, [&](int) { bench.ops->mla_expanded(bench.backend, &p); });
}

void measure_store(Bench &bench, int rows) {
    constexpr int kHeads = 16;
    std::string name = format("mla store, %d heads, %d rows", kHeads, rows);
    if (!bench.begin(name))
        return;
    lt_mla_cache cache{nullptr, LT_FP8, kLatent, kRope};
    cache.pages = bench.zeros<char>((size_t)kStoreRows / LT_PAGE_TOKENS * lt_mla_page_bytes(cache));
    lt_mla_store_params store = random_store(bench, cache, rows, kHeads);
    double row_bytes = 2 * (kLatent + kRope) + lt_mla_page_bytes(cache) / LT_PAGE_TOKENS + 4 * kHeads * kRope;
    bench.measure({name, rows * row_bytes}, 1, [&](int) { bench.ops->mla_store(bench.backend, &store); });
}

} // namespace

char *random_latent_pages(Bench &bench, int pages) {
    lt_mla_cache cache{nullptr, LT_FP8, kLatent, kRope};
    cache.pages = bench.zeros<char>((size_t)pages * lt_mla_page_bytes(cache));
    int entries = pages * LT_PAGE_TOKENS;
    lt_mla_store_params store = random_store(bench, cache, entries, 0);
    for (int done = 0; done < entries; done += kStoreRows, store.batch.cache_row += kStoreRows) {
        store.batch.rows = std::min(kStoreRows, entries - done);
        bench.ops->mla_store(bench.backend, &store);
    }
    return static_cast<char *>(cache.pages);
}

lt_batch shuffled_batch(Bench &bench, int sequences, int context, int tokens, int page_tokens) {
    int pages_each = context / page_tokens;
    std::vector<int32_t> table(sequences * pages_each), position, cache_row;
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), std::mt19937(1));
    std::vector<lt_sequence> sequence;
    for (int s = 0; s < sequences; s++) {
        sequence.push_back({s, s * tokens, tokens, context - tokens, s * pages_each});
        for (int t = context - tokens; t < context; t++) {
            position.push_back(t);
            cache_row.push_back(table[s * pages_each + t / page_tokens] * page_tokens + t % page_tokens);
        }
    }
    return {sequences * tokens,
            sequences,
            tokens,
            bench.upload(sequence),
            bench.upload(table),
            nullptr,
            bench.upload(position),
            bench.upload(cache_row)};
}

void bench_attention(Bench &bench) {
    for (const Shape &shape : kShapes)
        measure_attention(bench, shape);
    for (const Shape &shape : kShapes)
        if (shape.tokens >= LT_EXPANDED_LEAST_ROWS)
            measure_expanded(bench, shape);
    for (int rows : {1, kStoreRows})
        measure_store(bench, rows);
}
