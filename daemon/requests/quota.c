/* A request is charged for what its client sent. Its reply grows only while it has a slot, at the engine's pace. */
#include "daemon/requests/quota.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/requests/conversation.h"

/* The structs of a request, its sequence and its reply, and the first pages of their arrays. */
enum { FIXED_BYTES = 16 << 10 };

/* The search for a stop string keeps a copy of it and a table. */
enum { BYTES_PER_STOP_BYTE = 16 };

static size_t stop_bytes(const Lt__Request *message) {
    size_t bytes = 0;
    for (size_t i = 0; message->kind_case == LT__REQUEST__KIND_GENERATE && i < message->generate->n_stop; i++)
        bytes += BYTES_PER_STOP_BYTE * message->generate->stop[i].len;
    return bytes;
}

static int check_memory(const lt_config *config, size_t held, size_t more, lt_error *error) {
    size_t limit = (size_t)config->user_request_mib << 20;
    if (more > limit)
        return lt_fail(error, -EMSGSIZE, "the request takes more than the %d MiB of latentd's user-request-memory",
                       config->user_request_mib);
    if (held + more > limit)
        return lt_fail(error, -ENOMEM, "this user's requests take all the %d MiB of latentd's user-request-memory",
                       config->user_request_mib);
    return 0;
}

int lt_quota_open(lt_quotas *quotas, const lt_config *config, lt_request *request, lt_error *error) {
    lt_quota *quota = LIST_FIRST(quotas);
    while (quota && quota->uid != request->uid)
        quota = LIST_NEXT(quota, link);
    if (quota && quota->requests >= config->user_requests)
        return lt_fail(error, -ENOMEM, "this user has the %d requests in flight that latentd's user-requests allows",
                       config->user_requests);
    size_t persistent = FIXED_BYTES + stop_bytes(request->message), input = lt_message_bytes(request->message);
    int status = check_memory(config, quota ? quota->bytes : 0, persistent + input, error);
    if (status < 0)
        return status;
    if (!quota) {
        if (!(quota = calloc(1, sizeof *quota)))
            return lt_fail(error, -ENOMEM, "out of memory");
        quota->uid = request->uid;
        LIST_INSERT_HEAD(quotas, quota, link);
    }
    quota->requests++;
    quota->bytes += persistent + input;
    request->quota = quota;
    request->charged_bytes = persistent + input;
    request->message_bytes = input;
    return 0;
}

void lt_quota_recharge(const lt_config *config, lt_request *request) {
    const lt_task *task = &request->sequence->task;
    size_t bytes = request->charged_bytes - request->message_bytes + task->prompt_tokens * sizeof *task->prompt +
                   task->bias_count * sizeof *task->biases + lt_sequence_targets(request->sequence) * sizeof(lt_scored);
    bytes += request->turn ? lt_turn_bytes(request->turn) : 0;
    size_t others = request->quota->bytes - request->charged_bytes;
    request->refusal = check_memory(config, others, bytes, &request->error);
    request->quota->bytes = others + bytes;
    request->charged_bytes = bytes;
}

void lt_quota_close(lt_request *request) {
    request->quota->requests--;
}

static void discharge(lt_quota *quota, size_t bytes) {
    quota->bytes -= bytes;
    if (quota->bytes > 0)
        return;
    LIST_REMOVE(quota, link);
    free(quota);
}

void lt_quota_release(lt_request *request) {
    discharge(request->quota, request->charged_bytes);
}

lt_quota *lt_quota_hold(const lt_config *config, const lt_request *request, size_t bytes) {
    lt_quota *quota = request->quota;
    if (quota->conversation_bytes + bytes > ((size_t)config->user_request_mib << 20) / 2)
        return NULL;
    quota->conversation_bytes += bytes;
    quota->bytes += bytes;
    return quota;
}

void lt_quota_refund(lt_quota *quota, size_t bytes) {
    quota->conversation_bytes -= bytes;
    discharge(quota, bytes);
}

void lt_quota_take_over(lt_request *request, size_t bytes) {
    request->quota->conversation_bytes -= bytes;
    request->charged_bytes += bytes;
    request->message_bytes += bytes;
}
