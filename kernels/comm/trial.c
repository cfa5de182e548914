/* A collective goes one way or the other by the buffer that it is given, and by links->peer_bytes. */
#include "kernels/comm/trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "kernels/numbers.h"

/* Sizes double from one row of V3's residual stream in BF16. */
enum { LEAST_BYTES = 14 << 10, SIZES = 10, MOST_BYTES = LEAST_BYTES << (SIZES - 1) };

_Static_assert((size_t)MOST_BYTES <= LT_LEAST_REGISTERED_BYTES, "the trial must fit a window");

/* A batch of random collectives is compared so many times, and one of equal ones is timed. */
enum { BATCH = 32, COMPARISONS = 16, TIMINGS = 3 };
/* Ranks that share a GPU take turns at it, so each of their collectives lasts milliseconds. */
enum { SHARED_BATCH = 2, SHARED_COMPARISONS = 8, SHARED_TIMINGS = 1 };

static const lt_collective tried[] = {LT_ALL_REDUCE, LT_ALL_GATHER, LT_REDUCE_SCATTER};

enum { PLAIN, TRIED, WAYS };

typedef struct way {
    char *device; /* [MOST_BYTES] */
    size_t peer_bytes[LT_COLLECTIVES];
} way;

typedef struct trial {
    lt_links *links;
    lt_group *group;
    lt_backend *backend;
    bool is_of_peers;
    const int *failure;                /* or NULL */
    size_t most_bytes[LT_COLLECTIVES]; /* that the tried way takes */
    way ways[WAYS];
    char *device;             /* the chosen way's */
    char (*host)[MOST_BYTES]; /* [1 + WAYS]: the input, and each way's results */
    int32_t batch, comparisons, timings;
    size_t faster_up_to[LT_COLLECTIVES]; /* the largest size at which the tried way was */
} trial;

static void choose(trial *t, int32_t index) {
    t->device = t->ways[index].device;
    memcpy(t->links->peer_bytes, t->ways[index].peer_bytes, sizeof t->links->peer_bytes);
}

/* The greatest of all ranks' values; infinity if the group has broken. */
static double greatest(const trial *t, double own) {
    double all[LT_MAX_RANKS] = {0};
    all[t->group->rank] = own;
    if (t->group->share(t->group, all, sizeof *all, NULL) < 0)
        return INFINITY;
    for (int32_t rank = 0; rank < t->group->ranks; rank++)
        own = fmax(own, all[rank]);
    return own;
}

static bool has_failed(const trial *t, bool is_well) {
    return greatest(t, !is_well || (t->failure && __atomic_load_n(t->failure, __ATOMIC_SEQ_CST))) > 0 || !is_well;
}

/* On about `bytes` at `at`. A reduce-scatter puts its sums at `out`. */
static void queue(const trial *t, lt_collective collective, size_t at, size_t bytes, size_t out) {
    lt_group *group = t->group;
    const lt_spread_rows spread = {
        .data = t->device + at, .rows = lt_rows_alike(1), .row_bytes = bytes / group->ranks / 16 * 16};
    if (collective == LT_ALL_REDUCE)
        group->collectives->all_reduce(group, spread.data, bytes / lt_dtype_bytes(t->backend->act), false);
    else if (collective == LT_BROADCAST)
        group->collectives->broadcast(group, spread.data, bytes);
    else if (collective == LT_ALL_GATHER)
        group->collectives->all_gather(group, &spread);
    else
        group->collectives->reduce_scatter(group, &spread, t->device + out);
}

/* ---- Comparing ---- */

/* Whole numbers from -15 to 16, whose sums are exact in any order. */
static void draw_values(const trial *t, uint64_t seed, size_t bytes) {
    size_t count = bytes / lt_dtype_bytes(t->backend->act);
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++, bits >>= 5) {
        bits = i % 8 ? bits : lt_mix64(seed + i);
        float value = (float)(bits % 32) - 15;
        if (t->backend->act == LT_BF16)
            ((uint16_t *)t->host[0])[i] = lt_to_bf16(value);
        else
            ((float *)t->host[0])[i] = value;
    }
}

