/* The I/O thread sends WATCHDOG=1, so systemd also notices if that thread is the one that hangs. */
#include "daemon/engine/watchdog.h"

#include <systemd/sd-daemon.h>

#include "base/clock.h"

enum { CHECK_INTERVAL_MS = 1000 };

lt_watchdog lt_watchdog_start(void) {
    uint64_t limit_us = 0;
    return (lt_watchdog){.interval_ms = sd_watchdog_enabled(0, &limit_us) > 0 ? (int64_t)(limit_us / 4000) + 1 : 0};
}

int lt_watchdog_check(lt_watchdog *watchdog, lt_engine *engine, lt_error *error) {
    int64_t now_ms = lt_now_ms();
    if (now_ms < watchdog->next_ms)
        return 0;
    int status = lt_engine_check_progress(engine, error);
    if (status == 0 && watchdog->interval_ms)
        sd_notify(0, "WATCHDOG=1");
    watchdog->next_ms =
        now_ms + (watchdog->interval_ms ? LT_MIN(watchdog->interval_ms, CHECK_INTERVAL_MS) : CHECK_INTERVAL_MS);
    return status;
}

int64_t lt_watchdog_deadline(const lt_watchdog *watchdog, bool has_work) {
    return has_work || watchdog->interval_ms ? watchdog->next_ms : INT64_MAX;
}
