/* The events that a request's client gets. For the I/O thread. */
#pragma once

#include "daemon/requests/request.h"

/* Sends what is new in `progress`. Returns whether that ended the request, which a stop string may do before the
 * sequence has ended. */
bool lt_send_progress(lt_connection *connection, lt_request *request, const lt_progress *progress);

/* Final events. */
void lt_send_refusal(lt_connection *connection, const lt_request *request);
void lt_send_tokenized(lt_connection *connection, const lt_request *request);
void lt_send_cancelled(lt_connection *connection, lt_request *request);

/* `served` is NULL while the model loads. */
void lt_send_vocabulary(lt_connection *connection, uint64_t id, const lt_served *served);
