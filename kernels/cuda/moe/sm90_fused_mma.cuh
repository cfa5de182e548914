// The fused MoE kernel's consumer and epilogue warps.
#pragma once

#include "kernels/cuda/moe/sm90_fused_job.cuh"

#if LT_HOPPER
namespace lt::fused {

// The compiler may not keep what follows from this between runs of tiles. It would spill that, and reload it at every
// stage.
__device__ __forceinline__ int fresh_lane() {
    int lane = threadIdx.x % 32;
    asm volatile("" : "+r"(lane));
    return lane;
}

// A warp's work on one block: eight rows of each half by 128 columns. sum[n][2 half + c] is row lane / 4 for token
// 8 n + 2 (lane % 4) + c.
template <lt_dtype kType, int kTokenTiles>
struct Fp4Consumer {
    uint32_t values, scales, half_bytes, value_bytes, x[kTokenTiles];

    __device__ __forceinline__ Fp4Consumer(const Part &part, int row_tile, int block, int capacity, uint32_t x_start)
        : half_bytes(part.half_bytes()), value_bytes(part.value_bytes) {
        int lane = fresh_lane();
        values =
            block * part.value_bytes + Fragments<kType>::value_offset(8 * row_tile + Fragments<kType>::value_row());
        scales = part.stage_blocks * part.value_bytes + block * part.scale_bytes +
                 (8 * row_tile + lane / 4) * row_scale_bytes(kType);
#pragma unroll
        for (int n = 0; n < kTokenTiles; n++)
            x[n] = x_start + min(8 * n + lane % 8, capacity - 1) * part.x_row_bytes() + lane / 8 * 16;
    }
    // Takes the first `groups` groups of 32 columns of the warp's first or second block.
    __device__ __forceinline__ void add(uint32_t stage, int second, float (&sum)[kTokenTiles][4],
                                        int groups = 4) const {
        uint32_t of_values = stage + second * value_bytes,
                 of_scales = stage + second * (value_bytes / (kRowValueBytes / row_scale_bytes(kType)));
        Fragments<kType> weights;
        weights.load(0, of_values + values, of_scales + scales);
        weights.load(1, of_values + half_bytes + values, of_scales + half_bytes + scales);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i > 0 && i >= groups)
                break;
            uint32_t a[2][4], b[4];
            if constexpr (kType == LT_MXFP4)
                weights.unscaled(i, a);
            else
                weights.template dequant<true>(i, a);
#pragma unroll
            for (int n = 0; n < kTokenTiles; n++) {
                ldmatrix_x4(b, stage + x[n] + 256 * second + 64 * i);
                if constexpr (kType == LT_MXFP4)
                    weights.add_group(sum[n], i, a, b);
                else
                    mma_bf16(sum[n], a[0], b[0], b[1]), mma_bf16(sum[n], a[1], b[2], b[3]);
            }
        }
    }
};

// A lane has 32 neighbouring columns of both operands. The second 128 bytes of x have their pieces permuted.
template <bool kFine, int kTokenTiles>
struct Fp8Consumer {
    uint32_t values, first_scale, half_bytes, x[kTokenTiles];

    __device__ __forceinline__ Fp8Consumer(const Part &part, int row_tile, int split, int capacity, uint32_t x_start)
        : half_bytes(part.half_bytes()) {
        int lane = fresh_lane(), g = lane / 4, quad = lane % 4;
        first_scale = kFine ? (split * part.fine_scale_rows() + row_tile / 4) * 8 + quad : 2 * split;
        values = split * part.value_bytes + lt_plane_offset(8 * row_tile + g, 32 * quad);
#pragma unroll
        for (int n = 0; n < kTokenTiles; n++)
            x[n] = x_start + min(8 * n + g, capacity - 1) * part.x_row_bytes() + 64 * quad;
    }
    __device__ __forceinline__ void add(uint32_t stage, const float *scale, float (&sum)[kTokenTiles][4]) const {
        float block[kTokenTiles][4] = {};
        scale += first_scale;
        uint32_t fine[2] = {kFine ? fine_scale_pair(scale[0]) : 0, kFine ? fine_scale_pair(scale[4]) : 0};
#pragma unroll
        for (int piece = 0; piece < 2; piece++) {
            uint32_t low[4], high[4], at = stage + (values ^ 16 * piece);
            ld_shared_v4(low, at), ld_shared_v4(high, at + half_bytes);
#pragma unroll
            for (int k = 0; k < 4; k += 2) {
                uint32_t a[2][4], b[4];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    a[i][0] = dequant_fp8<0>(low[k + i]), a[i][1] = dequant_fp8<0>(high[k + i]);
                    a[i][2] = dequant_fp8<1>(low[k + i]), a[i][3] = dequant_fp8<1>(high[k + i]);
#pragma unroll
                    for (int j = 0; kFine && j < 4; j++)
                        a[i][j] = apply_fine_scale(a[i][j], fine[j % 2]);
                }
#pragma unroll
                for (int n = 0; n < kTokenTiles; n++) {
                    ld_shared_v4(b, stage + x[n] + (32 * piece ^ (threadIdx.x & 2) * 16) + 8 * k);
                    auto &into = kFine ? sum[n] : block[n];
                    mma_bf16(into, a[0], b[0], b[1]), mma_bf16(into, a[1], b[2], b[3]);
                }
            }
        }
        if (kFine)
            return;
        float2 both = *reinterpret_cast<const float2 *>(scale);
#pragma unroll
        for (int i = 0; i < 4 * kTokenTiles; i++)
            sum[i / 4][i % 4] += block[i / 4][i % 4] * ((i % 4 < 2 ? both.x : both.y) * kFp8Factor);
    }
};

