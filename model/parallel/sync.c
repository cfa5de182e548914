/* Each rank gets every rank's figures and draws the same conclusion from them. */
#include "model/parallel/sync.h"

#include <string.h>

int lt_agree_on_least(lt_group *group, int64_t *value, lt_error *error) {
    if (!group)
        return 0;
    int64_t all[LT_MAX_RANKS] = {0};
    all[group->rank] = *value;
    int status = group->share(group, all, sizeof *all, error);
    for (int32_t rank = 0; rank < group->ranks && !status; rank++)
        *value = LT_MIN(*value, all[rank]);
    return status;
}

int lt_await_ranks(lt_group *group, lt_error *error) {
    return lt_agree_on_least(group, &(int64_t){0}, error);
}

int lt_free_bytes_of_rank(lt_backend *backend, lt_group *group, uint64_t *bytes, lt_error *error) {
    uint8_t devices[LT_MAX_RANKS][sizeof backend->uuid] = {0};
    int32_t sharers = 0;
    if (group && !group->is_alone) {
        memcpy(devices[group->rank], backend->uuid, sizeof *devices);
        int status = group->share(group, devices, sizeof *devices, error);
        if (status)
            return status;
        for (int32_t rank = 0; rank < group->ranks; rank++)
            sharers += memcmp(devices[rank], backend->uuid, sizeof *devices) == 0;
    }
    *bytes = backend->device->free_bytes(backend) / LT_MAX(sharers, 1);
    return 0;
}

/* An idle rank brings a row of padding, which picks no expert. */
static lt_step_shape taking_part(lt_step_shape shape, const lt_runner_info *info, const lt_step_shape *widest) {
    shape.sequences = LT_MAX(shape.sequences, 1);
    shape.rows = LT_MAX(shape.rows, 1);
    shape.max_sequence_rows = LT_MAX(shape.max_sequence_rows, 1);
    shape.draft_rows = LT_MAX(shape.draft_rows, info->max_drafts && !info->draft_block);
    lt_step_ask_for_drafts(&shape, info, widest->asked_drafts);
    shape.checks = LT_MAX(shape.checks, widest->checks && widest->asked_drafts);
    return shape;
}

void lt_join_step(const lt_group *group, const lt_runner_info *info, const lt_step_shape *shapes, lt_step_shape *shape,
                  lt_step_shape *widest, lt_step_ranks *ranks) {
    lt_step_shape all[LT_MAX_RANKS];
    for (int32_t rank = 0; rank < group->ranks; rank++)
        all[rank] = shapes && rank != group->rank ? shapes[rank] : *shape;
    *widest = (lt_step_shape){0};
    for (int32_t rank = 0; rank < group->ranks; rank++) {
        widest->sequences = LT_MAX(widest->sequences, all[rank].sequences);
        widest->max_sequence_rows = LT_MAX(widest->max_sequence_rows, all[rank].max_sequence_rows);
        widest->checks = LT_MAX(widest->checks, all[rank].checks);
        widest->scores = LT_MAX(widest->scores, all[rank].scores);
        widest->asked_drafts = LT_MAX(widest->asked_drafts, all[rank].asked_drafts);
    }
    for (int32_t rank = 0; rank < group->ranks; rank++) {
        all[rank] = taking_part(all[rank], info, widest);
        ranks->rows.of[rank] = all[rank].rows;
        ranks->draft_rows.of[rank] = all[rank].draft_rows;
        ranks->checks.of[rank] = all[rank].checks;
        ranks->lead[rank] = all[rank].lead;
    }
    *shape = all[group->rank];
}
