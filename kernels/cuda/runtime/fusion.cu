// Matches the recorded operations against what a small batch's GEMM kernels can fuse. These are the GEMV for up to four
// rows and split-K for more, and both take:
//  - one `linear`, or two of the same input;
//  - mla_store beside the batched `linear` that follows it, and v4_store beside the `linear` before it;
//  - a norm between two GEMMs, routers included, split between the first one's epilogue and the second one's;
//  - the Sinkhorn iterations of the mhc_mix before, which the fused MoE kernel can take too.
// The GEMV also takes:
//  - route, experts and combine, as three GEMVs;
//  - the rest of an mhc_mix after it, but for a small kernel;
//  - an all-reduce over peer memory. Otherwise that goes into `combine`, or into the add_norm or mhc_mix after it.
// Every fused operation still leaves its own result, so it does not matter what reads that later. Whatever does not
// match runs as its own kernel.
#include "kernels/cuda/runtime/fusion.cuh"

#include <utility>

#include "kernels/cuda/attention/v4/v4.cuh"
#include "kernels/cuda/comm/dispatch_combine.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemv/gemv.cuh"
#include "kernels/cuda/norm/summed.cuh"
#include "kernels/cuda/runtime/ops.cuh"

namespace lt {
namespace {

using gemv::Call;
using gemv::Mode;

// What passes between fused kernels. Norms take their two sets in turn, since a GEMM may end one and start the next.
struct Buffers {
    bf16 *weighted[2], *hidden;
    PartialSums *squares[2];
    StreamSums *stream_sums;
    SplitLogit *logits;

    explicit Buffers(Carver &carver) {
        constexpr size_t kValues = LT_GEMV_MAX_X_BYTES / sizeof(bf16) + LT_GEMV_MAX_SLOTS * gemv::padded_stride(0);
        for (int i = 0; i < 2; i++) {
            weighted[i] = carver.take<bf16>(LT_FUSION_MAX_M * gemv::padded_stride(LT_GEMV_MAX_NORM_DIM));
            squares[i] = carver.take<PartialSums>(LT_FUSION_MAX_M);
        }
        hidden = carver.take<bf16>(kValues);
        stream_sums = carver.take<StreamSums>(LT_GEMV_MAX_M);
        logits = carver.take<SplitLogit>(LT_GEMV_MAX_M * LT_MAX_EXPERTS);
    }
};

enum class Kernel {
    kNone,
    kGemv,
    kSplitK,
    kRouter // `route` and any `experts` after it, with their own kernels
};

// Some recorded operations as calls of one kernel. The first takes the input, and the last gives the result.
struct Match {
    Kernel kernel = Kernel::kNone;
    std::vector<Call> calls;
    size_t operations = 0;

    // The result: `addends` vectors for each row. There are none if it cannot start a norm.
    const void *result = nullptr;
    int64_t result_stride = 0;
    int width = 0, addends = 0;

    const lt_experts_params *experts = nullptr; // of kRouter, if the fused MoE kernel takes them

    bool takes_sinkhorn() const { return kernel == Kernel::kGemv || kernel == Kernel::kSplitK || experts; }
    const lt_linear_params &first() const { return calls[0].operands[0].p; }
    bool has_two_results() const { return calls[0].mode == Mode::kDense && calls[0].operands[1].count > 0; }
};

bool is_small_batch(const Context &ctx, int rows) {
    return ctx.hopper && rows > 0 && rows <= LT_FUSION_MAX_M;
}

Call dense_call(const lt_linear_params &p) {
    return {Mode::kDense, {{p, 0, p.weight.count}, {p, 0, 0}}};
}

// Whether two tensors of `rows` rows lie apart.
bool lie_apart(int rows, const void *a, int64_t a_stride, const void *b, int64_t b_stride) {
    auto x = static_cast<const bf16 *>(a), y = static_cast<const bf16 *>(b);
    return x + rows * a_stride <= y || y + rows * b_stride <= x;
}

class Fuser {
  public:
    Fuser(Context &c, Record r) : ctx(c), record(std::move(r)), carver(c.workspace.fusion), buffers(carver) {}

