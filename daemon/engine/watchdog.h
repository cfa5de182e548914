/* Judges whether the engine is making progress, and tells systemd's watchdog so. Only the time that the device spends
 * on one step counts, so an engine that is idle, loading or saturated is healthy. */
#pragma once

#include "daemon/engine/engine.h"

typedef struct lt_watchdog {
    int64_t interval_ms; /* 0 if systemd does not watch */
    int64_t next_ms;
} lt_watchdog;

lt_watchdog lt_watchdog_start(void);

/* Fails with -ETIMEDOUT if the engine hangs. */
int lt_watchdog_check(lt_watchdog *watchdog, lt_engine *engine, lt_error *error);

/* When the next check is due, by lt_now_ms; INT64_MAX if none is. */
int64_t lt_watchdog_deadline(const lt_watchdog *watchdog, bool has_work);
