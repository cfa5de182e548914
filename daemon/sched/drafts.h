/* `--mtp auto`: chooses how many drafts a step verifies for each sequence, so as to give the most tokens a second. It
 * estimates a step's tokens from recent acceptance, or from DSpark's confidence head, and its time from earlier steps
 * of a similar batch size. It reads no clock itself. */
#pragma once

#include "model/runner.h"

enum { LT_BATCH_BUCKETS = 48, LT_TIMES_KEPT = 5 };

/* The latest step times for one batch size and number of drafts. Their median ignores a stall of the host, and the
 * short step that follows it. */
typedef struct lt_step_times {
    double latest[LT_TIMES_KEPT];
    uint64_t count;
    double median; /* 0 until there are LT_TIMES_KEPT */
} lt_step_times;

/* Starts zeroed, but for the first two fields. All its sums decay exponentially. */
typedef struct lt_draft_policy {
    int32_t max_drafts;
    bool shares_drafts; /* as in lt_runner_info */

    /* MTP, for the i-th draft of a step: how often all before it were accepted, and how often it was too. */
    double reached[LT_MAX_DRAFTS], accepted[LT_MAX_DRAFTS];

    /* DSpark: the accepted drafts per sequence that the confidence head predicts for each number of drafts, summed over
     * `steps`. The last two calibrate it: its prediction for the drafts that were verified, and the outcome. */
    double predicted_with[1 + LT_MAX_DRAFTS], steps;
    double predicted, confirmed;

    lt_step_times times[LT_BATCH_BUCKETS][1 + LT_MAX_DRAFTS]; /* by batch size, then by number of drafts */

    /* A trial runs a number that does not seem best for a few steps, to measure it. */
    int32_t trial, trial_steps_left, steps_since_trial;
    uint32_t trials;
} lt_draft_policy;

/* For the next step, of so many sequences. */
int32_t lt_draft_policy_choose(lt_draft_policy *policy, int32_t sequences);

/* Takes in what a step verified and accepted. */
void lt_draft_policy_note_results(lt_draft_policy *policy, const lt_step_sequence *inputs,
                                  const lt_step_result *results, int32_t count);

/* Takes in the time of a step that only decoded. */
void lt_draft_policy_note_time(lt_draft_policy *policy, int32_t sequences, int32_t drafts, double seconds);
