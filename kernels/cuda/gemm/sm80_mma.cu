// Portable W16A16, W8A16 and W4A16 GEMM for sm80 and later: dense, batched or grouped. A multi-stage cp.async pipeline
// feeds mma.sync, and weights are dequantised in registers. A and B are swapped: the weights are the instruction's
// 16-row operand and the tokens its 8-column one, so a single token wastes little.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/sm80_dequant.cuh"

namespace lt {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kLine = 128; // bytes of a row of x in shared memory

// A warp has kRowTiles x 16 weight rows and kTokenTiles x 8 tokens; kSplits warps share the same rows along K.
template <lt_dtype kType_, int kRowTiles_, int kTokenTiles_, int kSplits_, int kStages_>
struct Tiling {
    using W = Lines<kType_>;
    static constexpr bool kFp8 = kType_ == LT_FP8, kFine = kType_ == kFineFp8, kFourBit = W::kScaleWords > 0;
    static constexpr int kRowTiles = kRowTiles_, kTokenTiles = kTokenTiles_, kSplits = kSplits_, kStages = kStages_;
    static constexpr int kRows = kWarps / kSplits * kRowTiles * 16, kTokens = kTokenTiles * 8;
    static constexpr int kXLines = W::kCols * sizeof(bf16) / kLine; // to a line of weights
    static constexpr int kValueBytes = kSplits * kRows * W::kBytes, kScaleWords = kSplits * kRows * W::kScaleWords;
    static constexpr int kWeightBytes = kValueBytes + 4 * kScaleWords;
    static constexpr int kSumStride = kRows + 4;
    // The tall tile of eight tokens is for many short blocks, whose starts hide behind each other. 0 sets no bound.
    static constexpr int kBlocksPerMultiprocessor = kRowTiles == 2 && kTokenTiles == 1 ? 5 : 0;

    // A stage is weights [split][row][line], a 4-bit type's scales likewise, and x [split][x line][token][line].
    __host__ __device__ static int stage_bytes(int tokens) { return kWeightBytes + kSplits * kXLines * tokens * kLine; }
    __host__ __device__ static int steps(int cols) { return LT_CEIL_DIV(cols, kSplits * W::kCols); }
    // Before the stages lie FP8's scales for all of K, a row for each block of weight rows that the tile touches.
    static constexpr int kScaleRows = kFp8 ? 2 : kFine ? 4 : 0;
    __host__ __device__ static int scale_bytes(const lt_matrix &weight) {
        return LT_ROUND_UP(4 * kScaleRows * lt_fp8_scale_stride(&weight), kLine);
    }
};

struct Job : GemmProblem {
    int row_blocks, token_blocks;
    bool tokens_first; // neighbouring blocks share weights rather than tokens
    bool prefetch;     // the matrix is small enough to be drawn into L2 whole
};

__device__ __forceinline__ uint4 load_piece(const uint8_t *from) {
    return *reinterpret_cast<const uint4 *>(from);
}

// One block's tile. Rows of shared memory have their 16-byte pieces permuted to avoid bank conflicts.
template <typename T>
struct Tile {
    using W = typename T::W;
    static constexpr int kLinePieces = W::kBytes / 16, kWeightPieces = T::kSplits * kLinePieces;
    static constexpr int kWeightPasses = T::kRows * kWeightPieces / kThreads;
    static constexpr int kScalePasses = LT_CEIL_DIV(T::kScaleWords, kThreads);
    static constexpr int kXPieces = T::kSplits * T::kXLines * 8,
                         kXPasses = LT_CEIL_DIV(T::kTokens * kXPieces, kThreads);

    const Job &job;
    Group group;
    int row_block, stage_tokens, row_pieces;
    float *scales;       // FP8's, [scale_row][lt_fp8_scale_stride]
    float row_factor[2]; // a 4-bit type's, for the low and the high eight rows of each row tile
    uint8_t *stages;
    const uint8_t *weight_from[kWeightPasses], *scale_from[LT_MAX(kScalePasses, 1)], *x_from[kXPasses];
    Destination own_destination; // of token threadIdx.x
    float sum[T::kRowTiles][T::kTokenTiles][4] = {};

