/* See queued_backend.h. Calls that arrive from the loader's threads make no assertions, which cmocka forbids there. */
#include "tests/unit/queued_backend.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "kernels/select/gpu.h"

#define EACH_OP(X)                                                                                                     \
    X(begin_step)                                                                                                      \
    X(embed)                                                                                                           \
    X(rope_angles)                                                                                                     \
    X(add_norm)                                                                                                        \
    X(norm)                                                                                                            \
    X(linear)                                                                                                          \
    X(mla_store)                                                                                                       \
    X(mla_plan)                                                                                                        \
    X(mla_attention)                                                                                                   \
    X(gqa_plan)                                                                                                        \
    X(gqa_store)                                                                                                       \
    X(gqa_attention) X(route) X(experts) X(sample) X(accept) X(draft_input) X(score) X(randomise) X(quantise)

typedef struct queued queued;

typedef struct task {
    void (*run)(queued *, const struct task *);
    union {
#define MEMBER(name) lt_##name##_params name;
        EACH_OP(MEMBER)
        struct {
            void *to;
            const void *from;
            size_t bytes;
        } copy;
    };
} task;

struct lt_graph {
    task *tasks;
    size_t count;
};

struct queued {
    lt_backend outer;
    lt_backend *cpu;
    queued_settings settings;
    queued_tally tally;
    lt_op_limits limits;
    lt_graph queue, *recording;
    size_t done, fences[LT_FENCES];
    lt_batch batch; /* of the step that is running */
};

static queued *self(lt_backend *backend) {
    return (queued *)backend;
}

static void push(queued *q, task t) {
    lt_graph *list = q->recording ? q->recording : &q->queue;
    if (list->count % 1024 == 0) {
        task *grown = reallocarray(list->tasks, list->count + 1024, sizeof t);
        if (!grown)
            abort();
        list->tasks = grown;
    }
    list->tasks[list->count++] = t;
}

