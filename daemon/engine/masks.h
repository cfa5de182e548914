/* The threads that fill token masks. A sequence's masks are started as soon as its latest tokens are known, and are due
 * when the device has run the next step's layers. If they are late, the step goes on without them: the sequence's
 * sample is discarded, and it sits out until they are filled. So a slow mask delays only its own sequence.
 *
 * The pool shares the schedulers' lock. Every call but lt_copy_masks, and `filled` too, is made with it held. */
#pragma once

#include <pthread.h>

#include "daemon/sched/dp_router.h"

typedef struct lt_mask_pool lt_mask_pool;

/* Must pass the news on to lt_scheduler_note_masks. `failure` is LT_OUTCOME_NONE if the masks are filled. */
typedef void lt_masks_filled(void *context, lt_sequence_state *sequence, lt_outcome failure);

/* Starts no thread yet. NULL if memory runs out. */
lt_mask_pool *lt_mask_pool_new(pthread_mutex_t *lock, lt_masks_filled *filled, void *context);

/* Waits for the masks being filled, and drops those not yet started. `pool` may be NULL. */
void lt_mask_pool_free(lt_mask_pool *pool);

/* After a step of so many plans is completed: starts the next masks of its constrained sequences. */
void lt_mask_pool_start(lt_mask_pool *pool, const lt_joint_step *step, int32_t plans);

/* Once all earlier steps are completed: waits for this step's masks, and discards the samples of the sequences whose
 * masks are late. Waiting is free until `layers_end`, on lt_now_seconds' clock. Only masks that are likely to be quick
 * get longer, 2 ms in all. */
void lt_mask_pool_await(lt_mask_pool *pool, const lt_joint_step *step, int32_t plans, double layers_end);

/* After that, on the same thread: writes one plan's masks as lt_masker does, and returns their bytes. `plan` may be
 * NULL. */
size_t lt_copy_masks(const lt_plan *plan, int32_t vocab, uint32_t *masks);
