// Host-side encoding of TMA tensor maps (CUtensorMap) for weights and activations.
#pragma once

#include <cuda.h>

#include "kernels/cuda/runtime/context.cuh"

namespace lt {

// Dimensions from the innermost, and the box that one TMA load fetches. Strides count bytes.
struct TensorMapShape {
    const void *data;
    unsigned dimensions;
    cuuint64_t size[5], stride[4];
    cuuint32_t box[5];
    CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_NONE;
};

// Out-of-bounds elements read as zero. Returns false after recording a failure.
inline bool encode_tensor_map(Context &ctx, const TensorMapShape &from, CUtensorMapDataType element,
                              CUtensorMapSwizzle swizzle, CUtensorMap &map) {
    static auto encode =
        reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function(ctx, "cuTensorMapEncodeTiled"));
    cuuint32_t dense[5] = {1, 1, 1, 1, 1};
    if (encode && encode(&map, element, from.dimensions, const_cast<void *>(from.data), from.size, from.stride,
                         from.box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, from.promotion,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS)
        return true;
    fail(ctx, "cuTensorMapEncodeTiled", "the driver refused the tensor map");
    return false;
}

// Sizes and strides count bytes.
struct MappedRows {
    const void *data;
    size_t width, rows, stride;
    size_t planes = 0, plane_stride = 0; // a third dimension, if there are planes
};

// The rows are fetched in swizzled tiles of 128 bytes by `tile_rows`.
inline bool map_rows(Context &ctx, const MappedRows &from, unsigned tile_rows, CUtensorMap &map) {
    TensorMapShape shape{from.data,
                         from.planes ? 3u : 2u,
                         {from.width, from.rows, from.planes},
                         {from.stride, from.plane_stride},
                         {LT_TILE_ROW_BYTES, tile_rows, 1},
                         CU_TENSOR_MAP_L2_PROMOTION_L2_256B};
    return encode_tensor_map(ctx, shape, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B, map);
}

// All the rows of BF16 or FP8 matrices as one tensor.
inline bool map_weights(Context &ctx, const lt_matrix &weight, unsigned tile_rows, CUtensorMap &map) {
    size_t row_bytes = weight.cols * lt_dtype_bytes(weight.dtype);
    return map_rows(ctx, {weight.data, row_bytes, (size_t)weight.count * weight.rows, row_bytes}, tile_rows, map);
}

} // namespace lt
