// Sampling from shards of the vocabulary, as kernels/comm/candidates.h describes. Each block proposes for its slice,
// and the same code merges slices into a shard and shards into a row. The arithmetic is that of sample.cu, so the same
// logits give the same token.
#include "kernels/cuda/sampling/candidates.cuh"

#include "kernels/cuda/sampling/sample_row.cuh"

namespace lt {

namespace logits {

namespace {

// The best draw among some tokens, and its adjusted logit.
struct Leader {
    Best best;
    float adjusted = -INFINITY;

    __device__ Leader across_warp() const {
        Best winner = best.across_warp();
        return {winner,
                __shfl_sync(kAllLanes, adjusted, __ffs(__ballot_sync(kAllLanes, best.entry == winner.entry)) - 1)};
    }
};

// The best draw among those of a thread's tokens that lie above `floor`.
struct Contender {
    float floor, inverse_t;
    Best best;
    lt_candidate candidate{0, 0, -INFINITY, 0};

    __device__ void offer(lt_candidate other) {
        Ranked entry = ranked(perturbed(other.adjusted, inverse_t, other.noise), other.token);
        if (other.adjusted > floor && entry > best.entry)
            best = {entry}, candidate = other;
    }
};

// Lists the candidates of a block or of its first warp: the best draw, then the best among the tokens above that one,
// and so on. offer_all gives a Contender the calling thread's tokens.
template <bool kWholeBlock, typename OfferAll>
__device__ void list_candidates(const lt_sampling &sampling, lt_proposal &out, OfferAll offer_all) {
    float inverse_t = sampling.temperature > 0 ? inverse_temperature(sampling) : 1;
    int count = 0;
    Leader leader;
    do {
        Contender own{leader.adjusted, inverse_t};
        offer_all(own);
        leader = {own.best, own.candidate.adjusted};
        leader = kWholeBlock ? across_block(leader) : leader.across_warp();
        if (leader.best.entry == 0)
            break;
        count = min(count + 1, LT_MAX_CANDIDATES);
        if (own.best.entry == leader.best.entry)
            out.candidate[count - 1] = own.candidate;
    } while (lt_sampling_has_filters(&sampling));
    if (threadIdx.x == 0)
        out.count = count;
}

__device__ lt_token_logprob as_listed(Ranked entry) {
    return {token_of(entry), value_of(entry)};
}

// The proposals of a row's slices or shards. A whole block calls the functions.
struct Proposals {
    const lt_proposal *first;
    int count, stride;

    // The first warp does it, with a lane for each proposal. Those are sorted, so a lane's best is its first above the
    // floor.
    __device__ void merge_candidates(const lt_sampling &sampling, lt_proposal &out) const {
        if (threadIdx.x >= 32)
            return;
        int passed = 0; // of the lane's first proposal
        list_candidates<false>(sampling, out, [&](Contender &own) {
            for (int i = threadIdx.x; i < count; i += 32) {
                const lt_proposal &proposal = first[i * stride];
                int at = i < 32 ? passed : 0;
                while (at < proposal.count && proposal.candidate[at].adjusted <= own.floor)
                    at++;
                if (at < proposal.count)
                    own.offer(proposal.candidate[at]);
                passed = i < 32 ? at : passed;
            }
        });
    }

    __device__ Denominator denominator() const {
        Denominator all;
        for (int i = threadIdx.x % 32; i < count; i += 32)
            all.merge({first[i * stride].peak, first[i * stride].sum});
        return all.across_warp();
    }

