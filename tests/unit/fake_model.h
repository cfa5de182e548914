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

/* A page, or in its first cell a snapshot, outside the pool. */
typedef struct fake_block {
    uint64_t cells[2 * LT_PAGE_TOKENS], draft_cells[2 * LT_PAGE_TOKENS];
} fake_block;

/* Aborts if a step in flight uses a block that is about to be overwritten, or a snapshot that is about to be read. */
void fake_model_check_copy(const fake_model *model, lt_block_kind kind, int32_t id, bool to_device);
void fake_model_copy(fake_model *model, lt_block_kind kind, int32_t id, fake_block *block, bool to_device);

/* The next step writes a NaN into the cache for the sequence in this slot. */
void fake_model_poison(fake_model *model, int32_t slot);

/* What a plain run gives after `tokens[0..count)`. */
lt_sampled fake_expected_sample(const int32_t *tokens, int32_t count, int32_t prompt_tokens,
                                const lt_sampling *sampling);
lt_scored fake_expected_score(const int32_t *tokens, int32_t count, int32_t target);