/* Collectives of every kind and of random sizes, with nothing between them, each on its own part of the buffer. What
 * a reduce-scatter may overwrite is cleared afterwards. Without `runs` it only gives the bytes that they take. */
static size_t queue_batch(const trial *t, int32_t comparison, bool runs) {
    /* A broadcast has the least room, since all of it is one rank's part. */
    size_t most = LT_MIN((size_t)MOST_BYTES / 2 / t->batch, t->most_bytes[LT_BROADCAST]), used = 0;
    for (int32_t clears = 0; clears < 2; clears++) {
        used = 0;
        for (int32_t i = comparison * t->batch; i < (comparison + 1) * t->batch; i++) {
            uint64_t bits = lt_mix64(i + 1);
            size_t bytes = LT_ROUND_UP(1 + bits % (most >> (bits >> 62)), 256);
            lt_collective collective = i % LT_COLLECTIVES;
            if (runs && !clears)
                queue(t, collective, used, bytes, used + bytes);
            else if (runs && collective == LT_REDUCE_SCATTER)
                t->backend->device->fill(t->backend, t->device + used, 0, bytes);
            used += bytes << (collective == LT_REDUCE_SCATTER);
        }
    }
    return used;
}

static const char *compare(trial *t) {
    const lt_device_calls *device = t->backend->device;
    for (int32_t comparison = 0; comparison < t->comparisons; comparison++) {
        size_t bytes = queue_batch(t, comparison, false);
        draw_values(t, lt_mix64((uint64_t)comparison * LT_MAX_RANKS + t->group->rank), bytes);
        for (int32_t i = 0; i < WAYS; i++) {
            choose(t, i);
            device->copy_in(t->backend, t->device, t->host[0], bytes);
            queue_batch(t, comparison, true);
            device->copy_out(t->backend, t->host[1 + i], t->device, bytes);
        }
        if (has_failed(t, lt_drain(t->backend, NULL) == 0))
            return "what a GPU wrote to another's memory did not arrive";
        if (has_failed(t, memcmp(t->host[1 + PLAIN], t->host[1 + TRIED], bytes) == 0))
            return t->is_of_peers ? "peer memory gave other results" : "it gave other results";
    }
    return NULL;
}

/* ---- Timing ---- */

/* The microseconds of one collective in a graph, on the slowest rank. The first run lines the ranks up. */
static double time_us(const trial *t, lt_collective collective, size_t bytes) {
    const lt_device_calls *device = t->backend->device;
    size_t own = bytes / t->group->ranks / 16 * 16 * t->group->rank;
    lt_graph *graph = NULL;
    double least_us = INFINITY;
    for (int32_t run = 0; run <= t->timings; run++) {
        int64_t start_us = lt_monotonic_us();
        if (!graph && device->begin_graph)
            device->begin_graph(t->backend);
        for (int32_t i = 0; !graph && i < t->batch; i++)
            queue(t, collective, 0, bytes, own);
        if (!graph && device->begin_graph && device->end_graph(t->backend, &graph, NULL) < 0)
            break;
        if (graph)
            device->launch_graph(t->backend, graph);
        if (lt_drain(t->backend, NULL) == 0 && run > 0)
            least_us = fmin(least_us, (double)(lt_monotonic_us() - start_us) / t->batch);
    }
    if (graph)
        device->free_graph(t->backend, graph);
    return greatest(t, least_us);
}

