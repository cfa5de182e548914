// Samples each row's next token by the Gumbel-max trick, as kernels/sampling.h describes. The first kernel finishes the
// rows that have no top-k, top-p or min-p. The other two serve the rest; they are always launched, because a graph
// cannot know the rows.
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/cuda/sampling/candidates.cuh"
#include "kernels/cuda/sampling/sample_row.cuh"

namespace lt {

namespace logits {

namespace {

struct Survey {
    Denominator denominator; // of the model's own logits
    Extent extent;           // only for filtered rows
    Best drawn;              // only for the others

    __device__ void merge(const Survey &other) {
        denominator.merge(other.denominator);
        extent.merge(other.extent);
        drawn.merge(other.drawn);
    }
    __device__ Survey across_warp() const {
        return {denominator.across_warp(), extent.across_warp(), drawn.across_warp()};
    }
};

// What the kernels hand on about a filtered row.
struct Progress {
    Survey survey;
    Histogram histogram;
    Edge edge;
    int undecided;
};

// The scratch, indexed by the row's place in its wave.
struct Wave {
    int first_row;
    int32_t *counters;
    Survey *surveys;    // [rows][slices]
    Best *draws;        // [rows][slices]
    Ranked *likeliest;  // [rows][slices][top_logprobs], with room for LT_MAX_TOP_LOGPROBS
    Progress *progress; // [rows]
    Ranked *undecided;  // [rows][vocab]
};

size_t carve_wave(void *scratch, int all_rows, int vocab, Wave &wave) {
    size_t rows = LT_MIN(all_rows, kWaveRows), slices = rows * slice_count(vocab);
    Carver carver(scratch);
    wave.surveys = carver.take<Survey>(slices);
    wave.draws = carver.take<Best>(slices);
    wave.likeliest = carver.take<Ranked>(slices * LT_MAX_TOP_LOGPROBS);
    wave.progress = carver.take<Progress>(rows);
    wave.undecided = carver.take<Ranked>(rows * vocab);
    return carver.used;
}

// The thread's logits of a row.
__device__ __forceinline__ Part load_logits(const lt_sample_params &p, int64_t row) {
    Part part = Part::load(p.logits + row * p.vocab, p.vocab);
    if (p.added) {
        Part added = Part::load(p.added + row * p.vocab, p.vocab);
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            part.v[i] += added.v[i];
    }
    return part;
}

// For one thread.
__device__ void finish(const Row &row, Best drawn, Denominator denominator) {
    int token = denominator.broken() ? 0 : token_of(drawn.entry);
    row.finish(token, row.p.logits[row.index * row.p.vocab + token], denominator);
}

__global__ void __launch_bounds__(kThreads, 3) survey_kernel(const __grid_constant__ lt_sample_params p, Wave wave) {
    pdl_trigger_and_wait();
    int64_t index = wave.first_row + blockIdx.y;
    lt_sample_row request = read_request(p, index);
    Part part = load_logits(p, index);
    if (request.slot < 0)
        return;
    Row row(p, index, request);
    Progress &progress = wave.progress[blockIdx.y];
    bool filtered = lt_sampling_has_filters(&row.sampling);

    int top_count = min(row.sampling.top_logprobs, LT_MAX_TOP_LOGPROBS);
    Ranked *lists = wave.likeliest + blockIdx.y * gridDim.x * LT_MAX_TOP_LOGPROBS;
    row.rank_slice(part, top_count, [&](int rank, Ranked entry) { lists[blockIdx.x * top_count + rank] = entry; });

    Survey survey;
    survey.denominator = part.denominator();
    row.adjust(part);
    if (filtered) {
#pragma unroll
        for (float logit : part.v)
            if (isfinite(logit))
                survey.extent.merge({logit, logit});
        if (blockIdx.x == 0)
            progress.histogram.clear();
    } else {
        if (row.sampling.temperature > 0) {
            float inverse_t = inverse_temperature(row.sampling);
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                part.v[i] = row.perturb(part.v[i], inverse_t, Part::token(i));
        }
        survey.drawn = part.best();
    }

    if (!across_row(survey, wave.surveys, wave.counters))
        return;
    rank_lists(
        top_count, gridDim.x * top_count, [&](int i) { return lists[i]; },
        [&](int rank, Ranked entry) { p.out[index].top[rank] = as_reported(entry, survey.denominator); });
    if (threadIdx.x == 0 && filtered) {
        progress.survey = survey;
        progress.undecided = 0;
    } else if (threadIdx.x == 0) {
        finish(row, survey.drawn, survey.denominator);
    }
}

__global__ void __launch_bounds__(kThreads, 4) edge_kernel(const __grid_constant__ lt_sample_params p, Wave wave) {
    pdl_trigger_and_wait();
    int64_t index = wave.first_row + blockIdx.y;
    lt_sample_row request = read_request(p, index);
    if (request.slot < 0 || !lt_sampling_has_filters(&request.sampling))
        return;
    Row row(p, index, request);
    Progress &progress = wave.progress[blockIdx.y];
    Ruler ruler(progress.survey.extent, row.sampling);
    Part part = load_logits(p, index);
    row.adjust(part);
    add_to_histogram(progress.histogram, part, ruler, row.sampling);
    if (!arrives_last(wave.counters))
        return;
    Edge edge = find_edge(progress.histogram, row.sampling);
    if (threadIdx.x == 0)
        progress.edge = edge;
}

// Appends the tokens of the edge's bins to the row's list.
__device__ void list_undecided(const Part &part, const Ruler &ruler, const Edge &edge, Ranked *list, int *length) {
    uint32_t chosen = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; i++)
        if (int bin = ruler.bin(part.v[i]); bin >= edge.first_bin && bin <= edge.last_bin)
            chosen |= 1U << i;
    if (chosen == 0)
        return;
    int place = atomicAdd(length, __popc(chosen));
#pragma unroll
    for (int i = 0; i < kPerThread; i++)
        if (chosen >> i & 1)
            list[place++] = ranked(part.v[i], Part::token(i));
}

__global__ void __launch_bounds__(kThreads, 4) draw_kernel(const __grid_constant__ lt_sample_params p, Wave wave) {
    pdl_trigger_and_wait();
    int64_t index = wave.first_row + blockIdx.y;
    lt_sample_row request = read_request(p, index);
    if (request.slot < 0 || !lt_sampling_has_filters(&request.sampling))
        return;
    Row row(p, index, request);
    Progress &progress = wave.progress[blockIdx.y];
    Ruler ruler(progress.survey.extent, row.sampling);
    Edge edge = progress.edge;
    Part part = load_logits(p, index);
    row.adjust(part);
    Ranked *list = wave.undecided + static_cast<int64_t>(blockIdx.y) * p.vocab;
    list_undecided(part, ruler, edge, list, &progress.undecided);

    auto passes_min_p = [&](float logit) { return ruler.relative_probability(logit) >= row.sampling.min_p; };
#pragma unroll
    for (int i = 0; i < kPerThread; i++) {
        bool kept = ruler.bin(part.v[i]) < edge.first_bin && passes_min_p(part.v[i]);
        part.v[i] = kept ? row.perturb(part.v[i], ruler.inverse_t, Part::token(i)) : -INFINITY;
    }
    Best drawn = part.best();
    if (!across_row(drawn, wave.draws, wave.counters))
        return;

    Undecided undecided{list, progress.undecided};
    uint32_t floor = undecided.floor(edge, ruler, row.sampling);
    for (int i = threadIdx.x; i < undecided.count; i += kThreads)
        if (Ranked entry = list[i]; ordinal_of(entry) >= floor && passes_min_p(value_of(entry)))
            drawn.merge({ranked(row.perturb(value_of(entry), ruler.inverse_t, token_of(entry)), token_of(entry))});
    drawn = across_block(drawn);
    if (threadIdx.x == 0)
        finish(row, drawn, progress.survey.denominator);
}

} // namespace

} // namespace logits

size_t sample_scratch_bytes(const Context &, const lt_op_limits &limits) {
    logits::Wave unbound;
    return std::max({logits::carve_wave(nullptr, limits.logit_rows, limits.vocab, unbound),
                     logits::score_scratch_bytes(limits.logit_rows, limits.vocab),
                     propose_scratch_bytes(limits.logit_rows, limits.vocab)});
}

void sample(lt_backend *backend, const lt_sample_params *p) {
    using namespace logits;
    Context &ctx = context(backend);
    Wave wave;
    wave.counters = ctx.workspace.counters;
    if (carve_wave(ctx.workspace.scratch, p->rows, p->vocab, wave) > ctx.workspace.scratch_bytes)
        return fail(ctx, "sample", "the call exceeds the workspace's limits");
    for (wave.first_row = 0; wave.first_row < p->rows; wave.first_row += kWaveRows) {
        dim3 grid(slice_count(p->vocab), LT_MIN(kWaveRows, p->rows - wave.first_row));
        for (auto kernel : {survey_kernel, edge_kernel, draw_kernel})
            launch(ctx, "sample", kernel, {grid, kThreads}, *p, wave);
    }
}

} // namespace lt
