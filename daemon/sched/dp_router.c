/* Each pool divides itself fairly among those who use it. Since a user's sequences spread over the pools by load, the
 * shares of the whole come out as they would in one. */
#include "daemon/sched/dp_router.h"

#include <stdlib.h>

/* A prefix that many requests share would draw them all to one rank. So a pool with the prefix is taken only while it
 * has at most so many sequences more than the least loaded, and one more for each so many tokens that it saves. */
enum { TOLERATED_SURPLUS = 8, TOKENS_PER_SURPLUS = 512 };

typedef struct pool {
    lt_scheduler *scheduler;
    int32_t sequences; /* until updates of their release, and the tokens of their prompts likewise */
    int64_t tokens;
} pool;

struct lt_dp_router {
    int32_t count, slots;
    int64_t capacity;  /* of each, in tokens */
    int32_t next_pick; /* ties go round, so that all caches fill */
    int32_t next_updates;
    int32_t drafts;
    pool all[];
};

lt_dp_router *lt_dp_router_new(const lt_scheduler_options *options, int32_t count) {
    lt_dp_router *pools = calloc(1, sizeof *pools + count * sizeof(pool));
    if (!pools)
        return NULL;
    pools->count = count;
    pools->slots = options->slots;
    pools->capacity = (int64_t)options->pages * LT_MAX(options->page_tokens, LT_PAGE_TOKENS);
    for (int32_t i = 0; i < count; i++) {
        if (!(pools->all[i].scheduler = lt_scheduler_new(options))) {
            lt_dp_router_free(pools);
            return NULL;
        }
    }
    return pools;
}

void lt_dp_router_free(lt_dp_router *pools) {
    for (int32_t i = 0; pools && i < pools->count; i++)
        lt_scheduler_free(pools->all[i].scheduler);
    free(pools);
}

int32_t lt_dp_router_caches(lt_dp_router *pools, lt_pages **caches) {
    for (int32_t i = 0; i < pools->count; i++)
        if (!(caches[i] = lt_scheduler_cache(pools->all[i].scheduler)))
            return 0;
    return pools->count;
}

lt_scheduler *lt_dp_router_scheduler(lt_dp_router *pools, int32_t rank) {
    return pools->all[rank].scheduler;
}

/* ---- Placing ---- */

/* Its part of the slots and its part of the pages, together. */
static int64_t load_of(const lt_dp_router *pools, const pool *one) {
    return one->sequences * pools->capacity + one->tokens * pools->slots;
}

static pool *least_loaded(lt_dp_router *pools) {
    pool *least = &pools->all[pools->next_pick];
    for (int32_t i = 1; i < pools->count; i++) {
        pool *one = &pools->all[(pools->next_pick + i) % pools->count];
        least = load_of(pools, one) < load_of(pools, least) ? one : least;
    }
    return least;
}

static pool *choose(lt_dp_router *pools, lt_sequence_state *sequence) {
    pool *least = least_loaded(pools), *best = least;
    int32_t baseline = lt_scheduler_cached_tokens(least->scheduler, sequence), most = 0;
    for (pool *one = pools->all; one < pools->all + pools->count; one++) {
        int32_t saved = one == least ? 0 : lt_scheduler_cached_tokens(one->scheduler, sequence) - baseline;
        int32_t tolerated = LT_MIN(TOLERATED_SURPLUS, pools->slots - 1) + saved / TOKENS_PER_SURPLUS;
        bool is_better = saved > most || (saved == most && load_of(pools, one) < load_of(pools, best));
        if (is_better && one->sequences - least->sequences <= tolerated) {
            best = one;
            most = saved;
        }
    }
    if (best == least)
        pools->next_pick = (int32_t)(least - pools->all + 1) % pools->count;
    return best;
}

void lt_dp_router_add(lt_dp_router *pools, lt_sequence_state *sequence) {
    pool *chosen = pools->count > 1 ? choose(pools, sequence) : pools->all;
    sequence->rank = (int32_t)(chosen - pools->all);
    chosen->sequences++;
    chosen->tokens += sequence->task.prompt_tokens;
    lt_scheduler_add(chosen->scheduler, sequence);
}

lt_scheduler *lt_dp_router_scheduler_of(lt_dp_router *pools, const lt_sequence_state *sequence) {
    return pools->all[sequence->rank].scheduler;
}

/* ---- Steps ---- */

/* The fullest pool sets a step's time, so it goes first and chooses the number of drafts. */
bool lt_dp_router_plan(lt_dp_router *pools, lt_joint_step *step) {
    int32_t fullest = 0, sequences = 0;
    for (int32_t i = 0; i < pools->count; i++) {
        if (lt_scheduler_is_saturated(pools->all[i].scheduler))
            return false;
        fullest = pools->all[i].sequences > pools->all[fullest].sequences ? i : fullest;
        sequences += pools->all[i].sequences;
    }
    const lt_plan *first = NULL;
    step->is_masked = false;
    for (int32_t i = 0; i < pools->count; i++) {
        int32_t rank = (fullest + i) % pools->count;
        lt_scheduler *scheduler = pools->all[rank].scheduler;
        lt_scheduler_note_other_ranks(scheduler, sequences > pools->all[rank].sequences);
        step->plans[rank] = first ? lt_scheduler_plan_with(scheduler, first->drafts) : lt_scheduler_plan(scheduler);
        step->is_masked |= lt_plan_masks(step->plans[rank]) > 0;
        first = first ? first : step->plans[rank];
    }
    if (first)
        pools->drafts = first->drafts;
    return first != NULL;
}

void lt_dp_router_complete(lt_dp_router *pools, const lt_joint_step *step, double seconds) {
    for (int32_t i = 0; i < pools->count; i++)
        if (step->plans[i])
            lt_scheduler_complete(pools->all[i].scheduler, step->results[i], seconds);
}

/* Pools take turns at going first, so that none is kept waiting by another's updates. */
int32_t lt_dp_router_take_updates(lt_dp_router *pools, lt_updates *updates, int32_t capacity) {
    int32_t count = 0;
    pools->next_updates = (pools->next_updates + 1) % pools->count;
    for (int32_t i = 0; i < pools->count; i++) {
        pool *one = &pools->all[(pools->next_updates + i) % pools->count];
        for (int32_t end = count + lt_scheduler_take_updates(one->scheduler, updates + count, capacity - count);
             count < end; count++) {
            one->sequences -= updates[count].progress.released;
            one->tokens -= updates[count].progress.released ? updates[count].sequence->task.prompt_tokens : 0;
        }
    }
    return count;
}

bool lt_dp_router_have_updates(const lt_dp_router *pools) {
    for (int32_t i = 0; i < pools->count; i++)
        if (lt_scheduler_has_updates(pools->all[i].scheduler))
            return true;
    return false;
}

lt_scheduler_stats lt_dp_router_describe(const lt_dp_router *pools) {
    lt_scheduler_stats sum = {.drafts = pools->drafts};
    for (int32_t i = 0; i < pools->count; i++) {
        lt_scheduler_stats one = lt_scheduler_describe(pools->all[i].scheduler);
        sum.running += one.running;
        sum.waiting += one.waiting;
        sum.held_pages += one.held_pages;
        sum.preemptions += one.preemptions;
        sum.evicted_pages += one.evicted_pages;
        sum.drafted_tokens += one.drafted_tokens;
        sum.accepted_tokens += one.accepted_tokens;
        const lt_tiers *tiers = lt_scheduler_tiers(pools->all[i].scheduler);
        if (tiers)
            lt_tiers_describe(tiers, &sum.tiers);
    }
    return sum;
}
