/* Checks and packs the sequences of a step. */
#include "model/step.h"

#include <errno.h>
#include <string.h>

#include "model/memory/bump.h"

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

/* A sequence that continues from its slot has its position on the device, so it takes all its pages along. */
static int32_t pages_used(const lt_runner_info *info, const lt_step_sequence *s) {
    int32_t reach = s->tokens ? s->position + s->rows + info->max_drafts : info->max_context;
    return LT_MIN(s->page_count, LT_CEIL_DIV(LT_MIN(reach, info->max_context), info->page_tokens));
}

static bool has_mtp(const lt_runner_info *info) {
    return info->max_drafts && !info->draft_block;
}

/* MTP's row for a position is made from the final state of the position before. After shared pages that state
 * is missing, so their last token runs again. */
static bool repeats_a_row(const lt_runner_info *info, const lt_step_sequence *s) {
    return has_mtp(info) && s->follows_shared;
}

/* Position 0 has no position before it, and MTP's row for it is made of zeros. */
static bool needs_blank_row(const lt_runner_info *info, const lt_step_sequence *s) {
    return has_mtp(info) && s->tokens && s->position == 0;
}

/* Whether the device decides how many of its drafts the sequence verifies. */
static bool is_sharing(const lt_step_shape *shape, const lt_step_sequence *s) {
    return shape->shares_drafts && !s->tokens;
}

/* The drafts that the sequence has rows for until then. */
static int32_t packed_drafts(const lt_step_shape *shape, const lt_step_sequence *s) {
    return is_sharing(shape, s) ? LT_MIN(lt_checked_drafts(s), shape->asked_drafts) : lt_checked_drafts(s);
}

