/* Switches a pulled folder from one commit to another, so that it never loads as a mixture of the two.
 *
 * The new files are staged under hidden names first, while the folder still serves the old commit. Then the record
 * gets the list of changes, config.json is withdrawn, the changes are made, and config.json comes back. Nothing loads a
 * folder without it, and each step can be repeated, so whoever finds `pending` in the record finishes the switch. */
#pragma once

#include "base/paths.h"
#include "hub/http.h"

#include <jansson.h>

#define LT_STAGED_PREFIX ".staged-"

/* The actions of `pending`. A name that is also in the record's `files` then gets its staged file. */
#define LT_PENDING_DISCARD "discard"     /* what has that name is an old commit's, or there is nothing */
#define LT_PENDING_SET_ASIDE "set-aside" /* it is not the hub's, and is kept as NAME.edited */

/* Where a checked file waits. The name holds its version, so that it cannot be taken for another commit's. */
lt_path lt_staged_path(const char *folder, const char *name, const char *version);

/* Where the file of this name is now, which differs only for a withdrawn config.json. */
lt_path lt_installed_path(const char *folder, const char *name);

/* Makes the folder one that nothing loads. */
int lt_withdraw_config(const char *folder, lt_error *error);

/* Makes the changes that the saved `record` has pending, and saves it as complete. If staged files have vanished, it
 * is left incomplete instead. The caller holds the folder's lock. */
int lt_install(lt_hub *hub, const char *folder, json_t *record, lt_error *error);
