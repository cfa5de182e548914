/* NCCL's C interface, loaded at run time so that nothing needs it to build or to run on one GPU. */
#pragma once

#include <stddef.h>

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lt_nccl_comm lt_nccl_comm;
typedef struct lt_nccl_window lt_nccl_window;

typedef struct lt_nccl_id {
    char bytes[128];
} lt_nccl_id;

/* Values of ncclDataType_t, ncclRedOp_t and ncclResult_t. */
enum { LT_NCCL_UINT8 = 1, LT_NCCL_INT32 = 2, LT_NCCL_BF16 = 9, LT_NCCL_SUM = 0, LT_NCCL_REMOTE_ERROR = 6 };
/* NCCL_WIN_COLL_SYMMETRIC */
enum { LT_NCCL_SYMMETRIC_WINDOW = 1 };

/* The functions return an ncclResult_t, and `stream` is a cudaStream_t. */
typedef struct lt_nccl {
    int version; /* 22809 for 2.28.9 */
    int (*get_version)(int *version);
    const char *(*get_error_string)(int result);
    const char *(*get_last_error)(lt_nccl_comm *);
    int (*get_unique_id)(lt_nccl_id *);
    int (*comm_init_rank)(lt_nccl_comm **, int ranks, lt_nccl_id, int rank);
    int (*comm_abort)(lt_nccl_comm *);
    int (*group_start)(void);
    int (*group_end)(void);
    int (*all_reduce)(const void *in, void *out, size_t count, int type, int op, lt_nccl_comm *, void *stream);
    int (*reduce)(const void *in, void *out, size_t count, int type, int op, int root, lt_nccl_comm *, void *stream);
    int (*reduce_scatter)(const void *in, void *out, size_t count, int type, int op, lt_nccl_comm *, void *stream);
    int (*broadcast)(const void *in, void *out, size_t count, int type, int root, lt_nccl_comm *, void *stream);
    int (*all_gather)(const void *in, void *out, size_t count, int type, lt_nccl_comm *, void *stream);
    /* From NCCL 2.27 on; before, the first is NULL. */
    int (*window_register)(lt_nccl_comm *, void *memory, size_t bytes, lt_nccl_window **, int flags);
    int (*window_deregister)(lt_nccl_comm *, lt_nccl_window *);
} lt_nccl;

/* Loads libnccl.so.2, for good: its threads may outlive a communicator. */
int lt_nccl_load(lt_nccl *nccl, lt_error *error);

/* Replaces `nccl` by a second instance of the same library, in which NVLink SHARP is off. */
int lt_nccl_reload_without_nvls(lt_nccl *nccl, lt_error *error);

/* 0 for ncclSuccess, and otherwise -EIO with NCCL's own words. */
int lt_nccl_check(const lt_nccl *nccl, int result, lt_error *error);

typedef struct lt_nccl_version_text {
    char text[40];
} lt_nccl_version_text;

/* Such as "2.28.9". */
lt_nccl_version_text lt_nccl_version(int version);

#ifdef __cplusplus
}
#endif
