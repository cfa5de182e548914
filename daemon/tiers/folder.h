/* The folder that --kv-disk names, and this host's file in it. The file holds users' text, so only the daemon's user
 * may open it. */
#pragma once

#include "daemon/config.h"

/* For the host's first process, before the load: makes the folder and the file, and returns a descriptor that keeps
 * other daemons out while it is open. A link or another user's file in the file's place is removed. */
int lt_kv_disk_claim(const lt_config *config, lt_error *error);

/* For any rank, after that. Returns a descriptor. */
int lt_kv_disk_open(const lt_config *config, int more_flags, lt_error *error);
