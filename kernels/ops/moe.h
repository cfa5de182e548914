/* MoE layers: top-k routing and the experts' FFNs. Shared experts are numbered after the routed ones, and every token
 * is routed to them with weight 1. */
#pragma once

#include <stdbool.h>

#include "kernels/formats.h"

enum { LT_MAX_EXPERTS = 512, LT_MAX_TOP_K_EXPERTS = 32, LT_MAX_EXPERT_GROUPS = 32 };

/* The router's result. Row r's j-th expert is its routed slot number r * top_k + j. */
typedef struct lt_routing {
    int32_t experts, top_k; /* in all, and per token; both count the shared experts */
    int32_t *expert;        /* [rows][top_k]: routed ones by falling key, then the shared; -1 in padding rows */
    float *weight;          /* [rows][top_k]; 0 in padding rows */
    int32_t *count;         /* [experts]: slots routed to each */
    int32_t *slots;         /* [experts][rows]: the first count[e] entries are e's slots, in no fixed order */
    int32_t shared;         /* how many shared experts are at the end; only a hint for prefetching */
    int32_t ep_size;        /* expert-parallel ranks, or 0; slots routed elsewhere have expert -1 */
} lt_routing;

/* Router GEMM and top-k. Scores are the softmax or the sigmoid of router x, in float32. The top-k is taken over keys,
 * the scores plus the bias, and ties go to the lower index. With groups > 1 (grouped top-k) only the best `top_groups`
 * compete, ranked by the sum of their two best keys if there is a bias and by their best key otherwise. A row of NaN
 * still gets distinct experts. */
typedef struct lt_route_params {
    int32_t rows;
    const int32_t *cache_row; /* negative in padding rows, which are routed nowhere */
    const void *x;            /* [rows][router.cols] */
    lt_matrix router;         /* BF16, one row per routed expert */
    const float *bias;        /* [router.rows] or NULL */
    bool sigmoid, normalise;
    int32_t groups, top_groups;
    float scale; /* applied after normalising */
    lt_routing routing;

    bool sqrt_softplus; /* scores are sqrt(ln(1 + e^z)) instead */
    /* Hash routing: a row's routed experts are table[token[row]], in that order, and the scores only weigh them. Its
     * entries are below router.rows. An expert that a row names again keeps the sum of the weights in its first place,
     * and each later place goes to the lowest expert that the row does not use yet, with weight 0. */
    const int32_t *table; /* [vocab][routed experts per token] or NULL */
    const int32_t *token;
} lt_route_params;

/* The experts' FFNs. For each routed slot and its expert e:  out[slot] = weight[slot] * down_e (silu(gate_e x) *
 * up_e x). Slots of padding rows are unspecified. Directly after the `route` that made its routing, a back end may run
 * the two as one: it then leaves a row's sum in its first slot and zeros in the others, and no `count` or `slots`. */
typedef struct lt_experts_params {
    int32_t rows;
    const void *x; /* [rows][gate_up.cols] */
    lt_routing routing;
    lt_matrix gate_up, down; /* of one dtype; gate_up is gated as in lt_linear_params */
    void *out;               /* [rows][top_k][down.rows], to be summed by add_norm */
    /* The routing's last experts, if they have another type or width than the rest. Otherwise their count is 0. */
    lt_matrix shared_gate_up, shared_down;
} lt_experts_params;

/* The same call restricted to gate_up and down, or with `shared` to shared_gate_up and shared_down. */
LT_INLINE lt_experts_params lt_some_experts(lt_experts_params p, bool shared) {
    if (shared) {
        p.routing.count += p.down.count;
        p.routing.slots += (size_t)p.down.count * p.rows;
        p.gate_up = p.shared_gate_up;
        p.down = p.shared_down;
    } else if (p.shared_down.count) {
        p.routing.shared = 0;
    }
    p.routing.experts = p.down.count;
    p.shared_gate_up.count = p.shared_down.count = 0;
    return p;
}
