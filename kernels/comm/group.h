/* The ranks that run one model together, a process and a back end each. They settle things over stream sockets, with
 * rank 0 in the middle. Tensors travel by peer memory or NCCL between GPUs, and by the same sockets between CPUs. */
#pragma once

#include "kernels/backend.h"
#include "kernels/comm/exchange.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { LT_MAX_RANKS = 64, LT_LEAST_REGISTERED_BYTES = 7 << 20 };

typedef struct lt_group lt_group;

/* Returns at once; the ranks first meet in lt_runner_open. Rank 0 gives ranks - 1 connected stream sockets, to ranks 1,
 * 2 and so on, and every other rank the one to rank 0. They are the group's from now on, after a failure too.
 * With NULL the rank runs alone, for benchmarks: its collectives are counted and left out, so its results are wrong. */
int lt_group_open(lt_backend *backend, int32_t rank, int32_t ranks, const int *sockets, lt_group **group,
                  lt_error *error);

/* From any thread, until lt_group_close. Whatever waits for another rank fails, now and later, here and on the other
 * ranks' sockets. */
void lt_group_abort(lt_group *group);

/* After the runner and before the back end. It waits for no other rank. */
void lt_group_close(lt_group *group);

/* ---- For the model ---- */

/* How many rows each rank has of a tensor in which they follow each other. */
typedef struct lt_rank_rows {
    int32_t of[LT_MAX_RANKS];
} lt_rank_rows;

static inline lt_rank_rows lt_rows_alike(int32_t rows) {
    lt_rank_rows alike;
    for (int32_t rank = 0; rank < LT_MAX_RANKS; rank++)
        alike.of[rank] = rows;
    return alike;
}

static inline int32_t lt_rows_before(const lt_rank_rows *rows, int32_t rank) {
    int32_t sum = 0;
    for (int32_t i = 0; i < rank; i++)
        sum += rows->of[i];
    return sum;
}

/* Where `connect` reports. Either function may be NULL. */
typedef struct lt_connect_log {
    void (*stage)(void *context, const char *name); /* the next stage of the start begins */
    void (*line)(void *context, const char *line);
    void *context;
} lt_connect_log;

/* Which ranks hold the experts that each row is routed to. */
typedef struct lt_expert_homes {
    const void *packets; /* of all ranks' rows */
    lt_packet packet;
    lt_rank_rows experts; /* how many each rank holds */
} lt_expert_homes;

/* A tensor in which the ranks' rows follow each other. */
typedef struct lt_spread_rows {
    void *data;
    lt_rank_rows rows;
    size_t row_bytes;
    bool overlaps; /* the collective may run beside the work that follows, until `await` */

    /* Hints that save traffic. With the first, an all-gather may leave the other ranks without rows. With `homes`, it
     * may give a rank only the routing of a packet that has no expert there, and a reduce-scatter may take that rank's
     * row for zeros. */
    bool only_to_rank_0;
    const lt_expert_homes *homes;
} lt_spread_rows;

/* Where a rank's rows begin. With the number of ranks, that is the tensor's size. */
static inline size_t lt_bytes_before(const lt_spread_rows *spread, int32_t rank) {
    return spread->row_bytes * lt_rows_before(&spread->rows, rank);
}

/* Names a collective that may still be running, or is 0. */
typedef uint32_t lt_ticket;

/* Queued on the back end like its operations, by every rank in the same order. */
typedef struct lt_collectives {
    /* Before the others. It waits for all ranks, and on GPUs proves that an all-reduce works. */
    int (*connect)(lt_group *, const lt_connect_log *, lt_error *);
    /* Frees the device memory that `connect` took, once no work or graph uses it. NULL if it takes none. */
    void (*disconnect)(lt_group *);

    /* Sums act values. With `merges` they are 32-bit words instead, each of which is 0 on all ranks but one. */
    void (*all_reduce)(lt_group *, void *values, size_t count, bool merges);
    /* From rank 0. */
    void (*broadcast)(lt_group *, void *data, size_t bytes);
    /* Every rank gets the others' rows. */
    lt_ticket (*all_gather)(lt_group *, const lt_spread_rows *);
    /* Every rank gets the sums of its own rows of act values in `out`, which may be where those rows are. It may
     * overwrite the other rows. */
    lt_ticket (*reduce_scatter)(lt_group *, const lt_spread_rows *, void *out);
    /* Later work waits for this collective, and for all before it. */
    void (*await)(lt_group *, lt_ticket);

    /* The rest may be NULL. */

    /* A dispatch with the all-gather of its packets, and a combine of all ranks' rows with their reduce-scatter, each
     * as one kernel. The second leaves the combine's own output alone. If they cannot, they do nothing and return
     * false, on every rank. */
    bool (*dispatch_and_gather)(lt_group *, const lt_dispatch_params *, const lt_spread_rows *);
    bool (*combine_and_scatter)(lt_group *, const lt_combine_params *, const lt_spread_rows *, void *out);

    /* Offers the memory that most large tensors lie in, so that NCCL can make it symmetric. It is one whole zeroed
     * allocation of at least LT_LEAST_REGISTERED_BYTES, with the same size and layout on every rank. Called once after
     * `connect`, before any graph is made. Memory that cannot be registered is no failure. */
    int (*register_memory)(lt_group *, void *memory, size_t bytes, const lt_connect_log *, lt_error *);
    /* Before that memory is released, once no work or graph uses it. */
    void (*deregister_memory)(lt_group *);
} lt_collectives;

typedef enum lt_collective {
    LT_ALL_REDUCE,
    LT_BROADCAST,
    LT_ALL_GATHER,
    LT_REDUCE_SCATTER,
    LT_COLLECTIVES
} lt_collective;

const char *lt_name_of_collective(lt_collective collective);

typedef struct lt_tally {
    uint64_t calls, bytes; /* of the whole tensors */
} lt_tally;

struct lt_group {
    lt_backend *backend;
    int32_t rank, ranks;
    bool is_alone;
    const lt_collectives *collectives;
    const lt_exchange_ops *ops;
    lt_tally left_out[LT_COLLECTIVES]; /* by a rank that is alone */

    /* Gives every rank all[ranks][bytes] in host memory, of which each has filled its own row. It waits for them
     * asleep, for as long as it takes. */
    int (*share)(lt_group *, void *all, size_t bytes, lt_error *);
    /* Fails once a rank has been lost or the group aborted. Results are worthless from then on. */
    int (*check)(lt_group *, lt_error *);
};

#ifdef __cplusplus
}
#endif
