/* A request is charged for what its client sent. Its reply grows only while it has a slot, at the engine's pace. */
#include "daemon/requests/quota.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/requests/conversation.h"

/* The structs of a request, its sequence and its reply, and the first pages of their arrays. */
enum { FIXED_BYTES = 16 << 10 };

/* The search for a stop string keeps a copy of it and a table. */
enum { BYTES_PER_STOP_BYTE = 16 };

/* What each choice keeps of the message. */
static size_t choice_bytes(const Lt__Request *message) {
    if (message->kind_case != LT__REQUEST__KIND_GENERATE)
        return FIXED_BYTES;
    size_t bytes = FIXED_BYTES + message->generate->n_logit_bias * sizeof(lt_logit_bias);
    for (size_t i = 0; i < message->generate->n_stop; i++)
        bytes += BYTES_PER_STOP_BYTE * message->generate->stop[i].len;
    return bytes;
}

static size_t memory_limit(const lt_config *config) {
    return (size_t)config->user_request_mib << 20;
}

static int check_count(const lt_config *config, const lt_account *account, size_t more, lt_error *error) {
    size_t limit = config->user_requests, most = lt_account_ceiling(account, limit);
    if (more > most)
        return lt_fail(error, -EMSGSIZE, "the request has %zu choices, but latentd's user-requests leaves room for %zu",
                       more, most);
    if (lt_account_fits(account, LT_RESOURCE_REQUESTS, more, limit))
        return 0;
    if (account->name.size)
        return lt_fail(error, -ENOMEM,
                       "this tenant has its share of the %zu requests in flight that latentd's user-requests allows",
                       limit);
    return lt_fail(error, -ENOMEM, "this user has the %zu requests in flight that latentd's user-requests allows",
                   limit);
}

static int check_memory(const lt_config *config, const lt_account *account, size_t more, lt_error *error) {
    const char *part = account->name.size ? "a tenant's share of " : "";
    if (more > lt_account_ceiling(account, memory_limit(config)))
        return lt_fail(error, -EMSGSIZE, "the request takes more than %sthe %d MiB of latentd's user-request-memory",
                       part, config->user_request_mib);
    if (!lt_account_fits(account, LT_RESOURCE_BYTES, more, memory_limit(config)))
        return lt_fail(error, -ENOMEM, "this %s the %d MiB of latentd's user-request-memory",
                       account->name.size ? "tenant's requests take its share of" : "user's requests take all",
                       config->user_request_mib);
    return 0;
}

int lt_quota_open(lt_quotas *quotas, const lt_config *config, lt_request *request, lt_error *error) {
    lt_account *account = lt_users_open_account(quotas, request->uid, request->tenant);
    if (!account)
        return lt_fail(error, -ENOMEM, "out of memory");
    size_t input = lt_message_bytes(request->message),
           bytes = request->choices * choice_bytes(request->message) + input;
    int status = check_count(config, account, request->choices, error);
    if (status < 0 || (status = check_memory(config, account, bytes, error)) < 0) {
        lt_users_close_account(account);
        return status;
    }
    lt_account_charge(account, LT_RESOURCE_REQUESTS, request->choices);
    lt_account_charge(account, LT_RESOURCE_BYTES, bytes);
    request->account = account;
    request->tenant = account->name;
    request->charged_bytes = bytes;
    request->message_bytes = input;
    return 0;
}

void lt_quota_recharge(const lt_config *config, lt_request *request) {
    const lt_task *task = &request->sequence->task;
    size_t score_bytes = sizeof(lt_scored) + task->prompt_top_logprobs * sizeof(lt_token_logprob);
    size_t bytes = request->charged_bytes - request->message_bytes +
                   request->choices * sizeof *task->prompt * task->prompt_tokens +
                   lt_sequence_targets(request->sequence) * score_bytes;
    bytes += request->turn ? lt_turn_bytes(request->turn) : 0;
    lt_account_refund(request->account, LT_RESOURCE_BYTES, request->charged_bytes);
    request->refusal = check_memory(config, request->account, bytes, &request->error);
    lt_account_charge(request->account, LT_RESOURCE_BYTES, bytes);
    request->charged_bytes = bytes;
}

void lt_quota_split(lt_request *first, lt_request *choice) {
    choice->account = lt_account_retain(first->account);
    choice->charged_bytes = first->charged_bytes / first->choices;
    first->charged_bytes -= choice->charged_bytes;
    first->choices--;
}

void lt_quota_close(lt_request *request) {
    lt_account_refund(request->account, LT_RESOURCE_REQUESTS, request->choices);
}

void lt_quota_release(lt_request *request) {
    lt_account_refund(request->account, LT_RESOURCE_BYTES, request->charged_bytes);
    lt_users_close_account(request->account);
}

lt_account *lt_quota_hold(const lt_config *config, const lt_request *request, size_t bytes) {
    lt_account *account = request->account;
    if (!lt_account_fits(account, LT_RESOURCE_IDLE_BYTES, bytes, memory_limit(config) / 2))
        return NULL;
    lt_account_charge(account, LT_RESOURCE_IDLE_BYTES, bytes);
    lt_account_charge(account, LT_RESOURCE_BYTES, bytes);
    return lt_account_retain(account);
}

void lt_quota_refund(lt_account *account, size_t bytes) {
    lt_account_refund(account, LT_RESOURCE_IDLE_BYTES, bytes);
    lt_account_refund(account, LT_RESOURCE_BYTES, bytes);
    lt_users_close_account(account);
}

void lt_quota_take_over(lt_request *request, lt_account *account, size_t bytes) {
    lt_quota_refund(account, bytes);
    lt_account_charge(request->account, LT_RESOURCE_BYTES, bytes);
    request->charged_bytes += bytes;
    request->message_bytes += bytes;
}
