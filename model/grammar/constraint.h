/* Constrained decoding: the token masks that hold a reply to its shape and to a least length, and its reasoning to
 * a budget. */
#pragma once

#include "model/chat/text.h"
#include "model/grammar/shape.h"

#define LT_COSTLY_MASK "finding the tokens that the constraint allows next takes too much time or memory"

/* The grammar compiler for one model, with its cache. Any number of threads may use it. */
typedef struct lt_grammars lt_grammars;
/* One reply's position in its grammar, and its next masks. One thread at a time may use it. */
typedef struct lt_constraint lt_constraint;

/* `vocab` is the number of logits; `text` may be NULL. It costs nothing until the first grammar. NULL if memory runs
 * out. */
lt_grammars *lt_grammars_new(const lt_text *text, int32_t vocab);
void lt_grammars_free(lt_grammars *grammars);

typedef struct lt_constraint_options {
    lt_reply_shape shape;
    int32_t min_tokens; /* before there are so many, no stop token is allowed unless nothing else is */
    const int32_t *stop_tokens;
    int32_t stop_token_count;
    lt_string owner; /* any bytes; only equal owners share cached grammars, and so can time each other's */
    const int32_t *thinking_budget; /* the most tokens before the tag that closes the reasoning, or NULL */
    bool ignores_eos;               /* the reply goes on after an end of sequence, and its grammar with it */
} lt_constraint_options;

/* Compiles the grammar and fills the first token's mask, which may take seconds. `grammars` and its text must outlive
 * the constraint. */
int lt_constraint_new(lt_grammars *grammars, const lt_constraint_options *options, lt_constraint **constraint,
                      lt_error *error);

/* For another reply to the same request, from a constraint that is not used yet. NULL if memory runs out. */
lt_constraint *lt_constraint_copy(const lt_constraint *constraint);
void lt_constraint_free(lt_constraint *constraint);

/* Fills the mask of the token after `reply`, which is all of it so far, and then one for the token after each of up to
 * LT_MAX_DRAFTS drafts. Returns 0, -EINVAL if no token can come next, or -ETIME if finding out is over budget. */
int lt_constraint_fill(lt_constraint *constraint, const int32_t *reply, int32_t reply_tokens, const int32_t *drafts,
                       int32_t draft_count);

/* The masks that were filled last, one after another, as in kernels/sampling.h. */
const uint32_t *lt_constraint_masks(const lt_constraint *constraint);

/* Whether this is a token that the masks allow only once the answer is complete. Any thread may ask at any time. */
bool lt_constraint_ends_with(const lt_constraint *constraint, int32_t token);
