/* The operations around the collectives, for eight ranks on one back end. The ranks write into one buffer, which
 * stands for the all-gather, and the checks add up their results, which stands for the reduction. */
#include <math.h>
#include <string.h>

#include "kernels/nvfp4.h"
#include "tests/kernels/exchange_ops.h"
#include "tests/kernels/values.h"

enum { RANKS = 8, MAX_ROWS = 700, MAX_DIM = 7168, MAX_WIDTH = 256, MAX_EXPERTS = 256, MAX_TOP_K = 8 };

/* ---- Dispatch, experts and combine ---- */

typedef struct shape {
    int32_t dim, width, experts, top_k;
    lt_dtype weights;
    lt_dtype payload; /* LT_F32 stands for the working type */
    bool same_rows;   /* the ranks hold all rows already, and send none */
    bool skewed;      /* every slot goes to the first ranks */
    bool binary_scales;
} shape;

/* Rows that a rank brings beyond its real ones are padding. */
typedef struct load {
    const char *name;
    lt_rank_rows rows, real;
} load;

typedef struct exchange_case {
    shape s;
    const load *l;
    int32_t total, held; /* rows of all ranks, and experts of each */
    kt_matrix gate_up, down;
    kt_buffer *x, *expert, *weight, *extra, *packets;
    kt_buffer *held_expert, *held_weight, *count, *slots, *results; /* the first four for each rank */
    kt_buffer *received, *combined;                                 /* [RANKS][total][dim] */
} exchange_case;

static lt_matrix held_part(const kt_matrix *all, int32_t rank) {
    lt_matrix part = kt_device_matrix(all);
    part.count /= RANKS;
    size_t first = (size_t)rank * part.count;
    part.data = (char *)part.data + first * lt_matrix_bytes(part.dtype, part.rows, part.cols);
    if (part.scales)
        part.scales += first * lt_scale_rows(part.rows) * (part.dtype == LT_FP8 ? lt_scale_stride(part.cols) : 1);
    if (part.input_scales)
        part.input_scales += first;
    return part;
}

static lt_routing routing_from(const exchange_case *c, int32_t row) {
    size_t first = (size_t)row * c->s.top_k;
    return (lt_routing){c->s.experts, c->s.top_k, kt_at(c->expert, first), .weight = kt_at(c->weight, first)};
}

static void run_rank(const exchange_case *c, lt_backend *backend, lt_packet packet, int32_t rank) {
    const lt_exchange_ops *ops = kt_exchange_ops(backend);
    size_t rows = (size_t)rank * c->total, own = (size_t)lt_rows_before(&c->l->rows, rank);
    const lt_routing held = {c->held,
                             c->s.top_k,
                             kt_at(c->held_expert, rows * c->s.top_k),
                             kt_at(c->held_weight, rows * c->s.top_k),
                             kt_at(c->count, (size_t)rank * c->held),
                             kt_at(c->slots, rows * c->held),
                             .ep_size = RANKS};
    void *x = c->s.same_rows ? kt_at(c->x, 0) : kt_at(c->received, rows * c->s.dim);
    ops->receive(backend, &(lt_receive_params){c->total, packet, c->s.same_rows ? NULL : kt_at(c->packets, 0),
                                               routing_from(c, 0), rank * c->held, held, x});
    backend->ops->experts(backend, &(lt_experts_params){c->total, x, held, held_part(&c->gate_up, rank),
                                                        held_part(&c->down, rank), .out = kt_at(c->results, 0)});
    ops->combine(backend,
                 &(lt_combine_params){c->total, c->s.dim, held, kt_at(c->results, 0), kt_at(c->extra, own * c->s.dim),
                                      (int32_t)own, c->l->rows.of[rank], kt_at(c->combined, rows * c->s.dim)});
}

