/* A step, its results and the content of a rank's tiers as messages. Reading checks only their form; the runner checks
 * what they say. */
#pragma once

#include "daemon/ranks/message.h"
#include "daemon/sched/scheduler.h"
#include "model/step.h"

/* `plan` is NULL for a rank with nothing to run. Under data-parallel attention the shapes of all `ranks` go with it,
 * and since each rank then samples, the setups too. Otherwise `ranks` is 0. */
void lt_put_step(lt_rank_message *message, const lt_plan *plan, const lt_step_shape *shapes, int32_t ranks);

/* Fills `plan`, whose `inputs` and `setups` have room for `slots`, and `*shapes` with pointers into the message. */
bool lt_take_step(lt_rank_message *message, lt_plan *plan, int32_t slots, const lt_step_shape **shapes, int32_t ranks);

void lt_put_results(lt_rank_message *message, const lt_plan *plan, const lt_step_result *results);

/* Likewise for the results of `plan`, which may be NULL. */
bool lt_take_results(lt_rank_message *message, const lt_plan *plan, lt_step_result *results);

void lt_put_kept_blocks(lt_rank_message *message, const lt_kept_blocks *kept);

/* They point into the message, and are empty if that is malformed. */
lt_kept_blocks lt_take_kept_blocks(lt_rank_message *message);
