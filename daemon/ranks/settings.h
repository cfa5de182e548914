/* What the settings of ranks and hosts come to, taken together. */
#pragma once

#include "daemon/config.h"

/* Sets `ranks`, `chooses_layout` and the default `secret_file`, or says which settings contradict each other. */
int lt_resolve_rank_settings(lt_config *config, lt_error *error);
