/* What the tests of V4's and V4.1's store and attention have in common. */
#pragma once

#include "kernels/v41_attention.h"
#include "tests/kernels/batch.h"

/* A layer's memory for a batch, with a slot for each of its sequences and `spare_slots` more. */
kt_buffer *kt_v4_layer(kt_buffer *(*make)(size_t, size_t), lt_v4_cache shape, const kt_batch *batch,
                       int32_t spare_slots);

/* The number of a sequence's entry. */
int32_t kt_v4_entry(const kt_batch *batch, const lt_sequence *sequence, int32_t ratio, int32_t index);

void kt_v4_read_key(lt_v4_cache cache, const char *key, double *values);
void kt_v4_read_entry(lt_v4_cache cache, const char *entry, double *values);
void kt_v41_read_index_key(lt_dtype dtype, const char *keys, int32_t number, double *values);