// Takes `tile`, and leaves the next one there. Setting up costs as much as a block, so with up to eight tokens it goes
// on through all such tiles of the same matrix. Tokens past a group's size are whatever the stage held, and are
// dropped. The sums meet in shared memory as [split][token][half][row].
template <lt_dtype kType, int kTokenTiles>
__device__ __forceinline__ void multiply_tiles(const Job &job, Pipeline &pipe, const Part &part,
                                               QueueEntry::Tile &tile) {
    int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), g = fresh_lane() / 4, quad = fresh_lane() % 4;
    int row_tile = warp & (part.row_tiles - 1), split = warp >> (31 - __clz(part.row_tiles)),
        block = split * part.depth;
    constexpr bool kIsFp8 = kType == LT_FP8 || kType == kFineFp8;
    std::conditional_t<kIsFp8, Fp8Consumer<kType == kFineFp8, kTokenTiles>, Fp4Consumer<kType, kTokenTiles>> consumer(
        part, row_tile, block, job.capacity, job.x_offset + 256 * block);
    int stride = part.sum_stride(), own_part = tile.part, step = part.stage_blocks, most = 4 * part.depth;
    float *to = pipe.sums() + (split * job.capacity + 2 * quad) * stride + 8 * row_tile + g;
    do {
        bool has_rows = tile.row_block * part.row_tiles + row_tile < part.real_row_tiles;
        int groups = __shfl_sync(kAllLanes, has_rows ? part.real_groups - 4 * block : 0, 0);
        float sum[kTokenTiles][4] = {};
#pragma unroll 1
        for (int left = part.column_blocks; left > 0; left -= step, groups -= 4 * step, pipe.advance()) {
            uint32_t stage = shared_address(pipe.weights());
            pipe.full().wait(pipe.round);
            if constexpr (kIsFp8) {
                if (groups > 0)
                    consumer.add(stage, pipe.control().scale[pipe.stage], sum);
            } else if (int own = min(groups, most); own == 8 && kTokenTiles == 1) { // in one piece, if registers allow
                consumer.add(stage, 0, sum), consumer.add(stage, 1, sum);
            } else {
                int second = 0;
#pragma unroll 1
                for (; own >= 4; own -= 4)
                    consumer.add(stage, second++, sum);
                if (own > 0)
                    consumer.add(stage, second, sum, own);
            }
            pipe.empty().arrive_warp();
        }
        pipe.control().sums_empty.wait(pipe.turn - 1);
#pragma unroll
        for (int i = 0; i < 4 * kTokenTiles; i++)
            if (int token = i / 4 * 8 + i % 2; token + 2 * quad < tile.group_rows.size)
                to[token * stride + i % 4 / 2 * 8 * part.row_tiles] = sum[i / 4][i % 4];
        pipe.control().sums_full.arrive_warp();
        pipe.turn++, tile = pipe.await_tile();
    } while (kTokenTiles == 1 && __all_sync(kAllLanes, tile.part == own_part && tile.group_rows.size - 1u < 8));
}

