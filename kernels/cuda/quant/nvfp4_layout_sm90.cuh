// The order in which Hopper keeps NVFP4 weights, and how it dequantises them to BF16.
//
// A matrix is [block row][column block] chunks of 128 x 128 weights, each one flat copy. A chunk is values [row][quad
// lane], 16 bytes each, and then scales [row][8]. Two words hold a lane's tensor-core fragments for four groups: of
// each, the columns (2 lane, 2 lane + 1) and (2 lane + 8, 2 lane + 9). The bits of these eight pairs lie so that a
// rotation and a mask turn each into a BF16 pair. Three come from the first word, three from the second, and two from
// the bits that those leave over.
#pragma once

#include "kernels/cuda/ptx/common.cuh"

namespace lt {

constexpr int kFp4ValueBytes = LT_SCALE_BLOCK * LT_SCALE_BLOCK / 2;
constexpr int kFp4ChunkBytes = kFp4ValueBytes + LT_SCALE_BLOCK * LT_SCALE_BLOCK / LT_NVFP4_GROUP;

// What dequant_fp4's results must be multiplied by.
constexpr float kFp4Factor = 0x1p19f;

constexpr uint32_t kFp4PairBits = 0x81C081C0;  // as BF16, the value times 2^-126
constexpr uint32_t kFp4SpareBits = 0x06030603; // of the first word

__device__ constexpr int fp4_rotation(int pair) {
    constexpr int kRotations[8] = {0, 4, 10, 2, 6, 12, 8, 14};
    return kRotations[pair];
}

// Stores four groups of one row, given as in a checkpoint. `matrix` is the start of one matrix.
template <typename Group>
__device__ __forceinline__ void store_sm90_nvfp4(uint8_t *matrix, int cols, int row, int first_group,
                                                 const Group (&groups)[4]) {
    size_t block = (size_t)(row / LT_SCALE_BLOCK) * LT_CEIL_DIV(cols, LT_SCALE_BLOCK) + first_group / 8;
    uint8_t *chunk = matrix + block * kFp4ChunkBytes;
    uint2 words[4] = {};
#pragma unroll
    for (int g = 0; g < 4; g++) {
        // A scale becomes five exponent bits and three of mantissa with no subnormals; a zero moves into the values.
        float scale = unpack_fp8(groups[g].scale).x;
        uint64_t codes = scale == 0 ? 0 : scale < 0 ? groups[g].codes ^ 0x8888888888888888 : groups[g].codes;
        chunk[kFp4ValueBytes + row % LT_SCALE_BLOCK * 8 + first_group % 8 + g] =
            scale == 0 ? 0 : (__float_as_uint(fabsf(scale)) >> 20) - (117 << 3);
#pragma unroll
        for (int column = 0; column < LT_NVFP4_GROUP; column++) {
            int pair = 2 * g + column / 8;
            uint32_t code = codes >> 4 * column, bits = ((code & 8) << 12 | (code & 7) << 6) << column % 2 * 16;
            uint32_t to_first = pair < 3 ? ~0u : pair < 6 ? 0 : kFp4SpareBits;
            bits = __funnelshift_r(bits, bits, fp4_rotation(pair));
            words[column % 8 / 2].x |= bits & to_first, words[column % 8 / 2].y |= bits & ~to_first;
        }
    }
#pragma unroll
    for (int lane = 0; lane < 4; lane++)
        reinterpret_cast<uint2 *>(chunk)[(row % LT_SCALE_BLOCK * 4 + lane) * 2 + first_group % 8 / 4] = words[lane];
}

// Dequantises one of the eight pairs of two words, given their four scales. The products are exact.
template <bool kByMultiply>
__device__ __forceinline__ uint32_t dequant_fp4(uint32_t first, uint32_t second, uint32_t scales, int pair) {
    uint32_t word = pair < 3 ? first : second;
    if (pair >= 6)
        asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
            : "=r"(word)
            : "r"(first), "r"(second), "n"(kFp4SpareBits)); // selects bits
    // Up to six places nothing needed wraps round, and a plain shift runs on a less busy unit.
    int places = fp4_rotation(pair);
    uint32_t bits =
        (places <= 6 ? shifted_left<kByMultiply>(word, places) : __funnelshift_l(word, word, places)) & kFp4PairBits;
    // As BF16, times 2^107.
    uint32_t two_scales = shifted_left<kByMultiply>(__byte_perm(0x07, scales, pair < 4 ? 0x0504 : 0x0706), 4);
    auto both = reinterpret_cast<__nv_bfloat162 &>(two_scales);
    __nv_bfloat162 scaled = __hmul2(reinterpret_cast<__nv_bfloat162 &>(bits),
                                    pair % 4 < 2 ? __low2bfloat162(both) : __high2bfloat162(both));
    return reinterpret_cast<uint32_t &>(scaled);
}

} // namespace lt
