/* What ranks.c and listener.c have in common. The listener, a thread, does all reading from the control sockets, so
 * that a rank's end is noticed whatever the engine thread is waiting for. */
#pragma once

#include <pthread.h>

#include "daemon/ranks/compatibility.h"
#include "daemon/ranks/process.h"
#include "daemon/ranks/ranks.h"

/* What rank 0 knows of one rank. */
typedef struct lt_rank_state {
    int sockets[LT_RANK_SOCKETS]; /* -1 until it has joined; the group's again once that has taken it */
    bool has_device, has_progress, is_ready, has_results, is_disconnected;
    lt_rank_device device;
    lt_rank_progress progress;
    lt_rank_memory memory;
    lt_rank_message incoming;    /* the listener's */
    lt_rank_message reply;       /* with has_results, and then the engine thread's until it asks again */
    lt_rank_message kept_blocks; /* with is_ready, the engine thread's */
    lt_step_result *results;     /* the engine thread's; [slots] */
} lt_rank_state;

struct lt_ranks {
    const lt_config *config;
    lt_ranks_hooks hooks;
    int32_t count;
    pthread_t listener;
    int wake_fd; /* an eventfd that wakes the listener */

    /* The listener's. */
    int listen_fd; /* until every host has joined */
    lt_compatibility compatibility;

    /* The engine thread's. */
    lt_layout layout;
    lt_rank_message command;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    lt_rank_state peers[LT_MAX_RANKS]; /* rank 0 has only a device and progress */
    pid_t pids[LT_MAX_RANKS];          /* of this host's ranks, until they are reaped */
    lt_group *group;
    int failure;
    lt_error error;
    int64_t root_cause_deadline_ms; /* until then the failure that caused this one may replace it */
    bool is_aborted;                /* and so the failure is final */
    bool is_stopping;               /* rank 0 has asked for the end, so the engine need not be told */
    bool stops_listener;            /* the listener thread must return */
};

/* listener.c. All but the first are called under the lock. */

void *lt_listen_to_ranks(void *ranks);
void lt_ranks_wake_listener(lt_ranks *ranks);
void lt_ranks_note_failure(lt_ranks *ranks, int status, const char *message);
void lt_ranks_shut_sockets(lt_ranks *ranks);
lt_rank_progress lt_ranks_sum_progress(const lt_ranks *ranks);
