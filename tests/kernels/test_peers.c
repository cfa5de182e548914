/* Collectives over peer memory, between ranks that are streams of one GPU. Results must equal the reference bit for
 * bit. LATENT_TEST_SIZE=small runs a hundredth of the rounds. */
#include <errno.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/mhc.h"
#include "kernels/numbers.h"
#include "kernels/select/gpu.h"
#include "tests/unit/thread_ranks.h"

#include <cmocka.h>

enum { MOST_RANKS = 8, POOL_VALUES = 16 << 20, DEVICE_BYTES = POOL_VALUES, DELAY_BYTES = 4 << 20 };

static struct {
    int32_t ranks, replays, rounds;
    size_t most_values;                /* of one collective */
    uint16_t *pool[MOST_RANKS], *sums; /* each rank's random values, and their sums */
    uint16_t *own_results[MOST_RANKS]; /* of an operation without its all-reduce */
} world;

/* ---- The reference ---- */

static uint16_t sum_of(uint16_t *const *values, size_t at, unsigned ranks) {
    float sum[MOST_RANKS];
    for (int32_t rank = 0; rank < MOST_RANKS; rank++)
        sum[rank] = ranks >> rank & 1 ? lt_from_bf16(values[rank][at]) : -0.0F;
    for (int32_t step = 1; step < MOST_RANKS; step *= 2)
        for (int32_t i = 0; i < MOST_RANKS; i += 2 * step)
            sum[i] += sum[i + step];
    return isnan(sum[0]) ? 0x7FFF : lt_to_bf16(sum[0]);
}

static unsigned all_ranks(void) {
    return (1U << world.ranks) - 1;
}

/* Runs of 16 values: any bits, ordinary numbers, and the same special value on every rank. */
static uint16_t draw_value(int32_t rank, size_t at) {
    static const uint16_t special[] = {0x8000, 0xFFFF, 0x0000, 0x7F80, 0xFF80, 0x7FC0, 0x0001, 0x8001};
    uint64_t bits = lt_mix64(at * MOST_RANKS + rank), kind = lt_mix64(at / 16) % 16;
    return kind < 4 ? (uint16_t)bits : kind < 8 ? special[(at / 16) % 8] : (uint16_t)(0x3C00 | (bits & 0x83FF));
}

/* ---- Ranks ---- */

typedef struct memory {
    lt_backend *backend;
    lt_group *group;
    uint16_t *device, *host;
    void *delay;
} memory;

static void drain(const memory *m) {
    lt_error error;
    if (lt_drain(m->backend, &error) < 0) {
        print_error("%s\n", error.message);
        lt_group_abort(m->group);
    }
}

/* Whatever may make a thread wait for the whole GPU is done by all before any rank's kernels wait for another's. */
static bool meet(const memory *m) {
    char nothing[MOST_RANKS] = {0};
    drain(m);
    return m->group->share(m->group, nothing, 1, NULL) == 0;
}

static memory connect_rank(const thread_rank *rank) {
    lt_backend *backend = rank->backend;
    const lt_op_limits limits = {.rows = 64, .matrix_cols = 1024, .hidden_dim = 4096};
    rank->group->collectives->connect(rank->group, &(lt_connect_log){0}, NULL);
    backend->device->bind_workspace(
        backend, &limits, backend->device->allocate(backend, backend->device->workspace_bytes(backend, &limits)));
    return (memory){backend, rank->group, backend->device->allocate(backend, DEVICE_BYTES),
                    backend->device->allocate_staging(backend, DEVICE_BYTES),
                    backend->device->allocate(backend, DELAY_BYTES)};
}

static void release(const memory *m) {
    meet(m);
    m->backend->device->release_staging(m->backend, m->host);
}

static bool put(const memory *m, const uint16_t *values, size_t count) {
    memmove(m->host, values, sizeof *values * count);
    m->backend->device->copy_in(m->backend, m->device, m->host, sizeof *values * count);
    return meet(m);
}

static void get(const memory *m, size_t count) {
    meet(m);
    m->backend->device->copy_out(m->backend, m->host, m->device, sizeof *m->host * count);
    drain(m);
}

