/* The routers. Every back end is held to a double-precision ranking, except in rows that it leaves too close to
 * call. */
#include <math.h>
#include <stdlib.h>

#include "tests/kernels/batch.h"

enum { MAX_ROWS = 1500, MAX_COLS = 7168, VOCAB = 50 };

typedef struct router {
    const char *name;
    int32_t routed, chosen, shared, groups, top_groups;
    bool sigmoid, bias, normalise;
    float scale;
    bool sqrt_softplus, hashed;
} router;

typedef enum inputs { RANDOM, TIED, NEGATIVE_KEYS, UNDERFLOW, BAD_ROWS } inputs;
static const char *const input_names[] = {"random", "tied", "negative-keys", "underflow", "bad-rows"};

typedef struct route_case {
    router r;
    inputs kind;
    int32_t rows, real_rows, top_k;
    kt_matrix matrix;
    kt_buffer *x, *bias, *cache_row, *expert, *weight, *count, *slots, *table, *token;
    double *scores; /* [rows][routed] */
    int32_t *want;  /* [rows][chosen] */
    bool *unsure;   /* [rows] */
} route_case;

static bool is_bad_row(const route_case *c, int32_t row) {
    return c->kind == BAD_ROWS && row % 4 == 1;
}

typedef struct ranked {
    double key, doubt;
    int32_t index;
} ranked;

static int by_falling_key(const void *left, const void *right) {
    const ranked *a = left;
    const ranked *b = right;
    return a->key > b->key ? -1 : a->key < b->key ? 1 : a->index - b->index;
}

/* Sorts, and tells whether float32 could order the first `count` otherwise. Ties that the case built are certain. */
static bool rank(const route_case *c, ranked *items, int32_t total, int32_t count) {
    qsort(items, total, sizeof *items, by_falling_key);
    for (int32_t i = 0; i < LT_MIN(count, total - 1); i++) {
        double gap = items[i].key - items[i + 1].key;
        if (gap < items[i].doubt && !(gap == 0 && (c->kind == TIED || c->kind == UNDERFLOW)))
            return true;
    }
    return false;
}

static bool exclude_groups(const route_case *c, ranked *keys) {
    int32_t size = c->r.routed / c->r.groups;
    ranked groups[LT_MAX_EXPERT_GROUPS] = {0};
    for (int32_t g = 0; g < c->r.groups; g++) {
        ranked *best = keys + g * size;
        rank(c, best, size, 0);
        groups[g] = (ranked){best[0].key + (c->r.bias ? best[1].key : 0), 2 * best[0].doubt, g};
    }
    bool unsure = rank(c, groups, c->r.groups, c->r.top_groups);
    for (int32_t g = c->r.top_groups; g < c->r.groups; g++)
        for (int32_t i = 0; i < size; i++)
            keys[groups[g].index * size + i].key = -INFINITY;
    return unsure;
}

static const int32_t *listed_experts(const route_case *c, int32_t row) {
    return (int32_t *)c->table->initial + ((int32_t *)c->token->initial)[row] * c->r.chosen;
}

/* A repeated expert gives its place to the lowest that is not in use. */
static void predict_from_table(const route_case *c, int32_t row) {
    const int32_t *listed = listed_experts(c, row);
    bool used[LT_MAX_EXPERTS] = {0}, met[LT_MAX_EXPERTS] = {0};
    for (int32_t j = 0; j < c->r.chosen; j++)
        used[listed[j]] = true;
    for (int32_t j = 0, spare = 0; j < c->r.chosen; j++) {
        while (used[spare])
            spare++;
        c->want[row * c->r.chosen + j] = met[listed[j]] ? spare++ : listed[j];
        met[listed[j]] = true;
    }
}

