/* What hosts must have in common: a secret, the release, the model and the settings that shape a step. */
#pragma once

#include "daemon/config.h"

enum { LT_KEY_BYTES = 32, LT_COMPATIBILITY_BYTES = 2048 };

typedef struct lt_compatibility {
    uint8_t key[LT_KEY_BYTES];         /* a digest of the secret */
    char text[LT_COMPATIBILITY_BYTES]; /* all the rest, as lines of NAME=VALUE */
} lt_compatibility;

int lt_compatibility_read(const lt_config *config, lt_compatibility *compatibility, lt_error *error);

/* Fails, naming the first difference, unless a joining host's text is the coordinator's. */
int lt_compatibility_compare(const char *coordinator, const char *joiner, lt_error *error);
