/* Checks a generate request's fields and fills in the model's defaults. */
#include "daemon/requests/validate.h"

#include <errno.h>
#include <math.h>
#include <openssl/sha.h>
#include <stdlib.h>

/* Dividing logits by less could overflow, and the draw is greedy by then anyway. */
static const float MIN_TEMPERATURE = 1e-5F;
static const float MAX_BIAS = 100;

enum { MAX_SALT_BYTES = 4096 };

int lt_validate_known(const ProtobufCMessage *message, lt_error *error) {
    if (message->n_unknown_fields == 0)
        return 0;
    return lt_fail(error, -ENOTSUP, "field %u of %s is not supported by this latentd", message->unknown_fields[0].tag,
                   message->descriptor->short_name);
}

int lt_validate_ids(const char *field, const int32_t *ids, size_t count, int32_t vocab, lt_error *error) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= vocab)
            return lt_fail(error, -EINVAL, "%s has the id %d, but ids run from 0 to %d", field, ids[i], vocab - 1);
    return 0;
}

static int read_floats(const Lt__Generate *given, lt_sampling *sampling, lt_error *error) {
    const struct {
        const char *name;
        bool is_given;
        float value, lowest, highest;
        float *setting;
    } fields[] = {
        {"temperature", given->has_temperature, given->temperature, 0, 100, &sampling->temperature},
        {"top_p", given->has_top_p, given->top_p, 0, 1, &sampling->top_p},
        {"min_p", given->has_min_p, given->min_p, 0, 1, &sampling->min_p},
        {"repetition_penalty", given->has_repetition_penalty, given->repetition_penalty, 0.01F, 100,
         &sampling->repetition_penalty},
        {"frequency_penalty", given->has_frequency_penalty, given->frequency_penalty, -2, 2,
         &sampling->frequency_penalty},
        {"presence_penalty", given->has_presence_penalty, given->presence_penalty, -2, 2, &sampling->presence_penalty},
    };
    for (size_t i = 0; i < LT_COUNT(fields); i++) {
        if (!fields[i].is_given)
            continue;
        if (!(fields[i].value >= fields[i].lowest && fields[i].value <= fields[i].highest))
            return lt_fail(error, -EINVAL, "%s is %g, but must be from %g to %g", fields[i].name, fields[i].value,
                           fields[i].lowest, fields[i].highest);
        *fields[i].setting = fields[i].value;
    }
    return 0;
}

static int check_top_count(const char *field, int32_t count, const lt_served *served, lt_error *error) {
    int32_t most = LT_MIN(LT_MAX_TOP_LOGPROBS, served->info.vocab);
    return count >= 0 && count <= most
               ? 0
               : lt_fail(error, -EINVAL, "%s is %d, but must be from 0 to %d", field, count, most);
}

static float configured_or(float configured, float models) {
    return isnan(configured) ? models : configured;
}

static int read_sampling(const Lt__Generate *given, const lt_served *served, lt_sampling *sampling, lt_error *error) {
    const lt_request_defaults *defaults = &served->defaults;
    const lt_generation *model = &served->generation;
    *sampling = (lt_sampling){
        .seed = given->seed,
        .temperature = configured_or(defaults->temperature, model->temperature),
        .top_p = configured_or(defaults->top_p, model->top_p),
        .min_p = configured_or(defaults->min_p, model->min_p),
        .top_k = given->has_top_k ? given->top_k : (int32_t)configured_or(defaults->top_k, (float)model->top_k),
        .repetition_penalty = configured_or(defaults->repetition_penalty, model->repetition_penalty),
        .top_logprobs = given->top_logprobs,
        .has_bias = given->n_logit_bias > 0,
    };
    int status = read_floats(given, sampling, error);
    if (status < 0)
        return status;
    if (sampling->top_k < -1)
        return lt_fail(error, -EINVAL, "top_k is %d, but must be positive, or 0 or -1 for off", sampling->top_k);
    if ((status = check_top_count("top_logprobs", given->top_logprobs, served, error)) < 0 ||
        (status = check_top_count("prompt_top_logprobs", given->prompt_top_logprobs, served, error)) < 0)
        return status;

    if (sampling->top_k < 0 || sampling->top_k >= served->info.vocab)
        sampling->top_k = 0;
    if (sampling->temperature < MIN_TEMPERATURE || sampling->top_p == 0)
        sampling->temperature = 0;
    if (!given->has_seed)
        arc4random_buf(&sampling->seed, sizeof sampling->seed);
    return 0;
}

static int compare_biases(const void *left, const void *right) {
    return ((const lt_logit_bias *)left)->token - ((const lt_logit_bias *)right)->token;
}

