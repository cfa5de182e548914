/* Makes an NCCL communicator, and proves it with an all-reduce before any weights are loaded. */
#pragma once

#include "kernels/comm/group.h"
#include "kernels/comm/nccl_library.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The GPU's part. Both calls come from a thread that may outlive the back end. */
typedef struct lt_nccl_device {
    int (*select)(int32_t device_index, lt_error *);
    /* Sums host values over all ranks, through the device. Returns early once `*is_cancelled`, an atomic, is set. */
    int (*all_reduce)(const lt_nccl *, lt_nccl_comm *, int32_t *values, size_t count, const bool *is_cancelled,
                      lt_error *);
    int32_t init_timeout_ms, all_reduce_timeout_ms;
} lt_nccl_device;

/* Every rank calls it. If any rank fails or hangs, all try once more without NVLink SHARP (NVLS), which replaces
 * `*nccl`, unless the user has set NCCL_NVLS_ENABLE. All succeed, or all fail with the first cause. */
int lt_nccl_connect(lt_group *group, const lt_nccl_device *device, const lt_connect_log *log, lt_nccl *nccl,
                    lt_nccl_comm **comm, lt_error *error);

#ifdef __cplusplus
}
#endif
