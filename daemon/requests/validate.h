/* The ranges of a request's fields. Nothing that a client sends reaches the device without passing here. */
#pragma once

#include "daemon/requests/request.h"

/* Fills all of `task` but the prompt from a generate request and the model's defaults. Its arrays belong to `request`,
 * whose `error` names the field at fault. */
int lt_validate_generate(lt_request *request, const lt_served *served, lt_task *task);

int lt_validate_tenant(ProtobufCBinaryData tenant, ProtobufCBinaryData salt, lt_error *error);
int lt_validate_ids(const char *field, const int32_t *ids, size_t count, int32_t vocab, lt_error *error);

/* A field from a newer client asks for something, and must not be passed over in silence. */
int lt_validate_known(const ProtobufCMessage *message, lt_error *error);
