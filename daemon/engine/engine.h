/* The engine thread, which loads the model and then runs steps for as long as there is work. It never tokenizes and
 * never touches a client. These calls are for one other thread; none waits for a step. */
#pragma once

#include "daemon/engine/load.h"
#include "daemon/fd_store.h"
#include "daemon/sched/scheduler.h"

typedef struct lt_engine lt_engine;

/* The engine thread calls `wake` when there are updates or a new state. `config` and `store`, which may be NULL, must
 * outlive the engine. It also starts the other ranks, which last no longer than the calling thread. */
int lt_engine_start(const lt_config *config, lt_fd_store *store, void (*wake)(void *context), void *context,
                    lt_engine **engine, lt_error *error);

/* Ends the thread and the other ranks. Afterwards the only valid call is lt_engine_free, and sequences still in the
 * engine may be freed. With `keep_cache`, the prefix cache goes to the descriptor store, unless a step has failed.
 * Fails if the device has failed or hangs. After -ETIMEDOUT the thread is still blocked, and neither the engine nor its
 * sequences may be freed. */
int lt_engine_stop(lt_engine *engine, bool keep_cache, lt_error *error);
void lt_engine_free(lt_engine *engine);

/* Returns the error of a failed load, step or rank, if there is one. Otherwise sets `*served`, which is NULL while the
 * model loads, and then lasts as long as the engine. */
int lt_engine_check(lt_engine *engine, const lt_served **served, lt_error *error);

/* Fails with -ETIMEDOUT if the device has been at one step for longer than the configuration allows. */
int lt_engine_check_progress(lt_engine *engine, lt_error *error);

/* The fraction of the weights that is loaded, from 0 to 1. */
float lt_engine_load_progress(lt_engine *engine);

/* Thread-safe forms of the scheduler's calls of the same names. The model must be loaded. */
void lt_engine_add(lt_engine *engine, lt_sequence_state *sequence);
void lt_engine_cancel(lt_engine *engine, lt_sequence_state *sequence);
int32_t lt_engine_take_updates(lt_engine *engine, lt_updates *updates, int32_t capacity);
lt_scheduler_stats lt_engine_describe(lt_engine *engine);

void lt_engine_pause(lt_engine *engine, lt_sequence_state *sequence, bool paused);

typedef enum lt_sleep_state { LT_AWAKE, LT_FALLING_ASLEEP, LT_ASLEEP, LT_WAKING } lt_sleep_state;

/* Asks the engine to free the device's memory, for which it must have no sequence, or to load the model again.
 * Sequences that are added after the latter wait for it. */
void lt_engine_want_sleep(lt_engine *engine, bool wants_sleep);
lt_sleep_state lt_engine_sleep_state(lt_engine *engine);

/* True, once, if the engine could not wake. It then stays asleep until it is asked again. */
bool lt_engine_take_wake_failure(lt_engine *engine, lt_error *error);