static int32_t packed_rows(const lt_step_shape *shape, const lt_step_sequence *s) {
    return s->tokens ? s->rows : 1 + packed_drafts(shape, s);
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

static void count_sequence(lt_step_shape *sum, const lt_runner_info *info, const lt_step_sequence *s) {
    int32_t rows = packed_rows(sum, s) + repeats_a_row(info, s), draft_rows = rows + needs_blank_row(info, s);
    sum->sequences++;
    sum->rows += rows;
    sum->max_sequence_rows = LT_MAX(sum->max_sequence_rows, draft_rows);
    sum->checks += s->sampling != NULL;
    sum->samples += s->sampling ? 1 + packed_drafts(sum, s) : 0;
    sum->masks += lt_masks_of(s);
    sum->scores += s->target_count;
    sum->lists_likeliest |= s->target_count > 0 && s->target_top_logprobs > 0;
    sum->draft_rows += has_mtp(info) ? draft_rows : 0;
    sum->restores += s->restore.position > 0;
    sum->saves += s->save.position > 0;
    sum->pages += pages_used(info, s) + (info->max_drafts > 0);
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
    *shape = sum;
    return 0;
}

/* ---- Packing. `at` is the shape of the sequences packed so far. ---- */

static void pack_rows(const lt_step *step, const lt_runner_info *info, const lt_step_sequence *s, lt_step_shape at) {
    bool repeats = repeats_a_row(info, s);
    int32_t rows = packed_rows(&at, s);
    step->repeats[at.sequences] = repeats;
    step->sequence[at.sequences] = (lt_sequence){.slot = s->slot,
                                                 .first_row = at.rows,
                                                 .rows = repeats + rows,
                                                 .position = s->tokens ? s->position - repeats : LT_FROM_SLOT,
                                                 .first_page = (int32_t)at.pages};
    int32_t first = at.rows + repeats;
    if (repeats)
        step->token[at.rows] = s->previous_token;
    for (int32_t i = 0; i < rows; i++)
        step->token[first + i] = s->tokens ? s->tokens[i] : LT_FROM_SLOT;
    for (int32_t i = 0; i < s->target_count; i++) {
        step->score_target[at.scores + i] = s->targets[i];
        step->score_source[at.scores + i] = first + i;
        if (step->shape.lists_likeliest)
            step->score_sample[at.scores + i] = (lt_sample_row){
                .slot = s->target_top_logprobs ? s->slot : -1,
                .sampling = {.top_p = 1, .repetition_penalty = 1, .top_logprobs = s->target_top_logprobs}};
    }

    int32_t pages = pages_used(info, s);
    memcpy(step->pages + at.pages, s->pages, sizeof *s->pages * pages);
    /* Drafts past a sequence's limit are never checked, but they are made: in the spare page. */
    if (info->max_drafts)
        step->pages[at.pages + pages] = info->pages;
}

static void pack_snapshots(const lt_step *step, const lt_step_sequence *s, lt_step_shape at) {
    if (s->restore.position)
        step->restore[at.restores] = (lt_v4_copy){s->slot, s->restore.position, s->restore.id, .restores = true};
    if (s->save.position)
        step->save[at.saves] = (lt_v4_copy){s->slot, s->save.position, s->save.id, .restores = false};
}

static void pack_samples(const lt_step *step, const lt_step_sequence *s, lt_step_shape at, lt_step_shape end) {
    int32_t drafts = packed_drafts(&at, s), position = s->tokens ? s->position + s->rows : LT_FROM_SLOT;
    step->check[at.checks] = (lt_check){.sequence = at.sequences,
                                        .first_sample = at.samples,
                                        .drafts = drafts,
                                        .draft_row = end.draft_rows - 1 - drafts,
                                        .has_penalties = lt_sampling_has_penalties(s->sampling)};
    for (int32_t i = 0; i <= drafts; i++) {
        step->sample[at.samples + i] =
            (lt_sample_row){s->slot, position, i, *s->sampling, s->is_masked ? at.masks + i + 1 : 0};
        step->sample_source[at.samples + i] = end.rows - 1 - drafts + i;
    }
    if (at.shares_drafts)
        step->offer[at.checks] =
            (lt_draft_offer){is_sharing(&at, s) ? lt_checked_drafts(s) : -1, step->sample[at.samples]};
}

/* Each row pairs a row of the step with the token after it. `accept` fills in the tokens that are yet to be sampled. */
static void pack_draft_rows(const lt_step *step, const lt_step_sequence *s, lt_step_shape at, lt_step_shape end) {
    lt_sequence sequence = step->sequence[at.sequences];
    int32_t *token = step->draft[0].token, first = end.draft_rows - sequence.rows;
    token[at.draft_rows] = 0; /* the blank row, if there is one */
    step->draft_source[at.draft_rows] = -1;
    for (int32_t i = 0; i < sequence.rows; i++) {
        token[first + i] = s->tokens && i + 1 < sequence.rows ? step->token[at.rows + i + 1] : s->next_token;
        step->draft_source[first + i] = at.rows + i;
    }
    sequence.first_row = at.draft_rows;
    sequence.rows = end.draft_rows - at.draft_rows;
    sequence.position += sequence.position > 0;
    step->draft[0].sequence[at.sequences] = sequence;
}

/* A draft is drawn with the settings and the noise of the sample that will check it, so that the two tend to agree. */
static void pack_drafts(const lt_step *step, const lt_step_sequence *s, lt_step_shape at) {
    for (int32_t i = 0; i < step->shape.drafts; i++) {
        const lt_draft_pass *pass = &step->draft[i];
        pass->sample[at.checks] = (lt_sample_row){s->slot, LT_FROM_SLOT, i, *s->sampling, .mask = 0};
        pass->sample[at.checks].sampling.top_logprobs = 0;
        if (i > 0 && step->shape.draft_rows) {
            pass->sequence[at.checks] = (lt_sequence){s->slot, at.checks, 1, LT_FROM_SLOT, (int32_t)at.pages};
            pass->token[at.checks] = LT_FROM_SLOT;
        }
    }
}

/* With a `rows` of 0, the check is padding. */
static void pack_block(const lt_step *step, const lt_runner_info *info, int32_t check, lt_sequence sequence) {
    step->block.sequence[check] = sequence;
    for (int32_t i = 0; i < sequence.rows; i++)
        step->block.token[sequence.first_row + i] = i ? info->noise_token : LT_FROM_SLOT;
    for (int32_t i = 0; i < step->shape.drafts; i++)
        step->block.source[i * step->shape.checks + check] = sequence.rows ? sequence.first_row + i : 0;
}

/* begin_step sees to the tokens of padding rows. */
static void pad(const lt_step *step, const lt_runner_info *info, lt_step_shape used) {
    const lt_sample_row no_sample = {.slot = -1, .sampling = {.top_p = 1, .repetition_penalty = 1}};
    for (int32_t i = used.sequences; i < step->shape.sequences; i++) {
        step->sequence[i] = (lt_sequence){.first_row = used.rows};
        if (step->shape.draft_rows)
            step->draft[0].sequence[i] = (lt_sequence){.first_row = used.draft_rows};
    }
    for (int32_t i = used.samples; i < step->shape.samples; i++) {
        step->sample[i] = no_sample;
        step->sample_source[i] = 0;
    }
    for (int32_t i = used.draft_rows; i < step->shape.draft_rows; i++)
        step->draft_source[i] = -1;
    for (int32_t i = used.checks; i < step->shape.checks; i++) {
        step->check[i] = (lt_check){.sequence = -1};
        for (int32_t pass = 0; pass < step->shape.drafts; pass++)
            step->draft[pass].sample[i] = no_sample;
        for (int32_t pass = 1; step->shape.draft_rows && pass < step->shape.drafts; pass++)
            step->draft[pass].sequence[i] = (lt_sequence){.first_row = used.checks};
        if (used.block_rows)
            pack_block(step, info, i, (lt_sequence){.first_row = used.checks * used.block_rows});
        if (used.shares_drafts)
            step->offer[i].drafts = -1;
    }
}

void lt_step_pack(const lt_step *step, const lt_runner_info *info, const lt_step_sequence *sequences, int32_t count,
                  lt_step_result *results) {
    lt_step_shape end = {0};
    lt_step_ask_for_drafts(&end, info, step->shape.asked_drafts);
    for (int32_t i = 0; i < count; i++) {
        const lt_step_sequence *s = &sequences[i];
        lt_step_shape at = end;
        count_sequence(&end, info, s);
        pack_rows(step, info, s, at);
        pack_snapshots(step, s, at);
        if (has_mtp(info))
            pack_draft_rows(step, s, at, end);
        results[i] = (lt_step_result){.scored = s->target_count ? step->scored + at.scores : NULL};
        if (s->target_count && s->target_top_logprobs)
            results[i].likeliest = step->likeliest + at.scores;
        if (!s->sampling)
            continue;
        pack_samples(step, s, at, end);
        pack_drafts(step, s, at);
        if (at.block_rows)
            pack_block(
                step, info, at.checks,
                (lt_sequence){s->slot, at.checks * at.block_rows, at.block_rows, LT_FROM_SLOT, (int32_t)at.pages});
        results[i].share = is_sharing(&at, s) ? step->share + at.checks : NULL;
        results[i].sampled = step->sampled + at.samples;
        results[i].accepted = step->accepted + at.checks;
    }
    pad(step, info, end);
}

void lt_step_unpack(lt_step_result *results, int32_t count) {
    for (int32_t i = 1; i < count; i++)
        if (results[i - 1].share)
            results[i].sampled = results[i - 1].sampled + 1 + results[i - 1].share->verified;
}
