/* Who holds the slots and the pages. The share with the least load is admitted first, and the one with the most gives
 * way. That alone could keep a large request or a light share waiting for ever, so tenants also take turns at having
 * their oldest sequence favoured: it displaces anyone, and nobody displaces it.
 *
 * The runner executes steps in order, so pages and slots are handed on without waiting for the steps that use them. */
#include "daemon/sched/state.h"

enum {
    /* These two bound the cost of a step in which nobody fits. */
    REFUSALS_PER_SHARE = 4,
    STEPS_BETWEEN_LOOKUPS = 16,

    GROSS_IMBALANCE = 4,
    LOADED_TOKENS_PER_ROW = 8,
};

/* ---- Waiting and running ---- */

void lt_start_waiting(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    if (!sequence->paused)
        lt_shares_enqueue(sequence);
    scheduler->stats.waiting++;
}

static void stop_waiting(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    if (!sequence->paused)
        lt_shares_dequeue(sequence);
    scheduler->stats.waiting--;
}

static void start_running(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    lt_insert_by_arrival(&scheduler->running, sequence);
    lt_shares_hold(sequence, 1, sequence->page_count);
    sequence->slot = scheduler->free_slots[scheduler->options.slots - ++scheduler->stats.running];
    sequence->slot_is_fresh = sequence->needs_setup = true;
    sequence->slot_has_token = false;
    sequence->drafts = 0;
}

static void stop_running(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    TAILQ_REMOVE(&scheduler->running, sequence, queue_link);
    lt_shares_hold(sequence, -1, -sequence->page_count);
    scheduler->free_slots[scheduler->options.slots - scheduler->stats.running--] = sequence->slot;
    scheduler->vacancies++;
    sequence->slot = LT_NO_SLOT;
    lt_tiers_note_stopped(scheduler->tiers, sequence);
    lt_drop_pages(scheduler, sequence);
}

static void preempt(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    stop_running(scheduler, sequence);
    lt_start_waiting(scheduler, sequence);
    sequence->preempted_round = scheduler->rounds;
    scheduler->stats.preemptions++;
}

static void end_turn(lt_scheduler *scheduler) {
    scheduler->favoured = NULL;
    scheduler->turn_ended_step = scheduler->plans_made;
}

void lt_withdraw(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    if (sequence->slot == LT_NO_SLOT)
        stop_waiting(scheduler, sequence);
    else
        stop_running(scheduler, sequence);
    if (sequence == scheduler->favoured)
        end_turn(scheduler);
    lt_shares_leave(sequence);
}

void lt_scheduler_pause(lt_scheduler *scheduler, lt_sequence_state *sequence, bool paused) {
    bool waits = !sequence->progress.outcome && sequence->slot == LT_NO_SLOT;
    if (waits)
        stop_waiting(scheduler, sequence);
    sequence->paused = paused;
    if (waits)
        lt_start_waiting(scheduler, sequence);
    scheduler->vacancies += paused;
}

/* ---- Pages ---- */

/* Beyond the ready rows, a step may check drafts and then make as many. */
static int32_t missing_pages(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    int32_t ready = lt_ready_rows(sequence), limit = sequence->task.prompt_tokens + sequence->task.max_tokens;
    int64_t reach = (int64_t)sequence->planned + ready + (ready ? 2 * scheduler->options.max_drafts : 0);
    return (int32_t)LT_CEIL_DIV(LT_MIN(reach, limit), scheduler->options.page_tokens) - sequence->page_count;
}

static void take_pages(lt_scheduler *scheduler, lt_sequence_state *sequence, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        sequence->pages[sequence->page_count++] = lt_pages_take(scheduler->pages);
}

/* ---- Giving way ---- */

static bool gives_way_before(const lt_shares *shares, const lt_sequence_state *a, const lt_sequence_state *b) {
    if (a->paused != b->paused)
        return a->paused;
    int level = lt_shares_fork(a, b);
    if (level > LT_TENANT_LEVEL)
        return a->arrival > b->arrival;
    double a_load = lt_share_load(shares, a->shares[level], 0, 0),
           b_load = lt_share_load(shares, b->shares[level], 0, 0);
    return a_load != b_load ? a_load > b_load : a->shares[level]->birth > b->shares[level]->birth;
}

