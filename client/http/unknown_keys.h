/* Logs each request key that the gateway ignores, the first time that it comes. Any thread may call it. */
#pragma once

#include <jansson.h>

void lt_log_unknown_key(const char *name);

/* Logs, as NAME.MEMBER, the members of `object` that are not in `known`, a list as for lt_is_listed. */
void lt_log_unknown_members(const char *name, json_t *object, const char *known);
