// Weight loading and dequantisation for sm80_mma.cu, by type. A weight row is read in lines of up to 128 bytes, a
// quarter of each by one lane. K is permuted into the order that is cheapest to load and dequantise: half a line gives
// kPairs BF16 pairs, which match, one to one, the words of the lane's 16-byte pieces of x.
#pragma once

#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/quant/mxfp4_layout.cuh"
#include "kernels/cuda/quant/nvfp4_layout_cublas.cuh"

namespace lt {

template <lt_dtype kType>
struct Lines;

// Row-major weights. Each half of a line has a piece for the lane.
template <int kValueBytes>
struct PlainLines {
    static constexpr int kBytes = 128, kStride = kBytes, kCols = kBytes / kValueBytes, kPairs = 8 / kValueBytes;
    static constexpr int kScaleWords = 0;

    __host__ __device__ static int row_pieces(int cols) { return cols * kValueBytes / 16; }
    __device__ static const uint8_t *first_piece(const lt_matrix &weight, int index, int row, int piece) {
        return static_cast<const uint8_t *>(weight.data) +
               ((size_t)index * weight.rows + row) * weight.cols * kValueBytes + 16 * piece;
    }
    __device__ static int piece(int half, int quad) { return 4 * half + quad; }
    // Of the line's pieces of x.
    __device__ static int x_piece(int half, int quad, int i) { return (4 * half + quad) * (kPairs / 4) + i; }
    __device__ static uint4 arrange(uint4 x) { return x; }
};

template <>
struct Lines<LT_BF16> : PlainLines<2> {
    __device__ static uint32_t dequant(const uint32_t (&words)[4], const uint32_t *, int, int, int pair) {
        return words[pair];
    }
};

template <>
struct Lines<LT_FP8> : PlainLines<1> {
    __device__ static uint32_t dequant(const uint32_t (&words)[4], const uint32_t *, int, int, int pair) {
        return pair % 2 ? dequant_fp8<1>(words[pair / 2]) : dequant_fp8<0>(words[pair / 2]);
    }
};

template <>
struct Lines<kFineFp8> : Lines<LT_FP8> {};

// The lane's one piece holds 32 neighbouring columns. Each line comes with kScaleWords words of scales.
struct FourBitLines {
    static constexpr int kBytes = 64, kCols = LT_SCALE_BLOCK, kPairs = 8;

    __host__ __device__ static int row_pieces(int cols) { return LT_CEIL_DIV(cols, kCols) * 4; }
    __device__ static int piece(int, int quad) { return quad; }
    __device__ static int x_piece(int half, int quad, int i) { return 4 * quad + 2 * half + i; }
};

// In the order of quant/nvfp4_layout_cublas.cuh.
template <>
struct Lines<LT_NVFP4> : FourBitLines {
    static constexpr int kStride = kBytes, kScaleWords = 2, kScaleStride = 1024;

    __device__ static TiledFp4 tiled(const lt_matrix &weight, int index) {
        return {fp4_data(weight, index), weight.rows, weight.cols};
    }
    __device__ static const uint8_t *first_piece(const lt_matrix &weight, int index, int row, int piece) {
        return tiled(weight, index).values_at(row, 2 * piece);
    }
    __device__ static const uint8_t *first_scales(const lt_matrix &weight, int index, int row, int word) {
        return tiled(weight, index).scale_at(row, 4 * word);
    }
    // Bits put in BF16's places give 2^-120 of an E4M3 value and 2^-126 of an E2M1 value, subnormals included. The
    // scales are raised as far as they can go, and 2^8 remains.
    __device__ static float factor(const GemmProblem &job, int index, int block_row) {
        return 0x1p8f * job.p.weight.scales[block_row] * (job.x_rounded ? job.p.weight.input_scales[index] : 1);
    }
    __device__ static uint32_t multiply(uint32_t a, uint32_t b) {
        __nv_bfloat162 product = __hmul2(reinterpret_cast<__nv_bfloat162 &>(a), reinterpret_cast<__nv_bfloat162 &>(b));
        return reinterpret_cast<uint32_t &>(product);
    }
    // A pair is the columns i and i + 4 of a word's eight. The products are exact.
    __device__ static uint32_t dequant(const uint32_t (&words)[4], const uint32_t *scales, int half, int quad,
                                       int pair) {
        constexpr uint32_t kTwoToThe119 = 0x7B007B00;
        uint32_t scale = reinterpret_cast<const uint8_t *>(scales)[2 * quad + half] * 0x00100010;
        uint32_t codes = words[2 * half + pair / 4] >> pair % 4 * 4;
        return multiply((codes << 6 & 0x01C001C0) | (codes << 12 & 0x80008000),
                        multiply(multiply(scale, kTwoToThe119), kTwoToThe119));
    }
    __device__ static uint4 arrange(uint4 x) {
        return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
                __byte_perm(x.y, x.w, 0x7632)};
    }
};

template <>
struct Lines<LT_MXFP4> : FourBitLines {
    static constexpr int kStride = kMxChunkBytes, kScaleWords = 1, kScaleStride = kMxChunkBytes;

    __device__ static const uint8_t *first_piece(const lt_matrix &weight, int index, int row, int piece) {
        return mx_chunk(weight, index, row, 0) + mx_value_offset(row % LT_SCALE_BLOCK, piece);
    }
    __device__ static const uint8_t *first_scales(const lt_matrix &weight, int index, int row, int) {
        return mx_chunk(weight, index, row, 0) + mx_scale_offset(row % LT_SCALE_BLOCK, 0);
    }
    __device__ static float factor(const GemmProblem &job, int, int block_row) {
        return MxBlockRow::at(job.p.weight, block_row).factor();
    }
    __device__ static uint32_t dequant(const uint32_t (&words)[4], const uint32_t *scales, int half, int quad,
                                       int pair) {
        uint32_t scale = reinterpret_cast<const uint8_t *>(scales)[quad] * 0x00800080;
        return dequant_mx_pair<true>(words[pair % 4], 2 * half + pair / 4, reinterpret_cast<__nv_bfloat162 &>(scale));
    }
    __device__ static uint4 arrange(uint4 x) { return x; }
};

} // namespace lt
