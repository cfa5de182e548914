/* What the daemon tells its operator: log lines, and its state for systemd. Any thread may call it. Never pass it a
 * client's text. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <syslog.h>

/* Call it first. Lines go to the journal if standard error does, and otherwise to standard error. */
void lt_log_init(void);

/* Lines begin with the rank from now on. Before any thread is started. */
void lt_log_as_rank(int rank);

void lt_log(int priority, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* On a terminal, shows a line that the next one replaces. */
void lt_log_progress_line(const char *line);

/* Sets systemd's status line, unless the daemon is stopping. Progress also extends systemd's start timeout. */
void lt_log_starting(bool has_progressed, const char *format, ...) __attribute__((format(printf, 2, 3)));
void lt_log_ready(const char *model, const char *device);
void lt_log_asleep(void); /* only for systemd */
void lt_log_draining(uint32_t requests, int timeout_s);
/* `failure` is NULL for an orderly stop. */
void lt_log_stopping(const char *failure);
