/* Queues steps on a resident model. A step is one copy in, the forward pass or its graph, one copy out and one fence;
 * the host waits only when it collects. A step with token masks is cut in two, and they are copied in between. So is
 * one that needs all ranks' logits, since only the second part's graph gathers them. */
#include "model/runner.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "model/arch/arch.h"
#include "model/memory/resident.h"
#include "model/nan_check.h"
#include "model/parallel/sync.h"

/* Steps use the first fences, and slot setups the rest. */
enum { SETUPS_IN_FLIGHT = LT_FENCES - LT_STEPS_IN_FLIGHT, MAX_GRAPHS = 48, WARM_UP_ROWS = 512 };

/* Pinned memory that belongs to the device until its fence is reached. */
typedef struct staged_step {
    void *input, *output;
    lt_step_result *results;
    int32_t count;
    lt_slot_state *slots; /* after a masked step that drafts */
} staged_step;

typedef struct staged_setup {
    uint16_t *seen;
    float *bias;
} staged_setup;

typedef struct decode_graph {
    int32_t sequences;
    bool is_short; /* as in lt_batch; a graph of the same size for any context follows it */
    lt_step_shape shape;
    lt_graph *graph;         /* NULL until a step of this size has run, which loads its kernels */
    lt_graph *layers, *rest; /* the same in two parts, captured when a step first needs them */
} decode_graph;

struct lt_runner {
    lt_backend *backend;
    lt_resident resident;
    lt_finite_check *finite_check;
    void *staging;
    staged_step steps[LT_STEPS_IN_FLIGHT];
    staged_setup setups[SETUPS_IN_FLIGHT];
    uint32_t *masks;
    uint64_t submitted, collected, setup_count;
    decode_graph graphs[1 + LT_MAX_DRAFTS][MAX_GRAPHS]; /* by number of drafts, then by rising size */
    int32_t graph_count[1 + LT_MAX_DRAFTS];
};

const lt_runner_info *lt_runner_describe(const lt_runner *runner) {
    return &runner->resident.info;
}

int lt_runner_copy_block(lt_runner *runner, const lt_block_copy *copy, lt_error *error) {
    return lt_copy_block(runner->backend, &runner->resident.model.kv, &runner->resident.page_layout, copy, error);
}

/* ---- Steps ---- */

static lt_step_shape padded_to(lt_step_shape shape, const decode_graph *decode) {
    shape.sequences = shape.checks = decode->sequences;
    shape.is_short = decode->is_short;
    shape.max_sequence_rows = 1 + shape.asked_drafts;
    shape.rows = shape.samples = decode->sequences * shape.max_sequence_rows;
    shape.draft_rows = shape.draft_rows ? shape.rows : 0;
    shape.lead = (lt_lead){0};
    return shape;
}

static lt_step on_device(const lt_runner *runner, lt_step_shape shape) {
    return lt_step_lay_out(shape, runner->resident.work.step_input, runner->resident.work.step_output);
}

/* What happens between the two parts of a step. */
typedef struct interval {
    lt_runner *runner;
    const lt_masker *masker; /* or NULL */
    int32_t masks;
    decode_graph *decode;
    int status;
    lt_error *error;
} interval;

static size_t mask_bytes(const lt_runner *runner, int32_t masks) {
    return sizeof(uint32_t) * masks * lt_mask_words(runner->resident.info.vocab);
}

static void copy_masks_in(void *context) {
    interval *between = context;
    lt_runner *runner = between->runner;
    if (!between->masker)
        return;
    between->status = between->masker->fill(between->masker->context, runner->masks, between->masks, between->error);
    runner->backend->device->copy_in(runner->backend, runner->resident.model.buffers.masks, runner->masks,
                                     mask_bytes(runner, between->masks));
}

static void cut_capture(void *context) {
    interval *between = context;
    lt_backend *backend = between->runner->backend;
    between->status = backend->device->end_graph(backend, &between->decode->layers, between->error);
    backend->device->begin_graph(backend);
}

static int capture_parts(interval *between, lt_step_shape shape) {
    lt_backend *backend = between->runner->backend;
    lt_step step = on_device(between->runner, shape);
    step.gathers_logits = true;
    step.before_sampling = cut_capture;
    step.context = between;
    backend->device->begin_graph(backend);
    lt_forward(&between->runner->resident.model, &step);
    int status = backend->device->end_graph(backend, &between->decode->rest, between->error);
    return status ? status : between->status;
}