    void run() {
        for (size_t at = 0; at < record.size();) {
            Match match = match_at(at);
            if (match.kernel == Kernel::kNone) {
                at += run_unmatched(at);
                continue;
            }
            at += match.operations;
            at += take_in_sum(at, match);
            SplitNorm norm = norm_at(at, match);
            const lt_v4_store_params *store = store_beside(at, match);
            match.calls.back().fused.triggers_after_wait = store;
            run_match(match, norm, norm.dim ? get<lt_mhc_mix_params>(at) : nullptr);
            if (store)
                v4_store(ctx, *store, true);
            at += norm.dim > 0 || store;
        }
    }

    static void run_alone(Context &ctx, const Recorded &operation) {
        struct {
            Context &ctx;
            void operator()(const lt_linear_params &p) { linear(&ctx, &p); }
            void operator()(const lt_add_norm_params &p) { add_norm(&ctx, &p); }
            void operator()(const lt_norm_params &p) { lt::norm(&ctx, &p); }
            void operator()(const lt_mla_store_params &p) { mla_store(&ctx, &p); }
            void operator()(const lt_v4_store_params &p) { v4_store(ctx, p); }
            void operator()(const lt_mhc_mix_params &p) { mhc_mix(ctx, p); }
            void operator()(const lt_route_params &p) { route(ctx, p); }
            void operator()(const lt_experts_params &p) { experts(ctx, p); }
            void operator()(const lt_combine_params &p) { combine(ctx, p); }
            void operator()(const PeerSum &p) { ctx.peers->sum(p); }
        } visitor{ctx};
        std::visit(visitor, operation);
    }

  private:
    Context &ctx;
    const Record record;
    Carver carver;
    const Buffers buffers;
    // What the last match left for the next to complete.
    SplitNorm open_norm{};
    SinkhornWork open_sinkhorn{};

    // `norm` follows the match, and is that of `mix` if there is one.
    void run_match(Match &match, SplitNorm norm, const lt_mhc_mix_params *mix) {
        Call &first = match.calls[0], &last = match.calls.back();
        first.fused.norm_before = open_norm, first.fused.sinkhorn = open_sinkhorn;
        if (mix)
            last.streams_after = {norm.dim, static_cast<bf16 *>(mix->state.streams), mix->state.update, mix->weights.fn,
                                  buffers.stream_sums};
        else
            last.fused.norm_after = norm;
        if (match.kernel == Kernel::kRouter) {
            route(ctx, first.route, open_norm);
            if (match.experts)
                experts(ctx, *match.experts, open_sinkhorn);
        } else if (match.kernel == Kernel::kSplitK) {
            run_splitk(first);
            norm.parts = splitk_norm_parts(norm.dim);
        } else {
            if (const lt_route_params &p = first.route; first.mode == Mode::kGateUp)
                router_gemv(ctx, p.rows, p.router, p.x, buffers.logits, open_norm, false);
            for (const Call &call : match.calls)
                norm.parts = gemv::launch_gemv(ctx, call);
        }
        if (mix)
            norm.parts = collapse_streams(ctx, *mix, buffers.stream_sums, norm.parts, norm);
        open_norm = norm;
        open_sinkhorn = sinkhorn_of(mix);
    }

    void run_splitk(const Call &call) const {
        const lt_linear_params &p = call.operands[0].p,
                               *second = call.operands[1].count ? &call.operands[1].p : nullptr;
        lt_gemm_shape shape = shape_of(dense_problem(p));
        splitk_gemm(ctx,
                    second ? lt_select_gemm_pair(gpu_of(ctx), shape, shape_of(dense_problem(*second)))
                           : lt_select_gemm(gpu_of(ctx), shape),
                    p, second, call.fused);
    }

    static SinkhornWork sinkhorn_of(const lt_mhc_mix_params *mix) {
        return mix ? SinkhornWork{mix->next, mix->mhc_eps, mix->iterations} : SinkhornWork{};
    }

    // Whether the mhc_mix at `at` can leave its Sinkhorn iterations to the operation after it, which must then follow.
    bool leave_sinkhorn(size_t at) {
        auto mix = get<lt_mhc_mix_params>(at);
        Match after = match_at(at + 1);
        open_sinkhorn = sinkhorn_of(after.takes_sinkhorn() && after.first().rows == mix->rows ? mix : nullptr);
        return open_sinkhorn.updates;
    }

