/* A client's message, from its bytes to a sequence. What is accepted must be safe to hand to the device. */
#include <math.h>

#include "daemon/requests/conversation.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_CONTEXT = 512 };

static void check_sequence(const lt_sequence_state *sequence, int32_t vocab) {
    const lt_task *task = &sequence->task;
    REQUIRE(task->prompt_tokens > 0 && task->prompt_tokens <= MAX_CONTEXT && task->max_tokens >= 0);
    for (int32_t i = 0; i < task->prompt_tokens; i++)
        REQUIRE(sequence->tokens[i] >= 0 && sequence->tokens[i] < vocab);
    for (int32_t i = 0; i < task->bias_count; i++)
        REQUIRE(task->biases[i].token >= 0 && task->biases[i].token < vocab && isfinite(task->biases[i].bias));
    const lt_sampling *s = &task->sampling;
    REQUIRE(isfinite(s->temperature + s->top_p + s->min_p + s->frequency_penalty + s->presence_penalty));
    REQUIRE(s->temperature >= 0 && s->repetition_penalty > 0 && s->top_k >= 0 && s->top_k < vocab);
    REQUIRE(s->top_logprobs >= 0 && s->top_logprobs <= LT_MAX_TOP_LOGPROBS);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ProtobufCMessage *decoded;
    if (lt_message_decode(&lt__request__descriptor, data, size, &decoded) < 0)
        return 0;
    Lt__Request *message = (Lt__Request *)decoded;
    if (message->kind_case != LT__REQUEST__KIND_GENERATE && message->kind_case != LT__REQUEST__KIND_TOKENIZE) {
        lt_message_free(message);
        return 0;
    }
    lt_served served = {.text = fuzz_text((unsigned)message->id), .info.max_context = MAX_CONTEXT};
    served.defaults =
        (lt_request_defaults){.temperature = NAN, .top_p = NAN, .top_k = NAN, .min_p = NAN, .repetition_penalty = NAN};
    served.generation = *lt_text_generation(served.text);
    served.info.vocab = lt_text_vocab(served.text);

    lt_request *request = lt_request_new(message, 0);
    lt_request_is_small(request);
    lt_conversations conversations = {0};
    if ((request->refusal = lt_turn_begin(&conversations, request)) == 0)
        lt_request_prepare(request, &served);
    if (request->refusal)
        REQUIRE(*request->error.message);
    else if (request->sequence)
        check_sequence(request->sequence, served.info.vocab);
    lt_request_free(request);
    return 0;
}
