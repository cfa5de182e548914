/* Packs a step's sequences for the device. `at` is the shape of the sequences before the one in hand, and `end`
 * includes it. */
#include <string.h>

#include "model/step_counts.h"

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
    /* The drafter may run past the sequence's last page. Those drafts are never verified, and use the spare page. */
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

/* MTP's first pass: each row pairs the hidden state of a row of the step with the token after it. `accept` fills in the
 * tokens that are yet to be sampled. */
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

/* A draft is sampled with the settings and the Gumbel noise of the sample that will verify it, so that the two tend to
 * agree. */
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

/* A check's rows in DSpark's pass. Padding has a sequence of no rows. */
static void pack_block(const lt_step *step, const lt_runner_info *info, int32_t check, lt_sequence sequence) {
    step->block.sequence[check] = sequence;
    for (int32_t i = 0; i < sequence.rows; i++)
        step->block.token[sequence.first_row + i] = i ? info->noise_token : LT_FROM_SLOT;
    for (int32_t i = 0; i < step->shape.drafts; i++)
        step->block.source[i * step->shape.checks + check] = sequence.rows ? sequence.first_row + i : 0;
}

/* Fills what a CUDA graph's shape has beyond `used`. begin_step sets the tokens of padding rows. */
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