static void queue_exchange(const void *context, lt_backend *backend) {
    const exchange_case *c = context;
    const lt_packet packet = {c->s.payload == LT_F32 ? backend->act : c->s.payload, c->s.dim, c->s.top_k,
                              c->s.binary_scales};
    kt_pack(backend, &c->gate_up);
    kt_pack(backend, &c->down);
    for (int32_t rank = 0; rank < RANKS && !c->s.same_rows; rank++) {
        int32_t first = lt_rows_before(&c->l->rows, rank);
        kt_exchange_ops(backend)->dispatch(
            backend,
            &(lt_dispatch_params){c->l->rows.of[rank], kt_at(c->x, (size_t)first * c->s.dim), routing_from(c, first),
                                  packet, kt_at(c->packets, (size_t)first * lt_packet_bytes(packet)), 1});
    }
    for (int32_t rank = 0; rank < RANKS; rank++)
        run_rank(c, backend, packet, rank);
}

static int32_t expert_of(const exchange_case *c, int32_t slot) {
    return ((const int32_t *)c->expert->initial)[slot];
}

static void sent_row(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *x) {
    const exchange_case *c = context;
    (void)backend;
    (void)part;
    double largest = 0;
    kt_dequantize((float *)c->x->initial + (size_t)row * c->s.dim, c->s.dim, x);
    for (int32_t i = 0; i < c->s.dim; i++)
        largest = fmax(largest, fabs(x[i]));
    for (int32_t i = 0; c->s.payload == LT_FP8 && i < c->s.dim; i += LT_SCALE_BLOCK) {
        if (c->s.binary_scales)
            kt_round_binary_group(x + i, LT_MIN(c->s.dim - i, LT_SCALE_BLOCK));
        else
            kt_round_group(x + i, LT_MIN(c->s.dim - i, LT_SCALE_BLOCK));
    }
    for (int32_t i = 0; c->s.payload == LT_NVFP4 && i < c->s.dim; i += LT_NVFP4_GROUP)
        kt_round_fp4(x + i, (float)largest / LT_NVFP4_RANGE);
}

static void layer_result(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const exchange_case *c = context;
    static double x[MAX_DIM], hidden[MAX_WIDTH], out[MAX_DIM];
    kt_dequantize((float *)c->extra->initial + (size_t)row * c->s.dim, c->s.dim, want);
    for (int32_t slot = row * c->s.top_k; slot < (row + 1) * c->s.top_k && expert_of(c, slot) >= 0; slot++) {
        sent_row(c, backend, row, part, x);
        kt_multiply(&c->gate_up, expert_of(c, slot), true, false, x, hidden);
        kt_multiply(&c->down, expert_of(c, slot), false, false, hidden, out);
        for (int32_t i = 0; i < c->s.dim; i++)
            want[i] += ((float *)c->weight->initial)[slot] * out[i];
    }
}

static void add_ranks(const void *context, const void *data, int32_t row, int32_t part, float *values) {
    const exchange_case *c = context;
    (void)part;
    memset(values, 0, sizeof *values * c->s.dim);
    for (size_t rank = 0; rank < RANKS; rank++)
        for (int32_t i = 0; i < c->s.dim; i++)
            values[i] += ((const float *)data)[(rank * c->total + row) * c->s.dim + i];
}

/* Every real slot is listed once, by the rank that holds its expert and by no other. */
static void check_lists(const exchange_case *c) {
    int32_t slots = c->total * c->s.top_k;
    for (int32_t e = 0; e < c->s.experts; e++) {
        const int32_t *listed = (int32_t *)c->slots->got + (size_t)e * c->total;
        const int32_t *held = (int32_t *)c->held_expert->got + (size_t)e / c->held * slots;
        int32_t count = LT_MIN(((int32_t *)c->count->got)[e], c->total), wanted = 0;
        for (int32_t slot = 0; slot < slots; slot++) {
            bool is_its = expert_of(c, slot) == e;
            int32_t times = 0;
            for (int32_t i = 0; is_its && i < count; i++)
                times += listed[i] == slot;
            wanted += is_its;
            kt_expect(times == is_its && (held[slot] == e % c->held) == is_its, "slot %d is wrong for expert %d", slot,
                      e);
        }
        kt_expect(count == wanted, "expert %d has %d slots for %d", e, count, wanted);
    }
}

