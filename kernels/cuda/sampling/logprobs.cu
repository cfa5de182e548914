// The log-probability of a given token in each row of logits.
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/cuda/sampling/logits.cuh"

namespace lt {

namespace logits {

namespace {

struct Tally {
    Denominator denominator;
    Best best;

    __device__ void merge(const Tally &other) {
        denominator.merge(other.denominator);
        best.merge(other.best);
    }
    __device__ Tally across_warp() const { return {denominator.across_warp(), best.across_warp()}; }
};

__global__ void __launch_bounds__(kThreads)
    score_kernel(lt_score_params p, int first_row, Tally *partials, int32_t *counters) {
    pdl_trigger_and_wait();
    int64_t row = first_row + blockIdx.y;
    const float *logits = p.logits + row * p.vocab;
    Part part = Part::load(logits, p.vocab);
    Tally tally{part.denominator(), part.best()};
    if (!across_row(tally, partials, counters) || threadIdx.x != 0)
        return;
    int target = p.target[row];
    float logit = target >= 0 && target < p.vocab ? logits[target] : NAN;
    p.out[row] = {tally.denominator.logprob(logit), tally.denominator.broken() ? 0 : token_of(tally.best.entry)};
}

} // namespace

size_t score_scratch_bytes(int rows, int vocab) {
    return sizeof(Tally) * LT_MIN(rows, kWaveRows) * slice_count(vocab);
}

} // namespace logits

void score(lt_backend *backend, const lt_score_params *p) {
    using namespace logits;
    Context &ctx = context(backend);
    if (score_scratch_bytes(p->rows, p->vocab) > ctx.workspace.scratch_bytes)
        return fail(ctx, "score", "the call exceeds the workspace's limits");
    for (int first_row = 0; first_row < p->rows; first_row += kWaveRows) {
        dim3 grid(slice_count(p->vocab), LT_MIN(kWaveRows, p->rows - first_row));
        launch(ctx, "score", score_kernel, {grid, kThreads}, *p, first_row, static_cast<Tally *>(ctx.workspace.scratch),
               ctx.workspace.counters);
    }
}

} // namespace lt
