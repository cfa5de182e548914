/* Allocations that outlive the process: whether those that an earlier one left still hold what this one would make. */
#pragma once

#include "model/checkpoint/source.h"
#include "model/layers/forward.h"

/* Given a model with its weights' shapes, sets both fingerprints in options->persistent, if there is one, and maps each
 * allocation that is still right as `*weights` or `*pool`. The others are dropped, and their memory is free again when
 * it returns. It fails only if a rank is lost. */
int lt_persistent_review(const lt_model *model, const lt_model_source *source, const lt_runner_options *options,
                         void **weights, void **pool, lt_error *error);

/* As in lt_runner_info. Unlike the fingerprints, it outlasts a reboot, another card and another size of the pool. */
uint64_t lt_cache_id(const lt_model *model, const lt_model_source *source, const lt_runner_options *options);
