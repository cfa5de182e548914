/* What a sequence takes from the prefix cache, and what it leaves there.
 *
 * With snapshots, a sequence can start only after a page that has one. They are taken at the last page's end before a
 * prompt's last token, where a prompt left the cached pages, since others are likely to leave there too, and at
 * intervals. Nobody knows where a reply will end or be preempted, so it takes a passing one at the end of every page.
 */
#include "daemon/sched/state.h"

/* The interval is a quarter of the position, within these bounds. */
enum { SHORTEST_INTERVAL = 1024, LONGEST_INTERVAL = 8192 };

static int32_t page_start(const lt_scheduler *scheduler, int32_t position) {
    return position - position % scheduler->options.page_tokens;
}

static int32_t page_before(const lt_scheduler *scheduler, const lt_sequence_state *sequence, int32_t position) {
    return position ? sequence->pages[position / scheduler->options.page_tokens - 1] : LT_NO_PAGE;
}

/* ---- Hits ---- */

/* Pages hold no logits, so every position whose logits are still needed has to run. */
int32_t lt_longest_hit(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    bool scoring = sequence->progress.scored < lt_sequence_targets(sequence);
    return page_start(scheduler, scoring ? sequence->progress.scored : lt_sequence_length(sequence) - 1);
}

/* Lists the matching pages in `pages`, unless that is NULL. */
static lt_hit look_up(const lt_scheduler *scheduler, const lt_sequence_state *sequence, int32_t *pages) {
    lt_hit found = {0};
    for (int32_t page = LT_NO_PAGE, limit = lt_longest_hit(scheduler, sequence); found.matched < limit;) {
        page = lt_pages_find(scheduler->pages, &sequence->task.scope, page, sequence->tokens + found.matched);
        if (page == LT_NO_PAGE)
            break;
        if (pages)
            *pages++ = page;
        found.matched += scheduler->options.page_tokens;
        if (!scheduler->options.snapshots ||
            lt_snapshots_of(lt_pages_snapshots(scheduler->pages), page) != LT_NO_SNAPSHOT)
            found.usable = found.matched;
    }
    return found;
}

int32_t lt_scheduler_cached_tokens(const lt_scheduler *scheduler, lt_sequence_state *sequence) {
    int32_t in_pool = look_up(scheduler, sequence, NULL).usable;
    return scheduler->tiers ? lt_tiers_look_up(scheduler->tiers, sequence, in_pool).usable : in_pool;
}

/* The sequence may not get rows at once, so its snapshot is pinned until its first step. */
static void start_after(lt_scheduler *scheduler, lt_sequence_state *sequence, int32_t tokens) {
    sequence->planned = sequence->saved = sequence->kept = tokens;
    sequence->pins_snapshot = scheduler->options.snapshots && tokens;
    if (sequence->pins_snapshot)
        lt_snapshots_pin(lt_pages_snapshots(scheduler->pages), page_before(scheduler, sequence, tokens));
}

void lt_take_cached_prefix(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    lt_hit found = look_up(scheduler, sequence, sequence->pages);
    sequence->page_count = sequence->cached_pages = found.usable / scheduler->options.page_tokens;
    lt_pages_hold(scheduler->pages, sequence->pages, sequence->page_count);
    start_after(scheduler, sequence, found.usable);
    sequence->fork = found.matched;
    sequence->goal = page_start(scheduler, lt_sequence_length(sequence) - 1);
}

static void unpin(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    if (sequence->pins_snapshot)
        lt_snapshots_unpin(lt_pages_snapshots(scheduler->pages), page_before(scheduler, sequence, sequence->planned));
    sequence->pins_snapshot = false;
}

void lt_extend_hit(lt_scheduler *scheduler, lt_sequence_state *sequence, int32_t tokens, int32_t snapshot) {
    unpin(scheduler, sequence);
    if (scheduler->options.snapshots)
        lt_snapshots_adopt(lt_pages_snapshots(scheduler->pages), page_before(scheduler, sequence, tokens), snapshot);
    lt_publish_pages(scheduler, sequence, tokens);
    start_after(scheduler, sequence, tokens);
    if (!sequence->has_run)
        sequence->progress.cached_tokens = tokens;
}

