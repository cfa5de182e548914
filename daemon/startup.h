/* The stages of this process's start. Each is logged with its time when it ends, and again and again while it is slow.
 * Rank 0 also shows them in systemd's status line, and extends systemd's start timeout at every sign of progress. Any
 * thread may call these. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct lt_stage_name {
    char text[96]; /* such as "loading the weights" */
} lt_stage_name;

/* Ends the current stage, if there is one, and begins the next. */
void lt_startup_stage(const char *name);

/* Ends the last stage, with the status of the whole start. */
void lt_startup_end(int status);

/* For a rank other than 0, before its first stage. Its stages go to `forward` instead of systemd, and an empty name
 * after the last. */
void lt_startup_forward(void (*forward)(void *context, const lt_stage_name *name), void *context);

/* On rank 0: a stage that another rank has forwarded. */
void lt_startup_rank_stage(int32_t rank, const lt_stage_name *name);

/* The progress of all ranks' weights, which a terminal shows too. Cheap to call often. */
void lt_startup_weights(uint64_t done_bytes, uint64_t total_bytes);

/* Counts as progress, since hosts wait for each other without a time limit. */
void lt_startup_missing_hosts(int32_t hosts, const char *address);