    // Returns how many operations it has run.
    size_t run_unmatched(size_t at) {
        if (run_combine_and_sum(at) || run_sum_and_norm(at))
            return 2;
        if (auto mix = get<lt_mhc_mix_params>(at))
            mhc_mix(ctx, *mix, leave_sinkhorn(at));
        else
            run_alone(ctx, record[at]);
        return 1;
    }

    template <typename Params>
    const Params *get(size_t at) const {
        return at < record.size() ? std::get_if<Params>(&record[at]) : nullptr;
    }

    Kernel kernel_for(const lt_linear_params *p) const {
        if (!p || !is_small_batch(ctx, p->rows))
            return Kernel::kNone;
        if (lt_gemv_applies(gpu_of(ctx), shape_of(dense_problem(*p))))
            return Kernel::kGemv;
        lt_gemm_plan plan = select_gemm(ctx, dense_problem(*p));
        return plan.kernel == LT_GEMM_SM90_SPLITK && plan.act_quant == LT_ACT_BF16 ? Kernel::kSplitK : Kernel::kNone;
    }

    Match match_at(size_t at) const {
        if (auto store = get<lt_mla_store_params>(at))
            return match_store(*store, get<lt_linear_params>(at + 1));
        if (auto route = get<lt_route_params>(at))
            return match_experts(*route, get<lt_experts_params>(at + 1), get<lt_combine_params>(at + 2));
        return match_linear(get<lt_linear_params>(at), get<lt_linear_params>(at + 1));
    }

    Match match_linear(const lt_linear_params *p, const lt_linear_params *next) const {
        Kernel kernel = kernel_for(p);
        if (kernel == Kernel::kNone)
            return {};
        Match match{kernel, {dense_call(*p)}, 1, p->out, p->out_stride, p->weight.rows};
        match.addends = p->weight.count == 1 && !p->gated && !p->out_f32;
        if (kernel_for(next) == kernel && p->weight.count == 1 && next->weight.count == 1 && next->rows == p->rows &&
            next->x == p->x && next->x_stride == p->x_stride && next->weight.cols == p->weight.cols &&
            next->out != p->out &&
            (kernel == Kernel::kGemv || next->weight.dtype == LT_BF16 ||
             kernel_type(next->weight) == kernel_type(p->weight))) {
            match.calls[0].operands[1] = {*next, 0, 1};
            match.operations++;
        }
        return match;
    }

    // The GEMM takes the NoPE part of each head's query, and the store only the RoPE part after it.
    Match match_store(const lt_mla_store_params &store, const lt_linear_params *p) const {
        Kernel kernel = kernel_for(p);
        if (kernel == Kernel::kNone || !mla_store_fits(store) || p->rows != store.batch.rows ||
            p->weight.count != store.heads || store.heads == 1 ||
            static_cast<const bf16 *>(p->x) + p->weight.cols != store.q_rope || p->x_stride != store.q_stride ||
            p->x_matrix_stride != store.q_head_stride ||
            !lie_apart(p->rows, p->out, p->out_stride, store.kv, store.kv_stride))
            return {};
        Match match{kernel, {dense_call(*p)}, 2};
        match.calls[0].fused.store = store;
        return match;
    }

    // The v4_store at `at`, if its keys and its compressors' inputs come from before the match. The latter are floats.
    // The keys may lie in the same rows as the result of a norm that the match completes, but after it.
    const lt_v4_store_params *store_beside(size_t at, const Match &match) const {
        auto store = get<lt_v4_store_params>(at);
        const lt_linear_params &p = match.first();
        bool is_independent =
            store && match.kernel != Kernel::kRouter && match.calls[0].mode == Mode::kDense && match.operations == 1 &&
            !p.out_f32 && p.rows == store->batch.rows &&
            lie_apart(p.rows, p.out, p.out_stride, store->key, store->key_stride) &&
            (!open_norm.dim || (static_cast<const bf16 *>(open_norm.out) + open_norm.dim <= store->key &&
                                open_norm.out_stride == store->key_stride));
        return is_independent ? store : nullptr;
    }