static void predict_row(const route_case *c, int32_t row) {
    static double x[MAX_COLS];
    double *scores = c->scores + row * c->r.routed;
    kt_dequantize((float *)c->x->initial + row * c->matrix.shape.cols, c->matrix.shape.cols, x);
    kt_multiply(&c->matrix, 0, false, false, x, scores);
    for (int32_t e = 0; c->r.sqrt_softplus && e < c->r.routed; e++)
        scores[e] = sqrt(log1p(exp(scores[e])));
    if (!c->r.sigmoid && !c->r.sqrt_softplus)
        kt_softmax(scores, c->r.routed);
    if (c->table) {
        predict_from_table(c, row);
        return;
    }
    ranked keys[LT_MAX_EXPERTS];
    for (int32_t e = 0; e < c->r.routed; e++) {
        scores[e] = (float)(c->r.sigmoid ? 1 / (1 + exp(-scores[e])) : scores[e]);
        float key = (float)scores[e] + (c->bias ? ((float *)c->bias->initial)[e] : 0);
        keys[e] = (ranked){key, 2e-5 * scores[e] + 2.4e-7 * fabsf(key), e};
    }
    c->unsure[row] = c->r.groups > 1 && exclude_groups(c, keys);
    c->unsure[row] |= rank(c, keys, c->r.routed, c->r.chosen);
    for (int32_t j = 0; j < c->r.chosen; j++)
        c->want[row * c->r.chosen + j] = keys[j].index;
}

static void queue(const void *context, lt_backend *backend) {
    const route_case *c = context;
    lt_route_params p = {
        .rows = c->rows,
        .cache_row = kt_at(c->cache_row, 0),
        .x = kt_at(c->x, 0),
        .router = kt_device_matrix(&c->matrix),
        .bias = kt_at(c->bias, 0),
        .sigmoid = c->r.sigmoid,
        .normalise = c->r.normalise,
        .groups = c->r.groups,
        .top_groups = c->r.top_groups,
        .scale = c->r.scale,
        .sqrt_softplus = c->r.sqrt_softplus,
        .table = kt_at(c->table, 0),
        .token = kt_at(c->token, 0),
        .routing = {c->r.routed + c->r.shared, c->top_k, kt_at(c->expert, 0), kt_at(c->weight, 0), kt_at(c->count, 0),
                    kt_at(c->slots, 0)},
    };
    backend->ops->route(backend, &p);
}

static bool check_choices(const route_case *c, int32_t row, const int32_t *expert) {
    bool taken[LT_MAX_EXPERTS] = {0};
    for (int32_t j = 0; j < c->r.chosen; j++) {
        if (!kt_expect(expert[j] >= 0 && expert[j] < c->r.routed && !taken[expert[j]],
                       "row %d choice %d: expert %d is out of range or repeated", row, j, expert[j]))
            return false;
        taken[expert[j]] = true;
        int32_t want = c->want[row * c->r.chosen + j];
        if (!kt_expect(c->unsure[row] || expert[j] == want, "row %d choice %d: expert %d for %d", row, j, expert[j],
                       want))
            return false;
    }
    return true;
}

static void check_row(const route_case *c, int32_t row) {
    const int32_t *expert = (int32_t *)c->expert->got + row * c->top_k;
    const float *weight = (float *)c->weight->got + row * c->top_k;
    bool padding = row >= c->real_rows;
    for (int32_t j = padding ? 0 : c->r.chosen; j < c->top_k; j++)
        kt_expect(expert[j] == (padding ? -1 : c->r.routed + j - c->r.chosen) && weight[j] == !padding,
                  "row %d %s choice %d: expert %d with weight %g", row, padding ? "padding" : "shared", j, expert[j],
                  weight[j]);
    if (padding || !check_choices(c, row, expert) || is_bad_row(c, row))
        return;
    const double *scores = c->scores + row * c->r.routed;
    double sum = 1e-20;
    const int32_t *named = c->table ? listed_experts(c, row) : expert;
    int32_t times[LT_MAX_EXPERTS] = {0};
    for (int32_t j = 0; j < c->r.chosen; j++) {
        sum += scores[named[j]];
        times[named[j]]++;
    }
    for (int32_t j = 0; j < c->r.chosen; j++) {
        double want = c->r.scale * scores[expert[j]] * times[expert[j]] / (c->r.normalise ? sum : 1);
        kt_expect(fabs(weight[j] - want) <= 3e-4 * want + 1e-12, "row %d choice %d: weight %g for %g", row, j,
                  weight[j], want);
    }
}