/* Recomputing is dear, so between equals it is not enough that the holder has more: the two must not just swap places.
 */
static bool may_displace(const lt_scheduler *scheduler, const lt_sequence_state *newcomer,
                         const lt_sequence_state *holder) {
    if (holder->paused || newcomer == scheduler->favoured)
        return true;
    int level = lt_shares_fork(newcomer, holder);
    if (level > LT_TENANT_LEVEL || (level == LT_PRIORITY_LEVEL && newcomer->task.background))
        return false;
    int32_t pages = newcomer->page_count + missing_pages(scheduler, newcomer);
    double gained = lt_share_load(&scheduler->shares, newcomer->shares[level], 1, pages);
    double held = lt_share_load(&scheduler->shares, holder->shares[level], 0, 0);
    if (level == LT_PRIORITY_LEVEL)
        return held > gained;
    double left = lt_share_load(&scheduler->shares, holder->shares[level], -1, -holder->page_count);
    return left >= gained || held > GROSS_IMBALANCE * gained;
}

/* The first to give way to `newcomer`, or without one, to a reply that grows. NULL if none has to. */
static lt_sequence_state *find_victim(const lt_scheduler *scheduler, const lt_sequence_state *newcomer) {
    lt_sequence_state *victim = NULL, *holder;
    TAILQ_FOREACH(holder, &scheduler->running, queue_link) {
        if (holder == scheduler->favoured || holder->is_victim)
            continue;
        if ((!newcomer || may_displace(scheduler, newcomer, holder)) &&
            (!victim || gives_way_before(&scheduler->shares, holder, victim)))
            victim = holder;
    }
    return victim;
}

/* One more page for each running sequence is left over, or a newcomer would often be preempted right after its prefill.
 */
static bool has_room(const lt_scheduler *scheduler, int32_t running, int32_t pages) {
    return running < scheduler->options.slots && pages + running <= lt_pages_available(scheduler->pages);
}

/* Preempts nobody unless that makes enough room. Only letting go of pages shows how many come free, since others may
 * hold them too. */
static bool make_room(lt_scheduler *scheduler, const lt_sequence_state *newcomer, int32_t pages) {
    lt_sequence_state **victims = scheduler->scratch, *victim;
    int32_t count = 0, running = scheduler->stats.running;
    while (!has_room(scheduler, running - count, pages) && (victim = find_victim(scheduler, newcomer))) {
        victims[count++] = victim;
        victim->is_victim = true;
        lt_shares_hold(victim, -1, -victim->page_count);
        lt_pages_release(scheduler->pages, victim->pages, victim->page_count);
    }
    bool is_enough = has_room(scheduler, running - count, pages);
    for (int32_t i = 0; i < count; i++) {
        victims[i]->is_victim = false;
        lt_shares_hold(victims[i], 1, victims[i]->page_count);
        lt_pages_hold(scheduler->pages, victims[i]->pages, victims[i]->page_count);
    }
    for (int32_t i = 0; is_enough && i < count; i++)
        preempt(scheduler, victims[i]);
    return is_enough;
}

/* There is always a victim, since any sequence fits the pool by itself. */
static void grow_running(lt_scheduler *scheduler) {
    for (lt_sequence_state *next = TAILQ_FIRST(&scheduler->running), *sequence; (sequence = next);) {
        next = TAILQ_NEXT(sequence, queue_link);
        int32_t missing = missing_pages(scheduler, sequence);
        while (sequence->slot != LT_NO_SLOT && missing > lt_pages_available(scheduler->pages)) {
            lt_sequence_state *victim = find_victim(scheduler, NULL);
            if (victim == next)
                next = TAILQ_NEXT(victim, queue_link);
            preempt(scheduler, victim);
        }
        if (sequence->slot != LT_NO_SLOT && missing > 0) {
            take_pages(scheduler, sequence, missing);
            lt_tiers_note_taken(scheduler->tiers, sequence, sequence->page_count - missing);
            lt_shares_hold(sequence, 0, missing);
        }
    }
}

