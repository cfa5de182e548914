// One token through all the layers of a small latent-attention model in FP8, in one kernel.
//
// With a kernel for each operation, such a step spends half of its time starting kernels while memory idles. Here a
// block stays on each multiprocessor and takes a fixed share of every matrix's rows. One warp streams them into a ring
// in shared memory without regard to where the others are (solo_fetch.cuh). Sixteen work through the layer: they take
// an input from the mail (solo.cuh), multiply and post their few results. No barrier spans the grid but the first.
#include <cooperative_groups.h>

#include "kernels/cuda/megakernel/solo_attention.cuh"
#include "kernels/cuda/megakernel/solo_fetch.cuh"
#include "kernels/cuda/runtime/ops.cuh"
#include "kernels/select/attention.h"

namespace lt::solo {
namespace {

#if LT_HOPPER

// sum += {four FP8 weights of a row, four of another} . {two F16 values, two more}, across the warp as mma.sync has it.
__device__ __forceinline__ void multiply_four(float (&sum)[4], const uint32_t (&word)[4]) {
    asm("{\n.reg .b16 h<4>;\n.reg .b32 a<4>;\nmov.b32 {h0, h2}, %4;\nmov.b32 {h1, h3}, %5;\n"
        "cvt.rn.f16x2.e4m3x2 a0, h0;\ncvt.rn.f16x2.e4m3x2 a1, h1;\n"
        "cvt.rn.f16x2.e4m3x2 a2, h2;\ncvt.rn.f16x2.e4m3x2 a3, h3;\n"
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {a0, a1, a2, a3}, {%6, %7}, {%0, %1, %2, "
        "%3};\n}"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
}

// A warp multiplies two rows by x, a chunk of each at a time. Every group of four lanes is a row of the tensor core's
// first operand and a column of its second, so the products lie on the result's diagonal.
__device__ __forceinline__ float2 multiply_pair(const uint8_t *const (&rows)[2], const uint8_t *const (&scales)[2],
                                                int cols, unsigned x_start) {
    struct Chunk {
        uint4 weights[2], x[2];
        float scale[2], x_scale;
    };
    unsigned lane = worker_index() % 32, piece = x_piece(2 * lane);
    const uint4 *x_from[2] = {fixed().x + x_start / 8 + piece, fixed().x + x_start / 8 + (piece ^ 1)};
    const float *x_scale = fixed().x_scale + x_start / LT_SCALE_BLOCK + lane / 8;
    int left = cols - 16 * lane, chunks = count_chunks(cols);
    float total[4] = {};
    auto load = [&](int i) {
        Chunk chunk;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            chunk.weights[r] = (reinterpret_cast<const uint4 *>(rows[r]) + lane)[32 * i],
            chunk.x[r] = x_from[r][64 * i];
            chunk.scale[r] = (reinterpret_cast<const float *>(scales[r]) + lane / 8)[4 * i];
        }
        chunk.x_scale = x_scale[4 * i];
        return chunk;
    };
    // Lanes beyond the row's end multiply whatever follows it, and drop the result.
    auto add = [&](const Chunk &chunk, int i) {
        uint4 u = chunk.weights[0], v = chunk.weights[1], low = chunk.x[0], high = chunk.x[1];
        uint32_t word[4][4] = {
            {u.x, v.x, low.x, low.y}, {u.y, v.y, low.z, low.w}, {u.z, v.z, high.x, high.y}, {u.w, v.w, high.z, high.w}};
        float sum[4] = {}, factor[2] = {chunk.scale[0] * chunk.x_scale, chunk.scale[1] * chunk.x_scale};
#pragma unroll
        for (auto &w : word)
            multiply_four(sum, w);
#pragma unroll
        for (int j = 0; j < 4; j++)
            asm("{\n.reg .pred p;\nsetp.lt.s32 p, %3, %4;\n@p fma.rn.f32 %0, %1, %2, %0;\n}"
                : "+f"(total[j])
                : "f"(sum[j]), "f"(factor[j / 2]), "r"(kChunk * i), "r"(left));
    };
    // A warp has too few neighbours to hide its loads behind their work.
    Chunk even = load(0);
    int i = 0;
#pragma unroll 1
    for (; i + 1 < chunks; i += 2) {
        Chunk odd = load(i + 1);
        add(even, i);
        if (i + 2 < chunks)
            even = load(i + 2);
        add(odd, i + 1);
    }
    if (i < chunks)
        add(even, i);
    // The diagonal of the even groups is in lanes 0, 9, 18 and 27, and that of the odd ones four lanes on.
    float2 own = lane & 4 ? float2{total[1], total[3]} : float2{total[0], total[2]};
    for (int step : {4, 9, 18})
        own.x += __shfl_xor_sync(kAllLanes, own.x, step), own.y += __shfl_xor_sync(kAllLanes, own.y, step);
    return own;
}

// Multiplies the block's `pairs` pairs of rows in each of `matrices`. The i-th takes x from i * x_stride on, and leaves
// sums[i][run][pair].
__device__ __forceinline__ void multiply(Reader &reader, int pairs, int cols, int matrices = 1, int x_start = 0,
                                         int x_stride = 0) {
    int scale_bytes = 16 * count_chunks(cols), next = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
#pragma unroll 1
    for (int i = 0; i < matrices; i++) {
#pragma unroll 1
        for (int done = 0; done < pairs; reader.release()) {
            Parcel parcel = reader.await();
            const uint8_t *at = shared_memory().ring + parcel.at, *rows = at + 4 * scale_bytes;
#pragma unroll 1
            for (; next < parcel.pairs; next += kWarps) {
                float2 sum = multiply_pair({rows + next * cols, rows + (parcel.pairs + next) * cols},
                                           {at + (next >= parcel.in_band[0]) * scale_bytes,
                                            at + (2 + (next >= parcel.in_band[1])) * scale_bytes},
                                           cols, x_start + i * x_stride);
                float *to = fixed().sums + 2 * i * pairs + done + next;
                if (threadIdx.x % 32 == 0)
                    to[0] = sum.x, to[pairs] = sum.y;
            }
            next -= parcel.pairs, done += parcel.pairs;
        }
    }
    sync_workers();
}

__device__ __forceinline__ float sum_of_warps(const float (&sums)[kWarps]) {
    float part[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float4 four = reinterpret_cast<const float4 *>(sums)[i];
        part[i] = (four.x + four.y) + (four.z + four.w);
    }
    return (part[0] + part[1]) + (part[2] + part[3]);
}

// Takes a vector times the norm's weights into x, and its product with a router's row, if there is one, into
// router_sums. Returns what the products are then to be multiplied by.
__device__ __forceinline__ float gather_normed(const uint32_t *from, int count, const float *weight, float eps,
                                               uint32_t stamp, const bf16 *router = nullptr) {
    unsigned thread = worker_index();
    float squares = 0, logit = 0, inverse_count = __fdividef(1, count);
    if (4 * thread < count) {
        uint2 row = router ? reinterpret_cast<const uint2 *>(router)[thread] : uint2{};
        float4 w = reinterpret_cast<const float4 *>(weight)[thread], v = receive(from + 4 * thread, stamp);
        float2 low = unpack_bf16(row.x), high = unpack_bf16(row.y);
        squares = v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        v = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
        logit = v.x * low.x + v.y * low.y + v.z * high.x + v.w * high.y;
        put_input(4 * thread, v);
    }
    // Each half of the warp finishes one of the sums.
    bool upper = thread & 16;
    float sum = warp_sum<16>((upper ? logit : squares) + __shfl_xor_sync(kAllLanes, upper ? squares : logit, 16));
    if (thread % 16 == 0)
        (upper ? fixed().router_sums : fixed().squares)[thread / 32] = sum;
    sync_workers();
    return rsqrtf(sum_of_warps(fixed().squares) * inverse_count + eps);
}

class Worker {
  public:
    __device__ __forceinline__ Worker(const Job &j, const Duty &d) : job(j), mail(*j.mail), duty(d) {}

    __device__ __forceinline__ void run() {
        bool owns_row = thread < duty.hidden.count;
        residual = owns_row ? job.p.residual[duty.hidden.first + thread] : 0;
#pragma unroll 1
        for (stamp = 1; stamp <= job.p.layer_count; stamp++) {
            thread = worker_index();
            run_attention(job.p.layers[stamp - 1]);
            thread = worker_index();
            run_ffn(job.p.layers[stamp - 1]);
        }
        if (owns_row)
            job.p.residual[duty.hidden.first + thread] = residual;
    }

  private:
    const Job &job;
    Mail &mail;
    const Duty &duty;
    Reader reader;
    int thread = threadIdx.x;
    uint32_t stamp;
    float residual; // of row duty.hidden.first + thread

    __device__ __forceinline__ void post_residual(uint32_t *box) const {
        if (thread < duty.hidden.count)
            post(box + duty.hidden.first + thread, residual, stamp);
    }

    __device__ __forceinline__ void project(Range rows, int cols, float factor, uint32_t *box) {
        multiply(reader, rows.count / 2, cols);
        if (thread < rows.count)
            post(box + rows.first + thread, fixed().sums[thread] * factor, stamp);
    }

    // The last warp is not needed to gather the query, so in a head's first block it rotates the rest of it.
    __device__ __forceinline__ void absorb(const uint32_t *query) {
        int lane = thread - (kWorkers - 32), column = 8 * lane;
        if (duty.slice == 0 && lane >= 0 && column < kRopeDim) {
            const uint32_t *from[2] = {query + kPlainDim + column,
                                       query + kPlainDim + partner_column(column, kRopeDim)};
            Letter letter[4];
            Eight eight[2];
            for (bool missing = true; missing;) {
                missing = false;
#pragma unroll
                for (int i = 0; i < 4; i++)
                    letter[i].look(from[i / 2] + i % 2 * 4);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    missing |= !letter[i].has(stamp);
            }
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float4 a = letter[2 * i].values(), b = letter[2 * i + 1].values();
                eight[i] = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
            }
            Eight turned = rotate(eight[0], eight[1], column, kRopeDim, job.p.interleaved, job.p.angles);
            const float *v = turned.v;
            post(&mail.absorbed[duty.head][kLatentDim + column], {v[0], v[1], v[2], v[3]}, stamp);
            post(&mail.absorbed[duty.head][kLatentDim + column + 4], {v[4], v[5], v[6], v[7]}, stamp);
        }
        gather<1>(query, kPlainDim, stamp);
        project(duty.slice_of(job, kLatentDim), kPlainDim, 1, mail.absorbed[duty.head]);
    }

    __device__ __forceinline__ void run_attention(const lt_solo_layer &layer) {
        post_residual(mail.before_attention);
        Range rows = duty.rows_of(layer.qkv);
        float factor = gather_normed(mail.before_attention, layer.qkv.cols, layer.attention_norm, job.p.eps, stamp);
        project(rows, layer.qkv.cols, factor, mail.qkv);
        if (layer.q_b.rows) {
            factor = gather_normed(mail.qkv, layer.q_b.cols, layer.q_norm, job.p.latent_eps, stamp);
            project(duty.rows_of(layer.q_b), layer.q_b.cols, factor, mail.query);
        }
        if (duty.head < kHeads)
            absorb((layer.q_b.rows ? mail.query : mail.qkv) + duty.head * (kPlainDim + kRopeDim));
        if (duty.part < duty.parts)
            attend(job, duty, layer, reader, stamp);
        if (duty.head < kHeads) {
            merge(job, duty, stamp);
            gather<1>(mail.mixed[duty.head], kLatentDim, stamp);
            project(duty.slice_of(job, kValueDim), kLatentDim, 1, mail.heads + duty.head * kValueDim);
        }
        gather<1>(mail.heads, kHeads * kValueDim, stamp);
        multiply(reader, duty.hidden.count / 2, kHeads * kValueDim);
        residual += fixed().sums[thread];
    }

    // The sure experts fill the time until the routed ones' weights arrive, and leave the input in x for them.
    __device__ __forceinline__ void run_ffn(const lt_solo_layer &layer) {
        post_residual(mail.before_ffn);
        Experts experts(job.p, layer);
        int dim = layer.gate_up.cols, width = layer.down.cols;
        Range inner = duty.part_of(width);
        bool routes = blockIdx.x < layer.router.rows;
        float factor =
            gather_normed(mail.before_ffn, dim, layer.ffn_norm, job.p.eps, stamp, routes ? router_row(layer) : nullptr);
        if (routes && thread == 0)
            post(mail.logits + blockIdx.x, sum_of_warps(fixed().router_sums) * factor, stamp);
#pragma unroll 1
        for (int routed = 0; routed < 2; routed++) {
            int count = routed ? experts.routed : experts.sure, x_start = layer.router.rows ? dim : 0;
            if (count == 0)
                continue;
            multiply(reader, inner.count, dim, count);
            int expert = thread / 32;
#pragma unroll 1
            for (int column = thread % 32; expert < count && column < inner.count; column += 32) {
                const float *sums = fixed().sums + 2 * expert * inner.count + column;
                post(mail.inner[routed] + expert * width + inner.first + column,
                     silu(sums[0] * factor) * sums[inner.count] * factor, stamp);
            }
            gather<kMostInner / 4 / kWorkers>(mail.inner[routed], count * width, stamp, x_start);
            multiply(reader, duty.hidden.count / 2, width, count, x_start, width);
#pragma unroll 2
            for (int i = 0; i < count && thread < duty.hidden.count; i++)
                residual += fixed().sums[i * duty.hidden.count + thread] * (routed ? fixed().pick_weight[i] : 1);
            if (!routed)
                sync_workers();
        }
    }
};

#endif

__global__ __launch_bounds__(kWorkers + 32, 1) void solo_kernel(const __grid_constant__ Job job) {
#if LT_HOPPER
    if (threadIdx.x < kParcels)
        fixed().landed[threadIdx.x].init(1), fixed().used[threadIdx.x].init(kWarps);
    fence_proxy_async();
    Duty duty(job);
    int pieces = (offsetof(Mail, parts) + duty.parts * sizeof(job.mail->parts[0])) / sizeof(uint4);
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < pieces; i += gridDim.x * blockDim.x)
        reinterpret_cast<uint4 *>(job.mail)[i] = {};
    cooperative_groups::this_grid().sync();
    if (__shfl_sync(kAllLanes, threadIdx.x / 32, 0) < kWarps)
        return Worker(job, duty).run();
    Producer fetcher(job, duty);
#pragma unroll 1
    for (int i = 0; i < job.p.layer_count; i++)
        fetcher.fetch_layer(job.p.layers[i], i + 1);
#endif
}

bool is_fp8(const lt_matrix &weight, int most_cols) {
    return weight.dtype == LT_FP8 && weight.rows % 2 == 0 && weight.cols % LT_SCALE_BLOCK == 0 &&
           weight.cols <= most_cols;
}

bool attention_fits(Context &ctx, const lt_solo_layer &l) {
    return lt_select_attention(gpu_of(ctx), lt_mla_shape(l.cache, kHeads, 0, {})).kernel != LT_ATTENTION_SM80_PAGED &&
           is_fp8(l.qkv, kMostHidden) && l.qkv.rows <= (int)LT_COUNT(Mail::qkv) &&
           (!l.q_b.rows || (is_fp8(l.q_b, kMostHidden) && l.q_b.rows == LT_COUNT(Mail::query))) &&
           is_fp8(l.absorb_key, kPlainDim) && l.absorb_key.count == kHeads && is_fp8(l.absorb_value, kLatentDim) &&
           l.absorb_value.rows == kValueDim && is_fp8(l.o, kHeads * kValueDim);
}

bool ffn_fits(const lt_solo_params &p, const lt_solo_layer &l, int blocks) {
    int sure = l.down.count - l.router.rows, most = l.router.rows ? LT_MAX(sure, p.route.routing.top_k - sure) : 1;
    int pairs = LT_CEIL_DIV(LT_MAX(l.down.cols, l.down.rows / 2), blocks), x_start = l.router.rows ? l.gate_up.cols : 0;
    return is_fp8(l.gate_up, kMostHidden) && !l.gate_up.limit && is_fp8(l.down, (kMostInner - x_start) / most) &&
           most <= kWarps && 2 * most * pairs <= kMostSums && l.router.rows <= kMostRouted && l.router.rows % 4 == 0;
}

} // namespace
} // namespace lt::solo

