/* Usage: baseline STREAMS < REQUEST.json
 * Sends a request so many times at once through libclient, and prints the seconds until all have ended. Reading the
 * JSON is not timed. python_client.py compares the Python package with this. */
#include "base/clock.h"
#include "base/file.h"

#include <latent/client.h>
#include <stdio.h>
#include <stdlib.h>

static int keep_failure(const latent_event *event, void *failure) {
    if (event->error)
        *(latent_error *)failure = *event->error;
    return 0;
}

int main(int argc, char **argv) {
    char *json;
    size_t size;
    if (argc != 2 || lt_file_read("/dev/stdin", SIZE_MAX, &json, &size, NULL) < 0)
        return 2;
    latent_client *client = NULL;
    latent_request *request = NULL;
    latent_error error = {0};
    if (latent_request_from_json(json, size, &request, &error) == 0)
        latent_connect(NULL, &client, &error);
    double start = lt_now_seconds();
    for (long left = strtol(argv[1], NULL, 10); left > 0 && !error.number; left--)
        latent_submit(client, request, keep_failure, &error, NULL, &error);
    while (!error.number && latent_in_flight(client) > 0)
        latent_wait(client, -1, &error);
    if (error.number)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%.6f\n", lt_now_seconds() - start);
    latent_close(client);
    latent_request_free(request);
    free(json);
    return error.number != 0;
}
