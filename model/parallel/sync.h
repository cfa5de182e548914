/* What ranks settle among their hosts. With one rank there is nothing to settle, and each call returns at once. */
#pragma once

#include "model/step.h"

/* Replaces `*value` by the least of all ranks'. `group` may be NULL. */
int lt_agree_on_least(lt_group *group, int64_t *value, lt_error *error);

/* Waits, asleep, for every rank to come here. */
int lt_await_ranks(lt_group *group, lt_error *error);

/* The device's free memory, divided among the ranks that share the device. None of them may be allocating. */
int lt_free_bytes_of_rank(lt_backend *backend, lt_group *group, uint64_t *bytes, lt_error *error);

/* Under data-parallel attention every rank takes part in every pass that any rank makes. This pads the rank's shape so
 * far, and gives each rank's rows. `*widest` gets the most sequences, sequence rows and scores of any rank. `shapes` is
 * as in lt_runner_submit. */
void lt_join_step(const lt_group *group, const lt_runner_info *info, const lt_step_shape *shapes, lt_step_shape *shape,
                  lt_step_shape *widest, lt_step_ranks *ranks);
