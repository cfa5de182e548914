/* A stand-in for a model, with the runner's steps. Each cache cell holds a hash of its token, and every result depends
 * on all cells before it, so a wrong page or slot changes the reply. It aborts on a step that breaks runner.h, or
 * that leaves a gap in the drafter's cache. Three in four of its drafts are right.
 *
 * With snapshots, each slot also has a ring of states as short as V4's, which must agree with the pages. */
#pragma once

#include "model/runner.h"

enum { FAKE_VOCAB = 50 };

typedef struct fake_model fake_model;

fake_model *fake_model_new(const lt_runner_info *info);
void fake_model_free(fake_model *model);

void fake_model_setup_slot(fake_model *model, int32_t slot, const lt_slot_setup *setup);
void fake_model_submit(fake_model *model, const lt_step_sequence *inputs, int32_t count, int32_t drafts);
const lt_step_result *fake_model_collect(fake_model *model);

/* The next step writes a NaN into the cache for the sequence in this slot. */
void fake_model_poison(fake_model *model, int32_t slot);

/* What a plain run gives after `tokens[0..count)`. */
lt_sampled fake_expected_sample(const int32_t *tokens, int32_t count, int32_t prompt_tokens,
                                const lt_sampling *sampling);
lt_scored fake_expected_score(const int32_t *tokens, int32_t count, int32_t target);