static void queue_parts(interval *between, lt_step *device) {
    lt_backend *backend = between->runner->backend;
    if (between->decode) {
        backend->device->launch_graph(backend, between->decode->layers);
        copy_masks_in(between);
        backend->device->launch_graph(backend, between->decode->rest);
    } else {
        device->gathers_logits = true;
        device->before_sampling = copy_masks_in;
        device->context = between;
        lt_forward(&between->runner->resident.model, device);
    }
}

/* The next step's masks depend on the drafts that it checks. */
static void copy_drafts_out(lt_runner *runner, const staged_step *staged, const lt_step_sequence *sequences,
                            int32_t count) {
    runner->backend->device->copy_out(runner->backend, staged->slots, runner->resident.model.buffers.slots,
                                      sizeof *staged->slots * runner->resident.info.slots);
    for (int32_t i = 0; i < count; i++)
        staged->results[i].drafts = sequences[i].is_masked ? staged->slots[sequences[i].slot].token + 1 : NULL;
}

static void queue_step(lt_runner *runner, const lt_step_sequence *sequences, int32_t count, lt_step_shape shape,
                       const lt_step_ranks *ranks, lt_graph *graph, interval *between) {
    lt_backend *backend = runner->backend;
    const lt_resident *resident = &runner->resident;
    int32_t turn = (int32_t)(runner->submitted++ % LT_STEPS_IN_FLIGHT);
    staged_step *staged = &runner->steps[turn];
    staged->count = count;
    lt_step host = lt_step_lay_out(shape, staged->input, staged->output);
    lt_step_pack(&host, &resident->info, sequences, count, staged->results);

    backend->device->copy_in(backend, resident->work.step_input, staged->input, host.input_bytes);
    lt_step device = on_device(runner, shape);
    device.ranks = ranks;
    device.host_sequence = host.sequence;
    if (shape.restores)
        resident->model.config.arch->copy_snapshots(&resident->model, device.restore, shape.restores);
    if (between)
        queue_parts(between, &device);
    else if (graph)
        backend->device->launch_graph(backend, graph);
    else
        lt_forward(&resident->model, &device);
    if (shape.saves)
        resident->model.config.arch->copy_snapshots(&resident->model, device.save, shape.saves);
    if (shape.masks && shape.drafts)
        copy_drafts_out(runner, staged, sequences, count);
    if (host.output_bytes)
        backend->device->copy_out(backend, staged->output, resident->work.step_output, host.output_bytes);
    backend->device->set_fence(backend, turn);
}

static decode_graph *graph_for(lt_runner *runner, lt_step_shape shape) {
    if (shape.max_sequence_rows > 1 + shape.asked_drafts || shape.scores)
        return NULL;
    decode_graph *graphs = runner->graphs[shape.asked_drafts];
    for (int32_t i = 0; i < runner->graph_count[shape.asked_drafts]; i++)
        if (graphs[i].sequences >= shape.sequences && (shape.is_short || !graphs[i].is_short))
            return &graphs[i];
    return NULL;
}

static int capture(lt_runner *runner, decode_graph *decode, lt_error *error) {
    lt_backend *backend = runner->backend;
    lt_step step = on_device(runner, decode->shape);
    backend->device->begin_graph(backend);
    lt_forward(&runner->resident.model, &step);
    return backend->device->end_graph(backend, &decode->graph, error);
}

static int check_group(const lt_runner *runner, lt_error *error) {
    lt_group *group = runner->resident.model.group;
    return group ? group->check(group, error) : 0;
}

static bool needs_all_logits(const lt_model *model, const lt_step_sequence *sequences, int32_t count) {
    for (int32_t i = 0; i < count && lt_divides_attention(model->share.layout); i++)
        if (sequences[i].sampling && !lt_suits_candidates(sequences[i].sampling))
            return true;
    return false;
}