static void open_ranks(thread_rank *ranks, int32_t count, lt_backend_options options) {
    options.collectives = LT_COLLECTIVES_PEER;
    options.peer_timeout_ms = options.peer_timeout_ms ? options.peer_timeout_ms : 5000;
    if (thread_ranks_open(ranks, count, lt_cuda_open, options) == -ENODEV)
        skip();
    for (int32_t rank = 0; rank < MOST_RANKS && !world.sums; rank++) {
        assert_non_null(world.pool[rank] = malloc(sizeof(uint16_t) * POOL_VALUES));
        for (size_t i = 0; i < POOL_VALUES; i++)
            world.pool[rank][i] = draw_value(rank, i);
    }
    assert_non_null(world.sums = world.sums ? world.sums : malloc(sizeof(uint16_t) * POOL_VALUES));
    world.ranks = count;
}

static void run_ranks(int32_t count, bool is_portable, void (*run)(thread_rank *), bool needs_sums) {
    thread_rank ranks[MOST_RANKS];
    open_ranks(ranks, count, (lt_backend_options){.portable_kernels = is_portable});
    for (size_t i = 0; i < POOL_VALUES && needs_sums; i++)
        world.sums[i] = sum_of(world.pool, i, all_ranks());
    thread_ranks_start(ranks, count, run, -1);
    thread_ranks_join(ranks, count);
    for (int32_t i = 0; i < count; i++)
        if (ranks[i].status || !ranks[i].is_right)
            fail_msg("rank %d of %d: %s", i, count, ranks[i].status ? ranks[i].error.message : "wrong results");
    thread_ranks_close(ranks, count);
}

/* ---- Many rounds ---- */

/* One collective of a graph, on `count` values of its own. */
typedef struct planned_round {
    lt_collective kind;
    size_t count, width;
    lt_rank_rows rows;
} planned_round;

/* Most are all-reduces, and most are small. The others have uneven rows, with none on some ranks. */
static planned_round plan_round(int32_t index) {
    uint64_t bits = lt_mix64(index + 1);
    size_t most = world.most_values >> (bits % 16 ? 4 + bits / 16 % 6 : 0), count = 8 + (bits >> 16) % most;
    planned_round r = {.kind = index % 16 < LT_COLLECTIVES ? index % 16 : LT_ALL_REDUCE};
    if (r.kind == LT_ALL_REDUCE || r.kind == LT_BROADCAST) {
        r.count = LT_ROUND_UP(r.kind == LT_BROADCAST ? count / 8 + 1 : count, bits >> 62 ? 256 : 8);
        return r;
    }
    r.width = LT_ROUND_UP(count / 16 + 1, 8);
    for (int32_t rank = 0; rank < world.ranks; rank++)
        r.rows.of[rank] = (int32_t)(lt_mix64(bits + rank) % 4) + (rank == index % world.ranks);
    r.count = r.width * lt_rows_before(&r.rows, world.ranks);
    return r;
}

/* A kernel of random length holds the rank back before some of them. Returns how many values they take. */
static size_t queue_rounds(const memory *m) {
    const lt_collectives *calls = m->group->collectives;
    size_t at = 0;
    for (int32_t i = 0; i < world.rounds; i++) {
        planned_round r = plan_round(i);
        const lt_spread_rows spread = {.data = m->device + at, .rows = r.rows, .row_bytes = sizeof(uint16_t) * r.width};
        uint64_t bits = lt_mix64((uint64_t)i * MOST_RANKS + m->group->rank);
        if (bits % 16 == 0)
            m->group->ops->repeat(m->backend, &(lt_repeat_params){m->delay, 4096, (bits >> 8) % DELAY_BYTES / 16 * 16});
        if (r.kind == LT_ALL_REDUCE)
            calls->all_reduce(m->group, spread.data, r.count, false);
        else if (r.kind == LT_BROADCAST)
            calls->broadcast(m->group, spread.data, sizeof(uint16_t) * r.count);
        else if (r.kind == LT_ALL_GATHER)
            calls->all_gather(m->group, &spread);
        else
            calls->reduce_scatter(m->group, &spread, (char *)spread.data + lt_bytes_before(&spread, m->group->rank));
        at += r.count;
    }
    return at;
}