#define DEFER(name)                                                                                                    \
    static void run_##name(queued *q, const task *t) {                                                                 \
        q->cpu->ops->name(q->cpu, &t->name);                                                                           \
    }                                                                                                                  \
    static void defer_##name(lt_backend *backend, const lt_##name##_params *params) {                                  \
        push(self(backend), (task){.run = run_##name, .name = *params});                                               \
    }
EACH_OP(DEFER)

/* ---- Operations that are also checked, observed or poisoned ---- */

static void note_batch(queued *q, const task *t) {
    q->batch = t->begin_step.batch;
    q->tally.last_rows = q->batch.rows;
}

static void checked_begin_step(lt_backend *backend, const lt_begin_step_params *p) {
    queued *q = self(backend);
    assert_in_range(p->batch.rows, 1, q->limits.rows);
    assert_in_range(p->batch.sequences, 1, q->limits.sequences);
    q->tally.direct_steps += !q->recording;
    defer_begin_step(backend, p);
    push(q, (task){.run = note_batch, .begin_step = *p});
}

static void poison_padding(queued *q, const task *t) {
    size_t width = (size_t)t->embed.table.cols;
    for (int32_t row = 0; row < t->embed.rows; row++)
        if (q->settings.poison && q->batch.cache_row[row] < 0)
            memset(t->embed.out + row * width, 0xFF, width * sizeof(float));
}

static void checked_embed(lt_backend *backend, const lt_embed_params *p) {
    defer_embed(backend, p);
    push(self(backend), (task){.run = poison_padding, .embed = *p});
}

static void note_residual(queued *q, const task *t) {
    for (int32_t i = 0; i < t->add_norm.dim; i++)
        q->tally.largest_residual = fmaxf(q->tally.largest_residual, fabsf(t->add_norm.residual[i]));
}

static void checked_add_norm(lt_backend *backend, const lt_add_norm_params *p) {
    defer_add_norm(backend, p);
    push(self(backend), (task){.run = note_residual, .add_norm = *p});
}

static void check_matrix(lt_matrix matrix) {
    assert_int_equal((uintptr_t)matrix.data % 256, 0);
    assert_int_equal((uintptr_t)matrix.scales % 256, 0);
    assert_int_equal(matrix.scales != NULL, matrix.dtype == LT_FP8);
    assert_int_equal(matrix.cols % 16, 0);
}

static void checked_linear(lt_backend *backend, const lt_linear_params *p) {
    const lt_op_limits *limits = &self(backend)->limits;
    check_matrix(p->weight);
    assert_in_range(p->rows, 1, p->out_f32 ? limits->logit_rows : limits->rows);
    assert_in_range(p->weight.cols, 1, limits->matrix_cols);
    assert_int_equal(((uintptr_t)p->x | (uintptr_t)p->out) / sizeof(float) % 8, 0);
    assert_int_equal((p->x_stride | p->x_matrix_stride | p->out_matrix_stride) % 8, 0);
    assert_true(p->out_f32 || p->out_stride % 8 == 0);
    if (p->gated) {
        assert_in_range(p->weight.rows, 1, limits->gated_rows);
        assert_true(p->weight.dtype != LT_FP8 || p->weight.rows % (2 * LT_SCALE_BLOCK) == 0);
    }
    defer_linear(backend, p);
}

static void note_routing(queued *q, const task *t) {
    for (int32_t expert = 0; expert < t->route.routing.experts; expert++)
        q->tally.busiest[expert] = LT_MAX(q->tally.busiest[expert], t->route.routing.count[expert]);
}

static void checked_route(lt_backend *backend, const lt_route_params *p) {
    assert_int_equal(p->routing.experts, self(backend)->limits.experts);
    defer_route(backend, p);
    push(self(backend), (task){.run = note_routing, .route = *p});
}

static void checked_experts(lt_backend *backend, const lt_experts_params *p) {
    const lt_op_limits *limits = &self(backend)->limits;
    check_matrix(p->gate_up);
    check_matrix(p->down);
    if (p->shared_down.count) {
        check_matrix(p->shared_gate_up);
        check_matrix(p->shared_down);
    }
    assert_int_equal(p->gate_up.count + p->shared_gate_up.count, p->routing.experts);
    assert_in_range(p->routing.experts, 1, limits->experts);
    assert_int_equal(p->routing.top_k, limits->top_k);
    assert_int_equal(p->gate_up.rows, 2 * limits->expert_dim);
    assert_int_equal(p->down.rows, limits->hidden_dim);
    defer_experts(backend, p);
}

/* ---- The device ---- */

static void close_backend(lt_backend *backend) {
    queued *q = self(backend);
    assert_int_equal(q->tally.allocations, 0);
    assert_int_equal(q->tally.graphs, 0);
    q->cpu->device->close(q->cpu);
    free(q->queue.tasks);
    free((void *)backend->ops);
    free(q);
}

static size_t free_bytes(lt_backend *backend) {
    return self(backend)->settings.free_bytes;
}

static void *allocate(lt_backend *backend, size_t bytes) {
    queued *q = self(backend);
    void *memory = q->cpu->device->allocate(q->cpu, bytes);
    bool is_kv_pool = ++q->tally.allocations == 3; /* it follows the weights and the work buffers */
    if (q->settings.poison && is_kv_pool)
        memset(memory, 0xFF, bytes);
    return memory;
}

static void *allocate_persistent(lt_backend *backend, size_t bytes, int *fd) {
    self(backend)->tally.allocations++;
    return self(backend)->cpu->device->allocate_persistent(self(backend)->cpu, bytes, fd);
}

static void *adopt(lt_backend *backend, int fd, size_t bytes) {
    self(backend)->tally.allocations++;
    return self(backend)->cpu->device->adopt(self(backend)->cpu, fd, bytes);
}

static void release(lt_backend *backend, void *memory) {
    queued *q = self(backend);
    assert_int_equal(q->done, q->queue.count);
    q->tally.allocations--;
    q->cpu->device->release(q->cpu, memory);
}

static int seal(lt_backend *backend, void *memory, lt_error *error) {
    return self(backend)->cpu->device->seal(self(backend)->cpu, memory, error);
}

static int upload(lt_backend *backend, void *device, const void *host, size_t bytes, lt_error *error) {
    return self(backend)->cpu->device->upload(self(backend)->cpu, device, host, bytes, error);
}

static size_t workspace_bytes(lt_backend *backend, const lt_op_limits *limits) {
    return self(backend)->cpu->device->workspace_bytes(self(backend)->cpu, limits);
}

static void bind_workspace(lt_backend *backend, const lt_op_limits *limits, void *memory) {
    self(backend)->limits = *limits;
    self(backend)->cpu->device->bind_workspace(self(backend)->cpu, limits, memory);
}

static void run_copy(queued *q, const task *t) {
    (void)q;
    memcpy(t->copy.to, t->copy.from, t->copy.bytes);
}

static void copy(lt_backend *backend, void *to, const void *from, size_t bytes) {
    assert_null(self(backend)->recording);
    self(backend)->tally.copies++;
    push(self(backend), (task){.run = run_copy, .copy = {to, from, bytes}});
}

static void set_fence(lt_backend *backend, int32_t fence) {
    self(backend)->fences[fence] = self(backend)->queue.count;
}

static int wait_fence(lt_backend *backend, int32_t fence, lt_error *error) {
    (void)error;
    queued *q = self(backend);
    q->tally.waits++;
    for (; q->done < q->fences[fence]; q->done++)
        q->queue.tasks[q->done].run(q, &q->queue.tasks[q->done]);
    return 0;
}

static void begin_graph(lt_backend *backend) {
    self(backend)->recording = calloc(1, sizeof(lt_graph));
    assert_non_null(self(backend)->recording);
}

static int end_graph(lt_backend *backend, lt_graph **graph, lt_error *error) {
    (void)error;
    *graph = self(backend)->recording;
    self(backend)->recording = NULL;
    self(backend)->tally.graphs++;
    return 0;
}

static void launch_graph(lt_backend *backend, lt_graph *graph) {
    self(backend)->tally.graph_launches++;
    for (size_t i = 0; i < graph->count; i++)
        push(self(backend), graph->tasks[i]);
}

static void free_graph(lt_backend *backend, lt_graph *graph) {
    self(backend)->tally.graphs--;
    free(graph->tasks);
    free(graph);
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
    .workspace_bytes = workspace_bytes,
    .bind_workspace = bind_workspace,
    .copy_in = copy,
    .copy_out = copy,
    .set_fence = set_fence,
    .wait_fence = wait_fence,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .launch_graph = launch_graph,
    .free_graph = free_graph,
    .describe = describe,
};

lt_backend *queued_backend_open(queued_settings settings) {
    queued *q = calloc(1, sizeof *q);
    lt_ops *ops = calloc(1, sizeof *ops);
    if (!q || !ops)
        abort();
#define INSTALL(name) ops->name = defer_##name;
    EACH_OP(INSTALL)
    ops->begin_step = checked_begin_step;
    ops->embed = checked_embed;
    ops->add_norm = checked_add_norm;
    ops->linear = checked_linear;
    ops->route = checked_route;
    ops->experts = checked_experts;
    q->outer = (lt_backend){.ops = ops, .device = &device_calls, .act = LT_F32, .is_gpu = true, .name = "a mock GPU"};
    q->settings = settings;
    assert_int_equal(lt_cpu_open(&(lt_backend_options){0}, &q->cpu, NULL), 0);
    return &q->outer;
}

queued_tally *queued_backend_tally(lt_backend *backend) {
    return &self(backend)->tally;
}