static void time_by_size(trial *t, lt_collective collective, const lt_connect_log *log) {
    char figures[SIZES * 48] = "", line[sizeof figures + 160];
    size_t used = 0, *limit = &t->faster_up_to[collective];
    for (size_t bytes = LEAST_BYTES; bytes <= LT_MIN(t->most_bytes[collective], MOST_BYTES); bytes *= 2) {
        double us[WAYS];
        for (int32_t i = 0; i < WAYS; i++) {
            choose(t, i);
            us[i] = time_us(t, collective, bytes);
        }
        *limit = us[TRIED] < us[PLAIN] ? bytes : *limit;
        used += (size_t)snprintf(figures + used, sizeof figures - used, "%s%zu: %.1f/%.1f", used ? ", " : "",
                                 bytes >> 10, us[TRIED], us[PLAIN]);
    }
    const char *name = lt_name_of_collective(collective);
    if (t->is_of_peers)
        snprintf(line, sizeof line, "collectives: %s over peer memory up to %zu KiB; by KiB, us with it/with NCCL: %s",
                 name, *limit >> 10, figures);
    else
        snprintf(line, sizeof line, "symmetric memory: NCCL's %s by KiB, us with it/without: %s", name, figures);
    if (log->line && t->group->rank == 0)
        log->line(log->context, line);
}

/* ---- A trial ---- */

static const char *compare_and_time(trial *t, const lt_connect_log *log) {
    uint8_t devices[LT_MAX_RANKS][sizeof t->backend->uuid] = {0};
    memcpy(devices[t->group->rank], t->backend->uuid, sizeof *devices);
    bool is_shared = t->group->share(t->group, devices, sizeof *devices, NULL) == 0 &&
                     memcmp(devices[0], devices[1], sizeof *devices) == 0;
    t->batch = is_shared ? SHARED_BATCH : BATCH;
    t->comparisons = is_shared ? SHARED_COMPARISONS : COMPARISONS;
    t->timings = is_shared ? SHARED_TIMINGS : TIMINGS;
    if (has_failed(t, t->ways[PLAIN].device && t->host))
        return "there is no memory for its trial";
    const char *objection = compare(t);
    for (int32_t i = 0; i < WAYS; i++)
        t->backend->device->fill(t->backend, t->ways[i].device, 0, MOST_BYTES);
    if (objection)
        return objection;
    for (size_t i = 0; i < LT_COUNT(tried); i++)
        time_by_size(t, tried[i], log);
    return has_failed(t, true) ? "what a GPU wrote to another's memory did not arrive" : NULL;
}

/* The tried way takes the plain way's buffer unless it has one. */
static const char *run(trial *t, lt_links *links, const lt_connect_log *log) {
    lt_backend *backend = links->group.backend;
    t->links = links;
    t->group = &links->group;
    t->backend = backend;
    char *plain = t->ways[PLAIN].device = backend->device->allocate(backend, MOST_BYTES);
    if (!t->ways[TRIED].device)
        t->ways[TRIED].device = plain;
    t->host = backend->device->allocate_staging(backend, (1 + WAYS) * sizeof *t->host);
    const char *objection = compare_and_time(t, log);
    if (plain)
        backend->device->release(backend, plain);
    if (t->host)
        backend->device->release_staging(backend, t->host);
    return objection;
}

const char *lt_try_peer_memory(lt_links *links, const int *failure, const lt_connect_log *log) {
    trial t = {.is_of_peers = true, .failure = failure};
    for (lt_collective i = 0; i < LT_COLLECTIVES; i++)
        t.most_bytes[i] = t.ways[TRIED].peer_bytes[i] = links->peer_bytes[i];
    if (log->stage)
        log->stage(log->context, "trying peer memory");
    const char *objection = run(&t, links, log);
    memcpy(links->peer_bytes, t.faster_up_to, sizeof links->peer_bytes);
    links->peer_bytes[LT_BROADCAST] = t.faster_up_to[LT_ALL_GATHER] / links->group.ranks;
    return objection;
}

const char *lt_try_symmetric_memory(lt_links *links, void *window, const lt_connect_log *log) {
    trial t = {.ways[TRIED].device = window};
    size_t peer_bytes[LT_COLLECTIVES];
    memcpy(peer_bytes, links->peer_bytes, sizeof peer_bytes);
    for (lt_collective i = 0; i < LT_COLLECTIVES; i++)
        t.most_bytes[i] = MOST_BYTES;
    const char *objection = run(&t, links, log);
    memcpy(links->peer_bytes, peer_bytes, sizeof peer_bytes);
    return objection;
}