int lt_runner_submit(lt_runner *runner, const lt_step_sequence *sequences, int32_t count, int32_t drafts,
                     const lt_step_shape *shapes, const lt_masker *masker, lt_error *error) {
    if (runner->submitted - runner->collected == LT_STEPS_IN_FLIGHT)
        return lt_fail(error, -EBUSY, "%d steps are in flight already", LT_STEPS_IN_FLIGHT);
    const lt_model *model = &runner->resident.model;
    bool has_own_rows = model->share.layout.dp_attention;
    if (count == 0 && !has_own_rows)
        return lt_fail(error, -EINVAL, "a step takes at least one sequence");
    lt_step_shape shape = {0};
    int status = lt_step_measure(&runner->resident.info, sequences, count, drafts, &shape, error);
    if (!status && shape.masks && !masker)
        status = lt_fail(error, -EINVAL, "a step with masked sequences needs their masks");
    if (!status)
        status = check_group(runner, error);
    /* Ranks take the same graph, or none, so that their collectives have the same sizes. */
    lt_step_shape widest = shape;
    lt_step_ranks ranks;
    if (status)
        return status;
    if (has_own_rows)
        lt_join_step(model->group, &runner->resident.info, shapes, &shape, &widest, &ranks);
    decode_graph *decode = graph_for(runner, widest);
    if (decode)
        shape = padded_to(shape, decode);
    bool has_graph = decode && decode->graph, is_cut = masker || needs_all_logits(model, sequences, count);
    interval between = {runner, masker, shape.masks, has_graph ? decode : NULL, .error = error};
    if (is_cut && has_graph && !decode->rest && (status = capture_parts(&between, shape)))
        return status;
    queue_step(runner, sequences, count, shape, has_own_rows && !decode ? &ranks : NULL, decode ? decode->graph : NULL,
               is_cut ? &between : NULL);
    return !between.status && decode && !has_graph ? capture(runner, decode, error) : between.status;
}

int lt_runner_collect(lt_runner *runner, const lt_step_result **results, lt_error *error) {
    if (runner->collected == runner->submitted)
        return lt_fail(error, -EINVAL, "no step is in flight");
    int32_t turn = (int32_t)(runner->collected++ % LT_STEPS_IN_FLIGHT);
    int status = runner->backend->device->wait_fence(runner->backend, turn, error);
    int lost = check_group(runner, error); /* if so, that is the cause */
    status = lost ? lost : status;
    if (status)
        return status;
    lt_step_unpack(runner->steps[turn].results, runner->steps[turn].count);
    *results = runner->steps[turn].results;
    return 0;
}

/* ---- Slots ---- */

static bool fill_setup(const staged_setup *staged, const lt_slot_setup *setup, int32_t vocab) {
    memset(staged->seen, 0, sizeof *staged->seen * vocab);
    for (int32_t i = 0; i < setup->total_tokens; i++) {
        int32_t token = setup->tokens[i];
        if (token < 0 || token >= vocab)
            return false;
        if (i < setup->prompt_tokens)
            staged->seen[token] |= LT_SEEN_IN_PROMPT;
        else if ((staged->seen[token] & LT_SEEN_COUNT_MASK) != LT_SEEN_COUNT_MASK)
            staged->seen[token]++;
    }
    memset(staged->bias, 0, sizeof *staged->bias * vocab);
    for (int32_t i = 0; i < setup->bias_count; i++) {
        int32_t token = setup->biases[i].token;
        if (token < 0 || token >= vocab)
            return false;
        staged->bias[token] += setup->biases[i].bias;
    }
    return true;
}

int lt_runner_setup_slot(lt_runner *runner, int32_t slot, const lt_slot_setup *setup, lt_error *error) {
    lt_backend *backend = runner->backend;
    const lt_buffers *buffers = &runner->resident.model.buffers;
    size_t vocab = (size_t)runner->resident.info.vocab;
    if (slot < 0 || slot >= runner->resident.info.slots)
        return lt_fail(error, -EINVAL, "slot %d is out of range", slot);

    int32_t turn = (int32_t)(runner->setup_count % SETUPS_IN_FLIGHT);
    int32_t fence = LT_STEPS_IN_FLIGHT + turn;
    const staged_setup *staged = &runner->setups[turn];
    int status = runner->setup_count < SETUPS_IN_FLIGHT ? 0 : backend->device->wait_fence(backend, fence, error);
    if (status)
        return status;
    if (!fill_setup(staged, setup, (int32_t)vocab))
        return lt_fail(error, -EINVAL, "a token of slot %d is outside the vocabulary", slot);
    backend->device->copy_in(backend, buffers->seen + slot * vocab, staged->seen, vocab * sizeof *staged->seen);
    backend->device->copy_in(backend, buffers->bias + slot * vocab, staged->bias, vocab * sizeof *staged->bias);
    backend->device->set_fence(backend, fence);
    runner->setup_count++;
    return 0;
}

