/* Finds the architecture of a model folder, and has it read the folder's config. */
#pragma once

#include "model/config/config.h"

/* Reads config.json and any hf_quant_config.json. It refuses, by name, every setting that would change the results and
 * is not implemented. */
int lt_model_config_read(const char *model_dir, lt_model_config *config, lt_error *error);
