/* A step's shape and its layout in memory, and the validation of its sequences. */
#include "model/step.h"

#include <errno.h>

#include "model/memory/bump.h"
#include "model/step_counts.h"

static void lay_out_drafting(lt_step *step, lt_bump *in) {
    const lt_step_shape *shape = &step->shape;
    size_t checks = (size_t)shape->checks;
    for (int32_t i = 0; shape->draft_rows && i < LT_MAX(shape->drafts, 1); i++) {
        lt_draft_pass *pass = &step->draft[i];
        pass->sequence = lt_bump_take(in, sizeof *pass->sequence * (i ? shape->checks : shape->sequences));
        pass->token = lt_bump_take(in, sizeof *pass->token * (i ? shape->checks : shape->draft_rows));
    }
    for (int32_t i = 0; i < shape->drafts; i++)
        step->draft[i].sample = lt_bump_take(in, sizeof(lt_sample_row) * checks);
    if (shape->block_rows) {
        step->block.sequence = lt_bump_take(in, sizeof *step->block.sequence * checks);
        step->block.token = lt_bump_take(in, sizeof *step->block.token * checks * shape->block_rows);
        step->block.source = lt_bump_take(in, sizeof *step->block.source * checks * shape->drafts);
    }
    if (shape->shares_drafts)
        step->offer = lt_bump_take(in, sizeof *step->offer * checks);
}

lt_step lt_step_lay_out(lt_step_shape shape, void *input, void *output) {
    lt_step step = {.shape = shape};
    lt_bump in = {.base = input};
    step.sequence = lt_bump_take(&in, sizeof *step.sequence * shape.sequences);
    step.repeats = lt_bump_take(&in, sizeof *step.repeats * shape.sequences);
    step.token = lt_bump_take(&in, sizeof *step.token * shape.rows);
    step.check = lt_bump_take(&in, sizeof *step.check * shape.checks);
    step.sample = lt_bump_take(&in, sizeof *step.sample * shape.samples);
    step.sample_source = lt_bump_take(&in, sizeof *step.sample_source * shape.samples);
    step.score_source = lt_bump_take(&in, sizeof *step.score_source * shape.scores);
    step.score_target = lt_bump_take(&in, sizeof *step.score_target * shape.scores);
    if (shape.lists_likeliest)
        step.score_sample = lt_bump_take(&in, sizeof *step.score_sample * shape.scores);
    step.draft_source = lt_bump_take(&in, sizeof *step.draft_source * shape.draft_rows);
    lay_out_drafting(&step, &in);
    step.pages = lt_bump_take(&in, sizeof *step.pages * shape.pages);
    if (shape.restores || shape.saves) {
        step.restore = lt_bump_take(&in, sizeof *step.restore * shape.restores);
        step.save = lt_bump_take(&in, sizeof *step.save * shape.saves);
    }
    step.input_bytes = in.used;

    lt_bump out = {.base = output};
    step.accepted = lt_bump_take(&out, sizeof *step.accepted * shape.checks);
    step.sampled = lt_bump_take(&out, sizeof *step.sampled * shape.samples);
    step.scored = lt_bump_take(&out, sizeof *step.scored * shape.scores);
    if (shape.lists_likeliest)
        step.likeliest = lt_bump_take(&out, sizeof *step.likeliest * shape.scores);
    if (shape.shares_drafts)
        step.share = lt_bump_take(&out, sizeof *step.share * shape.checks);
    step.output_bytes = out.used;
    return step;
}

static int32_t longest_table(const lt_runner_info *info) {
    return LT_CEIL_DIV(info->max_context, info->page_tokens);
}

void lt_step_ask_for_drafts(lt_step_shape *shape, const lt_runner_info *info, int32_t drafts) {
    shape->asked_drafts = drafts;
    shape->shares_drafts = drafts && info->shares_drafts;
    shape->drafts = shape->shares_drafts ? info->max_drafts : drafts;
    shape->block_rows = drafts ? info->draft_block : 0;
}

lt_step_shape lt_step_largest(const lt_runner_info *info) {
    int32_t extra = has_mtp(info); /* a repeated or a blank row */
    int32_t rows = LT_MAX(info->step_rows + extra * info->slots, info->slots * info->draft_block);
    lt_step_shape shape = {.sequences = info->slots,
                           .rows = rows,
                           .max_sequence_rows = LT_MAX(info->prefill_chunk + extra, 1 + info->max_drafts),
                           .checks = info->slots,
                           .samples = info->slots * (1 + info->max_drafts),
                           .scores = info->step_rows,
                           .lists_likeliest = true,
                           .draft_rows = extra * rows,
                           .restores = info->snapshots ? info->slots : 0,
                           .saves = info->snapshots ? info->slots : 0,
                           .pages = (int64_t)info->slots * (longest_table(info) + (info->max_drafts > 0))};
    lt_step_ask_for_drafts(&shape, info, info->max_drafts);
    return shape;
}

