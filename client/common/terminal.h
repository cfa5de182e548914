/* What `latent` shows to a person: text from elsewhere made harmless, complaints, and a line of progress. */
#pragma once

#include <stddef.h>
#include <stdio.h>

/* Writes UTF-8 text so that it cannot drive a terminal. Tabs and line feeds pass and carriage returns are dropped;
 * the other C0 controls and DEL appear as Unicode control pictures, and C1 controls and stray bytes as U+FFFD. */
void lt_write_harmless(FILE *out, const char *text, size_t size);

/* Prints "latent: MESSAGE" as a line on standard error, made harmless. */
void lt_complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Shows the progress of a long job on standard error. On a terminal the line is rewritten in place; elsewhere a line
 * is added every few seconds, so a short job adds none. Call from one thread. */
void lt_progress_show(const char *format, ...) __attribute__((format(printf, 1, 2)));
void lt_progress_clear(void);

/* Seconds on the monotonic clock. */
double lt_cli_seconds(void);
