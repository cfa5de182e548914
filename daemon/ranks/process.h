/* The processes of ranks: this very program, started again with everything that it needs as descriptors. */
#pragma once

#include <sys/types.h>

#include "daemon/config.h"
#include "daemon/fd_store.h"

/* A rank has two sockets to rank 0: one for the messages of message.h, and one that belongs to its lt_group. */
enum { LT_CONTROL_SOCKET, LT_GROUP_SOCKET, LT_RANK_SOCKETS };

typedef struct lt_assignment {
    lt_config config;
    int32_t rank;
    int sockets[LT_RANK_SOCKETS];
    lt_kept_fds kept;
} lt_assignment;

/* For the main thread, since the kernel kills the rank when the thread that started it ends. It closes `sockets`, after
 * a failure too, and passes on what `store` holds for the rank. */
int lt_start_rank(const lt_config *config, lt_fd_store *store, int32_t rank, const int sockets[LT_RANK_SOCKETS],
                  pid_t *pid, lt_error *error);

/* Whether this process was started by lt_start_rank. */
bool lt_is_rank_process(int argc, char **argv);
int lt_take_assignment(lt_assignment *assignment, lt_error *error);

typedef struct lt_exit_status {
    bool has_ended, was_orderly;
    char text[64]; /* such as "exited with 1" */
} lt_exit_status;

/* Waits for the process until `deadline_ms`, by lt_now_ms, and reaps it if it has ended. */
lt_exit_status lt_await_rank(pid_t pid, int64_t deadline_ms);

/* Kills those of the processes that are still there at `deadline_ms`, and reaps all. Entries of 0 are passed over. */
void lt_reap_ranks(const pid_t *pids, int32_t count, int64_t deadline_ms);