    __device__ __forceinline__ Tile(const Job &j, Group g, int block, uint8_t *memory)
        : job(j), group(g), row_block(block), stage_tokens(min(j.p.rows, T::kTokens)),
          row_pieces(W::row_pieces(j.p.weight.cols)), scales(reinterpret_cast<float *>(memory)),
          stages(memory + T::scale_bytes(j.p.weight)) {}

    __device__ __forceinline__ static int weight_place(int split, int row, int piece) {
        return (split * T::kRows + row) * W::kBytes + (T::kFourBit ? piece : piece ^ row % 2 * 4) * 16;
    }
    // `piece` counts through a whole step.
    __device__ __forceinline__ int x_place(int token, int piece) const {
        int flip = T::kFourBit ? token % 2 + piece / 8 % 2 * 2 : token % 2 * (T::kScaleRows ? 1 : 4);
        return T::kWeightBytes + (piece / 8 * stage_tokens + token) * kLine + (piece % 8 ^ flip) * 16;
    }

    // A gated row tile is eight gate rows and their up rows.
    __device__ __forceinline__ int weight_row(int row) const {
        int rows = job.p.weight.rows;
        if (!job.p.gated)
            return min(row_block * T::kRows + row, rows - 1);
        return min(row_block * (T::kRows / 2) + row / 16 * 8 + row % 8, rows / 2 - 1) + row / 8 % 2 * (rows / 2);
    }

    __device__ __forceinline__ int block_row(int high) const {
        return group.expert * lt_scale_rows(job.p.weight.rows) + weight_row(8 * high) / LT_SCALE_BLOCK;
    }

    // Which row of `scales` serves a row of the tile; and a row of the tile that it serves.
    __device__ __forceinline__ int scale_row(int row) const {
        return T::kFp8 ? row / 8 % 2 : job.p.gated ? row / 64 * 2 + row / 8 % 2 : row / 32;
    }
    __device__ __forceinline__ int row_under(int scale_row) const {
        return T::kFp8 || job.p.gated ? scale_row / 2 * 64 + scale_row % 2 * 8 : 32 * scale_row;
    }

    __device__ __forceinline__ void open_weights() {
        const lt_matrix &weight = job.p.weight;
#pragma unroll
        for (int i = 0; i < kWeightPasses; i++)
            weight_from[i] =
                W::first_piece(weight, group.expert, weight_row((i * kThreads + threadIdx.x) / kWeightPieces),
                               threadIdx.x % kLinePieces);
        if constexpr (T::kFourBit) {
#pragma unroll
            for (int i = 0, word = threadIdx.x; i < kScalePasses; i++, word += kThreads)
                scale_from[i] = W::first_scales(weight, group.expert, weight_row(word / W::kScaleWords % T::kRows),
                                                word % W::kScaleWords);
            row_factor[0] = W::factor(job, group.expert, block_row(0)),
            row_factor[1] = W::factor(job, group.expert, block_row(1));
        }
        int stride = lt_fp8_scale_stride(&weight);
#pragma unroll
        for (int r = 0; r < T::kScaleRows; r++) {
            size_t from = group.expert * lt_fp8_scale_rows(&weight) +
                          weight_row(row_under(r)) / (T::kFine ? LT_FINE_SCALE_BLOCK : LT_SCALE_BLOCK);
            for (int i = 4 * threadIdx.x; i < stride; i += 4 * kThreads)
                cp_async(shared_address(scales + r * stride + i), weight.scales + from * stride + i);
        }
#if LT_HOPPER
        constexpr int kStaged = T::kStages * kWeightPieces;
        if (!T::kFourBit && job.prefetch && group.first == 0 && threadIdx.x < T::kRows && row_pieces > kStaged)
            tma_prefetch_l2(W::first_piece(weight, group.expert, weight_row(threadIdx.x), kStaged),
                            16 * (row_pieces - kStaged));
#endif
    }

    __device__ __forceinline__ void open_x() {
        auto x = static_cast<const bf16 *>(job.p.x) + group.expert * job.p.x_matrix_stride;
        own_destination.row = row_of(job, group, min((int)threadIdx.x, group.size - 1));
#pragma unroll
        for (int i = 0; i < kXPasses; i++) {
            int token = min((i * kThreads + (int)threadIdx.x) / kXPieces, group.size - 1);
            x_from[i] =
                reinterpret_cast<const uint8_t *>(x + row_of(job, group, token) / job.x_divisor * job.p.x_stride);
        }
    }

