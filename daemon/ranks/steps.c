/* Each struct is sent whole, without its pointers, and is followed by the arrays that they point to. */
#include "daemon/ranks/steps.h"

typedef struct step_head {
    int32_t count, drafts, setup_count;
} step_head;

/* Which of a sequence's optional pointers are set. */
typedef struct presence {
    int32_t tokens, sampling;
} presence;

static void put_setup(lt_rank_message *message, const struct lt_planned_setup *planned) {
    struct lt_planned_setup bare = *planned;
    bare.setup.tokens = NULL;
    bare.setup.biases = NULL;
    lt_rank_message_put(message, &bare, 1, sizeof bare);
    lt_rank_message_put(message, planned->setup.tokens, bare.setup.total_tokens, sizeof(int32_t));
    lt_rank_message_put(message, planned->setup.biases, bare.setup.bias_count, sizeof(lt_logit_bias));
}

static void take_setup(lt_rank_message *message, struct lt_planned_setup *planned) {
    const struct lt_planned_setup *bare = lt_rank_message_take(message, 1, sizeof *bare);
    if (!bare)
        return;
    *planned = *bare;
    planned->setup.tokens = lt_rank_message_take(message, bare->setup.total_tokens, sizeof(int32_t));
    planned->setup.biases = lt_rank_message_take(message, bare->setup.bias_count, sizeof(lt_logit_bias));
}

static void put_sequence(lt_rank_message *message, const lt_step_sequence *s) {
    lt_step_sequence bare = *s;
    bare.tokens = bare.pages = bare.targets = NULL;
    bare.sampling = NULL;
    presence has = {s->tokens != NULL, s->sampling != NULL};
    lt_rank_message_put(message, &bare, 1, sizeof bare);
    lt_rank_message_put(message, &has, 1, sizeof has);
    lt_rank_message_put(message, s->tokens, has.tokens ? s->rows : 0, sizeof *s->tokens);
    lt_rank_message_put(message, s->sampling, has.sampling, sizeof *s->sampling);
    lt_rank_message_put(message, s->pages, s->page_count, sizeof *s->pages);
    lt_rank_message_put(message, s->targets, s->target_count, sizeof *s->targets);
}

static void take_sequence(lt_rank_message *message, lt_step_sequence *s) {
    const lt_step_sequence *bare = lt_rank_message_take(message, 1, sizeof *bare);
    const presence *has = lt_rank_message_take(message, 1, sizeof *has);
    if (!bare || !has)
        return;
    *s = *bare;
    s->tokens = has->tokens ? lt_rank_message_take(message, s->rows, sizeof *s->tokens) : NULL;
    s->sampling = has->sampling ? lt_rank_message_take(message, 1, sizeof *s->sampling) : NULL;
    s->pages = lt_rank_message_take(message, s->page_count, sizeof *s->pages);
    s->targets = s->target_count ? lt_rank_message_take(message, s->target_count, sizeof *s->targets) : NULL;
}

void lt_put_step(lt_rank_message *message, const lt_plan *plan, const lt_step_shape *shapes, int32_t ranks) {
    step_head head = {0};
    if (plan)
        head = (step_head){plan->count, plan->drafts, plan->setup_count};
    lt_rank_message_begin(message, LT_RANK_SUBMIT);
    lt_rank_message_put(message, &head, 1, sizeof head);
    lt_rank_message_put(message, shapes, ranks, sizeof *shapes);
    for (int32_t i = 0; i < head.setup_count; i++)
        put_setup(message, &plan->setups[i]);
    for (int32_t i = 0; i < head.count; i++)
        put_sequence(message, &plan->inputs[i]);
}

static bool is_all_taken(const lt_rank_message *message) {
    return !message->is_broken && message->taken == message->head.size;
}

