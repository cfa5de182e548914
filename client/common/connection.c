#include "client/common/connection.h"

#include "client/common/terminal.h"

#include <errno.h>
#include <unistd.h>

enum { LOADING_POLL_US = 100000 };

latent_client *lt_cli_connect(const char *socket_path) {
    latent_options options = {.size = sizeof options, .socket_path = socket_path};
    latent_client *client = NULL;
    latent_error error;
    int result = latent_connect(&options, &client, &error);
    if (result < 0)
        lt_complain("%s", error.message);
    if (result == -ECONNREFUSED)
        lt_complain("'systemctl start latentd' starts the service; 'latent run MODEL' needs none");
    return result < 0 ? NULL : client;
}

int lt_cli_wait_until_ready(latent_client *client, latent_error *error) {
    const latent_status *status;
    int result;
    while ((result = latent_get_status(client, &status, error)) == 0 && !status->ready) {
        lt_progress_show("loading the model: %.0f%%", 100 * status->load_progress);
        usleep(LOADING_POLL_US);
    }
    lt_progress_clear();
    return result;
}

latent_client *lt_cli_connect_ready(const char *socket_path) {
    latent_client *client = lt_cli_connect(socket_path);
    latent_error error;
    if (!client || lt_cli_wait_until_ready(client, &error) == 0)
        return client;
    lt_complain("%s", error.message);
    latent_close(client);
    return NULL;
}
