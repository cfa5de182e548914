/* The ranks that run one model together, a process and a back end each. They settle things over stream sockets, with
 * rank 0 in the middle. Tensors travel by NCCL between GPUs, and by the same sockets between CPUs. */
#pragma once

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LT_MAX_RANKS = 64 };

typedef struct lt_group lt_group;

/* Returns at once; the ranks first meet in lt_runner_open. Rank 0 gives ranks - 1 connected stream sockets, to ranks 1,
 * 2 and so on, and every other rank the one to rank 0. They are the group's from now on, after a failure too.
 * With NULL the rank runs alone, for benchmarks: its collectives are counted and left out, so its results are wrong. */
int lt_group_open(lt_backend *backend, int32_t rank, int32_t ranks, const int *sockets, lt_group **group,
                  lt_error *error);

/* From any thread, until lt_group_close. Whatever waits for another rank fails, now and later, here and on the other
 * ranks' sockets. Only NCCL's own start cannot be interrupted. */
void lt_group_abort(lt_group *group);

/* After the runner and before the back end. It waits for no other rank. */
void lt_group_close(lt_group *group);

#ifdef __cplusplus
}
#endif