// Which of a busy expert's tokens share a group varies from run to run, so every width must add in the same order.
template <lt_dtype kType, int kTokens>
__device__ __forceinline__ void multiply_type(const Job &job, Pipeline &pipe, const Part &part,
                                              QueueEntry::Tile &tile) {
    int size = __shfl_sync(kAllLanes, tile.group_rows.size, 0);
    if (size <= 8)
        multiply_tiles<kType, 1>(job, pipe, part, tile);
    else if (size <= 16 || kTokens == 16)
        multiply_tiles<kType, 2>(job, pipe, part, tile);
    else
        multiply_tiles<kType, kTokens / 8>(job, pipe, part, tile);
}

// The weights have the type kOnly if the groups are wide.
template <int kTokens, lt_dtype kOnly>
__device__ __forceinline__ void run_consumer(const Job &job, Pipeline pipe) {
    for (QueueEntry::Tile tile = pipe.await_tile(); tile.group_rows.size;) {
        const Part &part = job.part[__shfl_sync(kAllLanes, tile.part, 0)];
        lt_dtype type = kTokens == kWide ? kOnly : kernel_type(part.weight);
        if (type == LT_FP8)
            multiply_type<LT_FP8, kTokens>(job, pipe, part, tile);
        else if (type == kFineFp8)
            multiply_type<kFineFp8, kTokens>(job, pipe, part, tile);
        else if (type == LT_NVFP4)
            multiply_type<LT_NVFP4, kTokens>(job, pipe, part, tile);
        else
            multiply_type<LT_MXFP4, kTokens>(job, pipe, part, tile);
    }
}

__device__ __forceinline__ float row_factor(lt_dtype type, const uint32_t &entry) {
    return type == LT_FP8     ? 1
           : type == LT_NVFP4 ? __uint_as_float(entry) * kFp4Factor
                              : reinterpret_cast<const MxBlockRow &>(entry).factor();
}

// Zeroes the hidden channels that no tile writes, because their weights are only padding.
__device__ __forceinline__ void clear_padding(const Job &job, const Part &part, const QueueEntry &entry, int size) {
    int first = part.first_row(part.row_blocks, 0), thread = threadIdx.x % (32 * kEpilogueWarps);
#pragma unroll 1
    for (int column = first + thread % 8 * 8; column < part.weight.rows / 2; column += 64)
#pragma unroll 1
        for (int token = thread / 8; token < size; token += 4 * kEpilogueWarps)
            *reinterpret_cast<uint4 *>(job.hidden + (size_t)entry.slot[token] * job.hidden_stride + column) = {};
}

// A thread takes eight of a token's results at a time.
__device__ __forceinline__ void run_epilogue(const Job &job, Pipeline pipe) {
    int thread = threadIdx.x % (32 * kEpilogueWarps);
    for (QueueEntry::Tile tile; (tile = pipe.await_tile()).group_rows.size; pipe.turn++) {
        const Part &part = job.part[tile.part];
        const QueueEntry &entry = pipe.entry();
        int shift = 32 - __clz(part.row_tiles) - part.gated, stride = part.sum_stride();
        pipe.control().sums_full.wait(pipe.turn);
        auto total = [&](int token, int eight) {
            const float *from = pipe.sums() + token * stride + 8 * eight;
            Eight sum = Eight::load(from);
#pragma unroll 1
            for (int split = 1; split < part.splits; split++)
                sum += Eight::load(from + split * job.capacity * stride);
            return sum * row_factor(part.weight.dtype, entry.block_row[eight >= part.row_tiles]);
        };
#pragma unroll 1
        for (int item = thread; item < tile.group_rows.size << shift; item += 32 * kEpilogueWarps) {
            int token = item >> shift, eight = item - (token << shift);
            size_t slot = entry.slot[token], column = part.first_row(tile.row_block, 0) + 8 * eight;
            if (part.gated)
                (swiglu(total(token, eight), total(token, eight + part.row_tiles), part.weight.limit) * kHiddenLift)
                    .store(job.hidden + slot * job.hidden_stride + column);
            else
                (total(token, eight) * (entry.weight[token] * (1 / kHiddenLift)))
                    .store(job.out + slot * part.weight.rows + column);
        }
        if (part.gated && tile.row_block == part.row_blocks - 1)
            clear_padding(job, part, entry, tile.group_rows.size);
        pipe.control().sums_empty.arrive_warp();
        if (part.gated && thread % 32 == 0)
            asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(job.progress->gate_stores + tile.group) : "memory");
    }
}

} // namespace lt::fused
#endif