/* ---- Admission ---- */

static bool is_worth_a_lookup(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    if (scheduler->stats.running == scheduler->options.slots && !find_victim(scheduler, sequence))
        return false;
    return sequence == scheduler->favoured || sequence->refused_vacancies != scheduler->vacancies ||
           scheduler->plans_made >= sequence->retry_step;
}

/* The rows that it is about to take. Loading a token from a tier counts as a fraction of one. */
static int32_t backlog_of(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    int32_t waiting_rows = sequence->tiers.busy_pages ? lt_sequence_length(sequence) - sequence->planned : 0;
    if (sequence->tiers.loads)
        return sequence->tiers.loads * scheduler->options.page_tokens / LOADED_TOKENS_PER_ROW;
    return LT_MIN(waiting_rows, scheduler->options.prefill_chunk) + lt_wanted_rows(scheduler, sequence);
}

/* A newcomer gets the pages for its whole prompt at once, so that two long prompts cannot both stall half done. */
static bool admit(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    /* A preempted sequence is recomputed from its tokens, so it must wait for those still being drawn. It also
     * sits out the round, which therefore ends. */
    if (sequence->steps > 0 || sequence->awaits_masks || sequence->preempted_round == scheduler->rounds ||
        !is_worth_a_lookup(scheduler, sequence))
        return false;
    lt_take_cached_prefix(scheduler, sequence);
    int32_t missing = missing_pages(scheduler, sequence);
    if (!make_room(scheduler, sequence, missing)) {
        lt_drop_pages(scheduler, sequence);
        sequence->refused_vacancies = scheduler->vacancies;
        sequence->retry_step = scheduler->plans_made + STEPS_BETWEEN_LOOKUPS;
        return false;
    }
    take_pages(scheduler, sequence, missing);
    lt_tiers_note_admitted(scheduler->tiers, sequence);
    if (!sequence->has_run)
        sequence->progress.cached_tokens = sequence->planned;
    lt_share *lane = sequence->shares[LT_LANE_LEVEL];
    lane->backlog_rows = (lane->slots ? lane->backlog_rows : 0) + backlog_of(scheduler, sequence);
    stop_waiting(scheduler, sequence);
    start_running(scheduler, sequence);
    return true;
}

/* The tenant's oldest, but for lanes that already fill a step: the later a prompt is looked up, the more is cached. */
static lt_sequence_state *first_in_line(const lt_scheduler *scheduler, const lt_share *tenant) {
    lt_sequence_state *first = NULL;
    const lt_share *lane;
    TAILQ_FOREACH(lane, &tenant->waiters, waiter_link) {
        bool is_full = lane->slots && lane->backlog_rows >= scheduler->options.step_rows;
        if (!is_full && (!first || TAILQ_FIRST(&lane->queue)->arrival < first->arrival))
            first = TAILQ_FIRST(&lane->queue);
    }
    return first;
}

static int32_t refusals_of(const lt_scheduler *scheduler, const lt_share *share) {
    return share->refusal_round == scheduler->rounds ? share->refusals : 0;
}

static void add_refusals(const lt_scheduler *scheduler, lt_share *share, int32_t count) {
    share->refusals = refusals_of(scheduler, share) + count;
    share->refusal_round = scheduler->rounds;
}

/* Few children have slots, so the search is short however many wait. */
static lt_share *lightest_waiter(const lt_scheduler *scheduler, const lt_share *parent) {
    lt_share *lightest = NULL, *child;
    double least = 0;
    TAILQ_FOREACH(child, &parent->waiters, waiter_link) {
        if (refusals_of(scheduler, child) >= REFUSALS_PER_SHARE)
            continue;
        double load = lt_share_load(&scheduler->shares, child, 1, 0);
        if (!lightest || load < least) {
            lightest = child;
            least = load;
        }
        if (child->slots == 0 && parent->parent)
            break; /* below the priorities, all weights are equal */
    }
    return lightest;
}