static bool has_results(const memory *m, size_t offset) {
    bool is_right = true;
    size_t at = 0;
    for (int32_t i = 0; i < world.rounds; i++) {
        planned_round r = plan_round(i);
        for (int32_t rank = 0; rank < (r.width ? world.ranks : 1); rank++) {
            size_t count = r.width ? r.width * r.rows.of[rank] : r.count;
            const uint16_t *want = r.kind == LT_BROADCAST || r.kind == LT_ALL_GATHER ? world.pool[rank] : world.sums;
            if (r.kind != LT_REDUCE_SCATTER || rank == m->group->rank)
                is_right &= memcmp(m->host + at, want + offset + at, sizeof *want * count) == 0;
            at += count;
        }
    }
    return is_right;
}

/* Each replay has other data. Some are not replays, so that rounds in and out of graphs follow each other. */
static void replay_rounds(thread_rank *rank) {
    const memory m = connect_rank(rank);
    const lt_device_calls *device = m.backend->device;
    lt_graph *graph = NULL;
    device->begin_graph(m.backend);
    size_t count = queue_rounds(&m);
    rank->is_right = device->end_graph(m.backend, &graph, NULL) == 0 && count <= DEVICE_BYTES / sizeof(uint16_t);
    for (int32_t replay = 0; replay < world.replays && graph; replay++) {
        size_t offset = lt_mix64(replay) % (POOL_VALUES - count);
        if (!put(&m, world.pool[m.group->rank] + offset, count))
            break;
        usleep(lt_mix64((uint64_t)replay * MOST_RANKS + m.group->rank) % 200);
        if (replay % 100 == 3)
            queue_rounds(&m);
        else
            device->launch_graph(m.backend, graph);
        get(&m, count);
        rank->is_right &= has_results(&m, offset);
    }
    release(&m);
    device->free_graph(m.backend, graph);
}

/* The kernels of all ranks must fit the GPU together, which with PDL includes those that wait for their turn. */
static void eight_ranks_get_the_reference_over_a_million_rounds(void **state) {
    (void)state;
    const char *size = getenv("LATENT_TEST_SIZE");
    world.rounds = 1001;
    world.replays = size && strcmp(size, "small") == 0 ? 10 : 1000;
    world.most_values = 48 << 10;
    run_ranks(8, false, replay_rounds, true);
}

static void any_number_of_ranks_gets_it_for_larger_tensors(void **state) {
    (void)state;
    world.rounds = 200;
    world.replays = 10;
    for (int32_t ranks = 2; ranks <= MOST_RANKS; ranks += ranks < 4 ? 1 : 2) {
        world.most_values = (640 << 10) / ranks;
        run_ranks(ranks, true, replay_rounds, true);
    }
}

/* ---- Hints ---- */

enum { EXPERTS = 21, ROUTED_DIM = 272, TOP_K = 3 };

static int32_t expert_of(int32_t row, int32_t slot) {
    return row % 7 == 5 ? -1 : (int32_t)(lt_mix64((uint64_t)row * TOP_K + slot) % EXPERTS);
}

static unsigned homes_of(int32_t row, const lt_rank_rows *experts) {
    unsigned homes = 0;
    for (int32_t slot = 0; slot < TOP_K; slot++)
        for (int32_t rank = 0; rank < world.ranks; rank++)
            homes |= ((unsigned)(expert_of(row, slot) - lt_rows_before(experts, rank)) < (unsigned)experts->of[rank])
                     << rank;
    return homes;
}

