/* A group's sockets, and the collectives of a rank that is alone. Nothing here has a time limit: a rank that ends
 * closes its sockets, and one that stalls is for the caller to notice and abort. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "kernels/comm/links.h"

/* Values of lt_links.lost. */
enum { ABORTED = -1, LOST_RANK_0 = 1 };

/* The other ranks learn of it from their sockets, so none waits for ever. */
static void break_group(lt_links *links, int reason) {
    int whole = 0;
    __atomic_compare_exchange_n(&links->lost, &whole, reason, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    for (int32_t rank = 0; rank < links->group.ranks; rank++)
        if (links->sockets[rank] >= 0)
            shutdown(links->sockets[rank], SHUT_RDWR);
    if (links->transport)
        links->interrupt(links->transport);
}

static bool is_broken(const lt_links *links) {
    return __atomic_load_n(&links->lost, __ATOMIC_SEQ_CST) != 0;
}

static void count_moved(lt_links *links, int32_t rank, ssize_t moved, size_t *done) {
    if (moved > 0)
        *done += (size_t)moved;
    else if (moved == 0 || errno != EINTR)
        break_group(links, LOST_RANK_0 + rank);
}

void lt_send(lt_links *links, int32_t rank, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes && !is_broken(links);)
        count_moved(links, rank, send(links->sockets[rank], (const char *)data + done, bytes - done, MSG_NOSIGNAL),
                    &done);
}

void lt_receive(lt_links *links, int32_t rank, void *data, size_t bytes) {
    size_t done = 0;
    while (done < bytes && !is_broken(links))
        count_moved(links, rank, recv(links->sockets[rank], (char *)data + done, bytes - done, MSG_WAITALL), &done);
    if (done < bytes)
        memset(data, 0, bytes);
}

void lt_gather_by_sockets(lt_group *group, void *data, const lt_rank_rows *rows, size_t row_bytes) {
    lt_links *links = lt_links_of(group);
    size_t all_bytes = row_bytes * lt_rows_before(rows, group->ranks);
    if (group->rank) {
        lt_send(links, 0, (char *)data + row_bytes * lt_rows_before(rows, group->rank),
                row_bytes * rows->of[group->rank]);
        lt_receive(links, 0, data, all_bytes);
        return;
    }
    for (int32_t rank = 1; rank < group->ranks; rank++)
        lt_receive(links, rank, (char *)data + row_bytes * lt_rows_before(rows, rank), row_bytes * rows->of[rank]);
    for (int32_t rank = 1; rank < group->ranks; rank++)
        lt_send(links, rank, data, all_bytes);
}

static int check(lt_group *group, lt_error *error) {
    int lost = __atomic_load_n(&lt_links_of(group)->lost, __ATOMIC_SEQ_CST);
    if (lost == ABORTED)
        return lt_fail(error, -ECONNABORTED, "the exchange between ranks was aborted");
    return lost ? lt_fail(error, -ECONNRESET, "rank %d has lost rank %d", group->rank, lost - LOST_RANK_0) : 0;
}

static int share(lt_group *group, void *all, size_t bytes, lt_error *error) {
    const lt_rank_rows one_each = lt_rows_alike(1);
    if (!group->is_alone)
        lt_gather_by_sockets(group, all, &one_each, bytes);
    for (int32_t rank = 0; group->is_alone && rank < group->ranks; rank++)
        memmove((char *)all + bytes * rank, (char *)all + bytes * group->rank, bytes);
    return check(group, error);
}

/* ---- Alone ---- */

static void leave_out(lt_group *group, lt_collective collective, size_t bytes) {
    group->left_out[collective].calls++;
    group->left_out[collective].bytes += bytes;
}

static int skip_connect(lt_group *group, const lt_connect_log *log, lt_error *error) {
    (void)log;
    return check(group, error);
}

static void skip_all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    (void)values;
    leave_out(group, LT_ALL_REDUCE, count * lt_dtype_bytes(merges ? LT_F32 : group->backend->act));
}

static void skip_broadcast(lt_group *group, void *data, size_t bytes) {
    (void)data;
    leave_out(group, LT_BROADCAST, bytes);
}

static void skip_all_gather(lt_group *group, void *data, const lt_rank_rows *rows, size_t row_bytes) {
    (void)data;
    leave_out(group, LT_ALL_GATHER, row_bytes * lt_rows_before(rows, group->ranks));
}

static void skip_waiting(lt_group *group) {
    (void)group;
}

static void skip_reduce_scatter(lt_group *group, void *values, const lt_rank_rows *rows, int32_t width, void *out) {
    (void)values;
    (void)out;
    leave_out(group, LT_REDUCE_SCATTER,
              (size_t)width * lt_dtype_bytes(group->backend->act) * lt_rows_before(rows, group->ranks));
}

static const lt_collectives left_out = {
    .connect = skip_connect,
    .all_reduce = skip_all_reduce,
    .broadcast = skip_broadcast,
    .begin_all_gather = skip_all_gather,
    .end_all_gather = skip_waiting,
    .reduce_scatter = skip_reduce_scatter,
};

/* ---- Opening and closing ---- */

int lt_group_open(lt_backend *backend, int32_t rank, int32_t ranks, const int *sockets, lt_group **group,
                  lt_error *error) {
    int32_t count = !sockets ? 0 : rank ? 1 : ranks - 1;
    bool is_valid = rank >= 0 && rank < ranks && ranks <= LT_MAX_RANKS;
    lt_links *links = is_valid ? calloc(1, sizeof *links) : NULL;
    if (!links) {
        for (int32_t i = 0; i < count; i++)
            close(sockets[i]);
        return is_valid ? lt_fail(error, -ENOMEM, "out of memory")
                        : lt_fail(error, -EINVAL, "there is no rank %d of %d", rank, ranks);
    }
    links->group = (lt_group){.backend = backend,
                              .rank = rank,
                              .ranks = ranks,
                              .is_alone = !sockets,
                              .collectives = &left_out,
                              .share = share,
                              .check = check};
    memset(links->sockets, -1, sizeof links->sockets);
    for (int32_t i = 0; i < count; i++) {
        links->sockets[rank ? 0 : i + 1] = sockets[i];
        fcntl(sockets[i], F_SETFL, fcntl(sockets[i], F_GETFL) & ~O_NONBLOCK);
    }
    int status = 0;
    if (backend->is_gpu)
        status = lt_cuda_equip(links, error);
    else
        lt_cpu_equip(links);
    if (status)
        lt_group_close(&links->group);
    else
        *group = &links->group;
    return status;
}

void lt_group_abort(lt_group *group) {
    break_group(lt_links_of(group), ABORTED);
}

void lt_group_close(lt_group *group) {
    if (!group)
        return;
    lt_links *links = lt_links_of(group);
    if (links->transport)
        links->close(links->transport);
    for (int32_t rank = 0; rank < group->ranks; rank++)
        if (links->sockets[rank] >= 0)
            close(links->sockets[rank]);
    free(links);
}
