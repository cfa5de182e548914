/* Holds a reply to a JSON schema or to calls of tools, by a mask for each token. The reasoning is free. */
#pragma once

#include "model/chat/text.h"
#include "model/grammar/shape.h"

#define LT_COSTLY_MASK "finding the tokens that the schema allows next takes too much time or memory"

/* The compiler for one model, with its cache. Any number of threads may use it. */
typedef struct lt_grammars lt_grammars;
/* One reply's place in its grammar. One thread at a time may use it. */
typedef struct lt_constraint lt_constraint;

/* `vocab` is the number of logits. It costs nothing until the first constraint. NULL if memory runs out. */
lt_grammars *lt_grammars_new(const lt_text *text, int32_t vocab);
void lt_grammars_free(lt_grammars *grammars);

/* May take seconds. `grammars` and its text must outlive the constraint. */
int lt_constraint_new(lt_grammars *grammars, const lt_reply_shape *shape, lt_constraint **constraint, lt_error *error);
void lt_constraint_free(lt_constraint *constraint);

/* The guesses, up to LT_MAX_DRAFTS, at what follows the tokens that the next lt_constraint_fill will be given. */
void lt_constraint_note_drafts(lt_constraint *constraint, const int32_t *drafts, int32_t count);

/* `reply` is all of it so far. Writes `count` masks: for the next token, and for the one after each draft. Returns
 * false if no token can come next, or if finding out is over budget. */
bool lt_constraint_fill(lt_constraint *constraint, const int32_t *reply, int32_t reply_tokens, uint32_t *masks,
                        int32_t count);
bool lt_constraint_is_over_budget(const lt_constraint *constraint);
