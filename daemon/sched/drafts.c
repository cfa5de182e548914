/* Hill climbing over the numbers of drafts from 1 up, with the best of them compared against no drafts. Those are apart
 * because running the drafter has a fixed cost, so that one draft may lose where three gain. */
#include "daemon/sched/drafts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A trial's first step is not timed if the step before made too few drafts. */
enum { TRIAL_STEPS = 1 + LT_TIMES_KEPT, FEWEST_STEPS_BETWEEN_TRIALS = 128 };

/* The fraction of throughput that repeated trials may cost. */
static const double TRIAL_COST = 0.005;

/* Steps with prefill are not timed. Until others have been, larger batches than this get no drafts. */
enum { SMALL_BATCH = 32 };

/* What is left of a sum after a step. Confidences follow the text, and need no outcomes to average out. */
static const double ACCEPTANCE_DECAY = 0.99, CONFIDENCE_DECAY = 0.9;

enum { SURVIVAL_BINS = 32 };

/* ---- Tokens per step ---- */

/* The prior is an acceptance rate of 2/3 for MTP, and that DSpark's confidences are calibrated. */
static double tokens_per_step(const lt_draft_policy *policy, int32_t drafts) {
    if (policy->steps > 0)
        return 1 + policy->predicted_with[drafts] / policy->steps * (policy->confirmed + 1) / (policy->predicted + 1);
    double tokens = 1, chance = 1;
    for (int32_t i = 0; i < drafts; i++) {
        chance *= (policy->accepted[i] + 2) / (policy->reached[i] + 3);
        tokens += chance;
    }
    return tokens;
}

static void decay_acceptance(lt_draft_policy *policy) {
    for (int32_t i = 0; i < LT_MAX_DRAFTS; i++) {
        policy->reached[i] *= ACCEPTANCE_DECAY;
        policy->accepted[i] *= ACCEPTANCE_DECAY;
    }
    policy->predicted *= ACCEPTANCE_DECAY;
    policy->confirmed *= ACCEPTANCE_DECAY;
}

/* The survival probabilities of the drafts that a step could have verified. */
typedef struct histogram {
    int32_t sequences;
    int32_t count[SURVIVAL_BINS];
    double sum[SURVIVAL_BINS];
} histogram;

/* The expected number of accepted drafts if the likeliest `drafts` are verified. */
static double sum_of_likeliest(const histogram *survivals, int32_t drafts) {
    double sum = 0;
    for (int32_t bin = SURVIVAL_BINS - 1; bin >= 0; bin--) {
        int32_t taken = LT_MIN(drafts, survivals->count[bin]);
        sum += taken ? survivals->sum[bin] * taken / survivals->count[bin] : 0;
        drafts -= taken;
    }
    return sum;
}

static void note_share(lt_draft_policy *policy, histogram *survivals, int32_t offered, const lt_step_result *result) {
    survivals->sequences++;
    policy->confirmed += *result->accepted;
    for (int32_t i = 0; i < offered; i++) {
        float survival = result->share->survival[i];
        int32_t bin = (int32_t)fminf(fmaxf(survival * SURVIVAL_BINS, 0), SURVIVAL_BINS - 1);
        survivals->count[bin]++;
        survivals->sum[bin] += survival;
        policy->predicted += i < result->share->verified ? survival : 0;
    }
}

void lt_draft_policy_note_results(lt_draft_policy *policy, const lt_step_sequence *inputs,
                                  const lt_step_result *results, int32_t count) {
    histogram survivals = {0};
    for (int32_t s = 0; s < count; s++) {
        int32_t drafts = lt_checked_drafts(&inputs[s]);
        if (drafts && results[s].share)
            note_share(policy, &survivals, drafts, &results[s]);
        for (int32_t i = 0; !results[s].share && i < drafts && i <= *results[s].accepted; i++) {
            policy->reached[i]++;
            policy->accepted[i] += i < *results[s].accepted;
        }
    }
    if (survivals.sequences == 0)
        return;
    policy->steps = CONFIDENCE_DECAY * policy->steps + 1;
    for (int32_t drafts = 1; drafts <= policy->max_drafts; drafts++)
        policy->predicted_with[drafts] =
            CONFIDENCE_DECAY * policy->predicted_with[drafts] +
            sum_of_likeliest(&survivals, drafts * survivals.sequences) / survivals.sequences;
}

