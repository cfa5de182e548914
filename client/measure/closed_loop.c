#include "client/measure/closed_loop.h"

#include "client/common/terminal.h"

#include <errno.h>

enum { PROGRESS_MS = 250 };

static void show_progress(const lt_closed_loop *loop, size_t done, double seconds) {
    long whole = (long)seconds;
    lt_progress_show("%s: %zu of %zu after %ld:%02ld", loop->label, done, loop->jobs, whole / 60, whole % 60);
}

int lt_closed_loop_run(latent_client *client, const lt_closed_loop *loop, lt_error *error) {
    double began = lt_cli_seconds(), shown = began;
    for (size_t started = 0;;) {
        while (started < loop->jobs && latent_in_flight(client) < loop->concurrency) {
            int result = loop->start(loop->user, started++, error);
            if (result < 0)
                return result;
        }
        if (latent_in_flight(client) == 0)
            break;
        latent_error failure;
        int result = latent_wait(client, PROGRESS_MS, &failure);
        if (result < 0 && result != -EINTR)
            return lt_fail(error, result, "%s", failure.message);
        double now = lt_cli_seconds();
        if (now - shown >= 1e-3 * PROGRESS_MS) {
            show_progress(loop, started - latent_in_flight(client), now - began);
            shown = now;
        }
    }
    lt_progress_clear();
    return 0;
}

int lt_closed_loop_submit(latent_client *client, latent_request *request, latent_callback *callback, void *user,
                          lt_error *error) {
    latent_error failure;
    int result = latent_submit(client, request, callback, user, NULL, &failure);
    latent_request_free(request);
    return result < 0 ? lt_fail(error, result, "%s", failure.message) : 0;
}
