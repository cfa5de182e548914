/* What the files of V4's forward pass share: forward.c runs a step and its layers, attention.c a layer's attention, and
 * drafter.c the multi-token prediction block. */
#pragma once

#include "model/layers/pass.h"

/* A sublayer's output, which is the common part's addends, goes into the streams when the next sublayer begins. */
typedef struct lt_v4_pass {
    lt_pass common;
    const lt_mhc_update *update; /* as in lt_mhc_state */
} lt_v4_pass;

lt_mhc_state lt_v4_state(const lt_v4_pass *v);

/* Begins a sublayer: leaves its input in buffers->normed. */
void lt_v4_mix(lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight);

/* Collapses the streams of some rows into buffers->normed, for the head. */
void lt_v4_collapse(const lt_v4_pass *v, const lt_mhc_weights *weights, const float *norm_weight, const int32_t *gather,
                    int32_t rows);

/* Once for a pass, before any layer attends. */
void lt_v4_plan_attention(const lt_pass *p);
/* From buffers->normed to the layer's cache, and to the pass's addends. */
void lt_v4_attend(lt_pass *p, int32_t layer);
/* Only as far as the cache, in a layer that does not compress. */
void lt_v4_store_window(const lt_pass *p, int32_t layer);

void lt_v4_run_layer(lt_v4_pass *v, int32_t layer);

/* As lt_run_drafter. */
void lt_v4_run_drafter(const lt_v4_pass *v, const lt_step *step);
