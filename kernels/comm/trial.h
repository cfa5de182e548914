/* The trials of peer memory and of symmetric memory against plain NCCL, with which a group of GPUs starts. All ranks
 * make each call, and get the same answer: NULL, or why that way must not be used. */
#pragma once

#include "kernels/comm/links.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Compares the two on random data, times both by size and logs the figures. links->peer_bytes must hold what fits the
 * mailboxes, and is lowered to where peer memory is faster. `failure` is as lt_links.peer_failure. */
const char *lt_try_peer_memory(lt_links *links, const int *failure, const lt_connect_log *log);

/* Likewise for NCCL's collectives on `window`, which has LT_LEAST_REGISTERED_BYTES and is left zeroed. */
const char *lt_try_symmetric_memory(lt_links *links, void *window, const lt_connect_log *log);

#ifdef __cplusplus
}
#endif
