/* A group whose ranks are threads of one process, each with a back end of its own. */
#pragma once

#include <pthread.h>

#include "kernels/comm/group.h"

typedef struct thread_rank thread_rank;

struct thread_rank {
    lt_backend *backend;
    lt_group *group;
    pthread_t thread;
    void (*run)(thread_rank *); /* while the thread lives */
    bool is_right;              /* for `run` to set */
    int status;                 /* of the group, after `run` */
    lt_error error;
};

typedef int backend_opener(const lt_backend_options *, lt_backend **, lt_error *);

/* Returns the status of opening the first back end. */
int thread_ranks_open(thread_rank *ranks, int32_t count, backend_opener *open, lt_backend_options options);
/* Starts all ranks but `absent`, which may be -1. */
void thread_ranks_start(thread_rank *ranks, int32_t count, void (*run)(thread_rank *), int32_t absent);
void thread_ranks_join(thread_rank *ranks, int32_t count);
void thread_ranks_close(thread_rank *ranks, int32_t count);
