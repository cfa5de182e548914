/* What the attention of V3.2, V4 and V4.1 shares. */
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/v4_cache.h"

/* `row` is not padding. */
const lt_sequence *lt_cpu_sequence_of(const lt_batch *batch, int32_t row);

/* The `pages` of lt_index_view. */
const int32_t *lt_cpu_view_pages(const lt_batch *batch, const lt_index_window *window, lt_index_view view, int32_t row);

/* Dequantises one of V4.1's FP4 entries. */
void lt_cpu_unpack_entry(const char *entry, int32_t dim, float *out);

/* Multiplies by the orthonormal Walsh-Hadamard matrix, in place. */
void lt_cpu_hadamard(float *x, int32_t dim);

/* These round to the cache's type. A query's weight is divided by sqrt(heads * dim). */
void lt_cpu_put_index_key(lt_index_cache cache, int32_t cache_row, const float *x);
void lt_cpu_put_index_query(const lt_indexer *indexer, int32_t row, int32_t head, const float *x, float weight);
