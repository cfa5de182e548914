// V3.2's indexer and sparse attention, at its sizes. Every list is the indexer's own choice from random scores.
#include <algorithm>
#include <numeric>

#include "tests/bench/attention.cuh"

namespace {

constexpr int kHeads = 128, kIndexHeads = 64, kIndexDim = 128, kTopK = 2048, kStoreRows = 8192, kWindowRows = 512;

enum Step { kStore = 1, kScores = 2, kChoice = 4, kAttention = 8, kTogether = kScores | kChoice | kAttention };

struct Shape {
    int steps, sequences, context, tokens;
    double peer_micros;
};

const Shape kShapes[] = {
    {kStore, 1, 32768, 1, 0},         {kStore, 1, 32768, 4096, 0},      {kScores, 1, 32768, 1, 4.3},
    {kScores, 16, 32768, 1, 22.4},    {kScores, 128, 32768, 1, 144},    {kScores, 128, 32768, 2, 150},
    {kScores, 128, 32768, 4, 0},      {kScores, 1, 131072, 1, 7.9},     {kScores, 1, 32768, 4096, 2092},
    {kChoice, 1, 32768, 1, 19.5},     {kChoice, 16, 32768, 1, 21.0},    {kChoice, 128, 32768, 1, 23.1},
    {kChoice, 1, 131072, 1, 38.1},    {kChoice, 128, 131072, 1, 66.2},  {kChoice, 1, 32768, 4096, 0},
    {kAttention, 1, 32768, 1, 17.5},  {kAttention, 1, 32768, 2, 16.9},  {kAttention, 16, 32768, 1, 38.7},
    {kAttention, 128, 32768, 1, 181}, {kAttention, 128, 32768, 2, 359}, {kAttention, 1, 32768, 4096, 4193},
    {kTogether, 1, 32768, 1, 41},     {kTogether, 1, 1024, 1, 0},       {kTogether, 1, 4096, 1, 0},
    {kTogether, 1, 131072, 1, 63.5},
};

// One layer's calls, on any of several sets of caches and scores.
class Layer {
  public:
    double bytes = 0, operations = 0;
    int sets;

    Layer(Bench &opened, const Shape &layer_shape)
        : bench(opened), shape(layer_shape), batch(shuffled_batch(bench, shape.sequences, shape.context, shape.tokens)),
          pages(shape.sequences * shape.context / LT_PAGE_TOKENS) {
        count_work();
        // Attention reads a small part of a set, so memory bounds their number.
        sets = shape.tokens > 4
                   ? 1
                   : std::min(Bench::cold_sets(bytes), (int)(8e9 / pages / lt_mla_page_bytes(latents)) + 1);
        sets = shape.steps == kChoice ? Bench::cold_sets(bytes) : shape.steps == kStore ? 1 : sets;
        lt_mla_plan_params plan{batch, latents, kHeads, kTopK};
        bench.ops->mla_plan(bench.backend, &plan);
        make_indexer();
        if (shape.steps & kAttention)
            make_attention();
    }

    void run(int steps, int set) const {
        if (steps & kStore)
            bench.ops->index_store(bench.backend, &store);
        lt_index_scores_params scores{batch, store.indexer, {0, 0, window_scores, shape.context}};
        if (shape.steps & kScores)
            scores.indexer.cache.pages = key_pool + (size_t)set * pages * lt_index_page_bytes(keys);
        if (shape.steps == kChoice)
            scores.window.scores += (size_t)set * window_rows() * shape.context;
        for (int first = 0; first < batch.rows; first += kWindowRows) {
            scores.window.first_row = first, scores.window.rows = std::min(kWindowRows, batch.rows - first);
            lt_index_choose_params choose{batch, scores.window, choice};
            if (steps & kScores)
                bench.ops->index_scores(bench.backend, &scores);
            if (steps & kChoice)
                bench.ops->index_choose(bench.backend, &choose);
        }
        if (steps & kAttention) {
            lt_mla_attention_params p = attention;
            p.cache.pages = latent_pool + (size_t)set * pages * lt_mla_page_bytes(latents);
            bench.ops->mla_attention(bench.backend, &p);
        }
    }

  private:
    int window_rows() const { return std::min(batch.rows, kWindowRows); }

    void count_work() {
        double rows = batch.rows, pairs = rows * (shape.context - (shape.tokens - 1) / 2.0),
               width = 2 * kLatent + kRope;
        double gathered = std::min<double>(rows * kTopK, pages * LT_PAGE_TOKENS) / LT_PAGE_TOKENS;
        if (shape.steps & kStore)
            bytes += rows * (kIndexHeads + 1) * kIndexDim * 3;
        if (shape.steps & kScores)
            bytes += (double)pages * lt_index_page_bytes(keys) + 4 * pairs,
                operations += 2 * pairs * kIndexHeads * kIndexDim;
        if (shape.steps & kChoice)
            bytes += 4 * (pairs + rows * kTopK);
        if (shape.steps & kAttention) {
            bytes += gathered * lt_mla_page_bytes(latents) + 2 * rows * kHeads * width;
            operations += 2 * rows * kHeads * std::min(kTopK, shape.context) * width;
        }
    }

