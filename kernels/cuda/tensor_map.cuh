// Describes weights and activations to Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "kernels/cuda/context.cuh"

namespace lt {

// Sizes and strides count bytes.
struct MappedRows {
    const void *data;
    size_t width, rows, stride;
    size_t planes = 0, plane_stride = 0; // a third dimension, if there are planes
};

// The rows are fetched in swizzled tiles of 128 bytes by `tile_rows`, with zeros beyond the edges. Records a failure if
// it fails.
inline bool map_rows(Context &ctx, const MappedRows &from, unsigned tile_rows, CUtensorMap &map) {
    static auto encode =
        reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function(ctx, "cuTensorMapEncodeTiled"));
    cuuint64_t size[3] = {from.width, from.rows, from.planes}, stride[2] = {from.stride, from.plane_stride};
    cuuint32_t box[3] = {LT_TILE_ROW_BYTES, tile_rows, 1}, dense[3] = {1, 1, 1};
    if (encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, from.planes ? 3 : 2, const_cast<void *>(from.data), size,
                         stride, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS)
        return true;
    fail(ctx, "mapping rows", "the driver refused the tensor map");
    return false;
}

// All of the matrices' rows as one tensor, fetched a scale block at a time.
inline bool map_fp8_blocks(Context &ctx, const lt_matrix &weight, CUtensorMap &map) {
    size_t cols = weight.cols;
    return map_rows(ctx, {weight.data, cols, (size_t)weight.count * weight.rows, cols}, LT_SCALE_BLOCK, map);
}

} // namespace lt
