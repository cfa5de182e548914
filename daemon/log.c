/* The journal, standard error and sd_notify. */
#include "daemon/log.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

#include "base/clock.h"
#include "model/report.h"

enum { PROGRESS_INTERVAL_MS = 200, EXIT_PATIENCE_S = 30 };

/* How long loading may go without progress. It also covers the warm-up after the last weight. */
#define LOAD_PATIENCE_USEC "300000000"
#define ERASE_LINE "\r\033[K"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool to_journal, to_terminal, progress_is_shown;
static int64_t next_progress_ms;
static char prefix[24];

/* The variable is inherited by programs whose output goes elsewhere, so it has to match. */
static bool stderr_is_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    if (!stream || fstat(STDERR_FILENO, &file) < 0)
        return false;
    char identity[48];
    snprintf(identity, sizeof identity, "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return strcmp(stream, identity) == 0;
}

void lt_log_init(void) {
    to_journal = stderr_is_journal();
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

void lt_log_loading(uint64_t done_bytes, uint64_t total_bytes) {
    int64_t now_ms = lt_now_ms();
    pthread_mutex_lock(&lock);
    if (now_ms >= next_progress_ms || done_bytes == total_bytes) {
        next_progress_ms = now_ms + PROGRESS_INTERVAL_MS;
        char line[96];
        snprintf(line, sizeof line, "Loading weights: %" PRIu64 "%% (%s of %s)",
                 total_bytes ? 100 * done_bytes / total_bytes : 0, lt_size(done_bytes).text, lt_size(total_bytes).text);
        sd_notifyf(0, "STATUS=%s\nEXTEND_TIMEOUT_USEC=" LOAD_PATIENCE_USEC, line);
        if (to_terminal)
            fprintf(stderr, ERASE_LINE "%s", line);
        progress_is_shown = to_terminal;
    }
    pthread_mutex_unlock(&lock);
}

void lt_log_waiting(int hosts, const char *address) {
    sd_notifyf(0, "STATUS=Waiting at %s; hosts missing: %d\nEXTEND_TIMEOUT_USEC=" LOAD_PATIENCE_USEC, address, hosts);
}

void lt_log_ready(const char *model, const char *device) {
    lt_log(LOG_INFO, "ready: serving %s on %s", model, device);
    sd_notifyf(0, "READY=1\nSTATUS=Serving %s on %s", model, device);
}

void lt_log_draining(uint32_t requests, int timeout_s) {
    lt_log(LOG_INFO, "waiting up to %d s for %" PRIu32 " requests; another signal cuts them", timeout_s, requests);
    sd_notifyf(0, "STOPPING=1\nSTATUS=Draining requests\nEXTEND_TIMEOUT_USEC=%" PRId64,
               ((int64_t)timeout_s + EXIT_PATIENCE_S) * 1000000);
}

void lt_log_stopping(const char *failure) {
    const char *line = failure ? failure : "stopping";
    lt_log(failure ? LOG_ERR : LOG_INFO, "%s", line);
    sd_notifyf(0, "STOPPING=1\nSTATUS=%s", line);
}
