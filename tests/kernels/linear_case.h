/* One case of the linear operation, with random weights of any type. */
#pragma once

#include "tests/kernels/values.h"

enum { KT_MAX_COLS = 16384 };

typedef struct kt_linear_shape {
    int32_t outputs, cols; /* of the matrix */
    int32_t heads;         /* 0 for a single matrix */
    bool gated, bias, out_f32;
    bool fine;   /* FP8 has 32 x 32 scales */
    int32_t gap; /* unused elements after each input and output */
} kt_linear_shape;

/* `junk_rows` rows from `junk_row` on hold junk. */
void kt_linear_case(kt_linear_shape s, lt_dtype dtype, int32_t rows, int32_t junk_row, int32_t junk_rows);
