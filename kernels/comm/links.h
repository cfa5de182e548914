/* A group as the back ends see it. */
#pragma once

#include "kernels/comm/group.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lt_links lt_links;

struct lt_links {
    lt_group group;            /* first, so that a group leads here */
    int sockets[LT_MAX_RANKS]; /* by the rank at the other end; -1 for none */
    int lost;                  /* atomic: 0, or the first reason why the group broke */

    /* Of each collective, the largest tensor that takes peer memory, provided that no rank's part is too large. */
    size_t peer_bytes[LT_COLLECTIVES];
    const int *peer_failure; /* atomic, or NULL: not 0 once a kernel has given up waiting */

    /* A back end's own means of exchange, if it has any. `interrupt` may come from any thread, and more than once. */
    void *transport;
    void (*interrupt)(void *transport);
    void (*close)(void *transport);
};

static inline lt_links *lt_links_of(lt_group *group) {
    return (lt_links *)group;
}

/* They wait, asleep, for all the bytes. A failure breaks the group, and leaves zeros in place of what was to arrive. */
void lt_send(lt_links *links, int32_t rank, const void *data, size_t bytes);
void lt_receive(lt_links *links, int32_t rank, void *data, size_t bytes);

/* An all-gather of host memory. */
lt_ticket lt_gather_by_sockets(lt_group *group, const lt_spread_rows *spread);

/* With all ranks: whether it holds on every one. A broken group gives false. */
bool lt_holds_everywhere(lt_group *group, bool holds);

/* Between ranks of one host. Each brings fds[its rank], or -1, and gets the others', which it must close.
 * Those that did not arrive are -1. */
void lt_share_descriptors(lt_links *links, int *fds);

/* An `await` for collectives that do not overlap. */
void lt_await_nothing(lt_group *group, lt_ticket ticket);

/* They give a group its operations and, unless it is alone, its collectives. */
void lt_cpu_equip(lt_links *links);
int lt_cuda_equip(lt_links *links, lt_error *error);

extern const lt_exchange_ops lt_cpu_exchange_ops;

#ifdef __cplusplus
}
#endif
