/* An architecture as a table. */
#pragma once

#include "model/config/config.h"
#include "model/config/keys.h"

/* Reads a family's own keys into a config that has the common ones, and refuses what it does not implement. */
typedef void lt_config_reader(lt_key_reader *r, const json_t *root, lt_model_config *c);

typedef struct lt_family {
    const char *model_type;
    lt_config_reader *read_config;
} lt_family;

typedef struct lt_arch {
    const lt_family *families; /* ends with a zeroed entry */
} lt_arch;
