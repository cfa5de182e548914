/* Addresses within laid-out weights. */
#include "model/weights/layout.h"

#include <stdlib.h>

lt_matrix lt_target_of(const lt_piece *piece) {
    lt_matrix matrix = piece->to;
    size_t row = (size_t)piece->index * matrix.rows + piece->first_row;
    size_t scale_row = (size_t)piece->index * lt_fp8_scale_rows(&matrix) + piece->first_row / lt_fp8_block(&matrix);
    matrix.data = (char *)matrix.data + row * matrix.cols * lt_dtype_bytes(matrix.dtype);
    if (matrix.scales)
        matrix.scales += scale_row * lt_fp8_scale_stride(&matrix);
    matrix.count = 1;
    matrix.rows = lt_target_rows(piece);
    return matrix;
}

void lt_weights_free(lt_weights *weights) {
    free(weights->layers);
    free(weights->pieces);
    free(weights->labels);
    *weights = (lt_weights){0};
}
