/* The files of a model folder that decide its replies: weights, configs, tokenizer and chat template. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool lt_is_weights_file(const char *name);
bool lt_is_model_file(const char *name);

/* A hash that changes when one of those files does, and does not depend on the folder's path. Files of up to 64 MiB
 * count by their content. Larger ones would take minutes to read, so they count by size, modification time and a
 * sample; a copy that does not keep the times gets another fingerprint. */
uint64_t lt_model_files_fingerprint(const char *folder);
