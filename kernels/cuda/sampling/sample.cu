// Samples each row's next token by the Gumbel-max trick, as kernels/sampling.h describes. The first kernel finishes the
// rows that have no top-k, top-p or min-p. The other two serve the rest; they are always launched, because a graph
// cannot know the rows.
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/cuda/sampling/sample_filter.cuh"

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

// -ln(-ln(u)). Winners have u close to 1, where the hardware's logarithm is too coarse and a series is not.
__device__ __forceinline__ float gumbel(float u) {
    float t = 1 - u;
    float series = t * (1 + t * (1.0F / 2 + t * (1.0F / 3 + t * (1.0F / 4 + t * (1.0F / 5)))));
    return -__logf(t < 1.0F / 16 ? series : -__logf(u));
}

__device__ lt_sample_row read_request(const lt_sample_params &p, int64_t row) {
    lt_sample_row request = p.row[row];
    if (request.sampling.top_k >= p.vocab)
        request.sampling.top_k = 0;
    return request;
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

// The block's row, which must not be padding.
struct Row {
    const lt_sample_params &p;
    int64_t index;
    lt_sampling sampling;
    int64_t slot;
    int drafts, mask;
    int position; // of the new token

    __device__ Row(const lt_sample_params &params, int64_t row, const lt_sample_row &request)
        : p(params), index(row), sampling(request.sampling), slot(request.slot), drafts(request.drafts),
          mask(request.mask),
          position(request.position == LT_FROM_SLOT ? p.slots[slot].position + 1 + drafts : request.position) {}

    // How often each of the thread's tokens is among the drafts, in four bits each.
    __device__ uint64_t count_drafts() const {
        static_assert(LT_MAX_DRAFTS < 16 && kPerThread <= 16);
        uint64_t counts = 0;
#pragma unroll 1
        for (int d = 1; d <= drafts; d++)
            if (unsigned from = p.slots[slot].token[d] - Part::token(0); from < kSliceTokens && from % kThreads == 0)
                counts += uint64_t{1} << from / kThreads * 4;
        return counts;
    }

    // Applies the penalties, the bias and the mask. The roundings are spelled out because all three kernels must agree
    // on them.
    __device__ void adjust(Part &part) const {
        if (lt_sampling_has_penalties(&sampling)) {
            uint64_t drafted = count_drafts();
            uint16_t seen[kPerThread];
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                seen[i] = Part::token(i) < p.vocab ? p.seen[slot * p.vocab + Part::token(i)] : 0;
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (int more = drafted >> 4 * i & 15; seen[i] || more)
                    part.v[i] = penalise(part.v[i], min((seen[i] & LT_SEEN_COUNT_MASK) + more, LT_SEEN_COUNT_MASK));
        }
        if (sampling.has_bias) {
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (Part::token(i) < p.vocab)
                    part.v[i] = __fadd_rn(part.v[i], p.bias[slot * p.vocab + Part::token(i)]);
        }
        if (mask) {
            const uint32_t *allowed = p.masks + static_cast<int64_t>(mask - 1) * lt_mask_words(p.vocab);
#pragma unroll
            for (int i = 0; i < kPerThread; i++)
                if (Part::token(i) < p.vocab && !lt_mask_allows(allowed, Part::token(i)))
                    part.v[i] = -INFINITY;
        }
    }

    __device__ float penalise(float logit, int times_generated) const {
        float penalty = sampling.repetition_penalty;
        logit = logit > 0 ? __fdiv_rn(logit, penalty) : __fmul_rn(logit, penalty);
        if (times_generated == 0)
            return logit;
        float frequency = __fmul_rn(sampling.frequency_penalty, static_cast<float>(times_generated));
        return __fsub_rn(logit, __fadd_rn(frequency, sampling.presence_penalty));
    }

    // The token with the largest of these is drawn.
    __device__ float perturb(float logit, float inverse_t, int token) const {
        return fmaf(logit, inverse_t, gumbel(lt_sampling_uniform(sampling.seed, position, token)));
    }

    // For one thread.
    __device__ void finish(Best drawn, Denominator denominator) const {
        int token = denominator.broken() ? 0 : token_of(drawn.entry);
        if (p.out)
            p.out[index].chosen = {token, denominator.logprob(p.logits[index * p.vocab + token])};
        else
            p.slots[slot].token[1 + drafts] = token;
    }
};

// Finds a block's `count` best entries in order. best_below(bound) gives the calling thread's best entry below a bound,
// and take(rank, entry) is called in thread 0.
template <typename BestBelow, typename Take>
__device__ void rank_entries(int count, BestBelow best_below, Take take) {
    Ranked bound = ~Ranked{0};
    Best own{bound};
    for (int rank = 0; rank < count; rank++) {
        if (own.entry == bound)
            own = best_below(bound);
        bound = across_block(own).entry;
        if (threadIdx.x == 0)
            take(rank, bound);
    }
}

__device__ void list_likeliest_of_slice(const Part &part, int vocab, int count, Ranked *list) {
    auto best_below = [&](Ranked bound) {
        Best best;
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            if (Ranked entry = ranked(part.v[i], Part::token(i)); Part::token(i) < vocab && entry < bound)
                best.merge({entry});
        return best;
    };
    rank_entries(count, best_below, [&](int rank, Ranked entry) { list[rank] = entry; });
}

__device__ void report_likeliest(const Ranked *lists, int count, Denominator denominator, lt_sampled &out) {
    auto best_below = [&](Ranked bound) {
        Best best;
        for (int i = threadIdx.x; i < gridDim.x * count; i += kThreads)
            if (lists[i] < bound)
                best.merge({lists[i]});
        return best;
    };
    rank_entries(count, best_below, [&](int rank, Ranked entry) {
        bool exists = entry != 0 && !denominator.broken();
        out.top[rank] = {exists ? token_of(entry) : 0, denominator.logprob(exists ? value_of(entry) : -INFINITY)};
    });
}

__global__ void __launch_bounds__(kThreads, 4) survey_kernel(const __grid_constant__ lt_sample_params p, Wave wave) {
    pdl_trigger_and_wait();
    int64_t index = wave.first_row + blockIdx.y;
    lt_sample_row request = read_request(p, index);
    Part part = load_logits(p, index);
    if (request.slot < 0)
        return;
    Row row(p, index, request);
    Progress &progress = wave.progress[blockIdx.y];
    bool filtered = is_filtered(row.sampling);

    int top_count = min(row.sampling.top_logprobs, LT_MAX_TOP_LOGPROBS);
    Ranked *lists = wave.likeliest + blockIdx.y * gridDim.x * LT_MAX_TOP_LOGPROBS;
    if (top_count > 0)
        list_likeliest_of_slice(part, p.vocab, top_count, lists + blockIdx.x * top_count);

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
    if (top_count > 0)
        report_likeliest(lists, top_count, survey.denominator, p.out[index]);
    if (threadIdx.x == 0 && filtered) {
        progress.survey = survey;
        progress.undecided = 0;
    } else if (threadIdx.x == 0) {
        row.finish(survey.drawn, survey.denominator);
    }
}

__global__ void __launch_bounds__(kThreads, 4) edge_kernel(const __grid_constant__ lt_sample_params p, Wave wave) {
    pdl_trigger_and_wait();
    int64_t index = wave.first_row + blockIdx.y;
    lt_sample_row request = read_request(p, index);
    if (request.slot < 0 || !is_filtered(request.sampling))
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
    if (request.slot < 0 || !is_filtered(request.sampling))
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
        row.finish(drawn, progress.survey.denominator);
}

} // namespace

} // namespace logits

size_t sample_scratch_bytes(const Context &, const lt_op_limits &limits) {
    logits::Wave unbound;
    size_t bytes = logits::carve_wave(nullptr, limits.logit_rows, limits.vocab, unbound);
    return LT_MAX(bytes, logits::score_scratch_bytes(limits.logit_rows, limits.vocab));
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
