/* The trial of peer memory against NCCL, with which a group of GPUs starts. */
#pragma once

#include "kernels/comm/links.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With all ranks. Compares the two on random data, times both by size, sets links->peer_bytes and logs the figures.
 * `failure` is as lt_links.peer_failure. Every rank gets the same answer: NULL, or why NCCL must do everything. */
const char *lt_try_peer_memory(lt_links *links, const int *failure, const lt_connect_log *log);

#ifdef __cplusplus
}
#endif
