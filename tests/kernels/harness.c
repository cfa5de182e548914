/* Opens the back ends, and moves a case's buffers to and from each of them. */
#include "tests/kernels/harness.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/values.h"

enum { GUARD_BYTES = 4096, MAX_BUFFERS = 64, MAX_BLOCKS = 256, MAX_MESSAGES = 3, POISON = 0xFF };

typedef struct target {
    const char *name;
    bool gpu;
    lt_backend_options options;
    lt_backend *backend;
    void *workspace;
} target;

/* The CPU comes first, since it leaves the twins. Its AUTO rounds nothing. */
static target targets[] = {
    {.name = "cpu"},
    {.name = "cpu/fp8", .options = {.activations = LT_ACTIVATIONS_FP8}},
    {.name = "cpu/nvfp4", .options = {.activations = LT_ACTIVATIONS_NVFP4}},
    {.name = "tuned/auto", .gpu = true},
    {.name = "tuned/bf16", .gpu = true, .options = {.activations = LT_ACTIVATIONS_BF16}},
    {.name = "tuned/fp8", .gpu = true, .options = {.activations = LT_ACTIVATIONS_FP8}},
    {.name = "tuned/nvfp4", .gpu = true, .options = {.activations = LT_ACTIVATIONS_NVFP4}},
    {.name = "portable/auto", .gpu = true, .options = {.portable_kernels = true}},
    {.name = "portable/fp8", .gpu = true, .options = {.portable_kernels = true, .activations = LT_ACTIVATIONS_FP8}},
    {.name = "portable/nvfp4", .gpu = true, .options = {.portable_kernels = true, .activations = LT_ACTIVATIONS_NVFP4}},
};
enum { FIRST_GPU = 3 };

static struct {
    const char *case_filter, *target_filter, *size;
    lt_op_limits limits;
    bool gpu_half, gpu_absent, gpu_lost;
    int32_t cases, failures;
} program;

static struct {
    char name[200];
    unsigned flags;
    kt_buffer buffers[MAX_BUFFERS];
    void *blocks[MAX_BLOCKS];
    int32_t buffer_count, block_count;
    bool has_junk;
    void (*queue)(const void *, lt_backend *);
    void (*check)(const void *, const lt_backend *);
    const void *context;

    const target *target;
    const char *run;
    uint8_t junk;
    int32_t messages;
    char *transfer; /* room for any act tensor in BF16 */
} current;

void kt_start(int argc, char **argv, lt_op_limits limits) {
    const char *size = getenv("LATENT_TEST_SIZE");
    program.case_filter = argc > 1 ? argv[1] : "";
    program.target_filter = argc > 2 ? argv[2] : "";
    program.size = size ? size : "";
    program.limits = limits;
    setvbuf(stdout, NULL, _IOLBF, 0);
}

int kt_finish(void **state) {
    (void)state;
    for (target *t = targets; t < targets + LT_COUNT(targets); t++) {
        if (t->backend) {
            t->backend->device->release(t->backend, t->workspace);
            t->backend->device->close(t->backend);
        }
    }
    return 0;
}

/* False only if there is no GPU. */
static bool open_target(target *t) {
    if (t->backend)
        return true;
    lt_error error;
    int status = (t->gpu ? lt_cuda_open : lt_cpu_open)(&t->options, &t->backend, &error);
    if (status == -ENODEV) {
        print_message("no GPU: %s\n", error.message);
        return false;
    }
    if (status < 0)
        fail_msg("%s: %s", t->name, error.message);
    const lt_device_calls *device = t->backend->device;
    t->workspace = device->allocate(t->backend, LT_MAX(device->workspace_bytes(t->backend, &program.limits), 1));
    assert_non_null(t->workspace);
    device->bind_workspace(t->backend, &program.limits, t->workspace);
    return true;
}

void kt_run_half(void **state) {
    const kt_half *half = *state;
    if (half->gpu && (program.gpu_absent || !open_target(&targets[FIRST_GPU]))) {
        program.gpu_absent = true;
        skip();
    }
    if (half->gpu && program.gpu_lost)
        fail_msg("an earlier case left the GPU unusable");
    program.gpu_half = half->gpu;
    program.cases = program.failures = 0;
    half->cases();
    if (program.failures)
        fail_msg("%d checks failed in %d cases", program.failures, program.cases);
    if (program.cases == 0)
        skip();
}

bool kt_begin(unsigned flags, const char *format, ...) {
    memset(&current, 0, sizeof current);
    current.flags = flags;
    current.run = "set-up";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current.name, sizeof current.name, format, arguments);
    va_end(arguments);

    bool large_too = program.gpu_half ? strcmp(program.size, "small") != 0 : strcmp(program.size, "large") == 0;
    if ((flags & KT_LARGE && !large_too) || !strstr(current.name, program.case_filter))
        return false;
    if (program.gpu_half && (program.gpu_lost || flags & KT_CPU_ONLY))
        return false;
    program.cases++;
    kt_seed(current.name);
    return true;
}

