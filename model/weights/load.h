/* Fills laid-out device weights, from a checkpoint or with seeded random values. */
#pragma once

#include "model/checkpoint/source.h"
#include "model/runner.h"
#include "model/weights/layout.h"

/* The source must have been matched and planned. Of `options`, both use only the callbacks and `persistent`. */
int lt_load_weights(lt_backend *backend, const lt_model_source *source, const lt_weights *weights,
                    const lt_runner_options *options, lt_error *error);

/* Needs only the source's config and inventory. */
int lt_synthesise_weights(lt_backend *backend, const lt_model_source *source, const lt_weights *weights,
                          const lt_runner_options *options, lt_error *error);

/* Whether a tensor is in place already, having outlived the weights. */
static inline bool lt_is_kept(const lt_tensor *tensor, const lt_runner_options *options) {
    return tensor->kind == LT_ROW_TABLE && options->persistent && options->persistent->tables.was_adopted;
}
