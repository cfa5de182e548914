/* Reads a piece of a stored tensor into host memory, in the shape that it has on the device. `scratch` is always
 * lt_scratch_bytes long. */
#pragma once

#include "model/weights/layout.h"

/* How many rows of `cols` columns are handled at a time: whole scale blocks, and a few megabytes. */
int32_t lt_chunk_rows(int32_t cols);

/* The scratch memory that a piece of this size needs. */
size_t lt_scratch_bytes(const lt_tensor *tensor, int32_t rows, int32_t cols);

/* Fills `out`, which has the shape of the piece's target, with values of `dtype`, which is FP8 only if the tensor is.
 */
int lt_repack_values(const lt_tensor *tensor, const lt_piece *piece, lt_dtype dtype, void *scratch, void *out,
                     lt_error *error);

/* Fills `out` with the scales of an FP8 piece, as its target has them. */
int lt_repack_scales(const lt_tensor *tensor, const lt_piece *piece, void *scratch, float *out, lt_error *error);

/* What multiplies an NVFP4 tensor's values. For any other tensor, it is what would if the tensor were rounded, which
 * takes a pass over `part`, or with NULL over all of it, lt_chunk_rows at a time. */
int lt_global_scale(const lt_tensor *tensor, const lt_piece *part, void *scratch, float *scale, lt_error *error);

/* What an NVFP4 matrix's input is rounded under if no part of it has been calibrated: room for values up to 2688. */
#define LT_DEFAULT_INPUT_SCALE 1.0F

/* Gives 0 for a tensor that has not been calibrated. */
int lt_input_scale(const lt_tensor *tensor, float *scale, lt_error *error);

/* Fills `out` with the piece in its 4-bit type as checkpoints have it: values [rows][cols / 2], then scale bytes
 * [rows][cols / lt_fp4_group]. A tensor in a wider format is rounded to NVFP4 under `global_scale`. */
int lt_repack_fp4(const lt_tensor *tensor, const lt_piece *piece, float global_scale, void *scratch, uint8_t *out,
                  lt_error *error);
