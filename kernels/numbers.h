/* Conversions between float32 and the stored types. Rounding is to the nearest, ties to even. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels/nvfp4.h"

static inline uint32_t lt_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float lt_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float lt_from_bf16(uint16_t stored) {
    return lt_bits_float((uint32_t)stored << 16);
}

static inline uint16_t lt_to_bf16(float value) {
    uint32_t bits = lt_float_bits(value);
    return isnan(value) ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* E4M3's exponent bias is 120 less than float32's. */
static inline float lt_from_fp8(uint8_t stored) {
    uint32_t code = stored & 0x7F;
    float magnitude = code < 8 ? (float)code * 0x1p-9F : lt_bits_float((code << 20) + (120U << 23));
    return code == 0x7F ? NAN : lt_bits_float(lt_float_bits(magnitude) | (uint32_t)(stored & 0x80) << 24);
}

/* Saturates at 448. */
static inline uint8_t lt_to_fp8(float value) {
    if (isnan(value))
        return 0x7F;
    uint32_t sign = lt_float_bits(value) >> 24 & 0x80;
    float magnitude = LT_MIN(fabsf(value), 448.0F);
    if (magnitude < 0x1p-6F) /* floats near 2^14 are 2^-9 apart, as the subnormals are */
        return (uint8_t)(sign | (lt_float_bits(magnitude + 0x1p14F) & 0xF));
    uint32_t bits = lt_float_bits(magnitude) - (120U << 23);
    return (uint8_t)(sign | (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20);
}

static inline void lt_store_value(void *to, lt_dtype dtype, float value) {
    if (dtype == LT_F32)
        *(float *)to = value;
    else if (dtype == LT_BF16)
        *(uint16_t *)to = lt_to_bf16(value);
    else
        *(uint8_t *)to = lt_to_fp8(value);
}

static inline float lt_raise_to_power_of_two(float value) {
    return lt_bits_float((lt_float_bits(value) + 0x7FFFFF) & 0x7F800000);
}

/* NaN is passed over. */
static inline float lt_largest_magnitude(const float *values, int32_t count) {
    float largest = 0;
    for (int32_t i = 0; i < count; i++)
        largest = LT_MAX(fabsf(values[i]), largest);
    return largest;
}

/* Rounds a group to NVFP4: stores its codes as checkpoints do, and returns its E4M3 scale. */
static inline uint8_t lt_to_fp4(const float values[LT_NVFP4_GROUP], float global_scale,
                                uint8_t codes[LT_NVFP4_GROUP / 2]) {
    uint8_t scale = lt_to_fp8(lt_fp4_scale(lt_largest_magnitude(values, LT_NVFP4_GROUP), global_scale));
    uint64_t bits = lt_fp4_codes(values, lt_from_fp8(scale) * global_scale);
    memcpy(codes, &bits, sizeof bits);
    return scale;
}

/* Rounds a block of a BF16 matrix to FP8, and returns its scale. */
static inline float lt_to_fp8_block(const uint16_t *from, uint8_t *to, int64_t stride, int32_t rows, int32_t cols) {
    float largest = 0;
    for (int32_t row = 0; row < rows; row++)
        for (int32_t col = 0; col < cols; col++)
            largest = LT_MAX(fabsf(lt_from_bf16(from[row * stride + col])), largest);
    float scale = lt_fp8_scale(largest);
    for (int32_t row = 0; row < rows; row++)
        for (int32_t col = 0; col < cols; col++)
            to[row * stride + col] = lt_to_fp8(lt_from_bf16(from[row * stride + col]) / scale);
    return scale;
}