/* ---- Opening ---- */

static size_t lay_out_staging(lt_runner *runner) {
    const lt_runner_info *info = &runner->resident.info;
    lt_step largest = lt_step_lay_out(lt_step_largest(info), NULL, NULL);
    lt_bump bump = {.base = runner->staging};
    for (int32_t i = 0; i < LT_STEPS_IN_FLIGHT; i++) {
        runner->steps[i].input = lt_bump_take(&bump, largest.input_bytes);
        runner->steps[i].output = lt_bump_take(&bump, largest.output_bytes);
        runner->steps[i].results = lt_bump_take(&bump, sizeof(lt_step_result) * info->slots);
        runner->steps[i].slots = lt_bump_take(&bump, sizeof(lt_slot_state) * info->slots);
    }
    runner->masks = lt_bump_take(&bump, mask_bytes(runner, largest.shape.samples));
    for (int32_t i = 0; i < SETUPS_IN_FLIGHT; i++) {
        runner->setups[i].seen = lt_bump_take(&bump, sizeof(uint16_t) * info->vocab);
        runner->setups[i].bias = lt_bump_take(&bump, sizeof(float) * info->vocab);
    }
    return bump.used;
}

static int allocate_staging(lt_runner *runner, lt_error *error) {
    size_t bytes = lay_out_staging(runner);
    runner->staging = runner->backend->device->allocate_staging(runner->backend, bytes);
    if (!runner->staging)
        return lt_fail(error, -ENOMEM, "cannot allocate %s of pinned memory", lt_size(bytes).text);
    lay_out_staging(runner);
    return 0;
}

/* Runs one throwaway sequence, so that the back end loads its kernels now and not in a capture or a user's request.
 * It writes only to the last page. With `padding`, the step has that graph's shape.
 * Without `runs` it only gives the shape. */
static int warm_up(lt_runner *runner, int32_t rows, const decode_graph *padding, int32_t drafts, bool runs,
                   lt_step_shape *shape, lt_error *error) {
    static const int32_t tokens[WARM_UP_ROWS];
    int32_t pages[WARM_UP_ROWS / LT_PAGE_TOKENS];
    for (int32_t i = 0; i < (int32_t)LT_COUNT(pages); i++)
        pages[i] = runner->resident.info.pages - 1;
    const lt_step_sequence sequence = {.rows = rows,
                                       .tokens = tokens,
                                       .position =
                                           padding && runner->resident.info.max_drafts, /* see needs_blank_row */
                                       .pages = pages,
                                       .page_count = LT_COUNT(pages),
                                       .sampling = &(lt_sampling){.top_p = 1, .repetition_penalty = 1}};
    int status = lt_step_measure(&runner->resident.info, &sequence, 1, drafts, shape, error);
    if (status)
        return status;
    if (padding)
        *shape = padded_to(*shape, padding);
    if (!runs)
        return 0;
    /* The prefill gathers all logits, so that both ways of sampling have run. */
    queue_step(runner, &sequence, 1, *shape, NULL, NULL, padding ? NULL : &(interval){.runner = runner});
    const lt_step_result *results = NULL;
    return lt_runner_collect(runner, &results, error);
}

static int add_graphs(lt_runner *runner, int32_t sequences, int32_t drafts, bool captures, lt_error *error) {
    int status = 0;
    for (int is_short = drafts > 0 && sequences * (1 + drafts) <= LT_SHORT_BATCH_ROWS; is_short >= 0 && !status;
         is_short--) {
        decode_graph *decode = &runner->graphs[drafts][runner->graph_count[drafts]++];
        decode->sequences = sequences;
        decode->is_short = is_short;
        status = warm_up(runner, 1, decode, drafts, captures, &decode->shape, error);
        if (!status && captures)
            status = capture(runner, decode, error);
    }
    return status;
}

/* 1, 2, 4, 8, 16, 24, 32, 48, ... 128, 160, ... 512, 768, ...: 39 sizes up to LT_MAX_BATCH. */
static int32_t next_graph_size(int32_t size) {
    return size + (size < 16 ? size : size < 32 ? 8 : size < 128 ? 16 : size < 512 ? 32 : 256);
}

