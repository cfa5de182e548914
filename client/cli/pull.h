/* What `latent pull` and `latent run` share. */
#pragma once

#include "hub/http.h"

#define LT_CLI_REVISION_OPTION(destination)                                                                            \
    { "revision", "REV", "a branch, tag or commit in place of main", .text = (destination) }

/* Prepares a connection to the hub that reports on standard error. */
void lt_cli_hub_init(lt_hub *hub);
