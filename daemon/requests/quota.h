/* The limits on each uid's requests: how many are in flight, and the memory that they hold. For the I/O thread. */
#pragma once

#include "daemon/requests/request.h"

typedef struct lt_quota {
    uid_t uid;
    int requests;
    size_t bytes, conversation_bytes; /* all, and those of them that conversations hold between turns */
    LIST_ENTRY(lt_quota) link;
} lt_quota;

/* Starts zeroed, and holds no memory while no request is charged. */
typedef LIST_HEAD(lt_quotas, lt_quota) lt_quotas;

/* Charges a new request to its uid, or fails with a message for the client. */
int lt_quota_open(lt_quotas *quotas, const lt_config *config, lt_request *request, lt_error *error);

/* Charges a sequence in place of the message it was made from. If that is too much, it sets request->refusal. */
void lt_quota_recharge(const lt_config *config, lt_request *request);

/* The request no longer counts as in flight. Its memory counts until lt_quota_release. */
void lt_quota_close(lt_request *request);
void lt_quota_release(lt_request *request);

/* Charges a conversation that outlives the request, unless its uid's conversations would then take more than half of
 * the limit. Returns the quota to refund, or NULL. */
lt_quota *lt_quota_hold(const lt_config *config, const lt_request *request, size_t bytes);
void lt_quota_refund(lt_quota *quota, size_t bytes);

/* Moves such a charge to the request that takes the conversation's next turn, as a part of its message. */
void lt_quota_take_over(lt_request *request, size_t bytes);