    // Calls take(rank, entry) in thread 0 for the `wanted` likeliest tokens.
    template <typename Take>
    __device__ void rank_likeliest(int wanted, Take take) const {
        auto entry_at = [&](int i) {
            lt_token_logprob listed = first[i / wanted * stride].likeliest[i % wanted];
            return listed.token < 0 ? 0 : ranked(listed.logprob, listed.token);
        };
        rank_lists(wanted, count * wanted, entry_at, take);
    }
};

__device__ Proposals of_shards(const lt_shard_sample_params &p, int row) {
    return {p.proposals + row, p.ranks, p.sample.rows};
}

__device__ Part load_shard(const lt_shard_sample_params &p) {
    return Part::load(p.sample.logits + static_cast<int64_t>(blockIdx.y) * p.width, p.tokens);
}

// `slices` is [rows][gridDim.x].
__global__ void __launch_bounds__(kThreads, 2)
    propose_kernel(const __grid_constant__ lt_shard_sample_params p, lt_proposal *slices, int32_t *counters) {
    pdl_trigger_and_wait();
    lt_sample_row request = read_request(p.sample, blockIdx.y);
    const Part logits = load_shard(p);
    if (request.slot < 0)
        return;
    Row row(p.sample, blockIdx.y, request, p.first_token, p.tokens);
    lt_proposal &of_slice = slices[blockIdx.y * gridDim.x + blockIdx.x];
    int top_count = min(row.sampling.top_logprobs, LT_MAX_TOP_LOGPROBS);
    row.rank_slice(logits, top_count, [&](int rank, Ranked entry) { of_slice.likeliest[rank] = as_listed(entry); });
    if (Denominator own = across_block(logits.denominator()); threadIdx.x == 0)
        of_slice.peak = own.peak, of_slice.sum = own.sum;

    Part adjusted = logits, noise{};
    row.adjust(adjusted);
    if (row.sampling.temperature > 0) {
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            noise.v[i] = row.noise(row.token(i));
    }
    list_candidates<true>(row.sampling, of_slice, [&](Contender &own) {
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            own.offer({row.token(i), logits.v[i], adjusted.v[i], noise.v[i]});
    });
    if (!arrives_last(counters))
        return;

    const Proposals all{slices + blockIdx.y * gridDim.x, static_cast<int>(gridDim.x), 1};
    int place = p.rank * p.sample.rows + blockIdx.y;
    lt_proposal &out = p.proposals[place];
    Denominator denominator = all.denominator();
    all.merge_candidates(row.sampling, out);
    all.rank_likeliest(top_count, [&](int rank, Ranked entry) { out.likeliest[rank] = as_listed(entry); });
    if (threadIdx.x == 0)
        out.peak = denominator.peak, out.sum = denominator.sum;
    if (threadIdx.x < LT_MAX_CANDIDATES)
        p.weighings[place].above[threadIdx.x] = 0; // for weigh_kernel to add to
}

__global__ void __launch_bounds__(kThreads, 2) weigh_kernel(const __grid_constant__ lt_shard_sample_params p) {
    __shared__ lt_proposal all;
    pdl_trigger_and_wait();
    lt_sample_row request = read_request(p.sample, blockIdx.y);
    if (request.slot < 0 || !lt_sampling_has_filters(&request.sampling))
        return;
    Part part = load_shard(p);
    Row row(p.sample, blockIdx.y, request, p.first_token, p.tokens);
    of_shards(p, blockIdx.y).merge_candidates(row.sampling, all);
    row.adjust(part);
    __syncthreads();
    int count = all.count;
    if (count < 2)
        return;
    const Ruler ruler({-FLT_MAX, all.candidate[count - 1].adjusted}, row.sampling);
    uint32_t weight[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; i++)
        weight[i] = row.sampling.top_k > 0 ? 1 : ruler.mass(part.v[i]);

    lt_weighing &out = p.weighings[p.rank * p.sample.rows + blockIdx.y];
    int below_min_p = 0;
    for (int j = 0; j < count; j++) {
        float floor = j < count - 1 ? all.candidate[j].adjusted : -INFINITY;
        below_min_p += ruler.relative_probability(all.candidate[j].adjusted) < row.sampling.min_p;
        Sum sum;
#pragma unroll
        for (int i = 0; i < kPerThread; i++)
            sum.value += part.v[i] > floor ? weight[i] : 0;
        if (sum = sum.across_warp(); threadIdx.x % 32 == 0 && sum.value)
            atomicAdd(reinterpret_cast<unsigned long long *>(&out.above[j]), sum.value);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0)
        out.below_min_p = below_min_p;
}

// A block for each row. Its first warp chooses, with a lane for each candidate.
__global__ void __launch_bounds__(kThreads) choose_kernel(const __grid_constant__ lt_shard_sample_params p) {
    __shared__ lt_proposal all;
    pdl_trigger_and_wait();
    lt_sample_row request = read_request(p.sample, blockIdx.x);
    const Proposals shards = of_shards(p, blockIdx.x);
    Denominator denominator = shards.denominator();
    if (request.slot < 0)
        return;
    shards.merge_candidates(request.sampling, all);
    shards.rank_likeliest(min(request.sampling.top_logprobs, LT_MAX_TOP_LOGPROBS), [&](int rank, Ranked entry) {
        p.sample.out[blockIdx.x].top[rank] = as_reported(entry, denominator);
    });
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    int kept = threadIdx.x, count = all.count;
    while (kept < count && !lt_keeps_candidate(&p, blockIdx.x, kept, count))
        kept += 32;
    kept = __reduce_min_sync(kAllLanes, kept);
    lt_candidate chosen = count ? all.candidate[kept] : lt_candidate{0, NAN};
    if (threadIdx.x == 0)
        Row(p.sample, blockIdx.x, request).finish(chosen.token, chosen.logit, denominator);
}

Shape over_slices(const lt_shard_sample_params &p) {
    return {dim3(slice_count(LT_MAX(p.tokens, 1)), p.sample.rows), kThreads};
}

} // namespace

} // namespace logits

size_t propose_scratch_bytes(int rows, int tokens) {
    return sizeof(lt_proposal) * rows * logits::slice_count(LT_MAX(tokens, 1));
}

void propose(lt_backend *backend, const lt_shard_sample_params *p) {
    Context &ctx = enter(backend);
    if (p->sample.rows > kCounters || propose_scratch_bytes(p->sample.rows, p->tokens) > ctx.workspace.scratch_bytes)
        return fail(ctx, "propose", "the call exceeds the workspace's limits");
    launch(ctx, "propose", logits::propose_kernel, logits::over_slices(*p), *p,
           static_cast<lt_proposal *>(ctx.workspace.scratch), ctx.workspace.counters);
}

void weigh(lt_backend *backend, const lt_shard_sample_params *p) {
    launch(enter(backend), "weigh", logits::weigh_kernel, logits::over_slices(*p), *p);
}

void choose(lt_backend *backend, const lt_shard_sample_params *p) {
    launch(enter(backend), "choose", logits::choose_kernel, {dim3(p->sample.rows), logits::kThreads}, *p);
}

} // namespace lt