static void check_exchange(const void *context, const lt_backend *backend) {
    const exchange_case *c = context;
    check_lists(c);
    bool rounds = c->s.weights != LT_BF16 && backend->options.activations == LT_ACTIVATIONS_AUTO && c->total > 64;
    /* A value near a tie may be rounded the other way by the formula. */
    kt_bound bound = backend->is_gpu          ? (rounds ? (kt_bound){1.2e-1, 6e-2} : (kt_bound){2e-2, 8e-3})
                     : c->s.payload == LT_F32 ? KT_FLOAT_BOUND
                                              : (kt_bound){2e-2, 2e-3};
    kt_check_rows(c, backend,
                  &(kt_rows){.what = "the sum over ranks",
                             .buffer = c->combined,
                             .rows = c->total,
                             .width = c->s.dim,
                             .read = add_ranks,
                             .formula = layer_result,
                             .formula_cost = (int64_t)3 * c->s.top_k * c->s.dim * c->s.width,
                             .bound = bound});
}

/* Padding rows hold junk, and a rank leaves alone the rows that none of its experts takes. */
static void make_rows(const exchange_case *c) {
    int32_t order[MAX_EXPERTS];
    for (int32_t e = 0; e < MAX_EXPERTS; e++)
        order[e] = e;
    kt_writable(c->received, 0, 0);
    for (int32_t rank = 0, row = 0; rank < RANKS; rank++) {
        for (int32_t i = 0; i < c->l->rows.of[rank]; i++, row++) {
            bool is_real = i < c->l->real.of[rank];
            int64_t start = (int64_t)row * c->s.dim;
            kt_fill_normal((float *)c->extra->initial + start, c->s.dim, 0.25F);
            if (is_real)
                kt_fill_rows(c->x, start, 1, 0, c->s.dim);
            else
                kt_junk(c->x, start, c->s.dim);
            kt_shuffle(order, c->s.skewed ? c->s.top_k : c->s.experts);
            for (int32_t j = 0; j < c->s.top_k; j++) {
                ((int32_t *)c->expert->initial)[row * c->s.top_k + j] = is_real ? order[j] : -1;
                ((int32_t *)c->expert->decoy)[row * c->s.top_k + j] = c->s.experts - 1 - j;
                if (is_real)
                    kt_writable(c->received, (size_t)(order[j] / c->held) * c->total * c->s.dim + start, c->s.dim);
            }
        }
    }
}

static void run_exchange(shape s, const load *l) {
    exchange_case c = {.s = s, .l = l, .total = lt_rows_before(&l->rows, RANKS), .held = s.experts / RANKS};
    if (!kt_begin(s.dim > 1000 || c.total > 200 ? KT_LARGE : 0, "exchange %s %dx%d %d of %d, %s rows, %s%s",
                  kt_dtype_name(s.weights), s.dim, s.width, s.top_k, s.experts,
                  s.same_rows           ? "no"
                  : s.payload == LT_F32 ? "act"
                                        : kt_dtype_name(s.payload),
                  l->name, s.skewed ? ", skewed" : ""))
        return;
    size_t values = (size_t)c.total * s.dim, slots = (size_t)c.total * s.top_k;
    c.gate_up = kt_random_matrix(s.weights, s.experts, 2 * s.width, s.dim);
    c.down = kt_random_matrix(s.weights, s.experts, s.dim, s.width);
    c.x = kt_input(values, KT_ACT);
    c.extra = kt_input(values, KT_ACT);
    c.expert = kt_input(slots, sizeof(int32_t));
    c.expert->decoy = kt_allocate(slots, sizeof(int32_t));
    c.weight = kt_vector(slots, 0.1F, 1);
    c.packets = kt_output((size_t)c.total * lt_packet_bytes((lt_packet){LT_F32, s.dim, .top_k = s.top_k}), 1);
    c.held_expert = kt_output(RANKS * slots, sizeof(int32_t));
    c.held_weight = kt_output(RANKS * slots, sizeof(float));
    c.count = kt_output(s.experts, sizeof(int32_t));
    c.slots = kt_output((size_t)s.experts * c.total, sizeof(int32_t));
    c.results = kt_output(values * s.top_k, KT_ACT);
    c.received = kt_output(RANKS * values, KT_ACT);
    c.combined = kt_output(RANKS * values, KT_ACT);
    make_rows(&c);
    kt_run(queue_exchange, check_exchange, &c);
}