bool lt::run_solo(lt_backend *backend, const lt_solo_params *p) {
    using namespace solo;
    Context &ctx = enter(backend);
    int blocks = LT_MIN(LT_MIN(ctx.multiprocessors, kMostBlocks), p->layers[0].o.rows / 2);
    bool unrounded = ctx.options.activations == LT_ACTIVATIONS_AUTO || ctx.options.activations == LT_ACTIVATIONS_BF16;
    if (!unrounded || blocks < LT_MAX(4 * kHeads, kMostRouted) || ctx.workspace.scratch_bytes < sizeof(Mail))
        return false;
    for (int i = 0; i < p->layer_count; i++)
        if (!attention_fits(ctx, p->layers[i]) || !ffn_fits(*p, p->layers[i], blocks))
            return false;
    Job job{*p, static_cast<Mail *>(ctx.workspace.scratch), blocks < 8 * kHeads ? 2 : 3};
    // Blocks wait for each other, so all must be resident at once, which only a cooperative launch promises.
    void *arguments[] = {&job};
    configure_kernel(ctx, "solo", reinterpret_cast<const void *>(solo_kernel));
    check(ctx, cudaLaunchCooperativeKernel(solo_kernel, blocks, kWorkers + 32, arguments, sizeof(Shared), ctx.stream),
          "solo");
    return true;
}
