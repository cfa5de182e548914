/* Brings a folder to one commit of a repository. Pulls into the same folder wait their turn. */
#pragma once

#include "hub/listing.h"

/* What becomes of weights that differ from the hub's although the hub's have not changed. Other edited files stay. */
typedef enum lt_edited_weights { LT_RESTORE_WEIGHTS, LT_KEEP_WEIGHTS } lt_edited_weights;

/* Until it succeeds, the folder serves the commit that it had. -EPERM means that the user may not write there. */
int lt_pull(lt_hub *hub, const lt_hub_listing *listing, const char *folder, lt_edited_weights edits, lt_error *error);

/* Finishes a pull that was killed after its last download, if there is one. Needs no network. */
int lt_pull_finish(lt_hub *hub, const char *folder, lt_error *error);
