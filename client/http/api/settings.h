/* Reads the settings that all APIs have. Failures are as in request_keys.h. */
#pragma once

#include "client/http/api.h"
#include "client/http/unknown_keys.h"
#include "client/lib/request_keys.h"

/* Sorts the body's keys, but for `own_keys`, and logs unknown ones. Reads `model`, `n` and `stream`, and leaves out of
 * `keys` what is not a caller's to set. Release `keys` whatever the result. */
int lt_api_read_keys(json_t *body, const char *own_keys, lt_request_keys *keys, lt_api_request *request,
                     lt_error *error);

/* Removes a setting, so that it is not applied with the meaning that it has for `latent batch`. */
lt_setting lt_api_take(lt_request_keys *keys, lt_key key);

/* An absent setting is false. */
int lt_api_read_flag(lt_setting setting, bool *flag, lt_error *error);

/* Fails with -ENOTSUP if any of these members asks for something. NULL ends `names`. */
int lt_api_refuse_members(const json_t *object, const char *const *names, const char *why, lt_error *error);

/* Returns -EINVAL, and says "KEY must be WANTED". */
int lt_api_must_be(const char *key, const char *wanted, lt_error *error);

/* Empty for a member that is absent or no string. It is followed by a NUL. */
lt_string lt_api_text(const json_t *object, const char *key);

bool lt_api_has_type(const json_t *object, const char *type);