/* Packets come first in the buffer, and the rows for the reduce-scatter after them. */
static void follow_hints(thread_rank *rank) {
    const memory m = connect_rank(rank);
    const lt_expert_homes homes = {m.device, {LT_BF16, ROUTED_DIM, TOP_K, false}, {{3, 3, 3, 3, 3, 2, 2, 2}}};
    const lt_rank_rows rows = {{5, 1, 0, 9, 2, 7, 1, 4}};
    int32_t own = m.group->rank, total = lt_rows_before(&rows, world.ranks), first = lt_rows_before(&rows, own);
    size_t width = lt_packet_bytes(homes.packet) / sizeof(uint16_t), packets = total * width;
    size_t count = packets + (size_t)total * ROUTED_DIM;
    memcpy(m.host, world.pool[own], sizeof *m.host * count);
    for (int32_t i = first * TOP_K; i < (first + rows.of[own]) * TOP_K; i++)
        ((int32_t *)(m.host + i / TOP_K * width + ROUTED_DIM))[i % TOP_K] = expert_of(i / TOP_K, i % TOP_K);
    put(&m, m.host, count);
    lt_spread_rows spread = {.data = m.device, .rows = rows, .row_bytes = sizeof(uint16_t) * width, .homes = &homes};
    m.group->collectives->all_gather(m.group, &spread);
    spread = (lt_spread_rows){m.device + packets, rows, sizeof(uint16_t) * ROUTED_DIM, .homes = &homes};
    m.group->collectives->reduce_scatter(m.group, &spread, (char *)spread.data + lt_bytes_before(&spread, own));
    get(&m, count);

    rank->is_right = true;
    for (int32_t row = 0, from = 0; row < total; row++) {
        while (row >= lt_rows_before(&rows, from + 1))
            from++;
        unsigned wanted = homes_of(row, &homes.experts);
        const uint16_t *packet = m.host + row * width, *want = world.pool[wanted >> own & 1 ? from : own] + row * width;
        rank->is_right &= memcmp(packet, want, sizeof *want * ROUTED_DIM) == 0;
        for (int32_t slot = 0; slot < TOP_K; slot++)
            rank->is_right &= ((const int32_t *)(packet + ROUTED_DIM))[slot] == expert_of(row, slot);
        for (size_t i = 0, at = packets + (size_t)row * ROUTED_DIM; i < ROUTED_DIM && from == own; i++)
            rank->is_right &= m.host[at + i] == sum_of(world.pool, at + i, wanted | 1U << own);
    }

    put(&m, world.pool[own], count);
    m.group->collectives->all_gather(m.group, &(lt_spread_rows){m.device, lt_rows_alike(1), 4, .only_to_rank_0 = true});
    get(&m, count);
    for (int32_t i = 0; i < 2 * world.ranks; i++)
        rank->is_right &= m.host[i] == world.pool[own ? own : i / 2][i];
    release(&m);
}

static void rows_go_only_to_the_ranks_that_need_them(void **state) {
    (void)state;
    run_ranks(8, false, follow_hints, false);
}

/* ---- Dispatch and combine within their collectives ---- */

/* Where things lie in the buffer, in values. All before ROUTING is output. */
enum {
    WIDE_DIM = 2320,
    PACKETS = 0,
    SUMS = 1 << 17,
    ROUTING = 1 << 18,
    COMBINED = 2 << 18,
    RESULTS = 3 << 18,
    END = 1 << 20
};

/* Runs the exchange as two kernels or as four. */
static bool queue_exchange(const memory *m, lt_packet packet, bool has_homes, bool is_fused) {
    const lt_collectives *calls = m->group->collectives;
    const lt_expert_homes homes = {m->device + PACKETS, packet, {{3, 3, 3, 3, 3, 2, 2, 2}}};
    const lt_rank_rows rows = {{5, 1, 1, 9, 2, 7, 1, 4}};
    int32_t own = m->group->rank, first = lt_rows_before(&rows, own), *expert = (int32_t *)(m->device + ROUTING);
    const lt_spread_rows packets = {m->device + PACKETS, rows, lt_packet_bytes(packet),
                                    .homes = has_homes ? &homes : NULL};
    const lt_spread_rows sums = {m->device + COMBINED, rows, sizeof(uint16_t) * WIDE_DIM, .homes = packets.homes};
    const lt_dispatch_params dispatch = {
        rows.of[own],
        m->device + RESULTS,
        {EXPERTS, TOP_K, expert + first * TOP_K, .weight = (float *)(m->device + RESULTS)},
        packet,
        (char *)packets.data + lt_bytes_before(&packets, own),
        1};
    const lt_combine_params combine = {lt_rows_before(&rows, world.ranks),
                                       WIDE_DIM,
                                       {.top_k = TOP_K, .expert = expert, .ep_size = has_homes},
                                       m->device + RESULTS,
                                       m->device + SUMS,
                                       first,
                                       rows.of[own],
                                       sums.data};
    if (is_fused)
        return calls->dispatch_and_gather(m->group, &dispatch, &packets) &&
               calls->combine_and_scatter(m->group, &combine, &sums, m->device + SUMS);
    m->group->ops->dispatch(m->backend, &dispatch);
    calls->all_gather(m->group, &packets);
    m->group->ops->combine(m->backend, &combine);
    calls->reduce_scatter(m->group, &sums, m->device + SUMS);
    return true;
}

