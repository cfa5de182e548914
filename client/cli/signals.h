/* Signals in a chat. Those that end the program do so at once, wherever it is blocked, after the cleanups have run.
 * Those that are diverted arrive on a descriptor instead. */
#pragma once

#include <signal.h>

/* Runs `cleanup` in the handler of a signal that ends the program, so it must be async-signal-safe. */
void lt_signals_add_cleanup(void (*cleanup)(void));

/* Queues the signal from now on, unless the program was started with it ignored. `previous` is for sigaction. */
void lt_signals_divert(int number, struct sigaction *previous);

/* Readable while a signal is queued; -1 before any was diverted. */
int lt_signals_fd(void);

/* The oldest queued signal, or 0. */
int lt_signals_take(void);
