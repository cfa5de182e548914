/* Chooses the chat format of a model folder. */
#pragma once

#include "model/chat/format.h"

/* "auto" and NULL give NULL. */
int lt_format_find(const char *name, const lt_chat_format **spec, lt_error *error);

/* Fails only if an override cannot be followed. `format` starts zeroed; release it with free(default_system.bytes). */
int lt_format_select(lt_format *format, const lt_model_metadata *metadata, lt_error *error);