static bool all_below(const int32_t *ids, int32_t count, int32_t limit) {
    bool outside = false;
    for (int32_t i = 0; i < count; i++)
        outside |= (uint32_t)ids[i] >= (uint32_t)limit;
    return !outside;
}

static bool is_in_pool(const lt_runner_info *info, lt_snapshot snapshot) {
    return snapshot.position == 0 || (snapshot.position > 0 && snapshot.position % info->page_tokens == 0 &&
                                      snapshot.id >= 0 && snapshot.id < info->snapshots);
}

static const char *find_snapshot_fault(const lt_runner_info *info, const lt_step_sequence *s) {
    if (!is_in_pool(info, s->restore) || !is_in_pool(info, s->save))
        return "a snapshot is out of range";
    if (info->snapshots && s->restore.position != (s->follows_shared ? s->position : 0))
        return "it does not start where its snapshot ends";
    int32_t lag = s->position + s->rows - s->save.position;
    if (s->tokens && s->save.position && (lag < 0 || lag > info->snapshot_lag))
        return "its slot does not hold the snapshot to be saved";
    return NULL;
}

static const char *find_fault(const lt_runner_info *info, const lt_step_sequence *s) {
    if (s->slot < 0 || s->slot >= info->slots)
        return "its slot is out of range";
    if (s->rows < 1 || s->rows > (s->tokens ? info->prefill_chunk : 1 + info->max_drafts))
        return "its number of rows is out of range";
    if (s->tokens && (s->position < 0 || s->position > info->max_context - s->rows))
        return "it runs past the context";
    if (lt_checked_drafts(s) && !s->sampling)
        return "it has drafts but does not sample";
    if (s->is_masked && !s->sampling)
        return "it has a mask but does not sample";
    if (s->follows_shared && (!s->tokens || s->position < 2))
        return "no shared page can come before it";
    if ((s->tokens && !all_below(s->tokens, s->rows, info->vocab)) ||
        !all_below((const int32_t[]){s->previous_token, s->next_token}, 2, info->vocab))
        return "a token is outside the vocabulary";
    if (s->page_count < (s->tokens ? LT_CEIL_DIV(s->position + s->rows, info->page_tokens) : 1))
        return "it has too few pages";
    if (!all_below(s->pages, pages_used(info, s), info->pages))
        return "a page is outside the pool";
    if (s->target_count < 0 || s->target_count > s->rows || !all_below(s->targets, s->target_count, info->vocab))
        return "a target is out of range";
    if ((uint32_t)s->target_top_logprobs > LT_MAX_TOP_LOGPROBS ||
        (s->sampling && (uint32_t)s->sampling->top_logprobs > LT_MAX_TOP_LOGPROBS))
        return "its top_logprobs is out of range";
    return find_snapshot_fault(info, s);
}

int lt_step_measure(const lt_runner_info *info, const lt_step_sequence *sequences, int32_t count, int32_t drafts,
                    lt_step_shape *shape, lt_error *error) {
    if (count < 0 || count > info->slots)
        return lt_fail(error, -EINVAL, "a step takes at most %d sequences, not %d", info->slots, count);
    if (drafts < 0 || drafts > info->max_drafts)
        return lt_fail(error, -EINVAL, "a step makes 0 to %d drafts, not %d", info->max_drafts, drafts);
    lt_step_shape sum = {0};
    lt_step_ask_for_drafts(&sum, info, drafts);
    for (int32_t i = 0, rows = 0; i < count; i++) {
        const char *fault = find_fault(info, &sequences[i]);
        if (is_sharing(&sum, &sequences[i]) ? !sequences[i].sampling || sequences[i].target_count
                                            : i > 0 && is_sharing(&sum, &sequences[i - 1]))
            fault = "sequences that share drafts come last, sample and score nothing";
        if (fault)
            return lt_fail(error, -EINVAL, "sequence %d of the step is invalid: %s", i, fault);
        rows += sequences[i].rows;
        if (rows > info->step_rows)
            return lt_fail(error, -EINVAL, "a step takes at most %d rows", info->step_rows);
        count_sequence(&sum, info, &sequences[i]);
    }
    sum.is_short = sum.pages * info->page_tokens <= LT_SHORT_BATCH_TOKENS;
    *shape = sum;
    return 0;
}
