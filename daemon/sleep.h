/* When the daemon sleeps and wakes: by the commands of `latent sleep` and `latent wake`, and by --idle-sleep. For the
 * I/O thread. */
#pragma once

#include "daemon/status.h"

/* Starts zeroed, but for its first two fields. */
typedef struct lt_sleep {
    const lt_config *config;
    lt_engine *engine;
    bool is_ordered;                        /* by `latent sleep`, so that requests are refused and do not wake it */
    bool was_ordered;                       /* before the `latent wake` that is under way */
    bool wants_sleep;                       /* what the engine has been told */
    int64_t idle_since_ms;                  /* 0 while there are requests, or the model is loading */
    int64_t drain_deadline_ms;              /* for the requests that an ordered sleep waits for; 0 if there are none */
    LIST_HEAD(, lt_sleep_command) commands; /* not yet answered; all ask for the same */
} lt_sleep;

/* Takes a command to sleep or to wake. It is answered with the status when that is done, or with an error. */
void lt_sleep_command(lt_sleep *sleep, lt_connection *connection, uid_t uid, uint64_t id, bool asleep);

/* Drops the commands of a connection that has closed, or with NULL fails all. They still take effect. */
void lt_sleep_forget(lt_sleep *sleep, const lt_connection *connection, const char *failure);

/* Before a request goes to the engine. */
void lt_sleep_note_request(lt_sleep *sleep);

/* At each turn of the loop, once the model is loaded. If it fails, all open requests must fail with its message. */
int lt_sleep_advance(lt_sleep *sleep, bool has_requests, const lt_status_source *status, lt_error *error);

/* When that is due at the latest, by lt_now_ms; INT64_MAX for never. */
int64_t lt_sleep_deadline(const lt_sleep *sleep);

extern const char lt_asleep_message[];
