/* Makes an NCCL communicator, and registers its symmetric memory. Each is proved with an all-reduce before any weights
 * are loaded. */
#pragma once

#include "kernels/comm/group.h"
#include "kernels/comm/nccl_library.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The GPU's part. The calls come from a thread that may outlive the back end. */
typedef struct lt_nccl_device {
    int (*select)(int32_t device_index, lt_error *);
    /* Sums host values over all ranks, through the device. Returns early once `*is_cancelled`, an atomic, is set. */
    int (*all_reduce)(const lt_nccl *, lt_nccl_comm *, int32_t *values, size_t count, const bool *is_cancelled,
                      lt_error *);
    /* Likewise for BF16 values where they lie on the device. */
    int (*all_reduce_in_place)(const lt_nccl *, lt_nccl_comm *, void *values, size_t count, const bool *is_cancelled,
                               lt_error *);
    int32_t init_timeout_ms, all_reduce_timeout_ms;
} lt_nccl_device;

/* Every rank calls it. If any rank fails or hangs, all try once more without NVLink SHARP (NVLS), which replaces
 * `*nccl`, unless the user has set NCCL_NVLS_ENABLE. All succeed, or all fail with the first cause. */
int lt_nccl_connect(lt_group *group, const lt_nccl_device *device, const lt_connect_log *log, lt_nccl *nccl,
                    lt_nccl_comm **comm, lt_error *error);

/* Every rank calls it, with memory as for lt_collectives.register_memory. All get a window, or all get NULL and the log
 * says why. If NCCL fails or hangs on any rank, they give up `*comm` and connect again; only if that fails does this.
 */
int lt_nccl_register(lt_group *group, const lt_nccl_device *device, const lt_connect_log *log, lt_nccl *nccl,
                     lt_nccl_comm **comm, void *memory, size_t bytes, lt_nccl_window **window, lt_error *error);

/* Logs on rank 0 why there is no window. */
void lt_nccl_log_no_window(const lt_group *group, const lt_connect_log *log, const char *reason);

#ifdef __cplusplus
}
#endif
