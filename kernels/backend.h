/* A device: its memory, its one queue of work and its operations. One thread at a time may use a back end, except that
 * the staging, upload and copy_2d calls may come from any thread. */
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Whether activations are rounded to FP8, per token and 128 channels, before a GEMM with FP8 or MXFP4 weights.
 * The batched GEMMs of attention never round. AUTO rounds only where that is faster: on Hopper, in GEMMs of many
 * rows and for the queries of latent attention; before MXFP4 weights it takes one power of two for a whole token.
 * NVFP4 is AUTO, and also rounds the input of every NVFP4 matrix to NVFP4 under its input scale; the other modes leave
 * those inputs alone. */
typedef enum lt_activations {
    LT_ACTIVATIONS_AUTO,
    LT_ACTIVATIONS_BF16,
    LT_ACTIVATIONS_FP8,
    LT_ACTIVATIONS_NVFP4
} lt_activations;

/* How GPUs exchange tensors. AUTO takes peer memory for small ones, where that passes its check at the start and is
 * faster than NCCL. SIMULATED is for a rank that is alone: small tensors go through mailboxes of its own, and large
 * ones take the time that NCCL would. PEER is for tests: it starts no NCCL, and so refuses large tensors. */
typedef enum lt_collectives_mode {
    LT_COLLECTIVES_AUTO,
    LT_COLLECTIVES_NCCL,
    LT_COLLECTIVES_SIMULATED,
    LT_COLLECTIVES_PEER
} lt_collectives_mode;

typedef struct lt_backend_options {
    int32_t device_index;
    bool portable_kernels;
    lt_activations activations;
    lt_collectives_mode collectives;
    int64_t peer_timeout_ms; /* after which a kernel stops waiting for another rank, and the group breaks */
} lt_backend_options;

/* The largest calls that will be made, from which a back end sizes its workspace. Unused fields are 0. */
typedef struct lt_op_limits {
    int32_t rows, sequences, context_tokens;
    int32_t matrix_cols; /* of any single matrix in `linear` */
    int32_t gated_rows;  /* of any gated matrix in `linear` */
    int32_t heads;       /* query heads */
    int32_t value_dim;   /* latent_dim or head_dim */
    int32_t experts, top_k, hidden_dim, expert_dim;
    int32_t logit_rows, vocab;
} lt_op_limits;

/* Rows of equal length, at equal distances on either side. */
typedef struct lt_copy_2d {
    void *device, *host;
    size_t device_pitch, host_pitch, row_bytes, rows;
} lt_copy_2d;

typedef struct lt_graph lt_graph;

enum { LT_FENCES = 4 };

typedef struct lt_device_calls {
    void (*close)(lt_backend *);
    size_t (*free_bytes)(lt_backend *);

    /* Zeroed and 256-byte aligned; NULL when memory runs out. Meant for a few large regions. */
    void *(*allocate)(lt_backend *, size_t bytes);
    void (*release)(lt_backend *, void *memory);
    /* Makes a whole allocation read-only. */
    int (*seal)(lt_backend *, void *memory, lt_error *);
    /* Like allocate, but the memory also lives for as long as any process holds `*fd`, which is the caller's, or -1
     * where the device cannot do that. */
    void *(*allocate_persistent)(lt_backend *, size_t bytes, int *fd);
    /* Maps such an allocation of the same size as it was left, or returns NULL. The caller keeps `fd`. */
    void *(*adopt)(lt_backend *, int fd, size_t bytes);

    /* Pins the caller's host memory, so that operations can read it at the same address. Both are NULL where they can
     * anyway. */
    int (*pin)(lt_backend *, void *host, size_t bytes, lt_error *);
    void (*unpin)(lt_backend *, void *host);

    /* Host memory that the device copies from and to at full speed. */
    void *(*allocate_staging)(lt_backend *, size_t bytes);
    void (*release_staging)(lt_backend *, void *memory);
    /* Copies beside the queue, and returns when the bytes have arrived. */
    int (*upload)(lt_backend *, void *device, const void *host, size_t bytes, lt_error *);
    /* Likewise, in either direction, with staging memory. It takes no part of the device that operations need. */
    int (*copy_2d)(lt_backend *, const lt_copy_2d *copies, int32_t count, bool to_device, lt_error *);

    /* Called for each model, before its first operation; `memory` comes from allocate. */
    size_t (*workspace_bytes)(lt_backend *, const lt_op_limits *);
    void (*bind_workspace)(lt_backend *, const lt_op_limits *, void *memory);

    /* Queued like operations. Host memory must be left alone until a later fence has been reached. */
    void (*copy_in)(lt_backend *, void *device, const void *host, size_t bytes);
    void (*copy_out)(lt_backend *, void *host, const void *device, size_t bytes);
    void (*fill)(lt_backend *, void *device, uint8_t byte, size_t bytes);

    /* Queues one of LT_FENCES marks; waits, asleep, until it is reached. A failure of any work so far is final. */
    void (*set_fence)(lt_backend *, int32_t fence);
    int (*wait_fence)(lt_backend *, int32_t fence, lt_error *);

    /* Operations between begin and end are recorded and not run. All four are NULL on a back end without graphs. */
    void (*begin_graph)(lt_backend *);
    int (*end_graph)(lt_backend *, lt_graph **graph, lt_error *);
    void (*launch_graph)(lt_backend *, lt_graph *graph);
    void (*free_graph)(lt_backend *, lt_graph *graph);

    /* What kernel selection (select/) needs to know of the device. All zeros for the CPU. */
    struct lt_gpu (*describe)(const lt_backend *);
} lt_device_calls;

struct lt_backend {
    const lt_ops *ops;
    const lt_device_calls *device;
    lt_backend_options options;
    lt_dtype act; /* the working type */
    bool is_gpu;
    char name[96];             /* "cpu", or "cuda:0 (NVIDIA H200)" */
    uint8_t uuid[16];          /* of the card; zeros for the CPU */
    uint64_t kernels_launched; /* so far, in graphs too, but for those of libraries; 0 on the CPU */
    char notice[256];          /* something found on opening that the user should be told, or empty */
};

/* Waits for all the work queued so far. */
static inline int lt_drain(lt_backend *backend, lt_error *error) {
    backend->device->set_fence(backend, 0);
    return backend->device->wait_fence(backend, 0, error);
}

int lt_cpu_open(const lt_backend_options *options, lt_backend **backend, lt_error *error);

/* -ENODEV, with the reason, if there is no usable GPU or the build has no CUDA; -EAGAIN while NVIDIA's Fabric Manager
 * is not ready. A Hopper card takes the portable kernels, and says so in its options, if the build lacks sm_90a. */
int lt_cuda_open(const lt_backend_options *options, lt_backend **backend, lt_error *error);

#ifdef __cplusplus
}
#endif
