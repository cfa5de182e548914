/* The journal, standard error and sd_notify. */
#include "daemon/log.h"

#include "base/journal.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

enum { EXIT_PATIENCE_S = 30 };

/* How long a start may go without progress: longer than any stage that has a time limit of its own. */
#define EXTEND_START "\nEXTEND_TIMEOUT_USEC=600000000"
#define ERASE_LINE "\r\033[K"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool to_journal, to_terminal, progress_is_shown, is_stopping;
static char prefix[24];

void lt_log_init(void) {
    to_journal = lt_stderr_is_journal();
    to_terminal = isatty(STDERR_FILENO);
}

void lt_log_as_rank(int rank) {
    snprintf(prefix, sizeof prefix, "rank %d: ", rank);
}

void lt_log(int priority, const char *format, ...) {
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    if (to_journal) {
        sd_journal_print(priority, "%s%s", prefix, line);
        return;
    }
    pthread_mutex_lock(&lock);
    /* Another rank cannot know whether rank 0 is showing its progress. */
    bool erases = progress_is_shown || (to_terminal && *prefix);
    fprintf(stderr, "%slatentd: %s%s\n", erases ? ERASE_LINE : "", prefix, line);
    progress_is_shown = false;
    pthread_mutex_unlock(&lock);
}

void lt_log_progress_line(const char *line) {
    pthread_mutex_lock(&lock);
    if (to_terminal)
        fprintf(stderr, ERASE_LINE "%s", line);
    progress_is_shown = to_terminal;
    pthread_mutex_unlock(&lock);
}

void lt_log_starting(bool has_progressed, const char *format, ...) {
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    pthread_mutex_lock(&lock);
    if (!is_stopping)
        sd_notifyf(0, "STATUS=%s%s", line, has_progressed ? EXTEND_START : "");
    pthread_mutex_unlock(&lock);
}

void lt_log_ready(const char *model, const char *device) {
    lt_log(LOG_INFO, "ready: serving %s on %s", model, device);
    sd_notifyf(0, "READY=1\nSTATUS=Serving %s on %s", model, device);
}

void lt_log_asleep(void) {
    sd_notify(0, "STATUS=Asleep");
}

void lt_log_draining(uint32_t requests, int timeout_s) {
    lt_log(LOG_INFO, "waiting up to %d s for %" PRIu32 " requests; another signal cuts them", timeout_s, requests);
    sd_notifyf(0, "STOPPING=1\nSTATUS=Draining requests\nEXTEND_TIMEOUT_USEC=%" PRId64,
               ((int64_t)timeout_s + EXIT_PATIENCE_S) * 1000000);
}

void lt_log_stopping(const char *failure) {
    const char *line = failure ? failure : "stopping";
    lt_log(failure ? LOG_ERR : LOG_INFO, "%s", line);
    pthread_mutex_lock(&lock);
    is_stopping = true;
    pthread_mutex_unlock(&lock);
    sd_notifyf(0, "STOPPING=1\nSTATUS=%s", line);
}