bool lt_take_step(lt_rank_message *message, lt_plan *plan, int32_t slots, const lt_step_shape **shapes, int32_t ranks) {
    const step_head *head = lt_rank_message_take(message, 1, sizeof *head);
    if (!head || (uint32_t)head->count > (uint32_t)slots || (uint32_t)head->setup_count > (uint32_t)slots)
        return false;
    *shapes = ranks ? lt_rank_message_take(message, ranks, sizeof **shapes) : NULL;
    plan->count = head->count;
    plan->drafts = head->drafts;
    plan->setup_count = head->setup_count;
    for (int32_t i = 0; i < plan->setup_count; i++)
        take_setup(message, &plan->setups[i]);
    for (int32_t i = 0; i < plan->count; i++)
        take_sequence(message, &plan->inputs[i]);
    return is_all_taken(message);
}

void lt_put_results(lt_rank_message *message, const lt_plan *plan, const lt_step_result *results) {
    lt_rank_message_begin(message, LT_RANK_RESULTS);
    for (int32_t i = 0; i < plan->count; i++) {
        if (plan->inputs[i].sampling) {
            lt_rank_message_put(message, results[i].accepted, 1, sizeof(int32_t));
            lt_rank_message_put(message, results[i].sampled, 1 + *results[i].accepted, sizeof(lt_sampled));
            int32_t has_share = results[i].share != NULL;
            lt_rank_message_put(message, &has_share, 1, sizeof has_share);
            lt_rank_message_put(message, results[i].share, has_share, sizeof(lt_draft_share));
        }
        if (plan->inputs[i].is_masked && plan->drafts)
            lt_rank_message_put(message, results[i].drafts, plan->drafts, sizeof(int32_t));
        lt_rank_message_put(message, results[i].scored, plan->inputs[i].target_count, sizeof(lt_scored));
        if (plan->inputs[i].target_top_logprobs)
            lt_rank_message_put(message, results[i].likeliest, plan->inputs[i].target_count, sizeof(lt_sampled));
    }
}

bool lt_take_results(lt_rank_message *message, const lt_plan *plan, lt_step_result *results) {
    for (int32_t i = 0; plan && i < plan->count; i++) {
        const lt_step_sequence *input = &plan->inputs[i];
        results[i] = (lt_step_result){0};
        if (input->sampling) {
            const int32_t *accepted = results[i].accepted = lt_rank_message_take(message, 1, sizeof *accepted);
            if (!accepted || *accepted < 0 || *accepted > lt_checked_drafts(input))
                return false;
            results[i].sampled = lt_rank_message_take(message, 1 + *accepted, sizeof(lt_sampled));
            const int32_t *has_share = lt_rank_message_take(message, 1, sizeof *has_share);
            if (has_share && *has_share)
                results[i].share = lt_rank_message_take(message, 1, sizeof(lt_draft_share));
        }
        if (input->is_masked && plan->drafts)
            results[i].drafts = lt_rank_message_take(message, plan->drafts, sizeof(int32_t));
        results[i].scored = lt_rank_message_take(message, input->target_count, sizeof(lt_scored));
        if (input->target_top_logprobs)
            results[i].likeliest = lt_rank_message_take(message, input->target_count, sizeof(lt_sampled));
    }
    return is_all_taken(message);
}

void lt_put_kept_blocks(lt_rank_message *message, const lt_kept_blocks *kept) {
    lt_rank_message_begin(message, LT_RANK_KEPT_BLOCKS);
    for (lt_tier tier = 0; tier < LT_TIERS; tier++) {
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++) {
            lt_rank_message_put(message, &kept->count[tier][kind], 1, sizeof(int32_t));
            lt_rank_message_put(message, kept->labels[tier][kind], kept->count[tier][kind], sizeof(lt_block_label));
        }
    }
}

lt_kept_blocks lt_take_kept_blocks(lt_rank_message *message) {
    lt_kept_blocks kept = {0};
    for (lt_tier tier = 0; tier < LT_TIERS; tier++) {
        for (lt_block_kind kind = 0; kind < LT_BLOCK_KINDS; kind++) {
            const int32_t *count = lt_rank_message_take(message, 1, sizeof *count);
            kept.count[tier][kind] = count ? *count : 0;
            kept.labels[tier][kind] = lt_rank_message_take(message, kept.count[tier][kind], sizeof(lt_block_label));
        }
    }
    return is_all_taken(message) ? kept : (lt_kept_blocks){0};
}