static void compare_exchanges(thread_rank *rank) {
    static const lt_dtype types[] = {LT_BF16, LT_FP8, LT_NVFP4};
    const memory m = connect_rank(rank);
    uint16_t *unfused = m.host + END;
    rank->is_right = true;
    for (int32_t turn = 0; turn < 12; turn++) {
        bool is_fused = turn % 2;
        for (size_t i = 0; i < END; i++)
            m.host[i] = (uint16_t)(0x3C00 | (lt_mix64(i * MOST_RANKS + m.group->rank) & 0x83FF));
        for (int32_t i = 0; i < 100 * TOP_K; i++)
            ((int32_t *)(m.host + ROUTING))[i] = expert_of(i / TOP_K, i % TOP_K);
        put(&m, m.host, END);
        uint64_t launched = m.backend->kernels_launched;
        rank->is_right &=
            queue_exchange(&m, (lt_packet){types[turn / 4], WIDE_DIM, TOP_K, false}, turn / 2 % 2, is_fused);
        rank->is_right &= m.backend->kernels_launched - launched == (is_fused ? 2 : 4);
        get(&m, ROUTING);
        if (is_fused)
            rank->is_right &= memcmp(unfused, m.host, sizeof *unfused * ROUTING) == 0;
        memcpy(unfused, m.host, sizeof *unfused * ROUTING);
    }
    release(&m);
}

/* Without PDL, since the blocks that would wait for their turn leave no room for those of all eight ranks. */
static void dispatch_and_combine_give_the_same_bits_with_their_collectives_inside(void **state) {
    (void)state;
    run_ranks(8, true, compare_exchanges, false);
}

/* ---- All-reduces within other kernels ---- */

enum { RESULT_VALUES = 128 << 10, INPUT_VALUES = 4 << 20, ROUTED_SLOTS = 4 };

typedef struct producer {
    enum { LINEAR, COMBINE, COMBINE_FEW } kind;
    int32_t rows, width;
    bool is_fused;
} producer;

/* Rank 1's K is one that the GEMV refuses, so it meets the others from a kernel of its own. */
static void queue_producer(const memory *m, const producer *p) {
    uint16_t *x = m->device + RESULT_VALUES;
    int32_t k = m->group->rank == 1 ? 80 : 512;
    if (p->kind == LINEAR)
        m->backend->ops->linear(m->backend, &(lt_linear_params){.rows = p->rows,
                                                                .weight = {x, NULL, LT_BF16, 1, p->width, k},
                                                                .x = x,
                                                                .x_stride = k,
                                                                .out = m->device,
                                                                .out_stride = p->width});
    else
        m->group->ops->combine(
            m->backend, &(lt_combine_params){
                            .rows = p->rows,
                            .dim = p->width,
                            .routing = {.top_k = ROUTED_SLOTS, .ep_size = p->kind == COMBINE_FEW, .expert = m->delay},
                            .results = x,
                            .out = m->device});
}

