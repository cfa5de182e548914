/* Reaching the daemon, with the failures explained on standard error. */
#pragma once

#include <latent/client.h>

/* NULL after a complaint. `socket_path` may be NULL. */
latent_client *lt_cli_connect(const char *socket_path);

/* Shows a line of progress while the daemon loads its model. */
int lt_cli_wait_until_ready(latent_client *client, latent_error *error);

/* Both of the above. */
latent_client *lt_cli_connect_ready(const char *socket_path);
