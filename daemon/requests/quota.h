/* The limits on each uid's requests, divided fairly among its tenants: how many are in flight, and the memory that they
 * hold. For the I/O thread. */
#pragma once

#include "daemon/io/users.h"
#include "daemon/requests/request.h"

/* Starts zeroed, and holds no memory while no request is charged. */
typedef lt_users lt_quotas;

/* Charges a new request, with all its choices, to its uid and tenant, or fails with a message for the client. */
int lt_quota_open(lt_quotas *quotas, const lt_config *config, lt_request *request, lt_error *error);

/* Charges the sequences in place of the message they were made from. If that is too much, it sets request->refusal. */
void lt_quota_recharge(const lt_config *config, lt_request *request);

/* Moves one choice's part of the charge from the first choice to that one. */
void lt_quota_split(lt_request *first, lt_request *choice);

/* The request no longer counts as in flight. Its memory counts until lt_quota_release. */
void lt_quota_close(lt_request *request);
void lt_quota_release(lt_request *request);

/* Charges a conversation that outlives the request, unless it does not fit. A uid's conversations may take half of its
 * memory. Returns the account to refund, or NULL. */
lt_account *lt_quota_hold(const lt_config *config, const lt_request *request, size_t bytes);
void lt_quota_refund(lt_account *account, size_t bytes);

/* Moves such a charge to the request that takes the conversation's next turn, as a part of its message. */
void lt_quota_take_over(lt_request *request, lt_account *account, size_t bytes);
