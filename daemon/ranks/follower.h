/* The life of every rank but rank 0. */
#pragma once

/* For a process that lt_start_rank started: loads its part of the model, and makes the runner's calls that rank 0 asks
 * for. Returns 0 after an orderly stop. Otherwise it ends the process itself, since a thread may be stuck in the
 * device. */
int lt_run_worker_rank(void);
