/* MoE routing: chooses each row's top-k experts, and lists each expert's routed slots. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/loops.h"

enum { BLOCK_ROWS = 12 };

void lt_cpu_softmax(float *values, int32_t count) {
    float largest = -INFINITY;
    float sum = 0;
    for (int32_t i = 0; i < count; i++)
        largest = LT_MAX(values[i], largest);
    for (int32_t i = 0; i < count; i++) {
        values[i] = expf(values[i] - largest);
        sum += values[i];
    }
    for (int32_t i = 0; i < count; i++)
        values[i] /= sum;
}

/* Marks and returns the best key that is not taken yet; the lower index wins a tie. */
static int32_t take_best(const float *keys, bool *taken, int32_t count) {
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++)
        if (!taken[i] && (taken[best] || keys[i] > keys[best]))
            best = i;
    taken[best] = true;
    return best;
}

static void exclude_weak_groups(const lt_route_params *p, float *keys) {
    int32_t size = p->router.rows / p->groups;
    float ranks[LT_MAX_EXPERT_GROUPS] = {0};
    bool counted[LT_MAX_EXPERTS] = {0};
    for (int32_t g = 0; g < p->groups; g++)
        for (int32_t i = 0; i < LT_MIN(p->bias ? 2 : 1, size); i++)
            ranks[g] += keys[g * size + take_best(keys + g * size, counted + g * size, size)];
    bool kept[LT_MAX_EXPERT_GROUPS] = {0};
    for (int32_t i = 0; i < p->top_groups; i++)
        take_best(ranks, kept, p->groups);
    for (int32_t e = 0; e < p->groups * size; e++)
        if (!kept[e / size])
            keys[e] = -INFINITY;
}

static void make_scores(const lt_route_params *p, float *z) {
    if (p->sqrt_softplus) {
        for (int32_t e = 0; e < p->router.rows; e++)
            z[e] = sqrtf(fmaxf(z[e], 0) + log1pf(expf(-fabsf(z[e]))));
    } else if (p->sigmoid) {
        for (int32_t e = 0; e < p->router.rows; e++)
            z[e] = 1 / (1 + expf(-z[e]));
    } else {
        lt_cpu_softmax(z, p->router.rows);
    }
}

static void choose_by_key(const lt_route_params *p, const float *scores, int32_t chosen, int32_t *expert) {
    int32_t routed = p->router.rows;
    float keys[LT_MAX_EXPERTS] = {0};
    for (int32_t e = 0; e < routed; e++)
        keys[e] = isnan(scores[e]) ? -INFINITY : scores[e] + (p->bias ? p->bias[e] : 0);
    if (p->groups > 1)
        exclude_weak_groups(p, keys);

    bool taken[LT_MAX_EXPERTS] = {0};
    for (int32_t j = 0; j < chosen; j++)
        expert[j] = take_best(keys, taken, routed);
}

/* An expert's list has room for one slot from each row. */
static void merge_repeats(int32_t chosen, int32_t *expert, float *weight) {
    bool used[LT_MAX_EXPERTS] = {0};
    for (int32_t j = 0; j < chosen; j++)
        used[expert[j]] = true;
    int32_t unused = 0;
    for (int32_t j = 1; j < chosen; j++) {
        int32_t first = 0;
        while (expert[first] != expert[j])
            first++;
        if (first == j)
            continue;
        while (used[unused])
            unused++;
        weight[first] += weight[j];
        weight[j] = 0;
        expert[j] = unused++;
    }
}

/* `scores` arrives holding the router's logits. */
static void route_row(const lt_route_params *p, int32_t row, float *scores, int32_t *expert, float *weight) {
    int32_t routed = p->router.rows;
    int32_t shared = p->routing.experts - routed;
    int32_t chosen = p->routing.top_k - shared;
    make_scores(p, scores);
    if (p->table)
        memcpy(expert, p->table + (size_t)p->token[row] * chosen, sizeof *expert * chosen);
    else
        choose_by_key(p, scores, chosen, expert);
    float sum = 0;
    for (int32_t j = 0; j < chosen; j++)
        sum += scores[expert[j]];
    for (int32_t j = 0; j < chosen; j++)
        weight[j] = p->scale * (p->normalise ? scores[expert[j]] / (sum + 1e-20F) : scores[expert[j]]);
    if (p->table)
        merge_repeats(chosen, expert, weight);
    for (int32_t j = 0; j < shared; j++) {
        expert[chosen + j] = routed + j;
        weight[chosen + j] = 1;
    }
}

static void route_block(const lt_route_params *p, int32_t first_row) {
    lt_tile_inputs x = {.count = LT_MIN(p->rows - first_row, BLOCK_ROWS)};
    for (int32_t i = 0; i < x.count; i++)
        x.row[i] = (const float *)p->x + (size_t)(first_row + i) * p->router.cols;
    float scores[BLOCK_ROWS][LT_MAX_EXPERTS] = {0};
    for (int32_t first = 0; first < p->router.rows; first += LT_TILE_OUTPUTS) {
        int32_t count = LT_MIN(p->router.rows - first, LT_TILE_OUTPUTS);
        lt_tile tile;
        lt_cpu_multiply_tile(&p->router, 0, first, count, &x, tile);
        for (int32_t i = 0; i < x.count; i++)
            memcpy(&scores[i][first], tile[i], count * sizeof(float));
    }
    for (int32_t i = 0; i < x.count; i++) {
        int32_t *expert = p->routing.expert + (first_row + i) * p->routing.top_k;
        float *weight = p->routing.weight + (first_row + i) * p->routing.top_k;
        if (p->cache_row[first_row + i] >= 0) {
            route_row(p, first_row + i, scores[i], expert, weight);
            continue;
        }
        for (int32_t j = 0; j < p->routing.top_k; j++) {
            expert[j] = -1;
            weight[j] = 0;
        }
    }
}

void lt_cpu_route(lt_backend *backend, const lt_route_params *p) {
    (void)backend;
    int64_t work = (int64_t)p->rows * p->router.rows * p->router.cols;
#pragma omp parallel for if (p->rows > BLOCK_ROWS && lt_cpu_worth_threads(work))
    for (int32_t first_row = 0; first_row < p->rows; first_row += BLOCK_ROWS)
        route_block(p, first_row);

    const lt_routing *routing = &p->routing;
    memset(routing->count, 0, routing->experts * sizeof *routing->count);
    for (int32_t slot = 0; slot < p->rows * routing->top_k; slot++) {
        int32_t expert = routing->expert[slot];
        if (expert >= 0)
            routing->slots[(size_t)expert * p->rows + routing->count[expert]++] = slot;
    }
}
