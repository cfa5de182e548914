/* One rank's part in sleeping: it frees the model's device memory, and later loads the model again. All ranks make the
 * same calls, with no step in flight and no transfer that uses the pool. */
#pragma once

#include "daemon/engine/load.h"

/* Returns when every rank holds no more than its context. It fails only if a rank is lost. */
int lt_served_release(lt_served *served, lt_fd_store *store, lt_error *error);

/* Loads the model with the sizes that it had, and an empty pool. After -EAGAIN all ranks are still asleep, and may try
 * again; any other failure is final. It runs the stages of startup.h. */
int lt_served_reload(lt_served *served, lt_fd_store *store, lt_error *error);
