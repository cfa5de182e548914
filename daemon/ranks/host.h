/* The daemon of a host other than the coordinator. It serves no client and touches no device: it joins, starts the
 * host's ranks and ends with them. */
#pragma once

#include "daemon/fd_store.h"

/* Waits for the coordinator for as long as it takes. Returns 0 if `stop_fd` became readable or the coordinator stopped
 * in order; a failure has been logged. `store` may be NULL. */
int lt_join_coordinator(const lt_config *config, lt_fd_store *store, int stop_fd);
