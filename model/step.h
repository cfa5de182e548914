/* A step's description, packed so that one copy takes it to the device, and its results, which one copy brings back. */
#pragma once

#include "kernels/v4_attention.h"
#include "model/runner.h"

typedef struct lt_step_shape {
    int32_t sequences, rows, max_sequence_rows;
    int32_t checks; /* sequences that sample */
    int32_t samples, masks, scores;
    bool lists_likeliest; /* some scored rows also need their top log-probabilities */
    int32_t draft_rows;   /* of the drafter's first pass; 0 without a drafter */
    int32_t drafts;       /* to be made for each check */
    int32_t restores, saves;
    int64_t pages; /* entries of all the page tables together */
} lt_step_shape;

/* One pass of the drafter, which makes one draft for each check. The first has the step's sequences, one position
 * ahead, and fills the drafter's cache. The others have one row for each check. */
typedef struct lt_draft_pass {
    lt_sequence *sequence;
    int32_t *token;
    lt_sample_row *sample; /* [checks] */
} lt_draft_pass;

/* Under data-parallel attention, these counts of every rank's shape. */
typedef struct lt_step_ranks {
    lt_rank_rows rows, draft_rows, checks;
} lt_step_ranks;

/* Pointers into the two blocks, both on the host or both on the device. */
typedef struct lt_step {
    lt_step_shape shape;
    const lt_sequence *host_sequence; /* a copy of `sequence` on the host, or NULL, as it must be for a graph */
    const lt_step_ranks *ranks;       /* on the host; NULL if every rank's shape is this one */
    /* If set, it is called once the layers are queued, and before anything that samples. */
    void (*before_sampling)(void *context);
    void *context;

    lt_sequence *sequence;       /* [sequences] */
    bool *repeats;               /* [sequences]: see lt_begin_step_params */
    int32_t *token;              /* [rows] */
    lt_check *check;             /* [checks] */
    lt_sample_row *sample;       /* [samples] */
    int32_t *sample_source;      /* [samples]: the row whose logits are used */
    int32_t *score_source;       /* [scores]: likewise */
    int32_t *score_target;       /* [scores] */
    lt_sample_row *score_sample; /* [scores] with lists_likeliest: greedy draws, for their top log-probabilities */
    int32_t *draft_source;       /* [draft_rows]: the row whose final state is used, or -1 */
    lt_draft_pass draft[LT_MAX_DRAFTS];
    /* These come last, so that their numbers move nothing that a graph uses. */
    int32_t *pages;
    lt_v4_copy *restore, *save; /* [restores] and [saves]: the runner's, before and after the forward pass */
    size_t input_bytes;

    int32_t *accepted;     /* [checks] */
    lt_sampled *sampled;   /* [samples] */
    lt_scored *scored;     /* [scores] */
    lt_sampled *likeliest; /* [scores] with lists_likeliest */
    size_t output_bytes;
} lt_step;

/* With NULL blocks it gives only the sizes. */
lt_step lt_step_lay_out(lt_step_shape shape, void *input, void *output);

/* The shape of the largest step that these limits allow. */
lt_step_shape lt_step_largest(const lt_runner_info *info);

/* Checks every count and index that the device will trust, and gives the step's exact shape. */
int lt_step_measure(const lt_runner_info *info, const lt_step_sequence *sequences, int32_t count, int32_t drafts,
                    lt_step_shape *shape, lt_error *error);

/* Fills a host step, whose shape may be padded, and points `results` [count] at where the answers will arrive. */
void lt_step_pack(const lt_step *step, const lt_runner_info *info, const lt_step_sequence *sequences, int32_t count,
                  lt_step_result *results);
