/* One case of the experts operation, with random weights of any type and a random routing. */
#pragma once

#include "tests/kernels/values.h"

enum { KT_MAX_HIDDEN = 7168, KT_MAX_WIDTH = 3072 };

typedef struct kt_experts_shape {
    lt_dtype dtype;
    int32_t hidden, width;
    int32_t routed, chosen, shared;
    bool skewed; /* every row is routed to expert 1, and most experts get nothing */
    /* If there is a width, the shared experts have matrices of their own. */
    lt_dtype shared_dtype;
    int32_t shared_width;
    bool fine;             /* FP8 has 32 x 32 scales */
    int32_t unpadded;      /* if not 0, every width is zero padding from here on */
    const int32_t *counts; /* or NULL: the rows of each routed expert, if `chosen` is 1 */
} kt_experts_shape;

/* With `bad_row` at 0 or more, that row and the padding are junk. */
void kt_experts_case(kt_experts_shape s, int32_t real_rows, int32_t rows, int32_t bad_row);