    // The keys go through index_store, as rows at position 0, which have no queries.
    void make_indexer() {
        int entries = (shape.steps & kScores ? sets : 1) * pages * LT_PAGE_TOKENS;
        keys.pages = key_pool = bench.zeros<char>((size_t)entries / LT_PAGE_TOKENS * lt_index_page_bytes(keys));
        store.indexer = {keys, kIndexHeads, kTopK,
                         bench.zeros<char>(batch.rows * lt_index_query_bytes(keys, kIndexHeads))};
        store.query = bench.random_rows(batch.rows, kIndexHeads * kIndexDim),
        store.query_stride = kIndexHeads * kIndexDim;
        std::vector<float> weights(batch.rows * kIndexHeads);
        for (size_t i = 0; i < weights.size(); i++)
            weights[i] = (float)(lt_mix64(i) % 201) / 100 - 1;
        store.head_weight = bench.upload(weights);
        store.norm_weight = bench.upload(std::vector<float>(kIndexDim, 1)),
        store.norm_bias = bench.zeros<float>(kIndexDim);
        store.eps = 1e-6f, store.rope_dim = kRope,
        store.angles = bench.upload(std::vector<float>(kStoreRows * kRope, 0.7f));
        std::vector<int32_t> cache_rows(entries);
        std::iota(cache_rows.begin(), cache_rows.end(), 0);
        store.batch.cache_row = bench.upload(cache_rows), store.batch.position = bench.zeros<int32_t>(kStoreRows);
        constexpr int kKeyBatches = 17; // so that a sequence hardly ever holds a key twice
        auto random_keys = static_cast<uint16_t *>(bench.random_rows(kKeyBatches * kStoreRows, kIndexDim));
        store.key_stride = kIndexDim;
        bench.finish();
        for (int done = 0; done < entries; done += kStoreRows, store.batch.cache_row += kStoreRows) {
            store.key = random_keys + done % (kKeyBatches * kStoreRows) * kIndexDim;
            store.batch.rows = std::min(kStoreRows, entries - done);
            bench.ops->index_store(bench.backend, &store);
        }
        store.batch = batch;
        int score_sets = shape.steps == kChoice ? sets : 1;
        window_scores = bench.zeros<float>((size_t)score_sets * window_rows() * shape.context);
        choice = {kTopK, bench.zeros<int32_t>(batch.rows * kTopK)};
        for (int set = 0; set < score_sets; set++)
            run(kStore | kScores | kChoice, set);
    }

    void make_attention() {
        size_t pairs = (size_t)batch.rows * kHeads;
        latent_pool = random_latent_pages(bench, sets * pages);
        attention = {batch,
                     latents,
                     kHeads,
                     0.05f,
                     bench.random_rows(pairs, kLatent),
                     bench.random_rows(pairs, kRope),
                     kHeads * kRope,
                     kRope,
                     bench.zeros<uint16_t>(pairs * kLatent),
                     choice};
    }

    Bench &bench;
    Shape shape;
    lt_batch batch;
    int pages; // of one set
    lt_mla_cache latents{nullptr, LT_FP8, kLatent, kRope};
    lt_index_cache keys{nullptr, LT_FP8, kIndexDim};
    char *latent_pool = nullptr, *key_pool = nullptr;
    float *window_scores = nullptr;
    lt_sparse_indices choice{};
    lt_index_store_params store{};
    lt_mla_attention_params attention{};
};

} // namespace

void bench_sparse(Bench &bench) {
    for (const Shape &shape : kShapes) {
        auto [what, peer] = shape.steps == kStore       ? std::pair{"index store", ""}
                            : shape.steps == kScores    ? std::pair{"index scores", "DeepGEMM"}
                            : shape.steps == kChoice    ? std::pair{"top 2048", "FlashInfer"}
                            : shape.steps == kAttention ? std::pair{"attention", "FlashMLA"}
                                                        : std::pair{"all three", "the three peers"};
        std::string name = shape.tokens <= 4
                               ? format("sparse %s, batch %d, context %d, %d query", what, shape.sequences,
                                        shape.context, shape.tokens)
                               : format("sparse %s, last %d of %d tokens", what, shape.tokens, shape.context);
        if (!bench.begin(name))
            continue;
        Layer layer(bench, shape);
        bench.measure({name, layer.bytes, layer.operations, shape.steps == kScores, shape.peer_micros ? peer : nullptr,
                       shape.peer_micros},
                      layer.sets, [&](int set) { layer.run(shape.steps, set); });
    }
}
