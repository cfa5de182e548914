/* See fake_model.h. A slot's history stands for what penalties need: the sum of the reply's tokens. */
#include "tests/unit/fake_model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/v4_cache.h"

#define REQUIRE(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "the fake model needs %s\n", #condition);                                                  \
            abort();                                                                                                   \
        }                                                                                                              \
    } while (0)

static const uint64_t NAN_CELL = UINT64_MAX;

typedef struct slot_state {
    int32_t token[1 + LT_MAX_DRAFTS], position; /* as in lt_slot_state */
    int32_t drafts;
    uint64_t history, last_step;
    bool poisoned;
    uint64_t ring[LT_V4_SLACK]; /* by position: the state after it */
    int32_t furthest;           /* position stored for this sequence, by the drafter too */
} slot_state;

typedef struct snapshot {
    uint64_t state, saved_step, restored_step;
} snapshot;

typedef struct step_output {
    lt_step_result *results;
    lt_sampled *sampled;
    int32_t *accepted;
    lt_draft_share *shares;
    lt_scored *scored;
} step_output;

struct fake_model {
    lt_runner_info info;
    uint64_t *cells;
    uint64_t *draft_cells; /* a right one equals its main cell, but is written from the position before */
    uint64_t *page_steps;  /* by page: the latest step that had it in a page table */
    slot_state *slots;
    snapshot *snapshots;
    step_output outputs[LT_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
};

static void *zeroed(size_t count, size_t size) {
    void *memory = calloc(count, size);
    REQUIRE(memory);
    return memory;
}

fake_model *fake_model_new(const lt_runner_info *info) {
    fake_model *model = zeroed(1, sizeof *model);
    model->info = *info;
    model->cells = zeroed((size_t)info->pages * info->page_tokens, sizeof *model->cells);
    model->draft_cells = zeroed((size_t)info->pages * info->page_tokens, sizeof *model->cells);
    model->page_steps = zeroed(info->pages, sizeof *model->page_steps);
    model->slots = zeroed(info->slots, sizeof *model->slots);
    model->snapshots = zeroed(info->snapshots + 1, sizeof *model->snapshots);
    for (int i = 0; i < LT_STEPS_IN_FLIGHT; i++)
        model->outputs[i] =
            (step_output){zeroed(info->slots, sizeof(lt_step_result)), zeroed(info->step_rows, sizeof(lt_sampled)),
                          zeroed(info->slots, sizeof(int32_t)), zeroed(info->slots, sizeof(lt_draft_share)),
                          zeroed(info->step_rows, sizeof(lt_scored))};
    return model;
}

void fake_model_free(fake_model *model) {
    for (int i = 0; i < LT_STEPS_IN_FLIGHT; i++) {
        free(model->outputs[i].results);
        free(model->outputs[i].sampled);
        free(model->outputs[i].accepted);
        free(model->outputs[i].shares);
        free(model->outputs[i].scored);
    }
    free(model->snapshots);
    free(model->slots);
    free(model->page_steps);
    free(model->cells);
    free(model->draft_cells);
    free(model);
}

static uint64_t cell_for(uint64_t state, int32_t token) {
    return lt_mix64(state + token + 1);
}

static uint64_t absorb(uint64_t state, uint64_t cell) {
    return state == NAN_CELL || cell == NAN_CELL ? NAN_CELL : state * 31 + cell;
}

static float logprob_of(uint64_t state) {
    return state == NAN_CELL ? NAN : -(float)(state % 9973);
}

static lt_sampled sample(uint64_t state, uint64_t history, const lt_sampling *sampling) {
    uint64_t draw = lt_mix64(state + sampling->seed + (lt_sampling_has_penalties(sampling) ? history : 0));
    lt_sampled sampled = {.chosen = {state == NAN_CELL ? 0 : (int32_t)(draw % FAKE_VOCAB), logprob_of(state)}};
    for (int32_t i = 0; i < sampling->top_logprobs; i++)
        sampled.top[i] = (lt_token_logprob){(int32_t)((draw + i) % FAKE_VOCAB), (float)-i};
    return sampled;
}

static lt_scored score(uint64_t state, int32_t target) {
    return (lt_scored){logprob_of(state) - (float)target, (int32_t)(state % FAKE_VOCAB)};
}

static uint64_t plain_state(const int32_t *tokens, int32_t count) {
    uint64_t state = 0;
    for (int32_t i = 0; i < count; i++)
        state = absorb(state, cell_for(state, tokens[i]));
    return state;
}

static uint64_t history_of(const int32_t *tokens, int32_t count, int32_t prompt_tokens) {
    uint64_t history = 0;
    for (int32_t i = prompt_tokens; i < count; i++)
        history += tokens[i];
    return history;
}

lt_sampled fake_expected_sample(const int32_t *tokens, int32_t count, int32_t prompt_tokens,
                                const lt_sampling *sampling) {
    return sample(plain_state(tokens, count), history_of(tokens, count, prompt_tokens), sampling);
}

lt_scored fake_expected_score(const int32_t *tokens, int32_t count, int32_t target) {
    return score(plain_state(tokens, count), target);
}

void fake_model_setup_slot(fake_model *model, int32_t slot, const lt_slot_setup *setup) {
    model->slots[slot].history = history_of(setup->tokens, setup->total_tokens, setup->prompt_tokens);
}

void fake_model_check_copy(const fake_model *model, lt_block_kind kind, int32_t id, bool to_device) {
    REQUIRE(id >= 0 && id < (kind == LT_PAGE_BLOCK ? model->info.pages : model->info.snapshots));
    if (kind == LT_PAGE_BLOCK)
        REQUIRE(!to_device || model->page_steps[id] <= model->collected);
    else
        REQUIRE(model->snapshots[id].saved_step <= model->collected &&
                (!to_device || model->snapshots[id].restored_step <= model->collected));
}

static void copy_cells(uint64_t *device, uint64_t *host, int32_t count, bool to_device) {
    memcpy(to_device ? device : host, to_device ? host : device, count * sizeof *host);
}

void fake_model_copy(fake_model *model, lt_block_kind kind, int32_t id, fake_block *block, bool to_device) {
    int32_t tokens = model->info.page_tokens;
    fake_model_check_copy(model, kind, id, to_device);
    if (kind == LT_SNAPSHOT_BLOCK) {
        copy_cells(&model->snapshots[id].state, block->cells, 1, to_device);
        return;
    }
    copy_cells(model->cells + (size_t)id * tokens, block->cells, tokens, to_device);
    copy_cells(model->draft_cells + (size_t)id * tokens, block->draft_cells, tokens, to_device);
}

void fake_model_poison(fake_model *model, int32_t slot) {
    model->slots[slot].poisoned = true;
}

static size_t cell_at(const fake_model *model, const lt_step_sequence *input, int32_t position) {
    REQUIRE(position < model->info.max_context && position < input->page_count * model->info.page_tokens);
    int32_t page = input->pages[position / model->info.page_tokens];
    REQUIRE(page >= 0 && page < model->info.pages);
    return (size_t)page * model->info.page_tokens + position % model->info.page_tokens;
}

static bool has_mtp(const fake_model *model) {
    return model->info.max_drafts && !model->info.draft_block;
}

static void store_draft_cell(fake_model *model, const lt_step_sequence *input, int32_t position, uint64_t cell) {
    if (has_mtp(model))
        model->draft_cells[cell_at(model, input, position)] = cell;
}

/* The state before the sequence's first row. */
static uint64_t read_prefix(fake_model *model, const lt_step_sequence *input, int32_t start) {
    uint64_t state = 0;
    for (int32_t position = 0; position < start; position++) {
        size_t at = cell_at(model, input, position);
        REQUIRE(!input->follows_shared || position < start - 1 ||
                model->cells[at] == cell_for(state, input->previous_token));
        state = absorb(state, model->cells[at]);
        REQUIRE(!has_mtp(model) || position == 0 || state == NAN_CELL || model->draft_cells[at] == model->cells[at]);
    }
    REQUIRE(input->tokens || !input->follows_shared);
    if (input->follows_shared)
        store_draft_cell(model, input, start, cell_for(state, input->tokens[0]));
    return state;
}

static uint64_t *ring_state(slot_state *slot, int32_t position) {
    return &slot->ring[position % LT_V4_SLACK];
}

static snapshot *snapshot_of(const fake_model *model, lt_snapshot use) {
    REQUIRE(use.id >= 0 && use.id < model->info.snapshots && use.position % model->info.page_tokens == 0);
    return &model->snapshots[use.id];
}

static void restore(fake_model *model, const lt_step_sequence *input) {
    slot_state *slot = &model->slots[input->slot];
    REQUIRE(input->restore.position == (model->info.snapshots && input->follows_shared ? input->position : 0));
    if (input->restore.position) {
        *ring_state(slot, input->position - 1) = snapshot_of(model, input->restore)->state;
        snapshot_of(model, input->restore)->restored_step = model->submitted;
    }
    for (int32_t i = 0; i < input->page_count; i++)
        model->page_steps[input->pages[i]] = model->submitted;
    if (input->follows_shared || input->position == 0)
        slot->furthest = 0;
}

static void save(fake_model *model, const lt_step_sequence *input) {
    slot_state *slot = &model->slots[input->slot];
    if (!input->save.position)
        return;
    snapshot *to = snapshot_of(model, input->save);
    REQUIRE(to->saved_step != model->submitted && slot->furthest <= input->save.position + LT_V4_SLACK - 2);
    *to = (snapshot){*ring_state(slot, input->save.position - 1), model->submitted, to->restored_step};
}

/* Like a real drafter, it leaves wrong cells behind the slot's token. */
static void make_drafts(fake_model *model, const lt_step_sequence *input, uint64_t state, int32_t drafts) {
    slot_state *slot = &model->slots[input->slot];
    uint64_t history = slot->history;
    slot->drafts = drafts;
    for (int32_t i = 0; i < drafts; i++) {
        if (i > 0 && slot->position + i < input->page_count * model->info.page_tokens &&
            slot->position + i < model->info.max_context)
            store_draft_cell(model, input, slot->position + i, 0);
        state = absorb(state, cell_for(state, slot->token[i]));
        int32_t right = sample(state, history, input->sampling).chosen.token;
        slot->token[i + 1] = (right + (lt_mix64(state) % 4 == 0)) % FAKE_VOCAB;
        history += slot->token[i + 1];
    }
}

/* Returns the number of drafts accepted. */
static int32_t run_sequence(fake_model *model, const lt_step_sequence *input, int32_t drafts, lt_sampled *sampled,
                            lt_scored *scored) {
    slot_state *slot = &model->slots[input->slot];
    const int32_t *tokens = input->tokens ? input->tokens : slot->token;
    int32_t start = input->tokens ? input->position : slot->position, checked = lt_checked_drafts(input);
    REQUIRE(slot->last_step != model->submitted && input->rows >= 1 && input->target_count <= input->rows);
    REQUIRE(input->tokens ? input->rows <= model->info.prefill_chunk : checked <= slot->drafts && input->sampling);
    REQUIRE(start == input->position || (model->info.max_drafts && start < input->position));
    slot->last_step = model->submitted;

    uint64_t state = read_prefix(model, input, start), accepted_state = 0;
    REQUIRE(!model->info.snapshots || start == 0 || *ring_state(slot, start - 1) == state);
    int32_t ahead = has_mtp(model) ? LT_MAX(drafts, 1) : 0;
    slot->furthest = LT_MAX(slot->furthest, start + input->rows - 1 + ahead);
    int32_t drawn = 0, token = 0;
    bool accepting = input->sampling != NULL;
    for (int32_t row = 0; row < input->rows; row++) {
        uint64_t *cell = &model->cells[cell_at(model, input, start + row)];
        *cell = slot->poisoned ? NAN_CELL : cell_for(state, tokens[row]);
        state = *ring_state(slot, start + row) = absorb(state, *cell);
        if (row < input->target_count)
            scored[row] = score(state, input->targets[row]);
        int32_t next = row + 1 < input->rows ? tokens[row + 1] : input->next_token;
        if (accepting && row >= input->rows - 1 - checked) {
            sampled[drawn] = sample(state, slot->history, input->sampling);
            token = sampled[drawn++].chosen.token;
            slot->history += token;
            accepting = token == next;
            accepted_state = state;
            next = token;
        }
        store_draft_cell(model, input, start + row + 1, cell_for(state, next));
    }
    slot->poisoned = false;
    slot->drafts = 0;
    if (input->sampling) {
        slot->token[0] = token;
        slot->position = start + input->rows - checked + drawn - 1;
        make_drafts(model, input, accepted_state, drafts);
    }
    return drawn - 1;
}

/* Verifies any number of the drafts on offer. */
static lt_draft_share share_drafts(const fake_model *model, lt_step_sequence *input) {
    lt_draft_share share = {.verified = (int32_t)(lt_mix64(model->submitted * 99 + input->slot) % input->rows)};
    for (int32_t i = 0; i < input->rows - 1; i++)
        share.survival[i] = powf(0.75F, (float)i + 1);
    input->rows = 1 + share.verified;
    return share;
}

void fake_model_submit(fake_model *model, const lt_step_sequence *inputs, int32_t count, int32_t drafts) {
    REQUIRE(count >= 1 && count <= model->info.slots && model->submitted - model->collected < LT_STEPS_IN_FLIGHT);
    REQUIRE(drafts >= 0 && drafts <= model->info.max_drafts);
    step_output *output = &model->outputs[model->submitted++ % LT_STEPS_IN_FLIGHT];
    for (int32_t i = 0; i < count; i++) {
        REQUIRE(inputs[i].slot >= 0 && inputs[i].slot < model->info.slots);
        restore(model, &inputs[i]);
    }
    bool shares = drafts && model->info.shares_drafts;
    for (int32_t i = 0, rows = 0; i < count; rows += inputs[i++].rows) {
        REQUIRE(rows + inputs[i].rows <= model->info.step_rows);
        lt_step_sequence input = inputs[i];
        REQUIRE(!shares || !input.tokens || i == 0 || inputs[i - 1].tokens);
        if (shares && !input.tokens)
            output->shares[i] = share_drafts(model, &input);
        output->accepted[i] = run_sequence(model, &input, shares ? model->info.max_drafts : drafts,
                                           output->sampled + rows, output->scored + rows);
        output->results[i] =
            (lt_step_result){inputs[i].sampling ? output->sampled + rows : NULL, &output->accepted[i],
                             output->scored + rows, .share = shares && !input.tokens ? &output->shares[i] : NULL};
        save(model, &inputs[i]);
    }
}

const lt_step_result *fake_model_collect(fake_model *model) {
    REQUIRE(model->collected < model->submitted);
    return model->outputs[model->collected++ % LT_STEPS_IN_FLIGHT].results;
}
