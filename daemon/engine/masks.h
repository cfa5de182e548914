/* The token masks of a planned step. For the engine thread, which needs no lock here: it alone appends to a reply, and
 * a sequence lives until its steps are completed. A plan may be NULL. */
#pragma once

#include "daemon/sched/scheduler.h"

/* From a step's results, before it is completed. */
void lt_note_drafts(const lt_plan *plan, const lt_step_result *results);

/* As lt_masker does, once all earlier steps are completed. Returns the bytes written. */
size_t lt_fill_masks(const lt_plan *plan, int32_t vocab, uint32_t *masks);