void kt_fail(const char *format, ...) {
    program.failures++;
    if (current.messages++ >= MAX_MESSAGES)
        return;
    printf("FAIL %s [%s, %s]: ", current.name, current.target ? current.target->name : "host", current.run);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

void *kt_allocate(size_t count, size_t size) {
    assert_true(current.block_count < MAX_BLOCKS);
    void *block = calloc(LT_MAX(count, 1), size);
    current.blocks[current.block_count++] = block;
    assert_non_null(block);
    return block;
}

kt_buffer *kt_input(size_t count, size_t size) {
    assert_true(current.buffer_count < MAX_BUFFERS);
    kt_buffer *b = &current.buffers[current.buffer_count++];
    *b = (kt_buffer){.count = count, .size = size == KT_ACT ? sizeof(float) : size, .is_act = size == KT_ACT};
    b->initial = memset(kt_allocate(count, b->size), POISON, count * b->size);
    return b;
}

kt_buffer *kt_output(size_t count, size_t size) {
    kt_buffer *b = kt_input(count, size);
    b->is_output = true;
    b->got = kt_allocate(count, b->size);
    b->first = kt_allocate(count, b->size);
    b->twin[0] = kt_allocate(count, b->size);
    b->twin[1] = kt_allocate(count, b->size);
    return b;
}

static void mark(const kt_buffer *b, uint8_t **flags, size_t first, size_t count) {
    assert_true(first + count <= b->count);
    if (!*flags)
        *flags = kt_allocate(b->count, 1);
    memset(*flags + first, 1, count);
}

void kt_writable(kt_buffer *buffer, size_t first, size_t count) {
    mark(buffer, &buffer->writable, first, count);
}

void kt_junk(kt_buffer *buffer, size_t first, size_t count) {
    mark(buffer, &buffer->junk, first, count);
    current.has_junk = true;
}

static size_t device_size(const kt_buffer *b) {
    return b->is_act ? (size_t)lt_dtype_bytes(current.target->backend->act) : b->size;
}

void *kt_at(const kt_buffer *buffer, size_t element) {
    return buffer ? buffer->device + element * device_size(buffer) : NULL;
}

static bool rounds(const target *t) {
    return t->options.activations == LT_ACTIVATIONS_FP8 || t->options.activations == LT_ACTIVATIONS_NVFP4;
}

const void *kt_reference(const kt_buffer *buffer, bool *exact) {
    *exact = current.junk != POISON;
    if (*exact)
        return buffer->first;
    return current.target->gpu ? buffer->twin[rounds(current.target)] : NULL;
}

/* ---- One run ---- */

static bool settle(void) {
    lt_backend *backend = current.target->backend;
    lt_error error;
    if (lt_drain(backend, &error) == 0)
        return true;
    program.gpu_lost = true;
    kt_fail("%s", error.message);
    return false;
}

static void send(const kt_buffer *b) {
    const void *from = b->initial;
    if (device_size(b) != b->size) {
        for (size_t i = 0; i < b->count; i++)
            ((uint16_t *)current.transfer)[i] = ((const uint32_t *)b->initial)[i] >> 16;
        from = current.transfer;
    }
    lt_backend *backend = current.target->backend;
    backend->device->copy_in(backend, b->device, from, b->count * device_size(b));
    settle();
}

static void fetch(void *host, const void *device, size_t bytes) {
    lt_backend *backend = current.target->backend;
    backend->device->copy_out(backend, host, device, bytes);
    settle();
}

static void receive(const kt_buffer *b) {
    bool narrow = device_size(b) != b->size;
    fetch(narrow ? current.transfer : b->got, b->device, b->count * device_size(b));
    for (size_t i = 0; narrow && i < b->count; i++) {
        uint32_t bits = ((const uint16_t *)current.transfer)[i];
        ((uint32_t *)b->got)[i] = bits == 0xFFFF ? UINT32_MAX : bits << 16;
    }
}

static void check_untouched(const kt_buffer *b) {
    int32_t index = (int32_t)(b - current.buffers);
    uint8_t guard[GUARD_BYTES];
    for (int32_t after = 0; after < 2; after++) {
        fetch(guard, after ? kt_at(b, b->count) : b->device - GUARD_BYTES, GUARD_BYTES);
        kt_expect(guard[0] == POISON && memcmp(guard, guard + 1, GUARD_BYTES - 1) == 0,
                  "the guard zone %s buffer %d was written", after ? "after" : "before", index);
    }
    for (size_t i = 0; b->writable && current.junk == POISON && i < b->count; i++) {
        if (!b->writable[i] && memcmp((char *)b->got + i * b->size, (char *)b->initial + i * b->size, b->size) != 0) {
            kt_fail("element %zu of buffer %d should have been left alone", i, index);
            return;
        }
    }
}

static void restore(uint8_t junk) {
    bool changed = junk != current.junk;
    current.junk = junk;
    for (kt_buffer *b = current.buffers; b < current.buffers + current.buffer_count; b++) {
        for (size_t i = 0; changed && b->junk && i < b->count; i++)
            if (b->junk[i])
                memset((char *)b->initial + i * b->size, junk, b->size);
        if (b->is_output || b->junk || b->decoy)
            send(b);
    }
}

static void run_once(const char *name, uint8_t junk, lt_graph *graph) {
    if (current.target->gpu && program.gpu_lost)
        return;
    lt_backend *backend = current.target->backend;
    current.run = name;
    current.messages = 0;
    restore(junk);
    if (graph)
        backend->device->launch_graph(backend, graph);
    else
        current.queue(current.context, backend);
    if (!settle())
        return;
    for (const kt_buffer *b = current.buffers; b < current.buffers + current.buffer_count; b++) {
        if (b->is_output) {
            receive(b);
            check_untouched(b);
        }
    }
    /* The CPU half has checked the small cases already. */
    if (current.target->gpu || !program.gpu_half || current.flags & KT_LARGE)
        current.check(current.context, backend);
}

/* The second launch is the one checked, so that state left behind by the first shows. */
static void run_as_graph(void) {
    lt_backend *backend = current.target->backend;
    lt_graph *graph = NULL;
    lt_error error;
    current.run = "graph";
    restore(POISON);
    for (const kt_buffer *b = current.buffers; b < current.buffers + current.buffer_count; b++)
        if (b->decoy)
            backend->device->copy_in(backend, b->device, b->decoy, b->count * b->size);
    backend->device->begin_graph(backend);
    current.queue(current.context, backend);
    if (!kt_expect(backend->device->end_graph(backend, &graph, &error) == 0, "%s", error.message))
        return;
    backend->device->launch_graph(backend, graph);
    run_once("graph", POISON, graph);
    backend->device->free_graph(backend, graph);
}

static size_t span(const kt_buffer *b) {
    return LT_ROUND_UP(b->count * device_size(b), 256) + GUARD_BYTES;
}

static void run_on_target(void) {
    lt_backend *backend = current.target->backend;
    kt_buffer *end = current.buffers + current.buffer_count;
    size_t bytes = GUARD_BYTES;
    for (const kt_buffer *b = current.buffers; b < end; b++)
        bytes += span(b);
    char *arena = backend->device->allocate(backend, bytes);
    if (!kt_expect(arena, "no memory for %zu bytes", bytes))
        return;
    backend->device->fill(backend, arena, POISON, bytes);
    char *next = arena + GUARD_BYTES;
    for (kt_buffer *b = current.buffers; b < end; b++) {
        b->device = next;
        next += span(b);
        if (!b->is_output)
            send(b);
    }

    run_once("eager", POISON, NULL);
    for (const kt_buffer *b = current.buffers; b < end; b++) {
        if (b->is_output && current.has_junk)
            memcpy(b->first, b->got, b->count * b->size);
        if (b->is_output && !current.target->gpu && program.gpu_half)
            memcpy(b->twin[rounds(current.target)], b->got, b->count * b->size);
    }
    if (current.has_junk) {
        run_once("zeros for NaN", 0, NULL);
        run_once("huge values for NaN", 0x7E, NULL);
    }
    if (backend->device->begin_graph && !program.gpu_lost)
        run_as_graph();
    backend->device->release(backend, arena);
}

static bool takes_part(const target *t) {
    unsigned needed = t->options.activations == LT_ACTIVATIONS_NVFP4 ? KT_ROUNDS_FP4 : KT_ROUNDS;
    if (t->options.activations != LT_ACTIVATIONS_AUTO && !(current.flags & needed))
        return false;
    return !t->gpu || (program.gpu_half && !program.gpu_lost && strstr(t->name, program.target_filter));
}

void kt_run(void (*queue)(const void *, lt_backend *), void (*check)(const void *, const lt_backend *),
            const void *context) {
    current.queue = queue;
    current.check = check;
    current.context = context;
    current.junk = POISON;
    size_t longest = 0;
    for (int32_t i = 0; i < current.buffer_count; i++)
        longest = LT_MAX(longest, current.buffers[i].is_act ? current.buffers[i].count : 0);
    current.transfer = kt_allocate(longest, sizeof(uint16_t));

    for (target *t = targets; t < targets + LT_COUNT(targets); t++) {
        if (takes_part(t)) {
            assert_true(open_target(t));
            current.target = t;
            run_on_target();
        }
    }
    while (current.block_count > 0)
        free(current.blocks[--current.block_count]);
}
