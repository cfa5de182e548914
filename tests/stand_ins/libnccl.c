/* Stands in for libnccl.so.2, without a GPU or any exchange between ranks. Like the real one, it reads
 * NCCL_NVLS_ENABLE only once. $FAULT says how this rank goes wrong while NVLS is on, or with $FAULT_STAYS always. */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/comm/nccl_library.h"

#pragma GCC visibility push(default)

enum { CUDA_ERROR = 1, INVALID_ARGUMENT = 4, IN_PROGRESS = 7 };

struct lt_nccl_comm {
    int rank, ranks;
};

static bool nvls_is_on(void) {
    static int cached = -1;
    if (cached < 0) {
        const char *setting = getenv("NCCL_NVLS_ENABLE");
        cached = !setting || *setting != '0';
    }
    return cached;
}

static bool has_fault(const char *name) {
    const char *fault = getenv("FAULT");
    return (nvls_is_on() || getenv("FAULT_STAYS")) && fault && strcmp(fault, name) == 0;
}

int ncclGetVersion(int *version) {
    const char *given = getenv("VERSION");
    *version = given ? (int)strtol(given, NULL, 10) : 22809;
    return 0;
}

const char *ncclGetErrorString(int result) {
    return result == CUDA_ERROR ? "unhandled cuda error" : "invalid argument";
}

const char *ncclGetLastError(lt_nccl_comm *comm) {
    (void)comm;
    return "no multicast";
}

/* The id tells rank 0's setting, so that a rank with another one, or with an old id, is found out. */
int ncclGetUniqueId(lt_nccl_id *id) {
    memset(id, 1 + nvls_is_on(), sizeof *id);
    return 0;
}

int ncclCommInitRank(lt_nccl_comm **comm, int ranks, lt_nccl_id id, int rank) {
    while (has_fault("init hangs"))
        pause();
    if (has_fault("init fails"))
        return CUDA_ERROR;
    if (id.bytes[sizeof id - 1] != 1 + nvls_is_on() || !(*comm = malloc(sizeof **comm)))
        return INVALID_ARGUMENT;
    **comm = (lt_nccl_comm){rank, ranks};
    return 0;
}

int ncclCommAbort(lt_nccl_comm *comm) {
    free(comm);
    return 0;
}

/* It takes each rank's values to be rank + 1 times rank 0's. */
int ncclAllReduce(const int32_t *in, int32_t *out, size_t count, int type, int op, lt_nccl_comm *comm, void *stream) {
    (void)type, (void)op, (void)stream;
    if (has_fault("all-reduce hangs"))
        return IN_PROGRESS;
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] / (comm->rank + 1) * (comm->ranks * (comm->ranks + 1) / 2);
    out[count - 1] += count > 100000 && has_fault("large sums are wrong");
    return 0;
}

int ncclCommWindowRegister(lt_nccl_comm *comm, void *memory, size_t bytes, lt_nccl_window **window, int flags) {
    (void)comm, (void)bytes;
    while (has_fault("registration hangs"))
        pause();
    if (has_fault("registration fails") || flags != LT_NCCL_SYMMETRIC_WINDOW)
        return INVALID_ARGUMENT;
    *window = has_fault("no window") ? NULL : memory;
    *(bool *)memory = *window;
    return 0;
}

/* A window's first byte tells whether it is registered. */
int ncclCommWindowDeregister(lt_nccl_comm *comm, lt_nccl_window *window) {
    (void)comm;
    *(bool *)window = false;
    return 0;
}

#define UNUSED(name)                                                                                                   \
    int name(void) {                                                                                                   \
        return INVALID_ARGUMENT;                                                                                       \
    }

UNUSED(ncclGroupStart)
UNUSED(ncclGroupEnd)
UNUSED(ncclReduce)
UNUSED(ncclReduceScatter)
UNUSED(ncclBroadcast)
UNUSED(ncclAllGather)