static int read_biases(lt_request *request, int32_t vocab, lt_task *task) {
    const Lt__Generate *given = request->message->generate;
    lt_error *error = &request->error;
    size_t count = given->n_logit_bias;
    if (count == 0)
        return 0;
    lt_logit_bias *biases = request->biases = calloc(count, sizeof *biases);
    if (!biases)
        return lt_fail(error, -ENOMEM, "out of memory");
    for (size_t i = 0; i < count; i++) {
        biases[i] = (lt_logit_bias){given->logit_bias[i]->token, given->logit_bias[i]->bias};
        int status = lt_validate_ids("logit_bias", &biases[i].token, 1, vocab, error);
        if (status < 0)
            return status;
        if (!(biases[i].bias >= -MAX_BIAS && biases[i].bias <= MAX_BIAS))
            return lt_fail(error, -EINVAL, "logit_bias of token %d is %g, but must be from %g to %g", biases[i].token,
                           biases[i].bias, -MAX_BIAS, MAX_BIAS);
    }
    qsort(biases, count, sizeof *biases, compare_biases);
    for (size_t i = 1; i < count; i++)
        if (biases[i].token == biases[i - 1].token)
            return lt_fail(error, -EINVAL, "logit_bias names token %d twice", biases[i].token);
    task->biases = biases;
    task->bias_count = (int32_t)count;
    return 0;
}

static int read_stop_tokens(lt_request *request, const lt_served *served, lt_task *task) {
    const Lt__Generate *given = request->message->generate;
    if (given->n_stop_tokens > LT_MAX_STOP_TOKENS)
        return lt_fail(&request->error, -EINVAL, "stop_tokens has %zu ids; the limit is %d", given->n_stop_tokens,
                       LT_MAX_STOP_TOKENS);
    task->stop_tokens = request->stop_tokens;
    for (size_t i = 0; i < given->n_stop_tokens; i++)
        request->stop_tokens[task->stop_token_count++] = given->stop_tokens[i];
    for (int32_t i = 0; !given->ignore_eos && i < served->generation.eos_count; i++)
        request->stop_tokens[task->stop_token_count++] = served->generation.eos[i];
    return lt_validate_ids("stop_tokens", given->stop_tokens, given->n_stop_tokens, served->info.vocab,
                           &request->error);
}

/* Whose cached prefixes the request may use. */
int lt_validate_tenant(ProtobufCBinaryData tenant, ProtobufCBinaryData salt, lt_error *error) {
    if (tenant.len > LT_MAX_TENANT_BYTES)
        return lt_fail(error, -EINVAL, "tenant has %zu bytes; the limit is %d", tenant.len, LT_MAX_TENANT_BYTES);
    if (salt.len > MAX_SALT_BYTES)
        return lt_fail(error, -EINVAL, "cache_salt has %zu bytes; the limit is %d", salt.len, MAX_SALT_BYTES);
    return 0;
}

static int read_scope(lt_request *request, lt_scope *scope) {
    const Lt__Generate *given = request->message->generate;
    if (lt_validate_tenant(given->tenant, given->cache_salt, &request->error) < 0)
        return -EINVAL;
    *scope = (lt_scope){.uid = request->shares_cache ? request->cache_group : request->uid,
                        .tenant_bytes = (uint16_t)request->tenant.size,
                        .is_group = request->shares_cache};
    if (request->tenant.size)
        memcpy(scope->tenant, request->tenant.data, request->tenant.size);
    if (given->cache_salt.len) {
        uint8_t digest[SHA256_DIGEST_LENGTH];
        memcpy(scope->salt, SHA256(given->cache_salt.data, given->cache_salt.len, digest), sizeof scope->salt);
    }
    return 0;
}

int lt_validate_generate(lt_request *request, const lt_served *served, lt_task *task) {
    const Lt__Generate *given = request->message->generate;
    lt_error *error = &request->error;
    if (given->max_tokens < 0)
        return lt_fail(error, -EINVAL, "max_tokens is %d, but must not be negative", given->max_tokens);
    if (given->priority != LT__PRIORITY__INTERACTIVE && given->priority != LT__PRIORITY__BACKGROUND)
        return lt_fail(error, -EINVAL, "priority must be interactive or background");
    if (given->choices < 1 || given->choices > LT_MAX_CHOICES)
        return lt_fail(error, -EINVAL, "choices is %d, but must be from 1 to %d", given->choices, LT_MAX_CHOICES);
    if (given->choices > 1 && given->turn)
        return lt_fail(error, -EINVAL, "choices must be 1 for a conversation's turn");
    if (given->prompt_top_logprobs && !given->prompt_logprobs)
        return lt_fail(error, -EINVAL, "prompt_top_logprobs needs prompt_logprobs");

    *task = (lt_task){
        .max_tokens = given->has_max_tokens         ? given->max_tokens
                      : served->defaults.max_tokens ? served->defaults.max_tokens
                                                    : INT32_MAX,
        .score_prompt = given->prompt_logprobs,
        .prompt_top_logprobs = given->prompt_top_logprobs,
        .background = given->priority == LT__PRIORITY__BACKGROUND,
        .uid = request->uid,
    };
    int status = lt_validate_known(&given->base, error);
    if (status == 0)
        status = read_scope(request, &task->scope);
    if (status == 0)
        status = read_sampling(given, served, &task->sampling, error);
    if (status == 0)
        status = read_biases(request, served->info.vocab, task);
    return status < 0 ? status : read_stop_tokens(request, served, task);
}