    __device__ __forceinline__ uint8_t *stage(int step) const {
        return stages + step % T::kStages * T::stage_bytes(stage_tokens);
    }

    __device__ __forceinline__ void load_weights(int step) {
        int piece = threadIdx.x % kWeightPieces, line = step * T::kSplits + piece / kLinePieces;
        bool inside = step * kWeightPieces + piece < row_pieces;
#pragma unroll
        for (int i = 0; i < kWeightPasses; i++) {
            int to =
                weight_place(piece / kLinePieces, (i * kThreads + threadIdx.x) / kWeightPieces, piece % kLinePieces);
            cp_async(shared_address(stage(step)) + to, weight_from[i] + (inside ? line * W::kStride : 0), inside);
        }
        if constexpr (T::kFourBit) {
#pragma unroll
            for (int i = 0, word = threadIdx.x; i < kScalePasses; i++, word += kThreads) {
                line = step * T::kSplits + word / (T::kRows * W::kScaleWords);
                if (word < T::kScaleWords && line * kLinePieces < row_pieces)
                    cp_async_4(stage(step) + T::kValueBytes + 4 * word, scale_from[i] + line * W::kScaleStride);
            }
        }
    }

    __device__ __forceinline__ void load_x(int step) {
        int piece = threadIdx.x % kXPieces, byte = (step * kXPieces + piece) * 16;
        bool inside = byte < 2 * job.p.weight.cols;
#pragma unroll
        for (int i = 0; i < kXPasses; i++)
            if (int token = (i * kThreads + threadIdx.x) / kXPieces; token < group.size)
                cp_async(shared_address(stage(step)) + x_place(token, piece), x_from[i] + (inside ? byte : 0), inside);
    }

    __device__ __forceinline__ static int split() {
        return threadIdx.x / 32 % T::kSplits;
    }
    __device__ __forceinline__ static int first_row() {
        return threadIdx.x / 32 / T::kSplits * T::kRowTiles * 16;
    }

    // Adds half a line of this warp's rows.
    __device__ __forceinline__ void multiply_half(int step, int half, float (&into)[T::kRowTiles][T::kTokenTiles][4]) {
        constexpr int kSteps = W::kPairs / 2;
        int g = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
        uint32_t a[T::kRowTiles][kSteps][4];
#pragma unroll
        for (int i = 0; i < 2 * T::kRowTiles; i++) {
            int row = first_row() + 8 * i + g;
            uint4 piece = load_piece(stage(step) + weight_place(split(), row, W::piece(half, quad)));
            uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
            auto line_scales = reinterpret_cast<const uint32_t *>(stage(step) + T::kValueBytes) +
                               (split() * T::kRows + row) * W::kScaleWords;
#pragma unroll
            for (int pair = 0; pair < W::kPairs; pair++)
                a[i / 2][pair / 2][i % 2 + pair % 2 * 2] = W::dequant(words, line_scales, half, quad, pair);
            if constexpr (T::kFine) {
                const lt_matrix &weight = job.p.weight;
                int block =
                    min(4 * (step * T::kSplits + split()) + 2 * half + quad / 2, weight.cols / LT_FINE_SCALE_BLOCK - 1);
                uint32_t scale = fine_scale_pair(scales[scale_row(row) * lt_fp8_scale_stride(&weight) + block]);
#pragma unroll
                for (int pair = 0; pair < W::kPairs; pair++)
                    a[i / 2][pair / 2][i % 2 + pair % 2 * 2] =
                        apply_fine_scale(a[i / 2][pair / 2][i % 2 + pair % 2 * 2], scale);
            }
        }
#pragma unroll
        for (int n = 0; n < T::kTokenTiles; n++) {
            if (n > 0 && 2 * n == T::kTokenTiles && group.size <= 8 * n)
                break;
            int token = min(8 * n + g, group.size - 1);
#pragma unroll
            for (int k = 0; k < kSteps; k += 2) {
                int piece = split() * T::kXLines * 8 + W::x_piece(half, quad, k / 2);
                uint4 b = W::arrange(load_piece(stage(step) + x_place(token, piece)));
#pragma unroll
                for (int r = 0; r < T::kRowTiles; r++) {
                    mma_bf16(into[r][n], a[r][k], b.x, b.y);
                    mma_bf16(into[r][n], a[r][k + 1], b.z, b.w);
                }
            }
        }
    }

