/* Divides a step between prompts (chunked prefill). A prompt that runs alone takes full chunks. Beside other requests
 * a step takes no more work than pacing.h allows, so that streams get their tokens and a newcomer never waits long.
 *
 * The rows go in large pieces, by weighted fair queueing: among siblings, to the one that would have had the least
 * after its piece. A short prompt therefore goes first, and long ones alternate. */
#include <math.h>

#include "daemon/sched/state.h"

/* A prompt keeps to the step's budget for so many steps after it last ran beside another request, since the next chat
 * is likely to follow. */
enum { PACED_STEPS = 16 };

static double work_of(const lt_scheduler *scheduler, const lt_sequence_state *sequence, int32_t rows) {
    return lt_chunk_work(&scheduler->pacing, sequence->planned, rows);
}

static double wanted_work(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    return work_of(scheduler, sequence, lt_wanted_rows(scheduler, sequence));
}

/* A share earns no credit while it asks for nothing. Siblings that leave can leave it ahead or behind for good, so
 * both are bounded. */
static void open_share(lt_share *share, uint64_t step, double budget) {
    if (share->claim_step == step)
        return;
    if (share->parent) {
        double clock = share->parent->clock, credit = share->claim_step == step - 1 ? 2 * budget : 0;
        share->served = fmin(fmax(share->served, clock - credit), clock + 2 * budget);
        share->parent->claiming_weight += share->weight;
    }
    share->claim_step = step;
    share->claims = share->claiming_weight = 0;
    share->wanted_work = 0;
}

static void open_claims(lt_scheduler *scheduler, int32_t count, double budget) {
    uint64_t step = scheduler->plans_made + 2; /* a new share's 0 is never the step before */
    for (int32_t i = 0; i < count; i++) {
        const lt_sequence_state *sequence = scheduler->scratch[i];
        for (int level = -1; level < LT_LEVELS; level++) {
            lt_share *share = level < 0 ? &scheduler->shares.root : sequence->shares[level];
            open_share(share, step, budget);
            share->claims++;
            share->wanted_work += wanted_work(scheduler, sequence);
        }
    }
    /* One that has no rival is square. */
    for (int32_t i = 0; i < count; i++)
        for (lt_share *share = scheduler->scratch[i]->shares[LT_LANE_LEVEL]; share->parent; share = share->parent)
            if (share->claims == share->parent->claims)
                share->served = share->parent->clock;
}

static void settle_claim(const lt_scheduler *scheduler, const lt_sequence_state *sequence, double work) {
    for (lt_share *share = sequence->shares[LT_LANE_LEVEL]; share->parent; share = share->parent) {
        share->served += work / share->weight;
        share->parent->clock += work / share->parent->claiming_weight;
        share->wanted_work -= wanted_work(scheduler, sequence);
        if (--share->claims == 0)
            share->parent->claiming_weight -= share->weight;
    }
}

static double served_after(const lt_share *share, double budget) {
    return share->served + LT_MIN(share->wanted_work, budget) / share->weight;
}

static bool goes_before(const lt_sequence_state *a, const lt_sequence_state *b, double budget) {
    int level = lt_shares_fork(a, b);
    if (level == LT_LEVELS)
        return a->arrival < b->arrival;
    double a_served = served_after(a->shares[level], budget), b_served = served_after(b->shares[level], budget);
    return a_served != b_served ? a_served < b_served : a->shares[level]->birth < b->shares[level]->birth;
}

/* Removes it from the list. */
static lt_sequence_state *take_first(lt_sequence_state **claims, int32_t count, double budget) {
    int32_t first = 0;
    for (int32_t i = 1; i < count; i++)
        if (goes_before(claims[i], claims[first], budget))
            first = i;
    lt_sequence_state *sequence = claims[first];
    claims[first] = claims[count - 1];
    return sequence;
}

static void renew_pacing(lt_scheduler *scheduler, int32_t count) {
    if (scheduler->stats.running == 1 && !scheduler->other_ranks_are_busy)
        return;
    for (int32_t i = 0; i < count; i++)
        scheduler->scratch[i]->paced_until_step = scheduler->plans_made + PACED_STEPS;
}

/* Whether everyone can have all it wants. A prompt that is not paced always can. */
static bool all_fit(const lt_scheduler *scheduler, int32_t count, int32_t spare_rows, double budget) {
    int64_t rows = 0;
    bool is_paced = false;
    for (int32_t i = 0; i < count; i++) {
        rows += lt_wanted_rows(scheduler, scheduler->scratch[i]);
        is_paced |= scheduler->plans_made < scheduler->scratch[i]->paced_until_step;
    }
    return rows <= spare_rows && (!is_paced || scheduler->shares.root.wanted_work <= budget);
}

void lt_divide_prefill(lt_scheduler *scheduler, int32_t count, int32_t spare_rows) {
    double budget = lt_step_budget(&scheduler->pacing), used = 0;
    open_claims(scheduler, count, budget);
    renew_pacing(scheduler, count);
    bool fit = all_fit(scheduler, count, spare_rows, budget);
    for (int32_t i = 0; i < count; i++)
        scheduler->scratch[i]->granted_rows = fit ? lt_wanted_rows(scheduler, scheduler->scratch[i]) : 0;

    for (; !fit && count > 0 && spare_rows > 0 && used < budget; count--) {
        lt_sequence_state *sequence = take_first(scheduler->scratch, count, budget);
        int32_t wanted = lt_wanted_rows(scheduler, sequence);
        double left = budget - used;
        /* A step that answers short prompts is kept short, since their first tokens wait for its end. */
        if (used > 0 && used <= budget / 8 && wanted_work(scheduler, sequence) > left)
            left = budget / 4 - used;
        int32_t affordable = wanted_work(scheduler, sequence) <= left
                                 ? wanted
                                 : lt_rows_for_work(&scheduler->pacing, sequence->planned, left);
        sequence->granted_rows =
            lt_cut_for_snapshot(scheduler, sequence, LT_MIN(LT_MIN(wanted, spare_rows), affordable));
        double work = work_of(scheduler, sequence, sequence->granted_rows);
        settle_claim(scheduler, sequence, work);
        used += work;
        spare_rows -= sequence->granted_rows;
        if (sequence->granted_rows < wanted)
            break;
    }
}
