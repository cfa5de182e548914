/* Collectives between CPU ranks. Everything goes through rank 0, which adds in the order of the ranks. */
#include <string.h>

#include "kernels/comm/links.h"

enum { PIECE = 4096 };

static void add_words(void *values, const uint32_t *words, size_t count, bool merges) {
    for (size_t i = 0; i < count; i++) {
        float value;
        memcpy(&value, &words[i], sizeof value);
        if (merges)
            ((uint32_t *)values)[i] |= words[i];
        else
            ((float *)values)[i] += value;
    }
}

/* Leaves the sums on rank 0. */
static void reduce(lt_group *group, float *values, size_t count, bool merges) {
    lt_links *links = lt_links_of(group);
    if (group->rank) {
        lt_send(links, 0, values, sizeof *values * count);
        return;
    }
    for (int32_t rank = 1; rank < group->ranks; rank++) {
        for (size_t first = 0; first < count; first += PIECE) {
            uint32_t words[PIECE];
            size_t some = LT_MIN(count - first, (size_t)PIECE);
            lt_receive(links, rank, words, sizeof *words * some);
            add_words(values + first, words, some, merges);
        }
    }
}

static void broadcast(lt_group *group, void *data, size_t bytes) {
    if (group->rank)
        lt_receive(lt_links_of(group), 0, data, bytes);
    for (int32_t rank = 1; !group->rank && rank < group->ranks; rank++)
        lt_send(lt_links_of(group), rank, data, bytes);
}

static void all_reduce(lt_group *group, void *values, size_t count, bool merges) {
    reduce(group, values, count, merges);
    broadcast(group, values, sizeof(float) * count);
}

static lt_ticket reduce_scatter(lt_group *group, const lt_spread_rows *spread, void *out) {
    size_t own_bytes = spread->row_bytes * spread->rows.of[group->rank];
    reduce(group, spread->data, lt_bytes_before(spread, group->ranks) / sizeof(float), false);
    if (group->rank) {
        lt_receive(lt_links_of(group), 0, out, own_bytes);
        return 0;
    }
    for (int32_t rank = 1; rank < group->ranks; rank++)
        lt_send(lt_links_of(group), rank, (char *)spread->data + lt_bytes_before(spread, rank),
                spread->row_bytes * spread->rows.of[rank]);
    memmove(out, spread->data, own_bytes);
    return 0;
}

static int meet(lt_group *group, const lt_connect_log *log, lt_error *error) {
    if (log->stage)
        log->stage(log->context, "connecting the ranks");
    char nothing[LT_MAX_RANKS] = {0};
    return group->share(group, nothing, 1, error);
}

static const lt_collectives collectives = {
    .connect = meet,
    .all_reduce = all_reduce,
    .broadcast = broadcast,
    .all_gather = lt_gather_by_sockets,
    .reduce_scatter = reduce_scatter,
    .await = lt_await_nothing,
};

void lt_cpu_equip(lt_links *links) {
    links->group.ops = &lt_cpu_exchange_ops;
    if (!links->group.is_alone)
        links->group.collectives = &collectives;
}
