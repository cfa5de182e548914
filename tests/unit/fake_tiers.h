/* Stands in for the copier and its files, under a scheduler with a fake model. The test chooses when each transfer
 * runs, so one that was started too early, or whose source was not kept for it, changes a reply. */
#pragma once

#include "daemon/sched/tiers/tiers.h"
#include "tests/unit/fake_model.h"

typedef struct fake_tiers fake_tiers;

fake_tiers *fake_tiers_new(lt_tiers *tiers, const lt_tier_options *options, fake_model *model);
void fake_tiers_free(fake_tiers *fake);

/* Takes what the scheduler has to start or cancel, and returns whether that changed anything. */
bool fake_tiers_take(fake_tiers *fake);

/* Runs one of the open transfers, chosen by `random`, and returns whether there was any. With `fails`, its source is
 * damaged or its destination full. */
bool fake_tiers_run_one(fake_tiers *fake, uint64_t random, bool fails);

/* From now on, transfers to and from the disk end only by being cancelled. */
void fake_tiers_hang_disk(fake_tiers *fake);

/* Enters the stored blocks in a new scheduler's tiers, as after a crash. Open transfers are lost. */
void fake_tiers_restart(fake_tiers *fake, lt_tiers *tiers, fake_model *model);
