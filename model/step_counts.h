/* What a sequence takes of a step's rows, samples and pages. Private to step.c and step_pack.c, which must agree on it.
 */
#pragma once

#include "model/step.h"

/* The length of the sequence's page table in the step. Only the device knows the position of a sequence that continues
 * from its slot, so that one takes all its pages. */
static inline int32_t pages_used(const lt_runner_info *info, const lt_step_sequence *s) {
    int32_t reach = s->tokens ? s->position + s->rows + info->max_drafts : info->max_context;
    return LT_MIN(s->page_count, LT_CEIL_DIV(LT_MIN(reach, info->max_context), info->page_tokens));
}

static inline bool has_mtp(const lt_runner_info *info) {
    return info->max_drafts && !info->draft_block;
}

/* MTP's row for a position is made from the final state of the position before. After shared pages that state
 * is missing, so their last token runs again. */
static inline bool repeats_a_row(const lt_runner_info *info, const lt_step_sequence *s) {
    return has_mtp(info) && s->follows_shared;
}

/* Position 0 has no position before it, and MTP's row for it is made of zeros. */
static inline bool needs_blank_row(const lt_runner_info *info, const lt_step_sequence *s) {
    return has_mtp(info) && s->tokens && s->position == 0;
}

/* Whether the device decides how many of its drafts the sequence verifies. */
static inline bool is_sharing(const lt_step_shape *shape, const lt_step_sequence *s) {
    return shape->shares_drafts && !s->tokens;
}

/* The drafts that the host lays out rows for. share_drafts may then give the sequence more or fewer. */
static inline int32_t packed_drafts(const lt_step_shape *shape, const lt_step_sequence *s) {
    return is_sharing(shape, s) ? LT_MIN(lt_checked_drafts(s), shape->asked_drafts) : lt_checked_drafts(s);
}

static inline int32_t packed_rows(const lt_step_shape *shape, const lt_step_sequence *s) {
    return s->tokens ? s->rows : 1 + packed_drafts(shape, s);
}

/* Adds the sequence to a shape whose asked_drafts is set. */
static inline void count_sequence(lt_step_shape *sum, const lt_runner_info *info, const lt_step_sequence *s) {
    int32_t rows = packed_rows(sum, s) + repeats_a_row(info, s), draft_rows = rows + needs_blank_row(info, s);
    if (sum->sequences++ == 0 && s->tokens && !s->target_count)
        sum->lead =
            (lt_lead){rows, s->sampling || s->save.position ? 0 : LT_MIN(LT_MAX(s->unneeded, 0), info->max_context)};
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