/* ---- Time per step ---- */

/* Four buckets to a doubling. */
static int32_t batch_bucket(int32_t sequences) {
    return LT_MIN((int32_t)ceil(4 * log2(LT_MAX(sequences, 1))), LT_BATCH_BUCKETS - 1);
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void lt_draft_policy_note_time(lt_draft_policy *policy, int32_t sequences, int32_t drafts, double seconds) {
    lt_step_times *times = &policy->times[batch_bucket(sequences)][drafts];
    times->latest[times->count++ % LT_TIMES_KEPT] = seconds;
    if (times->count < LT_TIMES_KEPT)
        return;
    double sorted[LT_TIMES_KEPT];
    memcpy(sorted, times->latest, sizeof sorted);
    qsort(sorted, LT_TIMES_KEPT, sizeof *sorted, ascending);
    times->median = sorted[LT_TIMES_KEPT / 2];
}

/* ---- Choosing ---- */

/* Tokens a second for each sequence; 0 if such steps have not been timed. */
static double rate_of(const lt_draft_policy *policy, int32_t bucket, int32_t drafts) {
    double seconds = policy->times[bucket][drafts].median;
    return seconds > 0 ? tokens_per_step(policy, drafts) / seconds : 0;
}

/* The fastest number of drafts from `fewest` up, or `otherwise` if none has been timed. */
static int32_t fastest(const lt_draft_policy *policy, int32_t bucket, int32_t fewest, int32_t otherwise) {
    int32_t best = otherwise;
    double best_rate = 0;
    for (int32_t drafts = fewest; drafts <= policy->max_drafts; drafts++) {
        double rate = rate_of(policy, bucket, drafts);
        best = rate > best_rate ? drafts : best;
        best_rate = LT_MAX(rate, best_rate);
    }
    return best;
}

/* For a batch size that has not been timed: as `fastest`, at the nearest size that has, within a factor of 1.7. */
static int32_t first_guess(const lt_draft_policy *policy, int32_t bucket, int32_t fewest, int32_t otherwise) {
    for (int32_t distance = 3; distance >= 0; distance--) {
        otherwise = fastest(policy, LT_MAX(bucket - distance, 0), fewest, otherwise);
        otherwise = fastest(policy, LT_MIN(bucket + distance, LT_BATCH_BUCKETS - 1), fewest, otherwise);
    }
    return otherwise;
}

static int32_t begin_trial(lt_draft_policy *policy, int32_t drafts) {
    policy->trial_steps_left = TRIAL_STEPS - 1;
    policy->steps_since_trial = 0;
    return policy->trial = drafts;
}

int32_t lt_draft_policy_choose(lt_draft_policy *policy, int32_t sequences) {
    decay_acceptance(policy);
    if (policy->trial_steps_left > 0) {
        policy->trial_steps_left--;
        return policy->trial;
    }
    /* DSpark makes all its drafts in one pass, so further ones cost less than MTP's. */
    int32_t usual = policy->shares_drafts && sequences <= SMALL_BATCH ? policy->max_drafts : 1;
    int32_t bucket = batch_bucket(sequences);
    int32_t best = first_guess(policy, bucket, 0, sequences <= SMALL_BATCH ? usual : 0);
    if (rate_of(policy, bucket, best) == 0)
        return best;

    int32_t peak = first_guess(policy, bucket, 1, usual);
    const int32_t rivals[] = {peak, LT_MIN(peak + 1, policy->max_drafts), LT_MAX(peak - 1, 1), 0};
    for (size_t i = 0; i < LT_COUNT(rivals); i++)
        if (rate_of(policy, bucket, rivals[i]) == 0)
            return begin_trial(policy, rivals[i]);

    /* Times change with the contexts' lengths, and acceptance with the text, so the rivals take turns at trials. */
    while (rivals[policy->trials % LT_COUNT(rivals)] == best)
        policy->trials++;
    int32_t rival = rivals[policy->trials % LT_COUNT(rivals)];
    double lost_steps = TRIAL_STEPS * (1 - rate_of(policy, bucket, rival) / rate_of(policy, bucket, best));
    if (++policy->steps_since_trial < LT_MAX(FEWEST_STEPS_BETWEEN_TRIALS, lost_steps / TRIAL_COST))
        return best;
    policy->trials++;
    return begin_trial(policy, rival);
}