static void send_to_back(lt_share *share) {
    if (!share->queued)
        return;
    TAILQ_REMOVE(&share->parent->waiters, share, waiter_link);
    TAILQ_INSERT_TAIL(&share->parent->waiters, share, waiter_link);
}

static void count_backlogs(lt_scheduler *scheduler) {
    lt_sequence_state *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, queue_link) {
        sequence->shares[LT_LANE_LEVEL]->backlog_rows = 0;
    }
    TAILQ_FOREACH(sequence, &scheduler->running, queue_link) {
        sequence->shares[LT_LANE_LEVEL]->backlog_rows += backlog_of(scheduler, sequence);
    }
}

/* A share that cannot be served is passed over for the rest of the round, so its large prompt blocks nobody else. */
static void admit_waiting(lt_scheduler *scheduler) {
    lt_share *root = &scheduler->shares.root;
    while (refusals_of(scheduler, root) < REFUSALS_PER_SHARE) {
        lt_share *share = root, *child;
        int level = 0;
        for (; level <= LT_TENANT_LEVEL && (child = lightest_waiter(scheduler, share)); level++)
            share = child;
        lt_sequence_state *sequence = level > LT_TENANT_LEVEL ? first_in_line(scheduler, share) : NULL;
        if (sequence && admit(scheduler, sequence)) {
            send_to_back(share);
            send_to_back(share->parent);
            continue;
        }
        add_refusals(scheduler, share, REFUSALS_PER_SHARE);
        if (share == root)
            continue;
        add_refusals(scheduler, share->parent, 1);
        /* Those who wait for a slot keep their places. */
        if (scheduler->stats.running < scheduler->options.slots)
            send_to_back(share);
    }
}

/* ---- Turns ---- */

/* NULL if all are paused. */
static lt_sequence_state *oldest_of(const lt_scheduler *scheduler, const lt_share *tenant) {
    lt_sequence_state *oldest = tenant->slots ? TAILQ_FIRST(&scheduler->running) : NULL;
    while (oldest && (oldest->paused || oldest->shares[LT_TENANT_LEVEL] != tenant))
        oldest = TAILQ_NEXT(oldest, queue_link);
    const lt_share *lane;
    TAILQ_FOREACH(lane, &tenant->waiters, waiter_link) {
        if (!oldest || TAILQ_FIRST(&lane->queue)->arrival < oldest->arrival)
            oldest = TAILQ_FIRST(&lane->queue);
    }
    return oldest;
}

static void offer_turn(lt_scheduler *scheduler) {
    uint64_t now = scheduler->plans_made;
    if (now - scheduler->turn_ended_step < LT_PATIENCE_STEPS)
        return;
    const lt_share *tenant = lt_shares_next_tenant(&scheduler->shares);
    lt_sequence_state *oldest = tenant ? oldest_of(scheduler, tenant) : NULL;
    if (!oldest || now - oldest->advanced_step < LT_PATIENCE_STEPS)
        return;
    /* A long sequence needs a long turn, to be worth recomputing. */
    scheduler->favoured = oldest;
    scheduler->turn_tokens = oldest->progress.generated + LT_MAX(LT_TURN_TOKENS, lt_sequence_length(oldest) / 32);
}

void lt_assign_room(lt_scheduler *scheduler) {
    const lt_sequence_state *favoured = scheduler->favoured;
    if (favoured && (favoured->paused || favoured->progress.generated >= scheduler->turn_tokens))
        end_turn(scheduler);
    scheduler->rounds++;
    grow_running(scheduler);
    if (TAILQ_EMPTY(&scheduler->shares.root.waiters))
        return;
    count_backlogs(scheduler);
    if (!scheduler->favoured)
        offer_turn(scheduler);
    if (scheduler->favoured && scheduler->favoured->slot == LT_NO_SLOT)
        admit(scheduler, scheduler->favoured);
    admit_waiting(scheduler);
}