    static Match match_router(const lt_route_params &route, const lt_experts_params *experts) {
        Match match{Kernel::kRouter,
                    {dense_call({route.rows, route.router, nullptr, false, route.x, route.router.cols})},
                    experts ? 2u : 1u};
        match.calls[0].route = route, match.experts = experts;
        return match;
    }

    Match match_experts(const lt_route_params &route, const lt_experts_params *p, const lt_combine_params *sum) const {
        int rows = route.rows, dim = route.router.cols, routed = route.router.rows, top_k = route.routing.top_k;
        if (!is_small_batch(ctx, rows))
            return {};
        if (!p || p->rows != rows || p->x != route.x || p->routing.expert != route.routing.expert)
            return match_router(route, nullptr);
        if (!lt_gemv_takes_experts(gpu_of(ctx), moe_shape(*p)))
            return match_router(route,
                                lt_select_moe(gpu_of(ctx), moe_shape(*p)).path == LT_MOE_SM90_FUSED ? p : nullptr);
        int shared = route.routing.experts - routed,
            width = gemv::padded_stride(LT_MAX(p->down.cols, p->shared_down.count ? p->shared_down.cols : 0));
        auto call = [&](Mode mode, lt_linear_params routed_part, const lt_matrix &shared_weight) {
            gemv::Operand shared_part{routed_part, routed, shared};
            if (p->shared_down.count)
                shared_part.p.weight = shared_weight, shared_part.first = 0;
            Call made{mode, {shared_part, {routed_part, 0, LT_MIN(rows * (top_k - shared), routed)}}};
            made.route = route, made.logits = buffers.logits;
            return made;
        };
        Match match{Kernel::kGemv,
                    {call(Mode::kGateUp, {rows, p->gate_up, nullptr, true, p->x, dim, 0, buffers.hidden, width},
                          p->shared_gate_up),
                     call(Mode::kDown, {rows, p->down, nullptr, false, buffers.hidden, width, 0, p->out, top_k * dim},
                          p->shared_down)},
                    2,
                    p->out,
                    top_k * dim,
                    dim,
                    top_k};
        if (sum && sum->results == p->out && sum->rows == rows && sum->dim == dim && sum->extra_rows == 0 &&
            sum->routing.expert == route.routing.expert) {
            match.result = match.calls.back().combined = static_cast<bf16 *>(sum->out);
            match.result_stride = dim, match.addends = 1, match.operations++;
        }
        return match;
    }

    // How the operation at `at` goes, if it is the all-reduce of these values and a kernel that works by rows can take
    // it. In two shots a warp must stay within a row.
    Shots shots_at(size_t at, const void *values, int rows, int width, int64_t stride) const {
        auto sum = get<PeerSum>(at);
        bool is_theirs = sum && sum->values == values && sum->count == (size_t)rows * width && stride == width;
        Shots shots = is_theirs ? ctx.peers->shots_for(sum->count) : Shots::kNone;
        return shots == Shots::kTwo && width % kTwoShotValues ? Shots::kNone : shots;
    }

    // Gives the all-reduce at `at` to the match's last GEMV, if it can.
    bool take_in_sum(size_t at, Match &match) const {
        Call &last = match.calls.back();
        if (match.kernel != Kernel::kGemv || match.addends != 1 || match.has_two_results() ||
            shots_at(at, match.result, match.first().rows, match.width, match.result_stride) != Shots::kOne)
            return false;
        last.round = ctx.peers->next_round();
        last.combined = get<PeerSum>(at)->values;
        return true;
    }

    // Runs a `combine` at `at` together with the all-reduce of its result, if that follows.
    bool run_combine_and_sum(size_t at) const {
        auto p = get<lt_combine_params>(at);
        Shots shots = p ? shots_at(at + 1, p->out, p->rows, p->dim, p->dim) : Shots::kNone;
        if (shots != Shots::kNone)
            combine(ctx, *p, shots);
        return shots != Shots::kNone;
    }

