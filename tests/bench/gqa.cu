// Grouped-query attention over shuffled FP8 pages, with the heads of the Llama and Qwen distills and of SmolLM2.
#include <numeric>

#include "tests/bench/attention.cuh"

namespace {

constexpr int kStoreRows = 8192;

struct Shape {
    int heads, kv_heads, dim, sequences, context, tokens;
};

const Shape kShapes[] = {
    {32, 8, 128, 1, 1024, 1},     {32, 8, 128, 1, 32768, 1},   {32, 8, 128, 16, 4096, 1},   {32, 8, 128, 64, 1088, 1},
    {32, 8, 128, 40, 4096, 1},    {28, 4, 128, 64, 4096, 1},   {12, 2, 128, 200, 2048, 1},  {8, 1, 128, 64, 8192, 1},
    {9, 3, 64, 64, 4096, 1},      {32, 8, 128, 1, 1024, 1024}, {32, 8, 128, 1, 4096, 4096}, {32, 8, 128, 1, 8192, 8192},
    {32, 8, 128, 1, 32768, 8192}, {32, 8, 128, 1, 32768, 300}, {32, 8, 128, 1, 32768, 64},  {28, 4, 128, 1, 8192, 8192},
    {9, 3, 64, 1, 8192, 8192},
};

// Fills `pages` pages with random keys and values.
char *random_pages(Bench &bench, lt_gqa_cache cache, int pages) {
    std::vector<int32_t> cache_rows(pages * LT_PAGE_TOKENS);
    std::iota(cache_rows.begin(), cache_rows.end(), 0);
    lt_gqa_store_params store{.cache = cache, .stride = cache.kv_heads * cache.head_dim};
    store.cache.pages = bench.zeros<char>((size_t)pages * lt_gqa_page_bytes(cache));
    store.batch.cache_row = bench.upload(cache_rows);
    store.k = bench.random_rows(kStoreRows, store.stride), store.v = bench.random_rows(kStoreRows, store.stride);
    store.angles = bench.upload(std::vector<float>(kStoreRows * cache.head_dim, 0.7f));
    for (int left = cache_rows.size(); left > 0; left -= kStoreRows, store.batch.cache_row += kStoreRows) {
        store.batch.rows = LT_MIN(left, kStoreRows);
        bench.ops->gqa_store(bench.backend, &store);
    }
    return static_cast<char *>(store.cache.pages);
}

void measure(Bench &bench, const Shape &s) {
    std::string heads = format("%d/%d heads of %d", s.heads, s.kv_heads, s.dim);
    std::string name = s.tokens == 1
                           ? format("gqa decode, %s, batch %d, context %d", heads.c_str(), s.sequences, s.context)
                           : format("gqa prefill, %s, last %d of %d", heads.c_str(), s.tokens, s.context);
    if (!bench.begin(name))
        return;
    lt_gqa_cache cache{nullptr, LT_FP8, s.kv_heads, s.dim};
    int rows = s.sequences * s.tokens, pages = s.sequences * s.context / LT_PAGE_TOKENS, width = s.heads * s.dim;
    size_t set_bytes = (size_t)pages * lt_gqa_page_bytes(cache);
    int sets = s.tokens == 1 ? Bench::cold_sets(set_bytes) : 1;
    char *pool = random_pages(bench, cache, sets * pages);
    lt_gqa_plan_params plan{shuffled_batch(bench, s.sequences, s.context, s.tokens), cache, s.heads};
    bench.ops->gqa_plan(bench.backend, &plan);

    lt_sequence only{0, 0, s.tokens, s.context - s.tokens, 0};
    lt_gqa_attention_params p{plan.batch, cache, s.heads, 1 / sqrtf(s.dim), bench.random_rows(rows, width), width};
    p.out = bench.zeros<uint16_t>((size_t)rows * width), p.host_sequence = s.tokens > 1 ? &only : nullptr;
    double seen = s.context - (s.tokens - 1) / 2.0;
    bench.measure({name, set_bytes + 4.0 * rows * width, 4.0 * rows * seen * width}, sets, [&](int set) {
        p.cache.pages = pool + set * set_bytes;
        bench.ops->gqa_attention(bench.backend, &p);
    });
}

} // namespace

void bench_gqa(Bench &bench) {
    for (const Shape &shape : kShapes)
        measure(bench, shape);
}
