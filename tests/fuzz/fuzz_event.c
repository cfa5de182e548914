/* A daemon's message, from its bytes to what libclient hands an application, which must be able to read all of it. */
#include "client/lib/event.h"
#include "ipc/message.h"
#include "tests/fuzz/fuzz.h"

static void touch(const void *array, size_t size) {
    for (size_t i = 0; i < size; i++)
        (void)((const volatile char *)array)[i];
}

static void read_event(const latent_event *event) {
    REQUIRE(event->text[event->text_size] == 0 && event->reasoning[event->reasoning_size] == 0);
    touch(event->tokens, event->token_count * sizeof *event->tokens);
    touch(event->logprobs, event->logprob_count * sizeof *event->logprobs);
    touch(event->top_tokens, event->token_count * event->top_count * sizeof *event->top_tokens);
    touch(event->top_logprobs, event->token_count * event->top_count * sizeof *event->top_logprobs);
    if (event->type == LATENT_EVENT_PROMPT)
        touch(event->prompt_argmax, event->logprob_count * sizeof *event->prompt_argmax);
    if (event->type == LATENT_EVENT_TOOL_CALL || event->type == LATENT_EVENT_TOOL_DELTA) {
        const latent_tool_call *call = event->type == LATENT_EVENT_TOOL_CALL ? event->tool_call : event->tool_delta;
        REQUIRE(call->id && call->name && call->arguments[call->arguments_size] == 0);
    }
    if (event->type == LATENT_EVENT_FINISH)
        REQUIRE(event->usage && *event->finish_reason);
    if (event->type == LATENT_EVENT_ERROR)
        REQUIRE(event->error->number < 0 && *event->error->code);
}

static void read_histogram(const latent_histogram *histogram) {
    touch(histogram->bounds, histogram->bound_count * sizeof *histogram->bounds);
    if (histogram->counts)
        touch(histogram->counts, (histogram->bound_count + 1) * sizeof *histogram->counts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ProtobufCMessage *decoded;
    if (lt_message_decode(&lt__event__descriptor, data, size, &decoded) < 0)
        return 0;
    const Lt__Event *wire = (Lt__Event *)decoded;
    lt_client_event view;
    if (lt_client_event_from_wire(&view, wire) == 1)
        read_event(&view.event);
    if (wire->kind_case == LT__EVENT__KIND_STATUS) {
        latent_status status = lt_client_status_from_wire(wire->status);
        REQUIRE(strlen(status.model) + strlen(status.device) + strlen(status.version) < size);
        read_histogram(&status.first_token_seconds);
        read_histogram(&status.token_seconds);
    }
    lt_message_free(decoded);
    return 0;
}
