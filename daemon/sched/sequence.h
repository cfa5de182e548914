/* One request as the scheduler sees it: token ids in, token ids out. */
#pragma once

#include <sys/queue.h>

#include "daemon/sched/pages.h"
#include "daemon/sched/tiers/transfer.h"
#include "model/runner.h"

/* What to compute. The arrays must outlive the sequence, but for `prompt`, which is copied. */
typedef struct lt_task {
    const int32_t *prompt;
    int32_t prompt_tokens;
    int32_t max_tokens; /* cut down to what the context leaves */
    lt_sampling sampling;
    const lt_logit_bias *biases;
    int32_t bias_count;
    const int32_t *stop_tokens;
    int32_t stop_token_count;
    struct lt_constraint *constraint; /* or NULL; it masks the samples */
    int32_t masked_tokens;            /* with a constraint: it has no say once the reply is so long */
    bool score_prompt;
    int32_t prompt_top_logprobs; /* with score_prompt */
    bool background;
    lt_scope scope;
    uint32_t uid; /* whose share it takes, with the scope's tenant */
} lt_task;

typedef enum lt_outcome {
    LT_OUTCOME_NONE,
    LT_OUTCOME_STOP, /* the last token is a stop token */
    LT_OUTCOME_LENGTH,
    LT_OUTCOME_CANCELLED,
    LT_OUTCOME_NOT_FINITE, /* the model made a NaN or an infinite logit */
    LT_OUTCOME_NO_MEMORY,
    LT_OUTCOME_DEAD_END, /* its constraint leaves no token */
    LT_OUTCOME_COSTLY_MASK,
} lt_outcome;

typedef struct lt_progress {
    int32_t generated;      /* entries of `logprobs` and `origins`, and of `tokens` after the prompt */
    int32_t scored;         /* entries of `scores` */
    int32_t cached_tokens;  /* of the prompt, before its first step */
    double started_seconds; /* the engine's: when its first step was planned, on the monotonic clock */
    lt_outcome outcome;
    bool released; /* the scheduler is done with the sequence, which may be freed */
} lt_progress;

/* How a token of the reply came about. */
typedef struct lt_token_origin {
    uint8_t drafts_checked; /* by its step, if it is the step's first token */
    bool was_drafted;
} lt_token_origin;

/* A sequence's part in the prefix cache's tiers; see tiers/tiers.c. It gets no rows while it has loads or busy pages.
 */
typedef struct lt_sequence_tiers {
    lt_block_key *keys; /* of its first key_count pages */
    int32_t key_count;
    uint64_t tenant;    /* as in lt_block_label */
    int32_t busy_pages; /* that it has taken, and whose earlier content is still being copied */
    int32_t loads;      /* that have not ended */
    int32_t disk_loads; /* that have succeeded */
    int32_t hit_end;    /* how many of its pages come from the cache, if the remaining loads succeed */
    int32_t snapshot;   /* that has been loaded, or LT_NO_SNAPSHOT */
} lt_sequence_tiers;

/* The filling of a constrained sequence's next token masks; see daemon/engine/masks.h. */
typedef struct lt_mask_job {
    int32_t reply_tokens; /* that the masks follow */
    int32_t drafts[LT_MAX_DRAFTS], draft_count;
    bool is_awaited;       /* by the engine thread */
    bool was_slow;         /* the previous job */
    double excess_seconds; /* CPU time that the jobs have taken beyond their allowance */
    STAILQ_ENTRY(lt_sequence_state) link;
} lt_mask_job;

enum { LT_NO_SLOT = -1 };

/* Of the tree in shares.h. */
enum { LT_PRIORITY_LEVEL, LT_USER_LEVEL, LT_TENANT_LEVEL, LT_LANE_LEVEL, LT_LEVELS };

typedef struct lt_sequence_state {
    lt_task task;
    void *owner;
    int32_t rank;           /* whose pool it is in; the engine's */
    lt_mask_job mask_job;   /* the engine's too */
    bool masks_are_pending; /* the engine sets it, and lt_scheduler_note_masks clears it */
    bool paused;            /* once added, through lt_scheduler_pause */

    /* Results are only appended and never move, so another thread may read as far as the lt_progress it was given. */
    int32_t *tokens; /* the prompt, then the reply */
    float *logprobs;
    lt_token_origin *origins;
    lt_token_logprob *top;        /* [generated][top_logprobs] */
    lt_scored *scores;            /* [prompt_tokens - 1] with score_prompt */
    lt_token_logprob *prompt_top; /* [prompt_tokens - 1][prompt_top_logprobs] likewise */

    /* The rest is the scheduler's own. */
    lt_progress progress;
    uint64_t arrival;
    struct lt_share *shares[LT_LEVELS];
    uint64_t advanced_step;                 /* of its latest result, or of its arrival */
    uint64_t refused_vacancies, retry_step; /* it found too few pages, and looks again when either has passed */
    uint64_t preempted_round;
    uint64_t paced_until_step; /* before this step, its prompt takes no full chunks even when alone */
    int32_t granted_rows;      /* in the step being planned, drafts aside */
    int32_t slot;
    int32_t *pages;
    int32_t page_count;
    int32_t cached_pages; /* the leading pages that are in the prefix cache */
    int32_t planned;      /* positions that the steps planned so far leave in `pages`, at most */
    int32_t awaited;      /* tokens that steps in flight will draw, at most */
    int32_t drafts;       /* that the steps planned so far leave in the slot */
    int32_t steps;        /* in flight with this sequence */
    int32_t saved;        /* prefix.c's: no snapshot is due up to this position */
    int32_t kept;         /* the position of its latest snapshot that was meant to stay */
    int32_t fork;         /* where it left the cached pages, at its latest admission */
    int32_t goal;         /* the start of the page that its last token was in then */
    lt_sequence_tiers tiers;
    bool has_run; /* in any step */
    bool pins_snapshot;
    bool slot_has_token;                    /* a step has sampled in this slot, so the next can continue from it */
    bool sample_is_discarded, awaits_masks; /* see lt_discard_sample */
    bool needs_setup;                       /* its slot's penalties and biases */
    bool slot_is_fresh, has_updates, is_victim;
    TAILQ_ENTRY(lt_sequence_state) queue_link, updates_link;
} lt_sequence_state;

/* Refuses, with -E2BIG, a prompt that can never fit in `max_context` tokens. The prompt must not be empty. */
int lt_sequence_new(const lt_task *task, int32_t max_context, lt_sequence_state **sequence, lt_error *error);
void lt_sequence_free(lt_sequence_state *sequence);

/* The prompt and the tokens collected so far. */
static inline int32_t lt_sequence_length(const lt_sequence_state *sequence) {
    return sequence->task.prompt_tokens + sequence->progress.generated;
}

/* How many of the prompt's tokens get a score. */
static inline int32_t lt_sequence_targets(const lt_sequence_state *sequence) {
    return sequence->task.score_prompt ? sequence->task.prompt_tokens - 1 : 0;
}

/* Appends the results of a step that ran `input`, and returns the outcome that they lead to. */
lt_outcome lt_sequence_record(lt_sequence_state *sequence, const lt_step_sequence *input, const lt_step_result *result);
