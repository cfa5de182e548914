/* Decides which of a source's tensors go to the device, and in which type. */
#pragma once

#include "model/checkpoint/source.h"
#include "model/runner.h"

/* Fills a zeroed source from options->model_dir, matched unless the weights are synthetic, and plans it. The source is
 * to be closed after a failure too. */
int lt_source_open(lt_model_source *source, const lt_runner_options *options, const lt_reporter *reporter,
                   lt_error *error);

/* Whether the plan has this tensor, or any that is loaded, quantised on its way to the device. */
static inline bool lt_is_rounded(const lt_tensor *tensor) {
    return tensor->dtype > tensor->format;
}

bool lt_source_is_rounded(const lt_model_source *source);

/* Such as "FP8" or "NVFP4 and BF16": the planned types of the linear layers. */
const char *lt_source_formats(const lt_model_source *source);

/* Sets loaded_count, the share and each tensor's dtype; may be repeated. With `drafter`, which needs has_drafter, the
 * drafter is loaded too. */
int lt_source_plan(lt_model_source *source, lt_quantize quantize, bool drafter, lt_error *error);
