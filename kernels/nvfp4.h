/* The 4-bit numbers, and rounding to NVFP4 as ModelOpt does it, for weights and activations alike. It needs no back
 * end. */
#pragma once

#include <math.h>

#include "kernels/formats.h"

/* The largest E2M1 value times the largest E4M3 scale. A global scale is the largest magnitude it covers over this. */
#define LT_NVFP4_RANGE 2688.0F

/* The input scale of random weights: room for activations up to about 170. */
#define LT_NVFP4_RANDOM_INPUT_SCALE 0.0625F

/* To the nearest, ties to the even code, saturating at 6. */
LT_INLINE uint32_t lt_to_e2m1(float value) {
    float size = fabsf(value);
    uint32_t code = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) + (size > 2.5F) +
                    (size >= 3.5F) + (size > 5.0F);
    return value < 0 ? code | 8 : code;
}

/* Reads the low four bits. */
LT_INLINE float lt_from_e2m1(uint32_t code) {
    float halves = (float)(0xC8643210U >> (code & 7) * 4 & 15);
    return halves * (code & 8 ? -0.5F : 0.5F);
}

enum { LT_E8M0_BIAS = 127, LT_E8M0_NAN = 0xFF };

LT_INLINE float lt_from_e8m0(uint8_t code) {
    return code == LT_E8M0_NAN ? NAN : ldexpf(1, code - LT_E8M0_BIAS);
}

/* Random MXFP4 weights take every code equally often, and the upper of two neighbouring scales so often that their
 * deviation comes out as asked. `chance` is uniform from 0 to 1. */
LT_INLINE uint8_t lt_random_e8m0(float deviation, float chance) {
    const float deviation_of_codes = 2.926175F;
    int exponent;
    float ratio = 2 * frexpf(LT_MAX(deviation / deviation_of_codes, 0x1p-126F), &exponent);
    return (uint8_t)(LT_E8M0_BIAS + exponent - 1 + (3 * chance < ratio * ratio - 1));
}

/* A group's scale, before it is rounded to E4M3. */
LT_INLINE float lt_fp4_scale(float largest_magnitude, float global_scale) {
    return largest_magnitude == 0 ? 0 : largest_magnitude / 6 / global_scale;
}

/* A group's sixteen codes, the first in the lowest bits. `unit` is its rounded scale times the global one. */
LT_INLINE uint64_t lt_fp4_codes(const float values[LT_NVFP4_GROUP], float unit) {
    uint64_t codes = 0;
    for (int32_t i = 0; i < LT_NVFP4_GROUP; i++)
        codes |= (uint64_t)lt_to_e2m1(values[i] / unit) << 4 * i;
    return unit == 0 ? 0 : codes;
}

/* Where cuBLASLt expects the scale of a row's group. Scales lie in row-major tiles of 128 rows by 4 groups, in which
 * rows 32 apart are neighbours. `groups` is the number in a row, a multiple of 4. */
LT_INLINE size_t lt_tiled_scale_offset(int32_t row, int32_t group, int32_t groups) {
    size_t tile = (size_t)(row / 128) * (groups / 4) + group / 4;
    return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
}
