/* What the daemon tells its operator: log lines, and its state for systemd. Any thread may call it. Never pass it a
 * client's text. */
#pragma once

#include <stdint.h>
#include <syslog.h>

/* Call it first. Lines go to the journal if standard error does, and otherwise to standard error. */
void lt_log_init(void);

/* Lines begin with the rank from now on. Before any thread is started. */
void lt_log_as_rank(int rank);

void lt_log(int priority, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Shows in the unit's status line and on a terminal, and extends systemd's start timeout. Cheap to call often. */
void lt_log_loading(uint64_t done_bytes, uint64_t total_bytes);
/* Likewise, but in the status line alone. */
void lt_log_waiting(int hosts, const char *address);
void lt_log_ready(const char *model, const char *device);
void lt_log_draining(uint32_t requests, int timeout_s);
/* `failure` is NULL for an orderly stop. */
void lt_log_stopping(const char *failure);
