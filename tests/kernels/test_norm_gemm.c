/* A norm that is told of the FP8 GEMM after it quantises its rows for that. The results must not change by a bit. */
#include <string.h>

#include "tests/kernels/values.h"

enum { MAX_ROWS = 2650, DIM = 384, WIDTH = 128, OUTPUTS = 1536, EXPERTS = 8, TOP_K = 2 };

typedef enum chain { ADD_NORM_LINEAR, NORM_LINEAR, ADD_NORM_EXPERTS } chain;

typedef struct chain_case {
    chain kind;
    int32_t rows, width; /* the latter of a row of `out` */
    kt_matrix first, down, router;
    kt_buffer *residual, *norm_weight, *cache_row, *normed, *expert, *weight, *count, *slots;
    kt_buffer *out; /* [without and with the hint][rows][width] */
} chain_case;

static void run_chain(const chain_case *c, lt_backend *backend, bool hint) {
    const lt_ops *ops = backend->ops;
    void *x = kt_at(c->normed, 0), *out = kt_at(c->out, (size_t)hint * c->rows * c->width);
    const float *norm_weight = kt_at(c->norm_weight, 0);
    ops->add_norm(backend,
                  &(lt_add_norm_params){c->rows, DIM, kt_at(c->residual, 0), .weight = norm_weight, .eps = 1e-6F,
                                        .out = x, .feeds_fp8_gemm = hint && c->kind != NORM_LINEAR});
    if (c->kind == NORM_LINEAR)
        ops->norm(backend, &(lt_norm_params){c->rows, DIM, x, DIM, norm_weight, 1e-6F, hint});
    lt_matrix first = kt_device_matrix(&c->first);
    if (c->kind != ADD_NORM_EXPERTS) {
        ops->linear(backend,
                    &(lt_linear_params){c->rows, first, .x = x, .x_stride = DIM, .out = out, .out_stride = c->width});
        return;
    }
    lt_routing routing = {
        EXPERTS, TOP_K, kt_at(c->expert, 0), kt_at(c->weight, 0), kt_at(c->count, 0), .slots = kt_at(c->slots, 0)};
    ops->route(backend, &(lt_route_params){c->rows, kt_at(c->cache_row, 0), x, kt_device_matrix(&c->router),
                                           .groups = 1, .top_groups = 1, .scale = 1, .routing = routing});
    ops->experts(backend, &(lt_experts_params){c->rows, x, routing, first, kt_device_matrix(&c->down), .out = out});
}

/* The hint comes first, so that it cannot pass on what the other run left in the scratch. */
static void queue(const void *context, lt_backend *backend) {
    run_chain(context, backend, true);
    run_chain(context, backend, false);
}

static void check(const void *context, const lt_backend *backend) {
    const chain_case *c = context;
    (void)backend;
    const float *plain = c->out->got, *hinted = plain + c->out->count / 2;
    size_t differing = 0;
    for (size_t i = 0; i < c->out->count / 2; i++)
        differing += !(plain[i] == hinted[i]);
    kt_expect(differing == 0, "%zu results differ", differing);
}

static void run(chain kind, int32_t rows) {
    bool moe = kind == ADD_NORM_EXPERTS;
    if (!kt_begin(KT_ROUNDS | (rows > 400 ? KT_LARGE : 0), "chain %d rows=%d", kind, rows))
        return;
    chain_case c = {.kind = kind, .rows = rows, .width = moe ? TOP_K * DIM : OUTPUTS};
    c.first = kt_random_matrix(LT_FP8, moe ? EXPERTS : 1, moe ? 2 * WIDTH : OUTPUTS, DIM);
    c.down = kt_random_matrix(LT_FP8, EXPERTS, DIM, WIDTH);
    c.router = kt_random_matrix(LT_BF16, 1, EXPERTS, DIM);
    c.residual = kt_vector((size_t)rows * DIM, -3, 3);
    c.norm_weight = kt_vector(DIM, 0.1F, 2);
    c.cache_row = kt_input(rows, sizeof(int32_t));
    memset(c.cache_row->initial, 0, rows * sizeof(int32_t));
    c.normed = kt_output((size_t)rows * DIM, KT_ACT);
    c.expert = kt_output((size_t)rows * TOP_K, sizeof(int32_t));
    c.weight = kt_output((size_t)rows * TOP_K, sizeof(float));
    c.count = kt_output(EXPERTS, sizeof(int32_t));
    c.slots = kt_output((size_t)rows * EXPERTS, sizeof(int32_t));
    c.out = kt_output(2 * (size_t)rows * c.width, KT_ACT);
    kt_run(queue, check, &c);
}

static void the_hint_changes_nothing(void) {
    static const int32_t rows[] = {304, 701, MAX_ROWS};
    for (chain kind = ADD_NORM_LINEAR; kind <= ADD_NORM_EXPERTS; kind++)
        for (size_t i = 0; i < LT_COUNT(rows); i++)
            run(kind, rows[i]);
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .matrix_cols = DIM,
                            .experts = EXPERTS,
                            .top_k = TOP_K,
                            .hidden_dim = DIM,
                            .expert_dim = WIDTH});
    const struct CMUnitTest tests[] = {KT_TESTS(the_hint_changes_nothing)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