static void queue_listing(const void *context, lt_backend *backend) {
    const exchange_case *c = context;
    lt_routing routing = routing_from(c, 0);
    routing.count = kt_at(c->count, 0);
    routing.slots = kt_at(c->slots, 0);
    kt_exchange_ops(backend)->receive(backend, &(lt_receive_params){.rows = c->total, .all = routing, .held = routing});
}

static void check_listing(const void *context, const lt_backend *backend) {
    (void)backend;
    check_lists(context);
}

/* Every row has the last expert, as it would a shared one, but for one row of padding. */
static void lists_in_place(void) {
    for (int32_t rows = 5; rows < 2000; rows *= 17) {
        if (!kt_begin(0, "lists of %d rows", rows))
            continue;
        exchange_case c = {.s = {.experts = 33, .top_k = 5}, .total = rows, .held = 33};
        c.held_expert = c.expert = kt_output((size_t)rows * c.s.top_k, sizeof(int32_t));
        c.weight = kt_output(c.expert->count, sizeof(float));
        c.count = kt_output(c.held, sizeof(int32_t));
        c.slots = kt_output((size_t)c.held * rows, sizeof(int32_t));
        for (int32_t slot = c.s.top_k; slot < rows * c.s.top_k; slot++) {
            int32_t place = slot % c.s.top_k;
            ((int32_t *)c.expert->initial)[slot] = 8 * place + (place < c.s.top_k - 1 ? (int32_t)kt_below(8) : 0);
        }
        kt_run(queue_listing, check_listing, &c);
    }
}

static const load decoding = {"decoding", {{4, 4, 4, 4, 4, 4, 4, 4}}, {{4, 1, 0, 3, 4, 0, 2, 4}}};
static const load one_stream = {"one stream", {{1, 1, 1, 1, 1, 1, 1, 1}}, {{0, 0, 0, 0, 0, 1, 0, 0}}};
static const load idle = {"idle", {{2, 2, 2, 2, 2, 2, 2, 2}}, {{0}}};
static const load ragged = {"ragged", {{1, 70, 3, 1, 17, 1, 33, 2}}, {{0, 70, 3, 1, 17, 0, 33, 2}}};
static const load prefill = {"prefill", {{300, 1, 9, 257, 1, 64, 1, 5}}, {{300, 0, 9, 257, 1, 64, 0, 5}}};

static void payloads(void) {
    const load *loads[] = {&decoding, &one_stream, &idle, &ragged};
    const lt_dtype types[] = {LT_F32, LT_FP8, LT_NVFP4};
    for (size_t i = 0; i < LT_COUNT(loads); i++)
        for (size_t j = 0; j < LT_COUNT(types); j++)
            run_exchange((shape){208, 32, 24, 3, LT_BF16, .payload = types[j]}, loads[i]);
    run_exchange((shape){128, 32, 16, 4, LT_BF16, LT_FP8, .skewed = true}, &ragged);
    run_exchange((shape){128, 32, 16, 4, LT_BF16, .same_rows = true}, &decoding);
    run_exchange((shape){384, 32, 16, 4, LT_BF16, LT_FP8, .binary_scales = true}, &ragged);
}

