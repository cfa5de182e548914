// The order in which every card keeps MXFP4 weights, and how they are dequantised to BF16 and to FP8.
//
// A matrix is [block row][column block] chunks of 128 x 128 weights, each one flat copy. A chunk is values
// [row][group], 16 bytes each and swizzled against bank conflicts, and then scales [row][group]. Word q of a group
// holds the columns 8 n + 2 q in its nibbles n = 0 to 3, and their right-hand neighbours in the nibbles 4 to 7: that is
// lane q's share of a BF16 fragment. A scale is kept relative to the largest in its block row.
#pragma once

#include "kernels/cuda/ptx/common.cuh"
#include "kernels/nvfp4.h"

namespace lt {

constexpr int kMxValueBytes = LT_SCALE_BLOCK * LT_SCALE_BLOCK / 2;
constexpr int kMxChunkBytes = kMxValueBytes + LT_SCALE_BLOCK * LT_SCALE_BLOCK / LT_MXFP4_GROUP;

// The stored scale of the largest groups of a block row, and of those that hold only zeros.
constexpr int kMxTopScale = 254;

// What lt_matrix.scales holds for each block row.
struct alignas(4) MxBlockRow {
    uint8_t top;    // the largest scale, as E8M0
    uint8_t spread; // how many powers of two the smallest lies below it

    __device__ __forceinline__ static MxBlockRow at(const lt_matrix &weight, int block_row) {
        return reinterpret_cast<const MxBlockRow *>(weight.scales)[block_row];
    }
    // What sums of weights dequantised to BF16 must be multiplied by: lt_from_e8m0(top) / 2, in fewer instructions.
    __device__ __forceinline__ float factor() const {
        return top == LT_E8M0_NAN ? NAN : __uint_as_float(top ? top << 23 : 1 << 22) / 2;
    }
};

// Within a chunk.
__device__ __forceinline__ int mx_value_offset(int row, int group) {
    return (4 * row + (group ^ row / 2 % 4)) * 16;
}

__device__ __forceinline__ int mx_scale_offset(int row, int group) {
    return kMxValueBytes + 4 * row + group;
}

__device__ __forceinline__ uint8_t *mx_chunk(const lt_matrix &weight, int index, int row, int block) {
    size_t block_row = (size_t)index * lt_scale_rows(weight.rows) + row / LT_SCALE_BLOCK;
    return static_cast<uint8_t *>(weight.data) +
           (block_row * LT_CEIL_DIV(weight.cols, LT_SCALE_BLOCK) + block) * kMxChunkBytes;
}

// ---- To BF16, exactly ----

// One of a row's four scales, in both halves.
__device__ __forceinline__ __nv_bfloat162 dequant_mx_scale(uint32_t scales, int group) {
    uint32_t two = __byte_perm(scales, 0, group < 2 ? 0x4140 : 0x4342) << 7;
    auto both = reinterpret_cast<__nv_bfloat162 &>(two);
    return group % 2 ? __high2bfloat162(both) : __low2bfloat162(both);
}

// Nibbles n and n + 4. In BF16's places their bits give 2^-126 of the values, subnormals included.
template <bool kByMultiply = false>
__device__ __forceinline__ uint32_t unscaled_mx_pair(uint32_t word, int n) {
    uint32_t sizes = n < 2 ? shifted_left<kByMultiply>(word, 2) : word >> 6, two_pairs;
    uint32_t signs = n < 2 ? shifted_left<kByMultiply>(word, 8) : word;
    asm("lop3.b32 %0, %1, %2, 0x88008800, 0xE4;" : "=r"(two_pairs) : "r"(signs), "r"(sizes)); // selects bits
    return (n % 2 ? two_pairs : shifted_left<kByMultiply>(two_pairs, 4)) & 0x81C081C0;
}

template <bool kByMultiply = false>
__device__ __forceinline__ uint32_t dequant_mx_pair(uint32_t word, int n, __nv_bfloat162 scale) {
    uint32_t bits = unscaled_mx_pair<kByMultiply>(word, n);
    __nv_bfloat162 scaled = __hmul2(reinterpret_cast<__nv_bfloat162 &>(bits), scale);
    return reinterpret_cast<uint32_t &>(scaled);
}

// ---- To E5M2, exactly for the scales of one window ----

constexpr int kMxWindow = 27;
constexpr uint32_t kMxMarks = 0x40404040;
constexpr float kMxFp8Factor = 0x1p-12f; // besides the block row's

// The eight sizes under one scale, as negative bytes.
struct MxTable {
    uint32_t low, high;

    // `depth` is how far the scale lies below the top of the window.
    __device__ __forceinline__ static MxTable at(uint32_t depth) {
        return {0xF2F0EC80 - depth * 0x04040400, 0xFAF8F6F4 - depth * 0x04040404};
    }
    __device__ __forceinline__ static MxTable zeros() { return {0x80808080, 0x80808080}; }

    // The low four nibbles. `marks` is kMxMarks, kept in a register.
    // A selector with its top bit set gives the sign of the chosen byte in all eight bits, so the
    // second permutation marks the positive values.
    __device__ __forceinline__ uint32_t dequant(uint32_t nibbles, uint32_t marks) const {
        uint32_t negative, positives;
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(negative) : "r"(low), "r"(high), "r"(nibbles & 0x7777));
        asm("prmt.b32 %0, %1, %1, %2;" : "=r"(positives) : "r"(marks), "r"(nibbles));
        return negative - 2 * positives;
    }
};

// In an FP8 wgmma a lane takes a whole group, and so needs one table for a row. Activations are stored to match: this
// is the place of each of 128 columns.
__device__ __forceinline__ int mx_place(int column) {
    return column % 8 * 16 + column / 8;
}

} // namespace lt