static void run_producers(thread_rank *rank) {
    static const producer producers[] = {
        {LINEAR, 1, 128, true},     {LINEAR, 1, 200, true},       {LINEAR, 2, 256, true},
        {LINEAR, 3, 1024, true},    {LINEAR, 4, 200, true},       {LINEAR, 5, 256, false},
        {COMBINE, 1, 1032, true},   {COMBINE, 20, 1024, true},    {COMBINE, 36, 2304, true},
        {COMBINE, 32, 2568, false}, {COMBINE_FEW, 3, 2048, true}, {COMBINE_FEW, 36, 2304, true}};
    const memory m = connect_rank(rank);
    int32_t own = m.group->rank;
    for (size_t i = 0; i < INPUT_VALUES; i++)
        m.host[i] = (uint16_t)(0x3C00 | (lt_mix64(i * MOST_RANKS + own) & 0x83FF));
    put(&m, m.host, INPUT_VALUES);
    world.own_results[own] = m.host + RESULT_VALUES;
    rank->is_right = true;
    for (const producer *p = producers; p < producers + LT_COUNT(producers); p++) {
        size_t count = (size_t)p->rows * p->width;
        uint64_t launches[2];
        for (int32_t sums = 0; sums < 2; sums++) {
            meet(&m);
            launches[sums] = m.backend->kernels_launched;
            queue_producer(&m, p);
            if (sums)
                m.group->collectives->all_reduce(m.group, m.device, count, false);
            m.backend->device->fill(m.backend, m.device, 0, 0); /* ends the record */
            launches[sums] = m.backend->kernels_launched - launches[sums];
            get(&m, count);
            if (!sums)
                memcpy(world.own_results[own], m.host, sizeof *m.host * count);
        }
        bool is_hopper = m.backend->device->describe(m.backend).sm90, is_right = true;
        if (own != 1 && (is_hopper || p->kind != LINEAR))
            is_right = launches[1] == launches[0] + !p->is_fused;
        for (size_t i = 0; i < count; i++)
            is_right &= m.host[i] == sum_of(world.own_results, i, all_ranks());
        if (!is_right)
            print_error("producer %td on rank %d: %d kernels\n", p - producers, own, (int)launches[1]);
        rank->is_right &= is_right;
    }
    release(&m);
}

static void the_kernel_that_makes_the_values_also_sums_them(void **state) {
    (void)state;
    run_ranks(4, false, run_producers, false);
}

typedef struct consumer {
    int32_t rows, width;
    bool is_mhc, is_fused;
} consumer;

/* The tensors lie NORM_PLACE values apart: the addend, the residual, two results, and the weights. */
enum { NORM_PLACE = 384 << 10, NORM_RESULTS = 4 * NORM_PLACE };

static void queue_consumer(const memory *m, const consumer *c) {
    uint16_t *residual = m->device + NORM_PLACE, *out = residual + NORM_PLACE, *next = out + NORM_PLACE;
    float *weights = (float *)(m->device + NORM_RESULTS);
    const lt_mhc_mix_params mix = {.rows = c->rows,
                                   .state = {c->width, residual, m->device, .addend_count = 1},
                                   .weights = {weights, weights, weights},
                                   .norm_weight = weights,
                                   .eps = 1e-6F,
                                   .mhc_eps = 1e-6F,
                                   .iterations = 20,
                                   .next = (lt_mhc_update *)next,
                                   .out = out};
    if (c->is_mhc)
        m->backend->ops->mhc_mix(m->backend, &mix);
    else
        m->backend->ops->add_norm(m->backend, &(lt_add_norm_params){.rows = c->rows,
                                                                    .dim = c->width,
                                                                    .residual = (float *)residual,
                                                                    .addends = m->device,
                                                                    .addend_count = 1,
                                                                    .weight = weights,
                                                                    .eps = 1e-6F,
                                                                    .out = out});
    m->backend->device->fill(m->backend, m->device, 0, 0); /* ends the record */
}

/* The addend and the residual must be the same bits. The norm's sums are taken in another order. */
static bool are_norms_alike(const uint16_t *a, const uint16_t *b, size_t count) {
    bool is_right = memcmp(a, b, sizeof *a * 2 * NORM_PLACE) == 0;
    for (size_t i = 2 * (size_t)NORM_PLACE; count > 0; i++, count--)
        is_right &= fabsf(lt_from_bf16(a[i]) - lt_from_bf16(b[i])) <= fabsf(lt_from_bf16(a[i])) / 64 + 1e-3F;
    return is_right;
}