static void quantised_experts(void) {
    for (lt_dtype weights = LT_FP8; weights <= LT_MXFP4; weights++) {
        run_exchange((shape){256, 128, 16, 4, .weights = weights}, &decoding);
        run_exchange((shape){256, 128, 16, 4, .weights = weights}, &prefill);
        run_exchange((shape){256, 128, 16, 4, weights, .skewed = true}, &prefill);
    }
}

static void published_rows(void) {
    run_exchange((shape){MAX_DIM, 128, 16, MAX_TOP_K, LT_FP8, .payload = LT_FP8}, &decoding);
    run_exchange((shape){MAX_DIM, 128, 16, MAX_TOP_K, LT_NVFP4, .payload = LT_NVFP4}, &decoding);
    run_exchange((shape){MAX_DIM, 128, 16, 6, .weights = LT_MXFP4, .skewed = true}, &decoding);
    run_exchange((shape){128, 32, MAX_EXPERTS, MAX_TOP_K, LT_BF16, .payload = LT_FP8}, &prefill);
}

/* ---- Experts divided by width, where every slot is live ---- */

enum { SUM_ROWS = 7, SUM_DIM = 1168, FIRST_EXTRA = -2, EXTRA_ROWS = 5 };

typedef struct sum_case {
    int32_t top_k;
    kt_buffer *expert, *results, *extra, *out;
} sum_case;

static void queue_sum(const void *context, lt_backend *backend) {
    const sum_case *c = context;
    kt_exchange_ops(backend)->combine(backend, &(lt_combine_params){SUM_ROWS,
                                                                    SUM_DIM,
                                                                    {.top_k = c->top_k, .expert = kt_at(c->expert, 0)},
                                                                    kt_at(c->results, 0),
                                                                    kt_at(c->extra, 0),
                                                                    FIRST_EXTRA,
                                                                    EXTRA_ROWS,
                                                                    kt_at(c->out, 0)});
}

static void sum_of_row(const void *context, const lt_backend *backend, int32_t row, int32_t part, double *want) {
    const sum_case *c = context;
    (void)backend;
    (void)part;
    for (int32_t i = 0; i < SUM_DIM; i++) {
        want[i] = row - FIRST_EXTRA < EXTRA_ROWS ? ((float *)c->extra->initial)[(row - FIRST_EXTRA) * SUM_DIM + i] : 0;
        for (int32_t j = 0; j < c->top_k; j++)
            want[i] += ((float *)c->results->initial)[(row * c->top_k + j) * SUM_DIM + i];
    }
}

static void check_sum(const void *context, const lt_backend *backend) {
    const sum_case *c = context;
    kt_check_rows(c, backend,
                  &(kt_rows){.what = "out",
                             .buffer = c->out,
                             .rows = SUM_ROWS,
                             .width = SUM_DIM,
                             .stride = SUM_DIM,
                             .formula = sum_of_row,
                             .bound = backend->is_gpu ? KT_BF16_BOUND : KT_FLOAT_BOUND});
}

static void all_picks(void) {
    for (sum_case c = {.top_k = 3}; c.top_k < LT_MAX_TOP_K_EXPERTS; c.top_k += 6) {
        if (!kt_begin(0, "combine %d slots", c.top_k))
            continue;
        c.expert = kt_input((size_t)SUM_ROWS * c.top_k, sizeof(int32_t));
        c.results = kt_input((size_t)SUM_ROWS * c.top_k * SUM_DIM, KT_ACT);
        c.extra = kt_input((size_t)EXTRA_ROWS * SUM_DIM, KT_ACT);
        c.out = kt_output((size_t)SUM_ROWS * SUM_DIM, KT_ACT);
        memset(c.expert->initial, 0, c.expert->count * sizeof(int32_t));
        kt_fill_normal(c.results->initial, c.results->count, 1);
        kt_fill_normal(c.extra->initial, c.extra->count, 1);
        kt_run(queue_sum, check_sum, &c);
    }
}

