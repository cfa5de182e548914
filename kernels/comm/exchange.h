/* MoE dispatch and combine, and the other operations on either side of a collective, under the rules of ops.h. */
#pragma once

#include "kernels/comm/candidates.h"
#include "kernels/ops.h"

/* A row on its way to the ranks that hold its experts: its values, their scales, and its top-k experts and weights.
 * FP8 has a float for each 128 values. NVFP4 has a float for the row and then a byte for each 16 values. */
typedef struct lt_packet {
    lt_dtype dtype; /* the working type, LT_FP8 or LT_NVFP4 */
    int32_t dim;    /* a multiple of 16 */
    int32_t top_k;
    bool binary_scales; /* FP8's are raised to powers of two */
} lt_packet;

LT_INLINE int32_t lt_packet_scale_offset(lt_packet packet) {
    return packet.dtype == LT_NVFP4 ? packet.dim / 2 : packet.dim * lt_dtype_bytes(packet.dtype);
}

LT_INLINE int32_t lt_packet_expert_offset(lt_packet packet) {
    int32_t scales = packet.dtype == LT_FP8     ? LT_CEIL_DIV(packet.dim, LT_SCALE_BLOCK)
                     : packet.dtype == LT_NVFP4 ? 1 + LT_CEIL_DIV(packet.dim / LT_NVFP4_GROUP, 4)
                                                : 0;
    return lt_packet_scale_offset(packet) + 4 * scales;
}

LT_INLINE int32_t lt_packet_weight_offset(lt_packet packet) {
    return lt_packet_expert_offset(packet) + 4 * packet.top_k;
}

LT_INLINE int32_t lt_packet_bytes(lt_packet packet) {
    return LT_ROUND_UP(lt_packet_weight_offset(packet) + 4 * packet.top_k, 16);
}

/* Makes a packet of each row. */
typedef struct lt_dispatch_params {
    int32_t rows;
    const void *x; /* [rows][packet.dim] */
    lt_routing routing;
    lt_packet packet;
    void *packets; /* [copies][rows] */
    /* 1, except for a rank that stands in for all: in copy i, experts move on by i / copies of routing.experts. */
    int32_t copies;
} lt_dispatch_params;

/* Makes the routing of the experts that a rank holds, which are held.experts from `first_expert` on. Every other slot
 * gets expert -1. The slots come from packets, whose values are then dequantised into `x` for the rows that have an
 * expert here, or else from `all`. `held` may be `all` itself, which then only gets its counts and lists of slots. */
typedef struct lt_receive_params {
    int32_t rows;
    lt_packet packet;
    const void *packets; /* [rows] or NULL */
    lt_routing all;
    int32_t first_expert;
    lt_routing held;
    void *x; /* [rows][packet.dim] */
} lt_receive_params;

/* out[row] = the sum of the row's results from `experts`, but for slots with expert -1. Without routing.ep_size only
 * padding rows have those, and their sums are unspecified. Each of the `extra_rows` from `first_extra` on also adds a
 * row of `extra`. Those rows may lie outside `rows`, and `extra` may be where they go. */
typedef struct lt_combine_params {
    int32_t rows, dim;
    lt_routing routing;
    const void *results; /* [rows][top_k][dim] */
    const void *extra;   /* [extra_rows][dim] */
    int32_t first_extra, extra_rows;
    void *out; /* [rows][dim] */
} lt_combine_params;

/* Copies each token's embedding from a rank's part of the table, or zeros if it is in another. Summed over the ranks,
 * `out` is a table in which `index` finds the tokens. */
typedef struct lt_look_up_params {
    int32_t rows;
    const int32_t *token;
    lt_matrix table; /* BF16 */
    int32_t first_token;
    bool wraps;     /* for a rank that stands in for all: tokens are taken modulo table.rows */
    void *out;      /* BF16 [rows][table.cols] */
    int32_t *index; /* [rows] */
} lt_look_up_params;

/* out[row][rank * width + i] = parts[rank][row][i], as far as the vocabulary goes. */
typedef struct lt_join_logits_params {
    int32_t rows, width, vocab;
    const float *parts;
    float *out; /* [rows][vocab] */
} lt_join_logits_params;

/* For a rank that stands in for all: fills `data` with copies of its first `own_bytes`, in place of the other ranks'
 * rows. Both sizes are multiples of four. */
typedef struct lt_repeat_params {
    void *data;
    size_t own_bytes, bytes;
} lt_repeat_params;

typedef struct lt_exchange_ops {
    void (*dispatch)(lt_backend *, const lt_dispatch_params *);
    void (*receive)(lt_backend *, const lt_receive_params *);
    void (*combine)(lt_backend *, const lt_combine_params *);
    void (*look_up)(lt_backend *, const lt_look_up_params *);
    void (*join_logits)(lt_backend *, const lt_join_logits_params *);
    void (*propose)(lt_backend *, const lt_shard_sample_params *);
    void (*weigh)(lt_backend *, const lt_shard_sample_params *);
    void (*choose)(lt_backend *, const lt_shard_sample_params *);
    void (*repeat)(lt_backend *, const lt_repeat_params *);
} lt_exchange_ops;