static void check_slots(const route_case *c) {
    const int32_t *expert = c->expert->got;
    bool listed[MAX_ROWS * LT_MAX_TOP_K_EXPERTS] = {0};
    int32_t total = 0;
    for (int32_t e = 0; e < c->r.routed + c->r.shared; e++) {
        int32_t count = ((int32_t *)c->count->got)[e];
        if (!kt_expect(count >= 0 && count <= c->real_rows, "expert %d has %d slots", e, count))
            return;
        for (int32_t i = 0; i < count; i++, total++) {
            int32_t slot = ((int32_t *)c->slots->got)[e * c->rows + i];
            if (!kt_expect(slot >= 0 && slot < c->rows * c->top_k && expert[slot] == e && !listed[slot],
                           "entry %d of expert %d is slot %d", i, e, slot))
                return;
            listed[slot] = true;
        }
    }
    kt_expect(total == c->real_rows * c->top_k, "%d slots are listed of %d", total, c->real_rows * c->top_k);
}

static void check(const void *context, const lt_backend *backend) {
    const route_case *c = context;
    (void)backend;
    for (int32_t row = 0; row < c->rows; row++)
        check_row(c, row);
    check_slots(c);
}

static void shape_router(const route_case *c) {
    int32_t cols = c->matrix.shape.cols;
    uint16_t *weights = c->matrix.data->initial;
    for (int32_t e = 0; e < c->r.routed; e++) {
        /* Five distinct experts, repeated, tie within and between the groups. */
        for (int32_t i = 0; c->kind == TIED && i < cols; i++)
            weights[e * cols + i] = weights[e % 5 * cols + i];
        if (c->kind == TIED && c->bias)
            ((float *)c->bias->initial)[e] = 0.25F;
        /* Every sigmoid becomes 0, and every softmax but one. */
        if (c->kind == UNDERFLOW)
            kt_store_bf16(weights, e * cols, !c->r.sigmoid && e == c->r.routed - 2 ? 0 : -16);
        if (c->kind == UNDERFLOW && c->bias)
            ((float *)c->bias->initial)[e] = e % 3 ? 11.25F : 11;
    }
}

static void fill_rows(const route_case *c) {
    int32_t cols = c->matrix.shape.cols;
    int32_t unsure = 0;
    for (int32_t row = 0; row < c->real_rows; row++) {
        float *x = (float *)c->x->initial + row * cols;
        ((int32_t *)c->cache_row->initial)[row] = row;
        kt_fill_normal(x, cols, 1);
        if (c->kind == UNDERFLOW)
            x[0] = 16;
        if (is_bad_row(c, row)) {
            x[3] = row % 8 == 1 ? NAN : INFINITY;
            c->unsure[row] = true;
            continue;
        }
        predict_row(c, row);
        unsure += c->unsure[row];
    }
    kt_expect(unsure <= 1 + c->real_rows / 5, "%d rows are too close to call", unsure);
}

/* In the tied cases the lists are drawn from so few experts that most repeat some. */
static void make_table(route_case *c) {
    c->table = kt_input(VOCAB * c->r.chosen, sizeof(int32_t));
    c->token = kt_input(c->rows, sizeof(int32_t));
    for (int32_t i = 0; i < VOCAB * c->r.chosen; i++)
        ((int32_t *)c->table->initial)[i] = (int32_t)(lt_mix64(i) % (c->kind == TIED ? 5 : c->r.routed));
    for (int32_t row = 0; row < c->real_rows; row++)
        ((int32_t *)c->token->initial)[row] = row * 7 % VOCAB;
}