/* Rank 1 keeps its all-reduce apart, as the others do in the first turn. */
static void run_consumers(thread_rank *rank) {
    static const consumer consumers[] = {{1, 128, false, true},   {9, 200, false, true},    {9, 7168, false, true},
                                         {33, 2560, false, true}, {32, 2568, false, false}, {5, 200, true, true},
                                         {13, 1024, true, true},  {35, 2560, true, true},   {32, 2568, true, false}};
    const memory m = connect_rank(rank);
    uint16_t *apart = m.host + INPUT_VALUES;
    bool is_hopper = m.backend->device->describe(m.backend).sm90;
    rank->is_right = true;
    for (const consumer *c = consumers; c < consumers + LT_COUNT(consumers); c++) {
        if (is_hopper && c->is_mhc && c->rows > 16) /* under PDL the ranks' blocks would not all fit on one GPU */
            continue;
        size_t count = (size_t)c->rows * c->width;
        uint64_t launches[2];
        for (int32_t turn = 0; turn < 2; turn++) {
            memcpy(apart, m.host, sizeof *apart * NORM_RESULTS);
            for (size_t i = 0; i < NORM_RESULTS + 2 * NORM_PLACE; i++)
                m.host[i] = (uint16_t)(0x3C00 | (lt_mix64(i * MOST_RANKS + m.group->rank) & 0x83FF));
            put(&m, m.host, NORM_RESULTS + 2 * NORM_PLACE);
            launches[turn] = m.backend->kernels_launched;
            m.group->collectives->all_reduce(m.group, m.device, count, false);
            if (turn == 0 || m.group->rank == 1)
                m.backend->device->fill(m.backend, m.device, 0, 0);
            queue_consumer(&m, c);
            launches[turn] = m.backend->kernels_launched - launches[turn];
            get(&m, NORM_RESULTS);
        }
        bool is_fused = c->is_fused && m.group->rank != 1 && (is_hopper || c->is_mhc);
        if (launches[1] + is_fused != launches[0] || !are_norms_alike(apart, m.host, count)) {
            print_error("consumer %td on rank %d: %d kernels\n", c - consumers, m.group->rank, (int)launches[1]);
            rank->is_right = false;
        }
    }
    release(&m);
}

static void the_kernel_that_adds_them_to_the_residual_sums_them_otherwise(void **state) {
    (void)state;
    run_ranks(4, false, run_consumers, false);
    run_ranks(4, true, run_consumers, false);
}

/* ---- Failures ---- */

/* The last rank connects, and then does nothing. */
static void wait_in_vain(thread_rank *rank) {
    const memory m = connect_rank(rank);
    meet(&m);
    if (m.group->rank < world.ranks - 1)
        m.group->collectives->all_reduce(m.group, m.device, 1024, false);
    else if (m.backend->options.peer_timeout_ms > 1000 && usleep(50000) == 0)
        lt_group_abort(m.group);
    if (m.group->rank == 0 && m.backend->options.peer_timeout_ms > 1000) {
        m.backend->device->set_fence(m.backend, 0);
        m.group->share(m.group, m.host, 1, NULL);
    }
    drain(&m);
    m.backend->device->release_staging(m.backend, m.host);
}

static void a_wait_ends_at_its_deadline_or_when_the_peer_is_lost(void **state) {
    (void)state;
    for (int32_t is_lost = 0; is_lost < 2; is_lost++) {
        thread_rank ranks[2];
        open_ranks(ranks, 2, (lt_backend_options){.peer_timeout_ms = is_lost ? 3600000 : 200});
        thread_ranks_start(ranks, 2, wait_in_vain, -1);
        thread_ranks_join(ranks, 2);
        assert_string_equal(ranks[0].error.message,
                            is_lost ? "rank 0 has lost rank 1" : "the GPU of rank 0 has waited 0.2 s for another rank");
        thread_ranks_close(ranks, 2);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_go_only_to_the_ranks_that_need_them),
        cmocka_unit_test(dispatch_and_combine_give_the_same_bits_with_their_collectives_inside),
        cmocka_unit_test(the_kernel_that_makes_the_values_also_sums_them),
        cmocka_unit_test(the_kernel_that_adds_them_to_the_residual_sums_them_otherwise),
        cmocka_unit_test(a_wait_ends_at_its_deadline_or_when_the_peer_is_lost),
        cmocka_unit_test(any_number_of_ranks_gets_it_for_larger_tensors),
        cmocka_unit_test(eight_ranks_get_the_reference_over_a_million_rounds),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    /* Ranks wait for each other, so each needs a hardware queue, and none may stop the GPU to load a kernel. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
