/* What V4's operations take from V3.2's indexer. */
#pragma once

#include "kernels/cpu/cpu.h"

/* `row` is not padding. */
const lt_sequence *lt_cpu_sequence_of(const lt_batch *batch, int32_t row);

/* Multiplies by the orthonormal Walsh-Hadamard matrix, in place. */
void lt_cpu_hadamard(float *x, int32_t dim);

/* These round to the cache's type. A query's weight is divided by sqrt(heads * dim). */
void lt_cpu_put_index_key(lt_index_cache cache, int32_t cache_row, const float *x);
void lt_cpu_put_index_query(const lt_indexer *indexer, int32_t row, int32_t head, const float *x, float weight);
