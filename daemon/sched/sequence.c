/* A sequence's memory, and the rules by which its results end it. */
#include "daemon/sched/sequence.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static int check_fit(const lt_task *task, int32_t max_context, lt_error *error) {
    if (task->prompt_tokens > max_context)
        return lt_fail(error, -E2BIG, "the prompt has %d tokens, but the context holds %d", task->prompt_tokens,
                       max_context);
    if (task->prompt_tokens == max_context && task->max_tokens > 0)
        return lt_fail(error, -E2BIG, "the prompt fills the context of %d tokens and leaves no room for a reply",
                       max_context);
    return 0;
}

int lt_sequence_new(const lt_task *task, int32_t max_context, lt_sequence_state **sequence, lt_error *error) {
    int status = check_fit(task, max_context, error);
    if (status < 0)
        return status;
    lt_sequence_state *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return lt_fail(error, -ENOMEM, "out of memory");
    *fresh = (lt_sequence_state){.task = *task, .slot = LT_NO_SLOT};
    fresh->task.max_tokens = LT_MIN(task->max_tokens, max_context - task->prompt_tokens);

    /* Room for the longest reply costs only address space until it is written, and no step then has to allocate. */
    size_t reply = fresh->task.max_tokens, total = task->prompt_tokens + reply;
    fresh->tokens = malloc(total * sizeof *fresh->tokens);
    fresh->pages = malloc(LT_CEIL_DIV(total, LT_PAGE_TOKENS) * sizeof *fresh->pages); /* no model's pages are smaller */
    fresh->tiers.keys = malloc(LT_CEIL_DIV(total, LT_PAGE_TOKENS) * sizeof *fresh->tiers.keys);
    fresh->logprobs = malloc((reply + 1) * sizeof *fresh->logprobs);
    fresh->origins = malloc((reply + 1) * sizeof *fresh->origins);
    fresh->top = malloc((reply * task->sampling.top_logprobs + 1) * sizeof *fresh->top);
    fresh->scores = malloc((lt_sequence_targets(fresh) + 1) * sizeof *fresh->scores);
    fresh->prompt_top =
        malloc(((size_t)lt_sequence_targets(fresh) * task->prompt_top_logprobs + 1) * sizeof *fresh->prompt_top);
    if (!fresh->prompt_top || !fresh->tokens || !fresh->pages || !fresh->tiers.keys || !fresh->logprobs ||
        !fresh->origins || !fresh->top || !fresh->scores) {
        lt_sequence_free(fresh);
        return lt_fail(error, -ENOMEM, "out of memory");
    }
    fresh->task.prompt = memcpy(fresh->tokens, task->prompt, task->prompt_tokens * sizeof *fresh->tokens);
    *sequence = fresh;
    return 0;
}

void lt_sequence_free(lt_sequence_state *sequence) {
    if (!sequence)
        return;
    free(sequence->tokens);
    free(sequence->pages);
    free(sequence->tiers.keys);
    free(sequence->logprobs);
    free(sequence->origins);
    free(sequence->top);
    free(sequence->scores);
    free(sequence->prompt_top);
    free(sequence);
}

static bool is_stop_token(const lt_task *task, int32_t token) {
    for (int32_t i = 0; i < task->stop_token_count; i++)
        if (task->stop_tokens[i] == token)
            return true;
    return false;
}

lt_outcome lt_sequence_record(lt_sequence_state *sequence, const lt_step_sequence *input,
                              const lt_step_result *result) {
    const lt_task *task = &sequence->task;
    lt_progress *progress = &sequence->progress;

    /* After a preemption, a chunk may begin with positions that have their scores already. */
    for (int32_t i = progress->scored - input->position; i >= 0 && i < input->target_count; i++) {
        if (isnan(result->scored[i].logprob))
            return LT_OUTCOME_NOT_FINITE;
        size_t listed = input->target_top_logprobs;
        if (listed)
            memcpy(sequence->prompt_top + progress->scored * listed, result->likeliest[i].top,
                   listed * sizeof *sequence->prompt_top);
        sequence->scores[progress->scored++] = result->scored[i];
    }

    for (int32_t i = 0; input->sampling && i <= *result->accepted; i++) {
        lt_token_logprob chosen = result->sampled[i].chosen;
        if (isnan(chosen.logprob))
            return LT_OUTCOME_NOT_FINITE;
        size_t top_count = task->sampling.top_logprobs;
        memcpy(sequence->top + progress->generated * top_count, result->sampled[i].top, top_count * sizeof chosen);
        sequence->origins[progress->generated] = (lt_token_origin){
            .drafts_checked = i ? 0 : lt_verified_drafts(input, result), .was_drafted = i < *result->accepted};
        sequence->tokens[lt_sequence_length(sequence)] = chosen.token;
        sequence->logprobs[progress->generated++] = chosen.logprob;
        if (is_stop_token(task, chosen.token))
            return LT_OUTCOME_STOP;
    }

    bool complete = progress->generated == task->max_tokens && progress->scored == lt_sequence_targets(sequence);
    return complete ? LT_OUTCOME_LENGTH : LT_OUTCOME_NONE;
}