    __device__ __forceinline__ void multiply(int step) {
        int line = step * T::kSplits + split();
        if (line * kLinePieces >= row_pieces)
            return;
        if (!T::kFp8) {
            multiply_half(step, 0, sum), multiply_half(step, 1, sum);
            return;
        }
        float block[T::kRowTiles][T::kTokenTiles][4] = {};
        multiply_half(step, 0, block), multiply_half(step, 1, block);
        float scale[2] = {scales[line] * kFp8Factor, scales[lt_scale_stride(job.p.weight.cols) + line] * kFp8Factor};
#pragma unroll
        for (int i = 0; i < T::kRowTiles * T::kTokenTiles * 4; i++) {
            int r = i / 4 / T::kTokenTiles, n = i / 4 % T::kTokenTiles;
            sum[r][n][i % 4] += block[r][n][i % 4] * scale[i % 4 / 2];
        }
    }

    // The sums meet in shared memory as [split][token][row], and leave eight columns at a time.
    __device__ __forceinline__ void store() {
        auto sums = reinterpret_cast<float *>(stages);
        __shared__ Destination destination[T::kTokens];
        if (threadIdx.x < group.size)
            destination[threadIdx.x] = own_destination;
#pragma unroll
        for (int i = 0; i < T::kRowTiles * T::kTokenTiles * 4; i++) {
            int r = i / 4 / T::kTokenTiles, n = i / 4 % T::kTokenTiles;
            int token = 8 * n + threadIdx.x % 4 * 2 + i % 2,
                row = first_row() + 16 * r + i % 4 / 2 * 8 + threadIdx.x % 32 / 4;
            if (token < group.size)
                sums[(split() * stage_tokens + token) * T::kSumStride + row] =
                    sum[r][n][i % 4] * (T::kFourBit ? row_factor[i % 4 / 2] : 1);
        }
        __syncthreads();
        auto total = [&](int token, int row) {
            Eight eight = Eight::load(sums + token * T::kSumStride + row);
#pragma unroll
            for (int s = 1; s < T::kSplits; s++)
                eight += Eight::load(sums + (s * stage_tokens + token) * T::kSumStride + row);
            return eight;
        };
        const lt_linear_params &p = job.p;
        int eights = T::kRows / 8 >> p.gated, width = p.weight.rows >> p.gated;
        for (int item = threadIdx.x; item < group.size * eights; item += kThreads) {
            int token = (item << p.gated) / (T::kRows / 8), eight = item & (eights - 1);
            int column = (row_block * eights + eight) * 8, row = destination[token].row;
            Eight value = total(token, 8 * eight << p.gated);
            if (p.gated)
                value = swiglu(value, total(token, 16 * eight + 8), p.weight.limit);
            value = value * destination[token].weight;
            int64_t start = row * p.out_stride + group.expert * p.out_matrix_stride;
            if (!p.out_f32 && !p.bias && column + 8 <= width) {
                value.store(static_cast<bf16 *>(p.out) + start + column);
                continue;
            }
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (column + i < width)
                    store_one(p, start, column + i, value.v[i]);
        }
    }
};

template <typename T>
__global__ __launch_bounds__(kThreads,
                             T::kBlocksPerMultiprocessor) void mma_gemm_kernel(const __grid_constant__ Job job) {
    extern __shared__ __align__(128) uint8_t memory[];
    gemm_prologue(job);

    int row_block = job.tokens_first ? blockIdx.x / job.token_blocks : blockIdx.x % job.row_blocks;
    int token_block = job.tokens_first ? blockIdx.x % job.token_blocks : blockIdx.x / job.row_blocks;
    Group group{(int)blockIdx.y, token_block * T::kTokens, min(T::kTokens, job.p.rows - token_block * T::kTokens)};
    if (job.routing.count)
        group = find_group(job.routing, T::kTokens, token_block);
    if (group.size == 0)
        return pdl_wait();

    // The first weights are on their way while the previous kernel is still running.
    Tile<T> tile(job, group, row_block, memory);
    int steps = T::steps(job.p.weight.cols);
    tile.open_weights();
    for (int step = 0; step < min(T::kStages, steps); step++)
        tile.load_weights(step);
    tile.open_x();
    pdl_wait();
    for (int step = 0; step < T::kStages; step++) {
        if (step < steps)
            tile.load_x(step);
        cp_async_commit();
    }
    tile.own_destination.weight = job.weighted ? job.routing.weight[tile.own_destination.row] : 1;
    for (int step = 0; step < steps; step++) {
        cp_async_wait<T::kStages - 1>();
        __syncthreads();
        tile.multiply(step);
        __syncthreads();
        if (step + T::kStages < steps)
            tile.load_weights(step + T::kStages), tile.load_x(step + T::kStages);
        cp_async_commit();
    }
    tile.store();
}

template <typename T>
void launch_tiling(Context &ctx, const GemmProblem &problem) {
    constexpr size_t kPrefetchBytes = 24 << 20;
    const lt_linear_params &p = problem.p;
    bool routed = problem.routing.count;

    Job job{problem};
    job.row_blocks = LT_CEIL_DIV(p.weight.rows, T::kRows);
    job.token_blocks = routed ? lt_gemm_max_m_tiles(shape_of(problem), T::kTokens) : LT_CEIL_DIV(p.rows, T::kTokens);
    job.tokens_first = !routed && p.rows < p.weight.rows / 2;
    job.prefetch = !routed && matrix_bytes(p.weight) * p.weight.count <= kPrefetchBytes;

    int tokens = LT_MIN(p.rows, T::kTokens);
    int pipeline = LT_MIN(T::kStages, T::steps(p.weight.cols)) * T::stage_bytes(tokens);
    int sums = T::kSplits * tokens * T::kSumStride * sizeof(float);
    Shape shape{dim3(job.row_blocks * job.token_blocks, routed ? 1 : p.weight.count), kThreads,
                (size_t)T::scale_bytes(p.weight) + LT_MAX(pipeline, sums)};
    launch(ctx, "mma.sync GEMM", mma_gemm_kernel<T>, shape, job);
}

template <lt_dtype kType, int kTokenTiles>
auto small_tile_launcher(int k_splits) {
    return k_splits == 1   ? launch_tiling<Tiling<kType, 1, kTokenTiles, 1, 4>>
           : k_splits == 2 ? launch_tiling<Tiling<kType, 1, kTokenTiles, 2, 4>>
                           : launch_tiling<Tiling<kType, 1, kTokenTiles, 4, 4>>;
}

template <lt_dtype kType>
auto launcher_for(const lt_gemm_plan &plan) {
    if (plan.tile_m == 32)
        return plan.k_splits == 4 ? launch_tiling<Tiling<kType, 2, 4, 4, 2>> : launch_tiling<Tiling<kType, 2, 4, 2, 3>>;
    if (plan.tile_m <= 16 && plan.tile_n == 128)
        return plan.tile_m == 8 ? launch_tiling<Tiling<kType, 2, 1, 1, 2>> : launch_tiling<Tiling<kType, 2, 2, 1, 3>>;
    return plan.tile_m == 8    ? small_tile_launcher<kType, 1>(plan.k_splits)
           : plan.tile_m == 16 ? small_tile_launcher<kType, 2>(plan.k_splits)
                               : launch_tiling<Tiling<kType, 2, 8, 1, 3>>;
}

} // namespace

void mma_gemm(Context &ctx, const GemmProblem &problem, const lt_gemm_plan &plan) {
    if (lt_has_fine_scales(&problem.p.weight))
        return launcher_for<kFineFp8>(plan)(ctx, problem);
    switch (problem.p.weight.dtype) {
    case LT_FP8:
        return launcher_for<LT_FP8>(plan)(ctx, problem);
    case LT_NVFP4:
        return launcher_for<LT_NVFP4>(plan)(ctx, problem);
    case LT_MXFP4:
        return launcher_for<LT_MXFP4>(plan)(ctx, problem);
    default:
        return launcher_for<LT_BF16>(plan)(ctx, problem);
    }
}

} // namespace lt
