/* Joins the sequences of a plan to their constraints. */
#include "daemon/engine/masks.h"

#include "model/grammar/constraint.h"

void lt_note_drafts(const lt_plan *plan, const lt_step_result *results) {
    for (int32_t i = 0; plan && i < plan->count; i++)
        if (results[i].drafts)
            lt_constraint_note_drafts(plan->sequences[i]->task.constraint, results[i].drafts, plan->drafts);
}

size_t lt_fill_masks(const lt_plan *plan, int32_t vocab, uint32_t *masks) {
    size_t words = 0;
    for (int32_t i = 0; plan && i < plan->count; i++) {
        lt_sequence_state *sequence = plan->sequences[i];
        int32_t count = lt_masks_of(&plan->inputs[i]);
        if (count == 0)
            continue;
        const int32_t *reply = sequence->tokens + sequence->task.prompt_tokens;
        lt_constraint *constraint = sequence->task.constraint;
        bool is_filled = lt_constraint_fill(constraint, reply, sequence->progress.generated, masks + words, count);
        sequence->mask_failure = is_filled                                  ? LT_OUTCOME_NONE
                                 : lt_constraint_is_over_budget(constraint) ? LT_OUTCOME_COSTLY_MASK
                                                                            : LT_OUTCOME_DEAD_END;
        words += (size_t)count * lt_mask_words(vocab);
    }
    return words * sizeof *masks;
}
