/* One step of DeepSeek-V4, and the device memory that it needs beside lt_buffers' common part. */
#pragma once

#include "kernels/backend.h"
#include "kernels/mhc.h"
#include "model/memory/bump.h"
#include "model/step.h"

struct lt_model;

/* Types and shapes are given per row. Of lt_buffers, V4 keeps the embeddings in `residual`, attention's result in
 * `mixed` and that of wo_a in `heads`. */
typedef struct lt_v4_buffers {
    void *streams;            /* act [LT_STREAMS][hidden] */
    lt_mhc_update *update[2]; /* sublayers take turns */
    float *compress_angles;   /* as lt_buffers.angles, for the layers that compress */

    /* These share memory with the other sublayer's. */
    float *compressor_input; /* [compress.rows] */
    void *spilled;           /* see lt_v4_store_params */
    void *draft_embedding;   /* act [hidden] */
    void *draft_streams;     /* act [LT_STREAMS][hidden] */
} lt_v4_buffers;

/* Lays out the buffers of V4's streams and sublayers, under the model's limits. */
void lt_v4_lay_out(struct lt_model *model, lt_bump *bump);

/* As lt_forward. */
void lt_v4_forward(const struct lt_model *model, const lt_step *step);
