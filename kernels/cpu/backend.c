/* The CPU as a device: its memory is the process's, and queued work is done before the call returns. */
#include <errno.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host_memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/select/gpu.h"

/* Left alone, libgomp's threads spin for milliseconds at every barrier, which makes decoding ten times slower as soon
 * as another program wants a core. Tens of microseconds cover the gaps within a step. The only control is the
 * environment, which libgomp reads in a constructor that runs after this one. The user's own setting wins. */
__attribute__((constructor(101))) static void limit_spinning(void) {
    if (getenv("OMP_WAIT_POLICY"))
        return;
    setenv("GOMP_SPINCOUNT", "1000", 0);
    setenv("KMP_BLOCKTIME", "0", 0); /* the same for a build with clang */
}

static void close_backend(lt_backend *backend) {
    free(lt_cpu_of(backend));
}

static size_t free_bytes(lt_backend *backend) {
    (void)backend;
    return lt_available_host_memory();
}

/* An allocation is a mapping of its own, so it takes memory only where it is touched. A page before it holds the
 * mapping's length. */
static size_t *mapping_of(void *memory) {
    return (size_t *)((char *)memory - getpagesize());
}

/* Of `fd`, or anonymous for -1. */
static void *map(int fd, size_t bytes) {
    size_t length;
    if (__builtin_add_overflow(bytes, getpagesize(), &length))
        return NULL;
    size_t *mapping =
        mmap(NULL, length, PROT_READ | PROT_WRITE, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    *mapping = length;
    madvise(mapping, length, MADV_HUGEPAGE); /* only a hint: weights stream faster through large pages */
    return (char *)mapping + getpagesize();
}

static void *allocate(lt_backend *backend, size_t bytes) {
    (void)backend;
    return map(-1, bytes);
}

static void *adopt(lt_backend *backend, int fd, size_t bytes) {
    (void)backend;
    struct stat file;
    return fstat(fd, &file) == 0 && (size_t)file.st_size == bytes + getpagesize() ? map(fd, bytes) : NULL;
}

static void *allocate_persistent(lt_backend *backend, size_t bytes, int *fd) {
    int memfd = memfd_create("latentd-memory", MFD_CLOEXEC);
    if (memfd < 0)
        return NULL;
    void *memory = ftruncate(memfd, (off_t)(bytes + getpagesize())) == 0 ? adopt(backend, memfd, bytes) : NULL;
    if (memory)
        *fd = memfd;
    else
        close(memfd);
    return memory;
}

static void release(lt_backend *backend, void *memory) {
    (void)backend;
    if (memory)
        munmap(mapping_of(memory), *mapping_of(memory));
}

static int seal(lt_backend *backend, void *memory, lt_error *error) {
    (void)backend;
    if (mprotect(mapping_of(memory), *mapping_of(memory), PROT_READ) == 0)
        return 0;
    int cause = errno;
    return lt_fail(error, -cause, "cannot make memory read-only: %s", strerror(cause));
}

static void copy(lt_backend *backend, void *to, const void *from, size_t bytes) {
    (void)backend;
    if (bytes)
        memcpy(to, from, bytes);
}

static int upload(lt_backend *backend, void *device, const void *host, size_t bytes, lt_error *error) {
    (void)error;
    copy(backend, device, host, bytes);
    return 0;
}

static int copy_2d(lt_backend *backend, const lt_copy_2d *copies, int32_t count, bool to_device, lt_error *error) {
    (void)error;
    for (const lt_copy_2d *c = copies; c < copies + count; c++) {
        for (size_t row = 0; row < c->rows; row++) {
            char *device = (char *)c->device + row * c->device_pitch, *host = (char *)c->host + row * c->host_pitch;
            copy(backend, to_device ? device : host, to_device ? host : device, c->row_bytes);
        }
    }
    return 0;
}

static void fill(lt_backend *backend, void *device, uint8_t byte, size_t bytes) {
    (void)backend;
    if (bytes)
        memset(device, byte, bytes);
}

static size_t workspace_bytes(lt_backend *backend, const lt_op_limits *limits) {
    size_t linear = lt_cpu_linear_workspace(backend, limits);
    size_t store = lt_cpu_store_workspace(limits);
    size_t sample = lt_cpu_sample_workspace(lt_cpu_of(backend), limits);
    return LT_MAX(linear, LT_MAX(store, sample)) * sizeof(float);
}

static void bind_workspace(lt_backend *backend, const lt_op_limits *limits, void *memory) {
    (void)limits;
    lt_cpu_of(backend)->workspace = memory;
}

static void set_fence(lt_backend *backend, int32_t fence) {
    (void)backend;
    (void)fence;
}

static int wait_fence(lt_backend *backend, int32_t fence, lt_error *error) {
    (void)backend;
    (void)fence;
    (void)error;
    return 0;
}

static lt_gpu describe(const lt_backend *backend) {
    (void)backend;
    return (lt_gpu){0};
}

static const lt_device_calls device_calls = {
    .close = close_backend,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .seal = seal,
    .allocate_persistent = allocate_persistent,
    .adopt = adopt,
    .allocate_staging = allocate,
    .release_staging = release,
    .upload = upload,
    .copy_2d = copy_2d,
    .workspace_bytes = workspace_bytes,
    .bind_workspace = bind_workspace,
    .copy_in = copy,
    .copy_out = copy,
    .fill = fill,
    .set_fence = set_fence,
    .wait_fence = wait_fence,
    .describe = describe,
};

static const lt_ops ops = {
    .begin_step = lt_cpu_begin_step,
    .cut_batch = lt_cpu_cut_batch,
    .embed = lt_cpu_embed,
    .rope_angles = lt_cpu_rope_angles,
    .add_norm = lt_cpu_add_norm,
    .norm = lt_cpu_norm,
    .mhc_start = lt_cpu_mhc_start,
    .mhc_mix = lt_cpu_mhc_mix,
    .mhc_head = lt_cpu_mhc_head,
    .mhc_draft = lt_cpu_mhc_draft,
    .linear = lt_cpu_linear,
    .mla_store = lt_cpu_mla_store,
    .mla_plan = lt_cpu_mla_plan,
    .mla_attention = lt_cpu_mla_attention,
    .index_store = lt_cpu_index_store,
    .index_scores = lt_cpu_index_scores,
    .index_choose = lt_cpu_index_choose,
    .gqa_plan = lt_cpu_gqa_plan,
    .gqa_store = lt_cpu_gqa_store,
    .gqa_attention = lt_cpu_gqa_attention,
    .v4_plan = lt_cpu_v4_plan,
    .v4_store = lt_cpu_v4_store,
    .v4_attention = lt_cpu_v4_attention,
    .v4_snapshots = lt_cpu_v4_snapshots,
    .v41_compress = lt_cpu_v41_compress,
    .v41_index_keys = lt_cpu_v41_index_keys,
    .v41_index_queries = lt_cpu_v41_index_queries,
    .v41_index_scores = lt_cpu_v41_index_scores,
    .engram_ngrams = lt_cpu_engram_ngrams,
    .engram_gather = lt_cpu_engram_gather,
    .engram_gate = lt_cpu_engram_gate,
    .engram_await = lt_cpu_engram_await,
    .route = lt_cpu_route,
    .experts = lt_cpu_experts,
    .sample = lt_cpu_sample,
    .accept = lt_cpu_accept,
    .draft_input = lt_cpu_draft_input,
    .markov_embed = lt_cpu_markov_embed,
    .share_drafts = lt_cpu_share_drafts,
    .score = lt_cpu_score,
    .randomise = lt_cpu_randomise,
    .quantise = lt_cpu_quantise,
    .pack_fp4 = lt_cpu_pack_fp4,
};

int lt_cpu_open(const lt_backend_options *options, lt_backend **backend, lt_error *error) {
    lt_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return lt_fail(error, -ENOMEM, "out of memory");
    *cpu = (lt_cpu){
        .backend = {.ops = &ops, .device = &device_calls, .options = *options, .act = LT_F32, .name = "cpu"},
        .threads = omp_get_max_threads(),
    };
    *backend = &cpu->backend;
    return 0;
}