void lt_drop_pages(lt_scheduler *scheduler, lt_sequence_state *sequence) {
    unpin(scheduler, sequence);
    lt_pages_release(scheduler->pages, sequence->pages, sequence->page_count);
    sequence->page_count = sequence->cached_pages = sequence->planned = 0;
}

void lt_publish_pages(lt_scheduler *scheduler, lt_sequence_state *sequence, int32_t sound_tokens) {
    int32_t page_tokens = scheduler->options.page_tokens, first = sequence->cached_pages;
    for (; sequence->cached_pages < sound_tokens / page_tokens; sequence->cached_pages++) {
        int32_t start = sequence->cached_pages * page_tokens, parent = page_before(scheduler, sequence, start);
        int32_t *page = &sequence->pages[sequence->cached_pages];
        *page = lt_pages_publish(scheduler->pages, &sequence->task.scope, parent, sequence->tokens + start, *page);
        lt_snapshots *snapshots = lt_pages_snapshots(scheduler->pages);
        if (snapshots && parent != LT_NO_PAGE && lt_snapshots_of(snapshots, *page) != LT_NO_SNAPSHOT)
            lt_snapshots_supersede(snapshots, parent);
    }
    lt_tiers_note_published(scheduler->tiers, sequence, first);
}

/* ---- Saving ---- */

/* The first position beyond `saved` at which the tokens that the sequence came with need a snapshot, or 0. */
static int32_t next_stop(const lt_sequence_state *sequence) {
    return sequence->fork > sequence->saved ? sequence->fork : sequence->goal > sequence->saved ? sequence->goal : 0;
}

static int32_t interval_at(int32_t position) {
    return LT_MIN(LT_MAX(position / 4, SHORTEST_INTERVAL), LONGEST_INTERVAL);
}

static bool is_interval_over(const lt_sequence_state *sequence, int32_t position) {
    return position - sequence->kept >= interval_at(position);
}

int32_t lt_earliest_snapshot(const lt_scheduler *scheduler, const lt_sequence_state *sequence) {
    return scheduler->options.snapshots ? LT_MIN(next_stop(sequence), sequence->kept + interval_at(sequence->kept))
                                        : INT32_MAX;
}

/* Where a snapshot is due if the sequence runs up to `end`, or 0. */
static int32_t due_before(const lt_scheduler *scheduler, const lt_sequence_state *sequence, int32_t end) {
    int32_t stop = next_stop(sequence), last = page_start(scheduler, end);
    if (stop && stop <= end)
        return stop;
    return last > sequence->saved && (!stop || is_interval_over(sequence, last)) ? last : 0;
}

int32_t lt_cut_for_snapshot(const lt_scheduler *scheduler, const lt_sequence_state *sequence, int32_t rows) {
    if (!scheduler->options.snapshots)
        return rows;
    int32_t end = sequence->planned + rows, due = due_before(scheduler, sequence, end);
    return due > sequence->planned && end - due > scheduler->options.snapshot_lag ? due - sequence->planned : rows;
}

/* With drafts, a step may fall short of the position at which it saves. That does no harm, since the snapshot can be
 * found only once its page is in the cache, and every step saves it anew until one is sure to have got there. */
void lt_plan_snapshots(lt_scheduler *scheduler, lt_sequence_state *sequence, lt_step_sequence *input) {
    lt_snapshots *snapshots = lt_pages_snapshots(scheduler->pages);
    if (sequence->pins_snapshot) {
        int32_t id = lt_snapshots_of(snapshots, page_before(scheduler, sequence, input->position));
        input->restore = (lt_snapshot){id, input->position};
        unpin(scheduler, sequence);
    }
    int32_t end = input->position + input->rows, due = due_before(scheduler, sequence, end);
    if (!due || end - due > scheduler->options.snapshot_lag)
        return;
    bool stays = due == next_stop(sequence) || is_interval_over(sequence, due);
    int32_t page = page_before(scheduler, sequence, due);
    bool is_cached = due <= sequence->cached_pages * scheduler->options.page_tokens;
    if (!is_cached || lt_snapshots_of(snapshots, page) == LT_NO_SNAPSHOT)
        input->save = (lt_snapshot){lt_snapshots_assign(snapshots, page, !stays), due};
    int32_t least_end = input->tokens ? end : lt_sequence_length(sequence) + (sequence->awaited > 0);
    if (least_end >= due) {
        sequence->saved = due;
        sequence->kept = stays ? due : sequence->kept;
    }
}