    // Runs the all-reduce at `at` within the next operation, if that adds its result to the residual.
    bool run_sum_and_norm(size_t at) {
        auto shots_of = [&](int rows, const auto &p) {
            return p.addend_count == 1 ? shots_at(at, p.addends, rows, p.dim, p.dim) : Shots::kNone;
        };
        if (auto p = get<lt_add_norm_params>(at + 1))
            if (Shots shots = shots_of(p->rows, *p); shots != Shots::kNone)
                return sum_and_add_norm(ctx, *p, shots);
        if (auto p = get<lt_mhc_mix_params>(at + 1))
            if (Shots shots = shots_of(p->rows, p->state); shots != Shots::kNone)
                return sum_and_mhc_mix(ctx, *p, shots, leave_sinkhorn(at + 1));
        return false;
    }

    // The norm of the operation at `at`, if that takes the result of `before`.
    SplitNorm norm_of_result(size_t at, const Match &before) const {
        int rows = before.first().rows;
        auto adds_result = [&](const void *addends, int count, int dim) {
            return addends == before.result && count > 0 && count == before.addends && dim == before.width &&
                   before.result_stride == count * dim;
        };
        if (auto p = get<lt_add_norm_params>(at))
            if (p->rows == rows && !p->gather && adds_result(p->addends, p->addend_count, p->dim))
                return {.dim = p->dim,
                        .eps = p->eps,
                        .residual = p->residual,
                        .weight = p->weight,
                        .out = p->out,
                        .out_stride = p->dim};
        if (auto p = get<lt_mhc_mix_params>(at))
            if (const lt_mhc_state &s = p->state; before.kernel == Kernel::kGemv && p->rows == rows && s.update &&
                                                  adds_result(s.addends, s.addend_count, s.dim) &&
                                                  !before.has_two_results())
                return {.dim = s.dim, .eps = p->eps, .weight = p->norm_weight, .out = p->out, .out_stride = s.dim};
        if (auto p = get<lt_norm_params>(at))
            if (p->rows == rows && p->x == before.result && before.addends == 1 && p->dim <= before.width &&
                p->x_stride == before.result_stride)
                return {.dim = p->dim, .eps = p->eps, .weight = p->weight, .out = p->x, .out_stride = p->x_stride};
        return {};
    }

    // That norm, if another match takes it as its input.
    SplitNorm norm_at(size_t at, const Match &before) const {
        SplitNorm norm = norm_of_result(at, before);
        Match after = norm.dim > 0 && norm.dim <= LT_GEMV_MAX_NORM_DIM ? match_at(at + 1) : Match{};
        if (after.kernel == Kernel::kNone || (get<lt_mhc_mix_params>(at) && !after.takes_sinkhorn()))
            return {};
        const lt_linear_params &p = after.first();
        if (p.rows != before.first().rows || p.x != norm.out || p.x_stride != norm.out_stride ||
            p.weight.cols != norm.dim || (after.calls[0].mode == Mode::kDense && p.weight.count > 1))
            return {};
        norm.stride = after.kernel == Kernel::kGemv ? gemv::padded_stride(norm.dim) : norm.dim;
        int set = open_norm.weighted == buffers.weighted[0];
        norm.weighted = buffers.weighted[set], norm.squares = buffers.squares[set];
        return norm;
    }
};

} // namespace

void record_or_run(lt_backend *backend, const Recorded &operation, int rows) {
    Context &ctx = context(backend);
    bool sums = std::holds_alternative<PeerSum>(operation) || std::holds_alternative<lt_combine_params>(operation);
    bool follows_sum = !ctx.record->empty() && std::holds_alternative<PeerSum>(ctx.record->back());
    if (is_small_batch(ctx, rows) || (ctx.peers && sums) || follows_sum)
        ctx.record->push_back(operation);
    else
        Fuser::run_alone(enter(backend), operation);
}

void run_record(Context &ctx) {
    if (ctx.record && !ctx.record->empty())
        Fuser(ctx, std::exchange(*ctx.record, {})).run();
}

size_t fusion_workspace_bytes(const Context &ctx) {
    Carver carver(nullptr);
    Buffers measured(carver);
    return ctx.hopper ? carver.used : 0;
}

} // namespace lt
