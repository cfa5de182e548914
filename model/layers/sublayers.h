/* A pass through sublayers. Under tensor parallelism a large batch takes them with its rows divided among the ranks. */
#pragma once

#include "model/layers/pass.h"

/* Tensors with a row for each of a pass's rows. Unused entries are zeros. */
typedef struct lt_row_tensors {
    struct lt_row_tensor {
        void *data;
        size_t row_bytes;
    } of[4];
} lt_row_tensors;

static inline lt_row_tensors lt_normed_rows(const lt_pass *p) {
    return (lt_row_tensors){{{p->buffers->normed, lt_act_bytes(p, p->config->hidden_size)}}};
}

/* From buffers->normed to each row's experts and their weights, which it returns. */
lt_row_tensors lt_route(const lt_pass *p, const lt_layer_weights *w);

/* Sublayer 2 l is layer l's attention, and 2 l + 1 its FFN. The functions may be given a slice of the pass. */
typedef struct lt_sublayers lt_sublayers;
struct lt_sublayers {
    int32_t first, end;
    /* What is done to each row alone and alike on every rank, from the residual stream and the addends on. Returns what
     * `run` reads of that. */
    lt_row_tensors (*begin)(const lt_sublayers *, const lt_pass *, int32_t index);
    /* The rest, which calls lt_before_output once and ends with lt_sum_over_ranks. */
    void (*run)(const lt_sublayers *, lt_pass *, int32_t index);
    /* All else that `begin` has changed by the end. */
    lt_row_tensors (*state)(const lt_sublayers *, const lt_pass *);
    void (*plan_attention)(const lt_pass *);
    /* As lt_skip_rows, for the architecture's own buffers that last from one of these calls to the next. */
    void (*skip_rows)(const lt_pass *, lt_buffers *, int32_t rows);
};

/* The pass's attention must have been planned. Every rank is left with all its rows. */
void lt_run_sublayers(lt_pass *p, const lt_sublayers *sublayers);

/* Leaves out the pass's first rows by moving the addresses in `buffers`, which must be the pass's and a copy of the
 * model's. The batch's sequences are left to the caller. */
void lt_skip_rows(lt_pass *p, lt_buffers *buffers, int32_t rows);

/* Divides rows evenly among the ranks. */
lt_rank_rows lt_divide_rows(const lt_pass *p, int32_t rows);
/* Gives every rank the others' rows of a tensor. */
lt_ticket lt_gather_rows(const lt_pass *p, const lt_spread_rows *spread);
