/* Seeded inputs, and the number formats written from their definitions, sharing nothing with the back ends. */
#pragma once

#include "tests/kernels/harness.h"

void kt_seed(const char *name);
uint32_t kt_below(uint32_t limit);
float kt_between(float low, float high);
void kt_shuffle(int32_t *values, int32_t count);

/* Normally distributed, and exact in BF16. */
void kt_fill_normal(float *values, size_t count, float deviation);

/* Normally distributed: with deviation 1 in F32 and BF16, and KT_FP8_DEVIATION in FP8. */
enum { KT_FP8_DEVIATION = 128 };
void kt_fill_stored(void *stored, lt_dtype dtype, size_t count);

double kt_load(const void *stored, lt_dtype dtype, size_t index);
void kt_store_bf16(void *stored, size_t index, double value);
double kt_round(double value, lt_dtype dtype);

/* Rounds a group of values to FP8 with one scale, and returns the scale. */
double kt_round_group(double *values, int32_t count);

/* The same under a power of two, as V4's own code rounds activations. */
void kt_round_binary_group(double *values, int32_t count);

/* Rounds 16 values to NVFP4. */
void kt_round_fp4(double *values, float global_scale);

/* An F32 input of values between `low` and `high`. */
kt_buffer *kt_vector(size_t count, float low, float high);

/* Gives [rows][stride] act values a row of `width` with its own size, so that a scale taken from another row shows. */
void kt_fill_rows(kt_buffer *buffer, int64_t first, int32_t rows, int64_t stride, int32_t width);

typedef struct kt_matrix {
    lt_matrix shape;
    kt_buffer *data, *scales;
    /* In the 4-bit types, the weights as a checkpoint has them, which kt_pack puts into `data`. */
    kt_buffer *codes, *group_scales, *input_scales;
} kt_matrix;

/* Random weights that keep the size of their input; every block, block row and matrix has a different scale. */
kt_matrix kt_random_matrix(lt_dtype dtype, int32_t count, int32_t rows, int32_t cols);
/* The same in FP8 with 32 x 32 scales. */
kt_matrix kt_random_fine_matrix(int32_t count, int32_t rows, int32_t cols);
lt_matrix kt_device_matrix(const kt_matrix *matrix);

/* The limit of a gated matrix in a case of so many rows: none in a third of them, and otherwise one that bites. */
float kt_limit(int32_t rows);

double kt_fp4_weight(const kt_matrix *matrix, size_t index, int32_t row, int32_t col);

/* Queues what it takes to get a matrix ready for a GEMM. */
void kt_pack(lt_backend *backend, const kt_matrix *matrix);

/* Whether the input of such weights may be rounded to FP8. */
bool kt_takes_fp8(lt_dtype dtype);

/* The flag for kt_begin that weights of this type call for, and whether a back end must round their input. */
unsigned kt_rounding_flag(lt_dtype dtype);
bool kt_rounds(const lt_backend *backend, lt_dtype dtype);

/* out = W x, or its gated form. With `round`, x is first rounded, in place, as lt_activations describes. */
void kt_multiply(const kt_matrix *matrix, int32_t index, bool gated, bool round, double *x, double *out);

/* values = weight * values / rms(values). */
void kt_normalise(double *values, int32_t count, const float *weight, double eps);

void kt_dequantize(const float *from, int32_t count, double *to);
const char *kt_dtype_name(lt_dtype dtype);