/* What a rank that runs alone leaves out, from which the cost of a real exchange can be estimated. */
static int report_left_out(lt_runner *runner, const lt_runner_options *options, lt_error *error) {
    lt_group *group = runner->resident.model.group;
    memset(group->left_out, 0, sizeof group->left_out);
    lt_step_shape shape;
    int status = warm_up(runner, 1, &(decode_graph){.sequences = 1}, options->fixed_drafts, true, &shape, error);
    for (lt_collective i = 0; i < LT_COLLECTIVES && !status; i++)
        if (group->left_out[i].calls)
            lt_report(&(lt_reporter){options->log, options->context},
                      "left out of a decode step with %d drafts: %" PRIu64 " x %s, %" PRIu64
                      " bytes in all with one stream%s",
                      options->fixed_drafts, group->left_out[i].calls, lt_name_of_collective(i),
                      group->left_out[i].bytes, options->layout.dp_attention ? " on each rank" : "");
    return status;
}

static int prepare(lt_runner *runner, const lt_runner_options *options, lt_error *error) {
    const lt_runner_info *info = &runner->resident.info;
    int status = 0;
    if (runner->backend->is_gpu) {
        lt_step_shape shape;
        status =
            warm_up(runner, LT_MIN(WARM_UP_ROWS, info->prefill_chunk), NULL, info->max_drafts, true, &shape, error);
    }
    if (!options->graphs || !runner->backend->device->begin_graph)
        return status;
    /* After a restart clients are waiting, so each graph is captured when a step first has its size. */
    int64_t is_lazy = options->persistent && options->persistent->weights.was_adopted;
    if (!status)
        status = lt_agree_on_least(runner->resident.model.group, &is_lazy, error);
    if (!status && !is_lazy)
        lt_begin_stage(options, "capturing CUDA graphs");
    for (int32_t drafts = options->fixed_drafts; drafts <= info->max_drafts && !status; drafts++) {
        for (int32_t size = 1; size < info->slots && !status; size = next_graph_size(size))
            status = add_graphs(runner, size, drafts, !is_lazy, error);
        if (!status)
            status = add_graphs(runner, info->slots, drafts, !is_lazy, error);
    }
    return status;
}

int lt_runner_open(lt_backend *backend, const lt_runner_options *options, lt_runner **runner, lt_error *error) {
    lt_runner *opened = calloc(1, sizeof *opened);
    if (!opened)
        return lt_fail(error, -ENOMEM, "out of memory");
    opened->backend = backend;
    int status = lt_resident_open(&opened->resident, backend, options, error);
    if (!status) {
        lt_begin_stage(options, "warming up");
        status = allocate_staging(opened, error);
    }
    if (!status)
        status = prepare(opened, options, error);
    if (!status && opened->resident.model.group && options->group->is_alone)
        status = report_left_out(opened, options, error);
    if (!status && options->check_finite) {
        opened->finite_check =
            lt_finite_check_start(&opened->resident.model, (lt_reporter){options->log, options->context});
        status = opened->finite_check ? 0 : lt_fail(error, -ENOMEM, "out of memory");
    }
    if (status)
        lt_runner_close(opened);
    else
        *runner = opened;
    return status;
}

static void free_graphs(lt_backend *backend, const decode_graph *decode) {
    lt_graph *const graphs[] = {decode->graph, decode->layers, decode->rest};
    for (size_t i = 0; i < LT_COUNT(graphs); i++)
        if (graphs[i])
            backend->device->free_graph(backend, graphs[i]);
}

void lt_runner_close(lt_runner *runner) {
    if (!runner)
        return;
    lt_backend *backend = runner->backend;
    (void)lt_drain(backend, NULL); /* queued work may still use what is freed below; its failure no longer matters */
    for (int32_t drafts = 0; drafts <= LT_MAX_DRAFTS; drafts++)
        for (int32_t i = 0; i < runner->graph_count[drafts]; i++)
            free_graphs(backend, &runner->graphs[drafts][i]);
    if (runner->staging)
        backend->device->release_staging(backend, runner->staging);
    lt_finite_check_end(runner->finite_check);
    lt_resident_close(&runner->resident);
    free(runner);
}
