/* A step's description, packed so that one copy takes it to the device, and its results, which one copy brings back. */
#pragma once

#include "kernels/v4_attention.h"
#include "model/runner.h"

/* A step's first sequence, if that is a chunk of a prompt without scores; otherwise zeros. */
typedef struct lt_lead {
    int32_t rows, unneeded; /* as in lt_step_sequence */
} lt_lead;

struct lt_step_shape {
    int32_t sequences, rows, max_sequence_rows;
    int32_t checks; /* sequences that sample, and so verify and make drafts: see lt_check */
    int32_t samples, masks, scores;
    bool lists_likeliest; /* some scored rows also need their top log-probabilities */
    int32_t draft_rows;   /* of MTP's first pass; 0 without MTP */
    int32_t asked_drafts; /* lt_runner_submit's `drafts`, from which the next three follow */
    int32_t drafts;       /* to be made for each check */
    int32_t block_rows;   /* of DSpark's pass, for each check; 0 if there is none */
    bool is_short;        /* as in lt_batch */
    bool shares_drafts;   /* the step begins with share_drafts */
    int32_t restores, saves;
    lt_lead lead;
    int64_t pages; /* entries of all the page tables together */
};

/* What makes one draft for each check. With MTP that is a pass: the first has the step's sequences, one position ahead,
 * and fills the drafter's cache, and the others have one row for each check. DSpark has only `sample`. */
typedef struct lt_draft_pass {
    lt_sequence *sequence;
    int32_t *token;
    lt_sample_row *sample; /* [checks] */
} lt_draft_pass;

/* DSpark's one pass. Each check has a block of rows: its slot's new token, and then noise tokens. */
typedef struct lt_draft_block {
    lt_sequence *sequence; /* [checks] */
    int32_t *token;        /* [checks][block_rows] */
    int32_t *source;       /* [drafts][checks]: the row whose logits give that draft */
} lt_draft_block;

/* Under data-parallel attention, these counts of every rank's shape. */
typedef struct lt_step_ranks {
    lt_rank_rows rows, draft_rows, checks;
    lt_lead lead[LT_MAX_RANKS];
} lt_step_ranks;

/* Pointers into the two blocks, both on the host or both on the device. */
typedef struct lt_step {
    lt_step_shape shape;
    const lt_sequence *host_sequence; /* a copy of `sequence` on the host, or NULL, as it must be for a graph. It does
                                         not follow share_drafts */
    const lt_step_ranks *ranks;       /* on the host; NULL if every rank's shape is this one */
    /* Where ranks divide the vocabulary: rank 0 samples from all logits, and they exchange no candidates. */
    bool gathers_logits;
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
    lt_draft_block block;
    lt_draft_offer *offer; /* [checks] with shares_drafts */
    /* These come last, so that their numbers move nothing that a graph uses. */
    int32_t *pages;
    lt_v4_copy *restore, *save; /* [restores] and [saves]: the runner's, before and after the forward pass */
    size_t input_bytes;

    int32_t *accepted;     /* [checks] */
    lt_sampled *sampled;   /* [samples] */
    lt_scored *scored;     /* [scores] */
    lt_sampled *likeliest; /* [scores] with lists_likeliest */
    lt_draft_share *share; /* [checks] with shares_drafts */
    size_t output_bytes;
} lt_step;

/* With NULL blocks it gives only the sizes. */
lt_step lt_step_lay_out(lt_step_shape shape, void *input, void *output);

/* Sets asked_drafts and what follows from it. */
void lt_step_ask_for_drafts(lt_step_shape *shape, const lt_runner_info *info, int32_t drafts);

/* The shape of the largest step that these limits allow. */
lt_step_shape lt_step_largest(const lt_runner_info *info);

/* Checks every count and index that the device will trust, and gives the step's exact shape. */
int lt_step_measure(const lt_runner_info *info, const lt_step_sequence *sequences, int32_t count, int32_t drafts,
                    lt_step_shape *shape, lt_error *error);

/* Fills a host step, whose shape may be padded, and points `results` [count] at where the answers will arrive. */
void lt_step_pack(const lt_step *step, const lt_runner_info *info, const lt_step_sequence *sequences, int32_t count,
                  lt_step_result *results);

/* Once the step has run: points the results at the samples that share_drafts has moved. */
void lt_step_unpack(lt_step_result *results, int32_t count);
