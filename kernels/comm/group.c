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
enum { TIMED_OUT = -2, ABORTED = -1, LOST_RANK_0 = 1 };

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

lt_ticket lt_gather_by_sockets(lt_group *group, const lt_spread_rows *spread) {
    lt_links *links = lt_links_of(group);
    char *data = spread->data;
    size_t all_bytes = lt_bytes_before(spread, group->ranks);
    if (group->rank) {
        lt_send(links, 0, data + lt_bytes_before(spread, group->rank),
                spread->row_bytes * spread->rows.of[group->rank]);
        if (!spread->only_to_rank_0)
            lt_receive(links, 0, data, all_bytes);
        return 0;
    }
    for (int32_t rank = 1; rank < group->ranks; rank++)
        lt_receive(links, rank, data + lt_bytes_before(spread, rank), spread->row_bytes * spread->rows.of[rank]);
    for (int32_t rank = 1; rank < group->ranks && !spread->only_to_rank_0; rank++)
        lt_send(links, rank, data, all_bytes);
    return 0;
}

/* Sends `*fd` to a rank, or receives it, beside one byte. A descriptor of -1 is left out. */
static void pass_descriptor(lt_links *links, int32_t rank, bool sends, int *fd) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1};
    if (!sends || *fd >= 0) {
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    if (sends) {
        control.header =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof *fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), fd, sizeof *fd);
    }
    int socket = links->sockets[rank];
    for (size_t done = 0; !done && !is_broken(links);)
        count_moved(links, rank,
                    sends ? sendmsg(socket, &message, MSG_NOSIGNAL) : recvmsg(socket, &message, MSG_CMSG_CLOEXEC),
                    &done);
    if (sends)
        return;
    *fd = -1;
    if (control.header.cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
}

void lt_share_descriptors(lt_links *links, int *fds) {
    int32_t own = links->group.rank, ranks = links->group.ranks;
    for (int32_t rank = 1; rank < ranks; rank++)
        if (own == 0 || own == rank)
            pass_descriptor(links, own ? 0 : rank, own != 0, &fds[rank]);
    for (int32_t rank = 1; rank < ranks; rank++)
        for (int32_t other = 0; other < ranks && (own == 0 || own == rank); other++)
            if (other != rank)
                pass_descriptor(links, own ? 0 : rank, own == 0, &fds[other]);
}

static int check(lt_group *group, lt_error *error) {
    lt_links *links = lt_links_of(group);
    if (links->peer_failure && __atomic_load_n(links->peer_failure, __ATOMIC_SEQ_CST) && !is_broken(links))
        break_group(links, TIMED_OUT);
    int lost = __atomic_load_n(&links->lost, __ATOMIC_SEQ_CST);
    if (lost == TIMED_OUT)
        return lt_fail(error, -ETIMEDOUT, "the GPU of rank %d has waited %g s for another rank", group->rank,
                       (double)group->backend->options.peer_timeout_ms / 1000);
    if (lost == ABORTED)
        return lt_fail(error, -ECONNABORTED, "the exchange between ranks was aborted");
    return lost ? lt_fail(error, -ECONNRESET, "rank %d has lost rank %d", group->rank, lost - LOST_RANK_0) : 0;
}

static int share(lt_group *group, void *all, size_t bytes, lt_error *error) {
    if (!group->is_alone)
        lt_gather_by_sockets(group, &(lt_spread_rows){.data = all, .rows = lt_rows_alike(1), .row_bytes = bytes});
    for (int32_t rank = 0; group->is_alone && rank < group->ranks; rank++)
        memmove((char *)all + bytes * rank, (char *)all + bytes * group->rank, bytes);
    return check(group, error);
}

bool lt_holds_everywhere(lt_group *group, bool holds) {
    bool all[LT_MAX_RANKS] = {0};
    all[group->rank] = holds;
    return share(group, all, sizeof *all, NULL) == 0 && !memchr(all, false, group->ranks);
}

const char *lt_name_of_collective(lt_collective collective) {
    static const char *const names[LT_COLLECTIVES] = {"all-reduce", "broadcast", "all-gather", "reduce-scatter"};
    return names[collective];
}

void lt_await_nothing(lt_group *group, lt_ticket ticket) {
    (void)group;
    (void)ticket;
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

static lt_ticket skip_all_gather(lt_group *group, const lt_spread_rows *spread) {
    leave_out(group, LT_ALL_GATHER, lt_bytes_before(spread, group->ranks));
    return 0;
}

static lt_ticket skip_reduce_scatter(lt_group *group, const lt_spread_rows *spread, void *out) {
    (void)out;
    leave_out(group, LT_REDUCE_SCATTER, lt_bytes_before(spread, group->ranks));
    return 0;
}

static const lt_collectives left_out = {
    .connect = skip_connect,
    .all_reduce = skip_all_reduce,
    .broadcast = skip_broadcast,
    .all_gather = skip_all_gather,
    .reduce_scatter = skip_reduce_scatter,
    .await = lt_await_nothing,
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
