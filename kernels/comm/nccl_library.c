/* NCCL takes its settings from the environment, and reads each only once. */
#include "kernels/comm/nccl_library.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

/* From 2.19 to 2.21, NCCL's cuMem allocator takes 2 MiB for each collective in a CUDA graph, which for all graphs of a
 * large model is many GiB. */
enum { OLDEST_VERSION = 21800, FIRST_WITH_SMALL_GRAPHS = 22200 };

#define NEEDS_NCCL "several GPUs need NCCL 2.18 or later"

lt_nccl_version_text lt_nccl_version(int version) {
    lt_nccl_version_text name;
    int per_major = version < 10000 ? 1000 : 10000; /* the code grew by a digit in 2.9 */
    snprintf(name.text, sizeof name.text, "%d.%d.%d", version / per_major, version % per_major / 100, version % 100);
    return name;
}

int lt_nccl_check(const lt_nccl *nccl, int result, lt_error *error) {
    return result ? lt_fail(error, -EIO, "NCCL: %s. %s", nccl->get_error_string(result), nccl->get_last_error(NULL))
                  : 0;
}

/* Sets NAME=VALUE. Unlike putenv it never frees the old array, which other threads may be reading. */
static int put_variable(const char *assignment, lt_error *error) {
    size_t count = 0, kept = 0, name_bytes = strcspn(assignment, "=") + 1;
    while (environ[count])
        count++;
    char **variables = calloc(count + 2, sizeof *variables);
    if (!variables)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (size_t i = 0; i < count; i++)
        if (strncmp(environ[i], assignment, name_bytes) != 0)
            variables[kept++] = environ[i];
    variables[kept] = (char *)assignment;
    __atomic_store_n(&environ, variables, __ATOMIC_RELEASE);
    return 0;
}

/* Returns the reason for a failure, or NULL. */
static const char *open_library(const char *path, lt_nccl *nccl) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
#define FIND(field, name) (nccl->field = (__typeof__(nccl->field))dlsym(library, name))
    if (!library || !FIND(get_version, "ncclGetVersion") || !FIND(get_error_string, "ncclGetErrorString") ||
        !FIND(get_last_error, "ncclGetLastError") || !FIND(get_unique_id, "ncclGetUniqueId") ||
        !FIND(comm_init_rank, "ncclCommInitRank") || !FIND(comm_abort, "ncclCommAbort") ||
        !FIND(group_start, "ncclGroupStart") || !FIND(group_end, "ncclGroupEnd") ||
        !FIND(all_reduce, "ncclAllReduce") || !FIND(reduce, "ncclReduce") ||
        !FIND(reduce_scatter, "ncclReduceScatter") || !FIND(broadcast, "ncclBroadcast") ||
        !FIND(all_gather, "ncclAllGather"))
        return dlerror();
    if (!FIND(window_deregister, "ncclCommWindowDeregister") || !FIND(window_register, "ncclCommWindowRegister"))
        nccl->window_register = NULL;
#undef FIND
    return nccl->get_version(&nccl->version) ? "it does not tell its version" : NULL;
}

int lt_nccl_load(lt_nccl *nccl, lt_error *error) {
    const char *reason = open_library("libnccl.so.2", nccl);
    if (reason)
        return lt_fail(error, -ENOENT, NEEDS_NCCL " (the package libnccl2): %s", reason);
    if (nccl->version < OLDEST_VERSION)
        return lt_fail(error, -ENOTSUP, NEEDS_NCCL ", and this is %s", lt_nccl_version(nccl->version).text);
    if (nccl->version < FIRST_WITH_SMALL_GRAPHS && !getenv("NCCL_CUMEM_ENABLE"))
        return put_variable("NCCL_CUMEM_ENABLE=0", error);
    return 0;
}

/* A memfd with the file's content, or a negative errno. */
static int copy_to_memory(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return -errno;
    int copy = memfd_create("libnccl", MFD_CLOEXEC);
    ssize_t sent = copy < 0 ? -1 : 1;
    while (sent > 0)
        sent = sendfile(copy, file, NULL, (size_t)1 << 30);
    int result = sent < 0 ? -errno : copy;
    if (sent < 0 && copy >= 0)
        close(copy);
    close(file);
    return result;
}

/* The first instance has cached the setting, and cannot be unloaded, since a thread may be stuck in it. The dynamic
 * linker loads a file only once, so the second instance comes from a copy. */
int lt_nccl_reload_without_nvls(lt_nccl *nccl, lt_error *error) {
    int status = put_variable("NCCL_NVLS_ENABLE=0", error);
    if (status < 0)
        return status;
    Dl_info first;
    int copy = dladdr((void *)nccl->get_version, &first) ? copy_to_memory(first.dli_fname) : -ENOENT;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", copy);
    const char *reason = copy < 0 ? strerror(-copy) : open_library(path, nccl);
    if (copy >= 0)
        close(copy);
    return reason ? lt_fail(error, -EIO, "cannot load NCCL again: %s; set NCCL_NVLS_ENABLE=0", reason) : 0;
}
