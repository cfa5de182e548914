/* The steps of a declaration, which declare.c and declare_ffn.c share. */
#pragma once

#include "model/weights/declare.h"

/* Lists a tensor. Returns its planned record if this run places it, and otherwise NULL. `tensor` is b->scope with the
 * rest filled in. */
const lt_tensor *lt_builder_add(lt_weight_builder *b, lt_tensor tensor);
lt_tensor lt_builder_describe(const lt_weight_builder *b, lt_tensor_kind kind, const char *name, int32_t rows,
                              int32_t cols, lt_split split);

/* Quantised parts of a stacked matrix start on a multiple of 128 rows, so that they share no scales. */
static inline int32_t lt_builder_pad(const lt_weight_builder *b, int32_t rows) {
    return b->pads_parts ? LT_ROUND_UP(rows, LT_SCALE_BLOCK) : rows;
}

/* In the type of the tensor `like`. */
lt_matrix lt_builder_take(lt_weight_builder *b, const lt_tensor *like, int32_t count, int32_t rows, int32_t cols);
/* For a tensor whose destination is a plain array of 32-bit values. */
void *lt_builder_place_array(lt_weight_builder *b, const lt_tensor *tensor);

/* The piece that puts the rank's whole part of a tensor at the top of `to`. */
lt_piece lt_builder_piece(const lt_weight_builder *b, const lt_tensor *tensor, lt_matrix to);
/* Leaves out an empty piece. */
void lt_builder_emit(lt_weight_builder *b, lt_piece piece);
/* Names the output of the weights at `data` after `count` tensors that follow each other. */
void lt_builder_label(lt_weight_builder *b, const void *data, const lt_tensor *first, int32_t count);