/* ---- The vocabulary. The last rank has none of it, and the one before only some. ---- */

enum { VOCAB = 2083, PART = 304, TOKENS = 37, TOKEN_DIM = 2064 };

typedef struct vocabulary_case {
    kt_buffer *token, *table, *found, *index, *parts, *logits;
} vocabulary_case;

static void queue_vocabulary(const void *context, lt_backend *backend) {
    const vocabulary_case *c = context;
    const lt_exchange_ops *ops = kt_exchange_ops(backend);
    for (size_t rank = 0; rank < RANKS; rank++) {
        lt_matrix table = {kt_at(c->table, rank * PART * TOKEN_DIM), NULL, LT_BF16, 1, PART, .cols = TOKEN_DIM};
        ops->look_up(backend, &(lt_look_up_params){TOKENS, kt_at(c->token, 0), table, (int32_t)rank * PART, false,
                                                   kt_at(c->found, rank * TOKENS * TOKEN_DIM), kt_at(c->index, 0)});
    }
    ops->join_logits(backend, &(lt_join_logits_params){TOKENS, PART, VOCAB, kt_at(c->parts, 0), kt_at(c->logits, 0)});
}

static void check_vocabulary(const void *context, const lt_backend *backend) {
    const vocabulary_case *c = context;
    (void)backend;
    for (size_t row = 0; row < TOKENS; row++) {
        size_t token = (size_t)((int32_t *)c->token->initial)[row];
        bool is_right = ((int32_t *)c->index->got)[row] == (int32_t)row;
        for (size_t rank = 0; rank < RANKS; rank++)
            for (size_t i = 0; i < TOKEN_DIM; i++)
                is_right &= ((uint16_t *)c->found->got)[(rank * TOKENS + row) * TOKEN_DIM + i] ==
                            (token / PART == rank ? ((uint16_t *)c->table->initial)[token * TOKEN_DIM + i] : 0);
        kt_expect(is_right, "the embedding of row %zu is wrong", row);
        for (size_t id = 0; id < VOCAB; id++)
            kt_expect(((float *)c->logits->got)[row * VOCAB + id] ==
                          ((float *)c->parts->initial)[(id / PART * TOKENS + row) * PART + id % PART],
                      "logit %zu of row %zu is wrong", id, row);
    }
}

static void vocabulary(void) {
    if (!kt_begin(0, "vocabulary"))
        return;
    vocabulary_case c;
    c.token = kt_input(TOKENS, sizeof(int32_t));
    c.table = kt_input((size_t)RANKS * PART * TOKEN_DIM, sizeof(uint16_t));
    c.found = kt_output((size_t)RANKS * TOKENS * TOKEN_DIM, sizeof(uint16_t));
    c.index = kt_output(TOKENS, sizeof(int32_t));
    c.parts = kt_vector((size_t)RANKS * TOKENS * PART, -9, 9);
    c.logits = kt_output((size_t)TOKENS * VOCAB, sizeof(float));
    kt_fill_stored(c.table->initial, LT_BF16, (size_t)VOCAB * TOKEN_DIM);
    static const int32_t edges[] = {0, PART - 1, PART, VOCAB - 1};
    for (size_t row = 0; row < TOKENS; row++)
        ((int32_t *)c.token->initial)[row] = row < LT_COUNT(edges) ? edges[row] : (int32_t)kt_below(VOCAB);
    kt_run(queue_vocabulary, check_vocabulary, &c);
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .experts = MAX_EXPERTS,
                            .top_k = MAX_TOP_K,
                            .hidden_dim = MAX_DIM,
                            .expert_dim = MAX_WIDTH});
    const struct CMUnitTest tests[] = {KT_TESTS(payloads),       KT_TESTS(lists_in_place), KT_TESTS(quantised_experts),
                                       KT_TESTS(published_rows), KT_TESTS(all_picks),      KT_TESTS(vocabulary)};
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}
