/* A thread of its own reports a slow stage, since the thread that runs the stage may be stuck in a driver. */
#include "daemon/startup.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "daemon/log.h"
#include "kernels/comm/group.h"
#include "model/report.h"

/* A slow stage is logged after FIRST_REMINDER_MS, and then each time that its age has doubled. */
enum { PROGRESS_INTERVAL_MS = 200, QUIET_MS = 1000, FIRST_REMINDER_MS = 5000 };

typedef struct stage {
    lt_stage_name name; /* empty outside a start */
    int64_t since_ms;
} stage;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* over `start` */
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;

static struct {
    stage own, others[LT_MAX_RANKS];
    int64_t since_ms, reminder_age_ms;
    char progress[128]; /* the latest within this stage, or empty */
    int64_t progress_ms;
    void (*forward)(void *context, const lt_stage_name *name);
    void *context;
    pthread_t reporter;
    bool has_reporter;
} start;

static bool is_starting(void) {
    return start.own.name.text[0] != '\0';
}

static double seconds_since(int64_t then_ms) {
    return (double)(lt_now_ms() - then_ms) / 1000;
}

/* Of the ranks that are in another stage than this one, the one that has been there longest; 0 if there is none. */
static int32_t slowest_other_rank(void) {
    int32_t slowest = 0;
    for (int32_t rank = 1; rank < LT_MAX_RANKS; rank++) {
        const stage *other = &start.others[rank];
        if (other->name.text[0] && strcmp(other->name.text, start.own.name.text) != 0 &&
            (!slowest || other->since_ms < start.others[slowest].since_ms))
            slowest = rank;
    }
    return slowest;
}

typedef struct description {
    char text[512];
} description;

/* Such as "waiting for the other ranks to load for 12 s; rank 3: loading the weights for 80 s". */
static description describe(void) {
    description d;
    int used = snprintf(d.text, sizeof d.text, "%s for %.0f s", start.own.name.text, seconds_since(start.own.since_ms));
    int32_t rank = slowest_other_rank();
    if (rank)
        used += snprintf(d.text + used, sizeof d.text - used, "; rank %d: %s for %.0f s", rank,
                         start.others[rank].name.text, seconds_since(start.others[rank].since_ms));
    if (start.progress[0])
        snprintf(d.text + used, sizeof d.text - used, "; %.0f s ago: %s", seconds_since(start.progress_ms),
                 start.progress);
    return d;
}

static void show_stage(bool has_progressed) {
    if (!start.forward)
        lt_log_starting(has_progressed, "Starting: %s", describe().text);
}

static void report_if_slow(void) {
    int64_t now_ms = lt_now_ms();
    if (now_ms - start.progress_ms >= QUIET_MS)
        show_stage(false);
    if (now_ms - start.own.since_ms >= start.reminder_age_ms) {
        start.reminder_age_ms *= 2;
        lt_log(LOG_NOTICE, "start: still %s", describe().text);
    }
}

static void *report_until_the_end(void *unused) {
    pthread_setname_np(pthread_self(), "latentd-start");
    pthread_mutex_lock(&lock);
    while (is_starting()) {
        struct timespec next;
        clock_gettime(CLOCK_MONOTONIC, &next);
        next.tv_sec++;
        if (pthread_cond_clockwait(&ended, &lock, CLOCK_MONOTONIC, &next) != 0 && is_starting())
            report_if_slow();
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

/* Under the lock, which it releases. */
static void enter_and_unlock(const char *name) {
    start.own = (stage){.since_ms = lt_now_ms()};
    snprintf(start.own.name.text, sizeof start.own.name.text, "%s", name);
    start.reminder_age_ms = FIRST_REMINDER_MS;
    start.progress[0] = '\0';
    if (is_starting())
        show_stage(true);
    lt_stage_name entered = start.own.name;
    pthread_mutex_unlock(&lock);
    if (start.forward)
        start.forward(start.context, &entered);
}

static void log_stage(const char *outcome) {
    lt_log(LOG_INFO, "start: %s %s %.2f s", start.own.name.text, outcome, seconds_since(start.own.since_ms));
}

void lt_startup_stage(const char *name) {
    pthread_mutex_lock(&lock);
    if (is_starting()) {
        log_stage("took");
    } else {
        start.since_ms = lt_now_ms();
        start.has_reporter = pthread_create(&start.reporter, NULL, report_until_the_end, NULL) == 0;
    }
    enter_and_unlock(name);
}

void lt_startup_end(int status) {
    pthread_mutex_lock(&lock);
    log_stage(status < 0 ? "was given up after" : "took");
    if (status == 0)
        lt_log(LOG_INFO, "start: all stages took %.2f s", seconds_since(start.since_ms));
    pthread_cond_signal(&ended);
    enter_and_unlock("");
    if (start.has_reporter)
        pthread_join(start.reporter, NULL);
}

void lt_startup_forward(void (*forward)(void *context, const lt_stage_name *name), void *context) {
    start.forward = forward;
    start.context = context;
}

void lt_startup_rank_stage(int32_t rank, const lt_stage_name *name) {
    pthread_mutex_lock(&lock);
    stage *other = &start.others[rank];
    *other = (stage){*name, lt_now_ms()};
    other->name.text[sizeof other->name.text - 1] = '\0';
    if (is_starting())
        show_stage(true);
    pthread_mutex_unlock(&lock);
}

static void show_progress(void) {
    start.progress_ms = lt_now_ms();
    lt_log_starting(true, "%s", start.progress);
}

void lt_startup_weights(uint64_t done_bytes, uint64_t total_bytes) {
    pthread_mutex_lock(&lock);
    if (is_starting() && (lt_now_ms() - start.progress_ms >= PROGRESS_INTERVAL_MS || done_bytes == total_bytes)) {
        snprintf(start.progress, sizeof start.progress, "Loading weights: %" PRIu64 "%% (%s of %s)",
                 total_bytes ? 100 * done_bytes / total_bytes : 0, lt_size(done_bytes).text, lt_size(total_bytes).text);
        show_progress();
        lt_log_progress_line(start.progress);
    }
    pthread_mutex_unlock(&lock);
}

void lt_startup_missing_hosts(int32_t hosts, const char *address) {
    pthread_mutex_lock(&lock);
    snprintf(start.progress, sizeof start.progress, "Waiting at %.80s; hosts missing: %d", address, hosts);
    show_progress();
    pthread_mutex_unlock(&lock);
}