static void run(router r, inputs kind, int32_t cols, int32_t real_rows, int32_t rows) {
    if (!kt_begin((int64_t)rows * cols * r.routed > 15000000 ? KT_LARGE : 0, "route %s %s cols=%d rows=%d/%d", r.name,
                  input_names[kind], cols, real_rows, rows))
        return;
    route_case c = {.r = r, .kind = kind, .rows = rows, .real_rows = real_rows, .top_k = r.chosen + r.shared};
    float middle = kind == NEGATIVE_KEYS ? -3 : 0;
    c.matrix = kt_random_matrix(LT_BF16, 1, r.routed, cols);
    c.bias = r.bias ? kt_vector(r.routed, middle - 0.2F, middle + 0.2F) : NULL;
    c.x = kt_input(rows * cols, KT_ACT);
    c.cache_row = kt_input(rows, sizeof(int32_t));
    c.expert = kt_output(rows * c.top_k, sizeof(int32_t));
    c.weight = kt_output(rows * c.top_k, sizeof(float));
    c.count = kt_output(r.routed + r.shared, sizeof(int32_t));
    c.slots = kt_output((r.routed + r.shared) * rows, sizeof(int32_t));
    for (int32_t slot = 0; slot < rows * c.top_k; slot++) /* the usual poison, -1, is a right answer here */
        ((int32_t *)c.expert->initial)[slot] = INT32_MAX;
    c.scores = kt_allocate(rows * r.routed, sizeof *c.scores);
    c.want = kt_allocate(rows * r.chosen, sizeof *c.want);
    c.unsure = kt_allocate(rows, sizeof *c.unsure);
    if (r.hashed)
        make_table(&c);
    shape_router(&c);
    fill_rows(&c);
    kt_run(queue, check, &c);
}

static const router routers[] = {
    {"v2-lite", 64, 6, 2, 1, 1, .scale = 1},
    {"v2", 160, 6, 2, 8, 3, .scale = 16},
    {"v3", 256, 8, 1, 8, 4, .sigmoid = true, .bias = true, .normalise = true, .scale = 2.5F},
    {"k2", 384, 8, 1, 1, 1, .sigmoid = true, .bias = true, .normalise = true, .scale = 2.827F},
    {"v4", 256, 6, 1, 1, 1, .bias = true, .normalise = true, .scale = 1.5F, .sqrt_softplus = true},
    {"v4-hashed", 384, 6, 1, 1, 1, .normalise = true, .scale = 2.5F, .sqrt_softplus = true, .hashed = true},
    {"tiny-softmax", 6, 2, 0, 1, 1, .normalise = true, .scale = 1},
    {"tiny-groups", 12, 3, 1, 4, 2, .sigmoid = true, .bias = true, .scale = 1.5F},
    {"most", 480, 30, 2, 32, 9, .sigmoid = true, .bias = true, .normalise = true, .scale = 1},
};

static void row_counts(void) {
    for (size_t i = 0; i + 1 < LT_COUNT(routers); i++) {
        run(routers[i], RANDOM, 256, 1, 1);
        run(routers[i], RANDOM, 96, 5, 8);
        run(routers[i], RANDOM, 128, 64, 64);
        run(routers[i], RANDOM, 128, 131, 140);
        run(routers[i], RANDOM, 64, MAX_ROWS, MAX_ROWS);
    }
    run(routers[LT_COUNT(routers) - 1], NEGATIVE_KEYS, 64, 1, 1);
    run(routers[LT_COUNT(routers) - 1], TIED, 64, 20, 24);
}

static void published_widths(void) {
    run(routers[0], RANDOM, 2048, 1, 1);
    run(routers[0], RANDOM, 2048, 16, 16);
    run(routers[0], RANDOM, 2048, 600, 600);
    run(routers[2], RANDOM, MAX_COLS, 3, 4);
    run(routers[2], RANDOM, MAX_COLS, 70, 70);
}

static void hard_inputs(void) {
    for (size_t i = 0; i + 1 < LT_COUNT(routers); i++) {
        for (inputs kind = TIED; kind <= BAD_ROWS; kind++) {
            if (kind != NEGATIVE_KEYS || routers[i].bias) {
                run(routers[i], kind, 128, 7, 8);
                run(routers[i], kind, 64, 100, 100);
            }
        }
    }
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .experts = LT_MAX_EXPERTS,
                            .top_k = LT_MAX_TOP_K_EXPERTS,
                            .hidden_dim = MAX_COLS,
                            .expert_dim = 128});
    const struct CMUnitTest tests[] = {KT_TESTS(row_counts), KT_TESTS(published_widths), KT_TESTS(hard_inputs)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
