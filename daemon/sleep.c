/* The engine is told to sleep only when no request is open. An ordered sleep first drains them, as a stop does. */
#include "daemon/sleep.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/log.h"

const char lt_asleep_message[] = "latentd has been put to sleep, and serves again after `latent wake`";

/* Requests that have been cut are open until their last step has ended. */
enum { CANCEL_POLL_MS = 100 };

struct lt_sleep_command {
    lt_connection *connection;
    uint64_t id;
    LIST_ENTRY(lt_sleep_command) link;
};

static void want_sleep(lt_sleep *sleep, bool wants_sleep) {
    if (sleep->wants_sleep != wants_sleep)
        lt_engine_want_sleep(sleep->engine, sleep->wants_sleep = wants_sleep);
}

/* Ends the commands of one connection, or with NULL of all: with the status, with a failure, or without an answer. */
static void end_commands(lt_sleep *sleep, const lt_connection *connection, const lt_status_source *status,
                         const char *failure) {
    for (struct lt_sleep_command *next = LIST_FIRST(&sleep->commands), *command; (command = next);) {
        next = LIST_NEXT(command, link);
        if (connection && command->connection != connection)
            continue;
        if (status)
            lt_send_status(command->connection, command->id, status);
        else if (failure)
            lt_connection_send_error(command->connection, command->id, LT__ERROR_CODE__UNAVAILABLE, failure);
        LIST_REMOVE(command, link);
        free(command);
    }
}

void lt_sleep_forget(lt_sleep *sleep, const lt_connection *connection, const char *failure) {
    end_commands(sleep, connection, NULL, failure);
}

void lt_sleep_command(lt_sleep *sleep, lt_connection *connection, uid_t uid, uint64_t id, bool asleep) {
    if (uid != 0 && uid != geteuid()) {
        lt_connection_send_error(connection, id, LT__ERROR_CODE__FORBIDDEN,
                                 "only root and latentd's own user may put it to sleep or wake it");
        return;
    }
    struct lt_sleep_command *command = malloc(sizeof *command);
    if (!command) {
        lt_connection_send_error(connection, id, LT__ERROR_CODE__OVERLOADED, "out of memory");
        return;
    }
    lt_log(LOG_INFO, "uid %u asks latentd to %s", uid, asleep ? "sleep" : "wake");
    if (asleep != sleep->is_ordered) {
        lt_sleep_forget(sleep, NULL,
                        asleep ? "a later `latent sleep` overrode this" : "a later `latent wake` overrode this");
        sleep->was_ordered = sleep->is_ordered;
        sleep->is_ordered = asleep;
        sleep->drain_deadline_ms = asleep ? lt_now_ms() + 1000 * (int64_t)sleep->config->drain_timeout_s : 0;
    }
    if (!asleep)
        lt_sleep_note_request(sleep);
    *command = (struct lt_sleep_command){.connection = connection, .id = id};
    LIST_INSERT_HEAD(&sleep->commands, command, link);
}

void lt_sleep_note_request(lt_sleep *sleep) {
    sleep->idle_since_ms = 0;
    want_sleep(sleep, false);
}

int64_t lt_sleep_deadline(const lt_sleep *sleep) {
    if (sleep->drain_deadline_ms)
        return sleep->drain_deadline_ms;
    bool is_counting = sleep->config->idle_sleep_s && sleep->idle_since_ms && !sleep->wants_sleep;
    return is_counting ? sleep->idle_since_ms + 1000 * (int64_t)sleep->config->idle_sleep_s : INT64_MAX;
}

int lt_sleep_advance(lt_sleep *sleep, bool has_requests, const lt_status_source *status, lt_error *error) {
    if (!sleep->wants_sleep && lt_engine_take_wake_failure(sleep->engine, error)) {
        sleep->wants_sleep = true;
        if (!sleep->is_ordered)
            lt_sleep_forget(sleep, NULL, error->message);
        sleep->is_ordered |= sleep->was_ordered;
        return -EAGAIN;
    }
    if (sleep->drain_deadline_ms && has_requests) {
        if (lt_now_ms() < sleep->drain_deadline_ms)
            return 0;
        sleep->drain_deadline_ms = lt_now_ms() + CANCEL_POLL_MS;
        return lt_fail(error, -EAGAIN, "%s", lt_asleep_message);
    }
    sleep->drain_deadline_ms = 0;
    if (sleep->is_ordered || (!has_requests && lt_now_ms() >= lt_sleep_deadline(sleep)))
        want_sleep(sleep, true);

    lt_sleep_state state = lt_engine_sleep_state(sleep->engine);
    bool is_awake = state == LT_AWAKE && !sleep->wants_sleep;
    sleep->was_ordered &= !is_awake;
    if (sleep->is_ordered ? state == LT_ASLEEP : is_awake)
        end_commands(sleep, NULL, status, NULL);
    if (has_requests || !is_awake)
        sleep->idle_since_ms = 0;
    else if (!sleep->idle_since_ms)
        sleep->idle_since_ms = lt_now_ms();
    return 0;
}
